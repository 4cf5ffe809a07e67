"""Read masks of every kind, check them, and map their values to classes."""
