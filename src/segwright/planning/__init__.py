"""Measuring a data set, planning a run from its fingerprint, and caching the preprocessed cases."""
