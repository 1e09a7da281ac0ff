"""From a file's rows to batches: columns, examples, tokens, the rows of each step, and each rank's shard."""
