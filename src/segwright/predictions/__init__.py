"""The parts of `predict`: which cases, where their results go, and the work on them."""
