"""What an operator chooses about a server. This module imports no web library."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from budwood.errors import InvalidArgumentError, NotFoundError, import_extra

_ORIGIN = re.compile(r"\*|[a-z][a-z0-9+.-]*://[^/\s*?#]+")


@dataclass(frozen=True)
class HttpSettings:
    """The arguments of `serve` that concern HTTP. Making one refuses what would stop the server later."""

    api_key: str | None = None
    log_requests: bool = False
    adapter_dir: Path | None = None
    cors_origins: Sequence[str] = ()

    def __post_init__(self) -> None:
        for module in ("starlette", "uvicorn", "prometheus_client", "llguidance"):
            import_extra(module, "serve")
        if self.api_key is not None and not (self.api_key and all("!" <= c <= "~" for c in self.api_key)):
            raise InvalidArgumentError("the API key must be one or more ASCII characters, with no spaces")
        if self.adapter_dir is not None and not self.adapter_dir.is_dir():
            raise NotFoundError(f"there is no folder {self.adapter_dir} to load adapters from")
        for origin in self.cors_origins:
            if not isinstance(origin, str) or not _ORIGIN.fullmatch(origin):
                raise InvalidArgumentError(
                    f"an origin for CORS is * or such as http://localhost:5173, with no path; not {origin!r}"
                )
