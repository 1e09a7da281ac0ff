"""The `budwood lora` operations, one in each module."""
