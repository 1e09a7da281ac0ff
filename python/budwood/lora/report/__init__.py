"""`inspect`: `analysis.py` measures an adapter into `findings.py`, which `text.py` and `html.py` show."""
