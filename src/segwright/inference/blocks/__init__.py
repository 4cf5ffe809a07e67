"""Predict volumes larger than memory, in stages of small steps that can run anywhere, in any order, or twice."""
