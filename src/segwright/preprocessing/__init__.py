"""Cropping, normalising and resampling an image for a network, and the inverse transform."""
