"""The parts of `evaluate`: pairing predictions with their truth."""
