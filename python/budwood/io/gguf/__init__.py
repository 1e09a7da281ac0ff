"""llama.cpp's file format: the container, and the names that it gives a model's tensors."""
