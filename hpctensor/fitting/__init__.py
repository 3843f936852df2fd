"""From a configuration to a problem, through starts and solvers, to a model."""
