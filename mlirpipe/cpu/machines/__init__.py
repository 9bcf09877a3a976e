"""A CPU's features, caches and dot instructions."""
