"""Evaluation metrics and their confidence intervals, as pure functions."""
