"""A CPU's features, vectors, caches and dot instructions."""
