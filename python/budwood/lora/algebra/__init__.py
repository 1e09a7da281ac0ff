"""What an adapter does to one layer (`module.py`), and the arithmetic of it, done on its factors."""
