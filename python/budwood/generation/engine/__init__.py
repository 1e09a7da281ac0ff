"""One step of generation: requests, the scheduler, the model runner and its KV cache, the executor."""
