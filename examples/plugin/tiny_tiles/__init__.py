"""Importing the package registers its passes."""

from . import rewrites, schedules

__all__ = ["rewrites", "schedules"]
__version__ = "1.0"  # With a version, what it compiles is cached.
