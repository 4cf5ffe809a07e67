"""The training loop and its parts. Nothing here is specific to segmentation."""
