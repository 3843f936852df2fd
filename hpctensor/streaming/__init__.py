"""Keeps a model current as slices arrive."""
