"""Adapters' files. `reading.py` takes any convention into an `Adapter`, and `writing.py` out of one.

The other files each know one thing about a convention: its container, keys, config or patterns.
"""
