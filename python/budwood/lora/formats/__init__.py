"""Adapter files: each convention's keys, config and container, read and written."""
