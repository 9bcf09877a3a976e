"""Pipelines, schedules and the passes that every target shares."""
