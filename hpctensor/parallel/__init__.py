"""Who holds which nonzeros and rows, and how rows travel between processes."""
