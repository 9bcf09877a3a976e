"""A graph's `symbols`, torch's numbers on them, and their translation from a trace."""
