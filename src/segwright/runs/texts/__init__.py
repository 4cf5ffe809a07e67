"""Classifying texts with a pre-trained encoder."""
