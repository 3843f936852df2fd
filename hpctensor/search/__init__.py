"""The search for a good minimum: its strategy, its starts, and the driver of their descents."""
