"""Prediction for volumes larger than memory: stages of small steps that can run anywhere, in any order, or twice."""
