"""A model as a person reads it: one HTML page, a picture, a PDF, or a figure in a notebook."""
