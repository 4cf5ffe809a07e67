"""The fingerprint, the plan with its reasons, and preprocessing with its inverse."""
