"""Where the slices of a stream come from: files that arrive, tensors that exist already, or Python objects."""
