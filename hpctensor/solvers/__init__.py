"""Solvers. Each turns one state into the next; none knows where its arrays live."""
