"""The coupled objective: losses, sums over cells, penalties and the preconditioner."""
