"""The optimisation problem that a configuration and its data pose. It knows no search."""
