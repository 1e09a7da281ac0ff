"""A model's reply, taken apart into reasoning, content and tool calls.

`parser` reads a reply piece by piece, with `scanner` and `values`. Each file in `formats/` knows how one
family of models writes a call: it reads one, writes one, and gives the grammar that holds a model to it.
"""
