"""Splitting the cases into training and validation, by patient."""
