"""The arithmetic of weight changes, done on their factors."""
