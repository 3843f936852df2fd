"""Draws with Matplotlib: panels, the kinds of chart, and maps."""
