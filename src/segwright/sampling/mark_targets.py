"""What detection's targets and its decoder share."""

OFFSET_GAIN = 4.0
"""An offset is learnt as this many times its share of the box's size."""
