"""A training run from its job to its report. `single_run.py` is the way through."""
