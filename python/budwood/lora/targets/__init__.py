"""Where modules land: a base model's layers, their other names, and which family an adapter is for."""
