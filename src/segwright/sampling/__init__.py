"""Batches, patch streams, augmentation and targets."""
