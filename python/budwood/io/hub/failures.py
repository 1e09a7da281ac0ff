"""What to tell a user whose download fails."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from budwood.errors import BudwoodError, DownloadError, NotFoundError, WriteError

if TYPE_CHECKING:
    from huggingface_hub.errors import HfHubHTTPError


@contextmanager
def online(name: str, revision: str, noun: str, cache: Path) -> Iterator[None]:
    """Refuse to connect where that is forbidden, and explain whatever goes wrong in the block."""
    offline = os.environ.get("HF_HUB_OFFLINE") or os.environ.get("TRANSFORMERS_OFFLINE") or ""
    if offline.upper() in ("1", "ON", "YES", "TRUE"):
        variable = "HF_HUB_OFFLINE" if os.environ.get("HF_HUB_OFFLINE") else "TRANSFORMERS_OFFLINE"
        raise DownloadError(
            f"{name} is not a folder, its revision {revision} is not fully cached, and {variable} forbids "
            "downloading; unset that variable"
        )
    try:
        yield
    except BudwoodError:
        raise
    except Exception as error:  # the HTTP client's errors differ between versions, and share no other base
        raise _explain(error, name, revision, noun, cache) from error


def _explain(error: Exception, name: str, revision: str, noun: str, cache: Path) -> BudwoodError:
    from huggingface_hub import constants, errors

    log_in = "log in with `hf auth login` or set HF_TOKEN"
    if isinstance(error, errors.LocalEntryNotFoundError) and isinstance(error.__cause__, Exception):
        error = error.__cause__  # the library's wrapper for any request that failed
    if isinstance(error, errors.GatedRepoError):
        return DownloadError(f"{name} is gated: ask for access at {constants.ENDPOINT}/{name}, then {log_in}")
    if isinstance(error, errors.RevisionNotFoundError):
        return NotFoundError(f"{name} has no branch, tag or commit {revision!r}")
    if isinstance(error, errors.HfHubHTTPError):
        status = error.response.status_code
        reason = _reason(error)
        bad_token = "Invalid credentials" in reason
        # The hub answers 401 for an absent repository, so as not to reveal which private ones exist.
        if status in (401, 404) and not bad_token:
            at = "" if revision == "main" else f" at revision {revision!r}"
            return NotFoundError(
                f"{name} is neither a folder nor a hub {noun}{at}; check the spelling, "
                f"or if it is private, {log_in}"
            )
        hint = "try again later" if status == 429 or status >= 500 else f"check the name, and {log_in}"
        if status == 401:
            hint = f"the token is wrong or has expired; {log_in}"
        answer = f"HTTP {status} ({reason})" if reason else f"HTTP {status}"
        return DownloadError(f"{name} is not a folder, and the hub answered {answer} for it; {hint}")
    if isinstance(error, OSError) and error.errno and not isinstance(error, ConnectionError | TimeoutError):
        return WriteError(
            f"cannot store {name} in {cache}: {error.strerror}; set HF_HOME to use another folder"
        )
    cause = str(error).partition("\n")[0][:150] or type(error).__name__
    return DownloadError(
        f"{name} is not a folder, and could not be downloaded from {constants.ENDPOINT} ({cause}); check the "
        "connection and try again, which keeps the files already fetched"
    )


def _reason(error: "HfHubHTTPError") -> str:
    """What the server said of its refusal, in a header or in a body that is no web page."""
    reason = error.response.headers.get("X-Error-Message") or error.server_message or ""
    return "" if reason.lstrip().startswith("<") else " ".join(reason.split())[:300]
