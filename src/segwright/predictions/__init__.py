"""The parts of the command `predict`: which cases it takes, where their results go, and what they may replace."""
