"""The bounds on a tokenizer's memory, which is hundreds of times the size of the text that it is given."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from budwood.server import limits
from budwood.server.errors import too_many

T = TypeVar("T")

_LONG_TEXT_BYTES = 1 << 17
_long_text_thread = ThreadPoolExecutor(1)  # not a lock: malloc keeps what is freed for each thread apart


def utf8_size(text: str) -> int:
    """A text's bytes."""
    return len(text.encode(errors="surrogatepass"))


def checked_size(param: str, texts: Sequence[str]) -> int:
    """The texts' bytes. One that is over the limit is refused."""
    sizes = list(map(utf8_size, texts))
    if max(sizes) > limits.MAX_TEXT_BYTES:
        raise too_many(param, max(sizes), "bytes in one text", limits.MAX_TEXT_BYTES)
    return sum(sizes)


def in_turn(size: int, tokenize: Callable[[], T]) -> T:
    """Tokenize so many bytes. Long texts take turns."""
    return _long_text_thread.submit(tokenize).result() if size > _LONG_TEXT_BYTES else tokenize()
