"""Held-out data: how they are set aside, how a model is scored on them, and the hyperparameters that they choose."""
