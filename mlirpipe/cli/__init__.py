"""The mlirpipe and mlirpipe-opt commands."""
