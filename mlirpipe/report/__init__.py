"""Profiles and the pages and traces made from them."""
