"""Pre-training on unlabelled text, 2D images and volumes in turn, without forgetting the earlier stages."""
