"""Computes a tile of a linalg op in vector registers, on buffers."""
