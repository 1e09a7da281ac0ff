"""vLLM's routes for loading and unloading adapters while the server runs."""

import os
import threading
from collections.abc import Collection
from pathlib import Path

from pydantic import Field

from budwood.server import limits
from budwood.server.errors import ApiError, shown
from budwood.server.model import ServedModel
from budwood.server.openai.info import language_card
from budwood.server.schema import Schema
from budwood.server.writer import Json

_MAX_ENTRIES = 10_000  # in an adapter's folder and below it


class _UnloadRequest(Schema):
    lora_name: str = Field(min_length=1, max_length=256)
    lora_int_id: int | None = None


class _LoadRequest(_UnloadRequest):
    lora_path: str = Field(min_length=1, max_length=4096)
    load_inplace: bool = False


class AdapterRoutes:
    """Loads adapters from inside one folder. Without a folder, both routes are off."""

    def __init__(self, root: Path | None, encoder_names: Collection[str]) -> None:
        self._encoder_names = encoder_names
        self._root = root and root.resolve()
        self._lock = threading.Lock()  # one change at a time, so that a name is still free once it is read

    def load(self, model: ServedModel, body: object) -> Json:
        """POST /v1/load_lora_adapter. A failure leaves any adapter of that name in place."""
        root = self._require_root()
        request = _LoadRequest.parse(body)
        name, folder = request.lora_name, _confined(root, request.lora_path)
        with self._lock:
            if name == model.name or name in self._encoder_names:
                raise ApiError(f"{shown(name)} is a model's own name", "lora_name", "invalid_value")
            if name in model.names and not request.load_inplace:
                message = f"the adapter {shown(name)} is loaded already; set load_inplace to replace it"
                raise ApiError(message, "lora_name", "invalid_value")
            if name not in model.names and len(model.llm.adapters) >= limits.MAX_LOADED_ADAPTERS:
                message = f"the limit of {limits.MAX_LOADED_ADAPTERS} adapters is reached; unload one"
                raise ApiError(message, "lora_name", "limit_exceeded")
            try:
                model.llm.load_adapter(name, folder)
            except (OSError, ValueError) as error:
                raise ApiError(str(error), "lora_path", "invalid_value") from None
            return language_card(model, name)

    def unload(self, model: ServedModel, body: object) -> Json:
        """POST /v1/unload_lora_adapter."""
        self._require_root()
        name = _UnloadRequest.parse(body).lora_name
        with self._lock:
            if model.target(name, "lora_name").adapter is None:
                raise ApiError(f"{shown(name)} is the model itself", "lora_name", "invalid_value")
            model.llm.unload_adapter(name)
        return {"id": name, "object": "model", "deleted": True}

    def _require_root(self) -> Path:
        if self._root is None:
            message = "adapters cannot change while this server runs; start it with --adapter-dir FOLDER"
            raise ApiError(message, code="adapters_disabled", status=403)
        return self._root


def _confined(root: Path, given: str) -> Path:
    """The folder that a client names, if it and all that it holds lie inside `root`.

    The answer for a path outside is the same whether or not it exists.
    """
    outside = ApiError(
        f"{shown(given)} leads outside the folder of adapters, by its path or by a link",
        "lora_path",
        "invalid_value",
    )
    try:
        folder = Path(os.path.realpath(root / given))
        if not folder.is_relative_to(root):
            raise outside
        if not folder.is_dir():
            raise ApiError(
                f"there is no adapter's folder {shown(given)}", "lora_path", "adapter_not_found", 404
            )
        pending, seen = [folder], {folder}
        while pending:
            for entry in pending.pop().iterdir():
                if not (real := Path(os.path.realpath(entry))).is_relative_to(root):
                    raise outside
                if not (real.is_dir() or real.is_file()) or len(seen) > _MAX_ENTRIES:
                    raise OSError(0, "it holds a broken link, a special file, or too many files")
                pending += [real] * (real.is_dir() and real not in seen)
                seen.add(real)
    except ApiError:
        raise
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or "it is no valid path"
        raise ApiError(f"{shown(given)} cannot be read: {reason}", "lora_path", "invalid_value") from None
    return folder
