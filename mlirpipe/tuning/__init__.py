"""Searches the knobs of each kernel's schedule and stores the best."""
