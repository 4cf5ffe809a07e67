"""A training run, from its job to its report. Start reading at `trainer.py`."""
