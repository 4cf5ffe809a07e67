"""Predict with a trained model. `Model.predict_case` takes one case from its files to its prediction."""
