"""Past responses, kept in memory for the requests that continue them."""

import json
import threading
from collections import OrderedDict
from typing import Any

from budwood.server import limits


class ResponseStore:
    """JSON values by id. Past either limit, the least recently used go. Any thread may use it."""

    def __init__(self) -> None:
        self._entries: OrderedDict[str, str] = OrderedDict()  # as ASCII, so that a length is a size
        self._bytes = 0
        self._lock = threading.Lock()

    def add(self, key: str, value: Any) -> None:
        """Keep a value under a new key, unless it alone is beyond the limit."""
        if len(text := json.dumps(value)) > limits.MAX_STORED_BYTES:
            return
        with self._lock:
            self._entries[key] = text
            self._bytes += len(text)
            while len(self._entries) > limits.MAX_STORED_RESPONSES or self._bytes > limits.MAX_STORED_BYTES:
                self._bytes -= len(self._entries.popitem(last=False)[1])

    def get(self, key: str) -> Any:
        """A copy of the value; None if there is none."""
        with self._lock:
            if key not in self._entries:
                return None
            self._entries.move_to_end(key)
            text = self._entries[key]
        return json.loads(text)

    def remove(self, key: str) -> None:
        """Forget a value."""
        with self._lock:
            self._bytes -= len(self._entries.pop(key, ""))
