"""Describing the training images, and detecting an image that is out of their distribution."""
