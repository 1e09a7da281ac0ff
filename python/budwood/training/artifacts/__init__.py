"""What a run writes: its checkpoint, metrics, plot and result."""
