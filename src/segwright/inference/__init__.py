"""Predict with a trained model. `Model.predict_case` is the way from a file to its result."""
