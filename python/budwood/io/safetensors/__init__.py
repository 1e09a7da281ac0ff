"""The safetensors format: its header, its writer, and the model metadata kept in it."""
