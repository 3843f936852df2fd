"""What to expect of a slice, given the others, and how surprising it is. It works on short series, on the host."""
