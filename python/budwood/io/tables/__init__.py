"""Rows from JSON Lines, JSON, CSV and plain text."""
