"""The parts of the command `predict`: which cases it predicts, where their results go, and what they may replace."""
