"""The operations that touch every nonzero, for each kind of hardware."""
