"""Looking at a sequence's loss."""

import itertools


def replies(sequence):
    """Each run of targets: the tokens before it, and its own."""
    for _, run in itertools.groupby(enumerate(sequence.targets), key=lambda item: item[1] - item[0]):
        places = [place for _, place in run]
        yield sequence.tokens[: places[0]], sequence.tokens[places[0] : places[-1] + 1]


def spell(tokenizer, tokens):
    return b"".join(map(tokenizer.token_bytes, tokens)).decode()
