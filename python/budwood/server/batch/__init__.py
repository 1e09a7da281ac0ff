"""Batch jobs: JSON Lines in and out. Nothing here needs a web library."""
