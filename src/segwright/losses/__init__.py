"""Losses as additive sums over weighted targets."""
