"""Batch jobs: a table in, JSON Lines out. Nothing here needs a web library."""
