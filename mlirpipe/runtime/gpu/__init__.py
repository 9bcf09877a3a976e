"""Runs plans on a GPU, or in the emulator."""
