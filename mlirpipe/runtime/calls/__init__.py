"""Calls from Python: a `program_set` finds an `entry`, which gets tensors from an `adapter`."""
