"""The CPU target: schedules, lowering and object code."""
