"""The saved model and the one predictor."""
