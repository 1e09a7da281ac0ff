"""llama.cpp's file format.

`reader` and `writer` know the container. `architectures`, `rope`, `vocabulary` and `pretokenizers` translate
between its metadata and transformers' files, in both directions. `model` shows a file's tensors under
transformers' names, and `folder` gives it the config and tokenizer files that every other model has.
"""
