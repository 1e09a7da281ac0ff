"""What an operator chooses about a server. This module imports no web library."""

from dataclasses import dataclass

from budwood.errors import InvalidArgumentError, import_extra


@dataclass(frozen=True)
class HttpSettings:
    """The arguments of `serve` that concern HTTP. Making one refuses what would stop the server later."""

    api_key: str | None = None
    log_requests: bool = False

    def __post_init__(self) -> None:
        for module in ("fastapi", "uvicorn", "prometheus_client", "llguidance"):
            import_extra(module, "serve")
        if self.api_key is not None and not (self.api_key and all("!" <= c <= "~" for c in self.api_key)):
            raise InvalidArgumentError("the API key must be one or more ASCII characters, with no spaces")
