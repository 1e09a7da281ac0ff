"""Reading a text that is still being written.

A reader is a generator that yields whenever the text so far cannot decide its next move. So it makes the same
moves wherever the text is cut, and a stream costs no more than the whole.
"""

import functools
import io
import re
from collections.abc import Callable, Generator
from typing import TypeAlias, TypeVar

T = TypeVar("T")

Reading: TypeAlias = Generator[None, None, T]

_SPACE = re.compile(r"\s*")


class CutOffError(Exception):
    """The text ended inside a call."""


class MalformedError(Exception):
    """The text is no call, or leaves a doubt about which call it is."""


class Scanner:
    """A place in a growing text.

    Growing a string copies it. So only the part from about that place on is held as one, and the whole lies
    in a buffer, for a reader that goes back.

    Attributes:
        length: Of the text so far.
        ended: Whether the text is complete.
    """

    def __init__(self) -> None:
        self.length = 0
        self.ended = False
        self._whole = io.StringIO()
        self._tail = ""
        self._offset = 0  # of the tail in the whole
        self._index = 0  # of the place in the tail

    @property
    def at(self) -> int:
        """The place, from the start of the text."""
        return self._offset + self._index

    @at.setter
    def at(self, place: int) -> None:
        if place < self._offset:
            self._whole.seek(place)
            self._tail, self._offset = self._whole.read(), place
        self._index = place - self._offset

    def extend(self, text: str, last: bool) -> None:
        """Add the next piece of the text."""
        self._whole.seek(self.length)
        self.length += self._whole.write(text)
        self._tail, self._offset, self._index = self._tail[self._index :] + text, self.at, 0
        self.ended = last

    def since(self, start: int) -> str:
        """The text from an earlier place to this one."""
        self._whole.seek(start)
        return self._whole.read(self.at - start)

    def peek(self) -> Reading[str]:
        """The next character, which stays unread; "" at the end."""
        while self.at == self.length and not self.ended:
            yield
        return self._tail[self._index : self._index + 1]

    def sees(self, *marks: str) -> Reading[str]:
        """The first of `marks` that comes next, which stays unread; "" if none does."""
        for mark in marks:
            while not self.ended and self._begins(mark):
                yield
            if self._tail.startswith(mark, self._index):
                return mark
        return ""

    def accept(self, *marks: str) -> Reading[str]:
        """As `sees`, and move past the mark."""
        mark = yield from self.sees(*marks)
        self._index += len(mark)
        return mark

    def expect(self, *marks: str) -> Reading[str]:
        """Move past white space and one of `marks`, which must come."""
        yield from self.space()
        if mark := (yield from self.accept(*marks)):
            return mark
        raise CutOffError if any(map(self._begins, marks)) else MalformedError

    def close(self, mark: str) -> Reading[None]:
        """Move past the mark after a complete call. It may be missing, or cut short by the end."""
        start = self.at
        yield from self.space()
        if not (yield from self.accept(mark)):
            self.at = self.length if self._begins(mark) else start

    def run(self, characters: re.Pattern[str]) -> Reading[str]:
        """Move past the longest run of a pattern such as `[a-z]*`, and return it."""
        start = self.at
        while True:
            match = characters.match(self._tail, self._index)
            assert match
            self._index = match.end()
            if self.at < self.length or self.ended:
                return self.since(start)
            yield

    def word(self, characters: re.Pattern[str]) -> Reading[str]:
        """A run that is not empty, and that something follows."""
        word = yield from self.run(characters)
        if self.at == self.length:
            raise CutOffError
        if not word:
            raise MalformedError
        return word

    def space(self) -> Reading[str]:
        """Move past any white space."""
        return self.run(_SPACE)

    def until(self, marks: tuple[str, ...], take: Callable[[str], object]) -> Reading[str]:
        """Move past the first of `marks` and return it, or "" at the end. `take` gets the text on the way."""
        whole, partial = _patterns(marks)
        while True:
            found = whole.search(self._tail, self._index)
            held = found or (None if self.ended else partial.search(self._tail, self._index))
            end = held.start() if held else len(self._tail)
            take(self._tail[self._index : end])
            if found:
                self._index = found.end()
                return found[0]
            self._index = end
            if self.ended:
                return ""
            yield

    def _begins(self, mark: str) -> bool:
        """Whether the rest of the text is the start of `mark`, and not all of it."""
        return self.length - self.at < len(mark) and mark.startswith(self._tail[self._index :])


def read_whole(reading: Reading[T]) -> T:
    """The result of a reader whose text has ended."""
    try:
        next(reading)
    except StopIteration as stop:
        return stop.value  # type: ignore[no-any-return]
    raise AssertionError("a reader waited after the end")


@functools.lru_cache(64)
def _patterns(marks: tuple[str, ...]) -> tuple[re.Pattern[str], re.Pattern[str]]:
    """For any of the marks, and for the start of one at the end of a text."""
    starts = [re.escape(mark[:size]) + r"\Z" for mark in marks for size in range(1, len(mark))]
    return re.compile("|".join(map(re.escape, marks)) or "(?!)"), re.compile("|".join(starts) or "(?!)")
