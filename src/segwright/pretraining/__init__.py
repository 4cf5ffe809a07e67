"""Learning from unlabelled text, pictures and volumes in turn, without forgetting."""
