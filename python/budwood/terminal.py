"""Showing other people's text on a terminal or in a log, where it must stay text."""

import re

# C0 and C1 controls, the marks that reorder or break a line, and surrogates, which cannot be encoded.
_UNSAFE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str, *, multiline: bool = False) -> str:
    """Spell out control characters as escapes. `multiline` lets line feeds and tabs through."""

    def escape(match: re.Match[str]) -> str:
        character = match.group()
        return character if multiline and character in "\n\t" else ascii(character)[1:-1]

    return _UNSAFE.sub(escape, text)
