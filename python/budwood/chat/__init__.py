"""Conversations: normalising messages, rendering them with a template, and finding the replies in them."""
