"""Questions asked of a model, and of the rank: prediction, projection and cross-validation."""
