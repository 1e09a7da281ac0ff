"""Reward functions, in a file that `--reward` can name."""


def even_share(completion_ids, **_):
    """A reward that a random model can earn: the share of a sample's tokens that have an even id."""
    return [sum(token % 2 == 0 for token in ids) / len(ids) for ids in completion_ids]
