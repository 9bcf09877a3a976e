"""The GPU target: schedules, and lowering to NVVM and PTX."""
