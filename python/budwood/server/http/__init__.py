"""Serving over HTTP: the application, its transport and its lifecycle."""
