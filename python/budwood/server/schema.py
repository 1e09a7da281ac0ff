"""The base of every request's pydantic model, and pydantic's errors as API errors that name a field."""

import difflib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Self, TypeAlias, TypeVar

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import CoreSchema, ErrorDetails, core_schema

from budwood.server.errors import ApiError, invalid, shown, too_many

T = TypeVar("T")

Array: TypeAlias = Annotated[list[T], Field(fail_fast=True)]  # or each bad item would make an error

_MAX_NAME_CHARACTERS = 80
_EXPECTED = {
    "string_type": "a string",
    "string_too_short": "a string that is not empty",
    "bool_type": "true or false",
    "int_type": "a whole number",
    "list_type": "an array",
    "dict_type": "an object",
    "model_type": "a JSON object",
}


class Schema(BaseModel):
    """A JSON object. A null counts as absent, as it does to OpenAI; an unknown field is refused.

    Validators raise `ApiError`, whose `param` is relative to the value that they check.
    """

    model_config = ConfigDict(strict=True, extra="allow", allow_inf_nan=False, defer_build=True)
    unknown_field_hint: ClassVar[str] = "leave it out"

    @classmethod
    def parse(cls, body: Any) -> Self:
        """Check parsed JSON, and raise its first fault as an `ApiError`."""
        try:
            return cls.model_validate(body)
        except ValidationError as error:
            raise _api_error(error.errors(include_url=False)[0]) from None

    @model_validator(mode="wrap")
    @classmethod
    def _check_names(cls, body: Any, validate: Callable[[Any], Self]) -> Self:
        if isinstance(body, dict):
            body = {name: value for name, value in body.items() if value is not None}
        checked = validate(body)
        for name in checked.model_extra or ():
            name = name[:_MAX_NAME_CHARACTERS]
            close = difflib.get_close_matches(name, cls.model_fields, n=1, cutoff=0.8)
            hint = f"did you mean {close[0]}?" if close else cls.unknown_field_hint
            raise ApiError(f"unknown field {name!r}; {hint}", name, "unknown_parameter")
        return checked


@dataclass(frozen=True)
class Range:
    """Bounds an int or a float. Whatever is wrong with a value, the error gives the whole range."""

    least: float
    most: float | None = None

    def __get_pydantic_core_schema__(self, source: type, handler: Callable[[type], Any]) -> CoreSchema:
        bounds = f"of at least {self.least}" if self.most is None else f"from {self.least} to {self.most}"
        context = {"expected": f"{'a whole number' if source is int else 'a number'} {bounds}"}
        bounded = handler(source) | {"ge": self.least} | ({} if self.most is None else {"le": self.most})
        if source is int:
            bounded = core_schema.no_info_before_validator_function(_whole, bounded)
        return core_schema.custom_error_schema(
            bounded, "range", custom_error_message="{expected}", custom_error_context=context
        )


def _whole(value: Any) -> Any:
    """JSON does not tell 6.0 from 6."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def unsupported(feature: str, *harmless: Any) -> AfterValidator:
    """Marks a field that is refused by name, unless its value is one of those that ask for nothing."""

    def check(value: Any, info: core_schema.ValidationInfo) -> Any:
        if value not in harmless:
            message = f"{info.field_name} cannot be honoured: Budwood has no {feature}; leave it out"
            raise ApiError(message, code="unsupported_parameter")
        return value

    return AfterValidator(check)


def missing(param: str) -> ApiError:
    """The error for a field that must be given."""
    return ApiError(f"{param} is required", param, "missing_required_parameter")


def _api_error(fault: ErrorDetails) -> ApiError:
    place, context, value = fault["loc"], fault.get("ctx", {}), fault["input"]
    if fault["type"].startswith(("string", "range")) and str(place[-1]).isdecimal():
        place = place[:-1]  # a list or map of plain values is one parameter
    path = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in place).lstrip(".")
    match fault["type"]:
        case "value_error":
            error = context["error"]
            param = ".".join(filter(None, (path, error.param)))
            return ApiError(f"{path}: {error}" if path and error.param else str(error), param, error.code)
        case "missing":
            return missing(path)
        case "too_long":
            return too_many(path, len(value), "items", context["max_length"])
        case "string_too_long":
            return too_many(path, len(value), "characters in one string", context["max_length"])
    if expected := _EXPECTED.get(fault["type"], context.get("expected")):
        return invalid(path, expected.replace("'", '"'), value)
    return ApiError(f"{path}: {fault['msg']}; got {shown(value)}", path, "invalid_value")
