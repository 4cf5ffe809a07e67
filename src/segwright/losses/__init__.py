"""Losses over weighted targets, kept as sums that can be added across batches and processes."""
