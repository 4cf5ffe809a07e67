"""Finding cases, reading them, label schemes and splits."""
