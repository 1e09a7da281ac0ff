"""Conversations: normalising messages and tools, rendering them with a template, and reading the replies."""
