"""The target-independent passes, one to a file, and flop counts."""
