"""A file for each `budwood lora` command. Its result prints as text, and has `to_dict` for JSON."""
