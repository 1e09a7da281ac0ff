"""From logits to tokens: penalties, constraints and the sampler."""
