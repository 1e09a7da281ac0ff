"""What an adapter is applied to: module names, model families and base checkpoints."""
