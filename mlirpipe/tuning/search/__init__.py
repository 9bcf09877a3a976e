"""Decides which kernel gets the next trial, and which candidate."""
