"""Rewrites of a captured graph. `preparing` runs them in their order."""
