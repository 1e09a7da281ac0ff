"""Running another dialect's request as the chat request that it stands for."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from budwood.errors import BudwoodError
from budwood.server.errors import ApiError, as_api_error, invalid, shown
from budwood.server.schema import Schema, missing
from budwood.server.writer import Json


class SharedFields(Schema):
    """The fields that go into the chat request as they are, which then checks them. Most are extensions."""

    model: Any = None
    stream: Any = None
    temperature: Any = None
    top_p: Any = None
    top_k: Any = None
    min_p: Any = None
    repetition_penalty: Any = None
    presence_penalty: Any = None
    frequency_penalty: Any = None
    seed: Any = None
    service_tier: Any = None
    metadata: Any = None
    cache_control: Any = None
    prompt_cache_options: Any = None
    prompt_cache_retention: Any = None
    chat_template_kwargs: Any = None
    thinking_token_budget: Any = None

    def shared(self) -> Json:
        """Those fields, by name."""
        return {name: getattr(self, name) for name in SharedFields.model_fields}


@contextmanager
def under_names(names: Mapping[str, str]) -> Iterator[None]:
    """Errors in the block name a field as the client's dialect does. `names` maps chat's to those."""
    try:
        yield
    except BudwoodError as cause:
        error = as_api_error(cause)
        field = re.split(r"[.\[]", error.param or "")[0]
        if not error.param or field not in names:
            raise
        message = str(error).replace(error.param, names[field], 1)
        raise ApiError(message, names[field], error.code, error.status) from None


def objects(value: Any, path: str) -> Iterator[tuple[str, Json]]:
    """The items of an array of objects, each with its path."""
    if not isinstance(value, list):
        raise invalid(path, "a string or an array", value)
    for index, item in enumerate(value):
        if not isinstance(item, dict):
            raise invalid(f"{path}[{index}]", "an object", item)
        yield f"{path}[{index}]", item


def string(item: Json, path: str, key: str) -> str:
    """A field that must hold a string."""
    if not isinstance(value := item.get(key), str):
        raise missing(f"{path}.{key}") if value is None else invalid(f"{path}.{key}", "a string", value)
    return value


def unreadable(path: str, kind: Any) -> ApiError:
    """The error for an item or a block of a kind that a text model cannot take."""
    message = (
        f"{path}.type is {shown(kind)}; the model reads only text, reasoning, function calls and results"
    )
    return ApiError(message, f"{path}.type", "unsupported_value")
