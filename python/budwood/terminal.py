"""Showing other people's text on a terminal or in a log, where it must stay text."""

import re
import unicodedata

# C0 and C1 controls, the marks that reorder or break a line, and surrogates, which cannot be encoded.
_UNSAFE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str, *, multiline: bool = False) -> str:
    """Spell out control characters as escapes. `multiline` lets line feeds and tabs through."""

    def escape(match: re.Match[str]) -> str:
        character = match.group()
        return character if multiline and character in "\n\t" else ascii(character)[1:-1]

    return _UNSAFE.sub(escape, text)


class WordWrapper:
    """Breaks a stream of text between words. A word is held back until it is whole, or fills a line."""

    def __init__(self, width: int) -> None:
        self._width = width
        self._column = 0
        self._held = ""  # the spaces before a word, and as much of it as has come

    def push(self, text: str) -> str:
        """What can be shown now that this has come."""
        shown = []
        for character in text:
            # Scripts with wide characters put no spaces between words.
            if (character.isspace() or display_width(character) > 1) and self._held.strip():
                shown.append(self.finish())
            if character == "\n":
                shown.append(character)
                self._held, self._column = "", 0
            else:
                self._held += character
            if len(self._held) >= self._width:
                shown.append(self.finish())
        return "".join(shown)

    def finish(self) -> str:
        """What was held back."""
        word, self._held = self._held, ""
        if self._column and self._column + display_width(word) > self._width:
            self._column = display_width(word.lstrip())
            return f"\n{word.lstrip()}"
        self._column += display_width(word)
        return word


def display_width(text: str) -> int:
    """The columns that a terminal gives the text: two for each wide character."""
    text = text.expandtabs()
    return len(text) + (0 if text.isascii() else sum(unicodedata.east_asian_width(c) in "WF" for c in text))
