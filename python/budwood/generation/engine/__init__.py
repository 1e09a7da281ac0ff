"""The scheduler, its requests, the prefix cache and the model runner."""
