"""From rows to the token batches of each step."""
