"""The analysis of an adapter, and its forms for the terminal, HTML and JSON."""
