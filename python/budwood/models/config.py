"""Reading config.json and generation_config.json, as transformers 4 and 5 write them."""

from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, NoReturn

from budwood.checks import whole_number
from budwood.errors import FormatError, InvalidArgumentError, UnsupportedError
from budwood.io.atomic import write_json
from budwood.io.companions import GENERATION_FILE
from budwood.io.paths import excerpt
from budwood.io.text import read_json_object

# The field in which a text model's config names the multimodal model whose module paths it has.
WRAPPER = "wrapper_model_type"

_MAX_COUNT = 2**31 - 1

# Older checkpoints keep these in config.json.
_GENERATION_KEYS = (
    *("do_sample", "temperature", "top_k", "top_p", "repetition_penalty", "eos_token_id"),
    *("suppress_tokens", "begin_suppress_tokens", "bad_words_ids", "no_repeat_ngram_size"),
)


class Config(Mapping[str, Any]):
    """The fields of a config.json, with getters that check them. A null field counts as an absent one."""

    def __init__(self, fields: Mapping[str, Any], source: str) -> None:
        self._fields = dict(fields)
        self.source = source

    def __getitem__(self, name: str) -> Any:
        return self._fields[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._fields)

    def __len__(self) -> int:
        return len(self._fields)

    def __repr__(self) -> str:
        return f"Config({self._fields!r})"

    def __or__(self, fields: Mapping[str, Any]) -> "Config":
        return Config({**self, **fields}, self.source)

    @staticmethod
    def defaults(**fields: Any) -> "Config":
        """What transformers assumes for an architecture where config.json is silent."""
        return Config(fields, "the defaults")

    def has(self, name: str) -> bool:
        """Whether the field is there and not null."""
        return self.get(name) is not None

    def count(self, name: str, default: int | None = None, *, least: int = 1, most: int = _MAX_COUNT) -> int:
        """A whole number. Without a default, the field is required."""
        value = self._value(name, default)
        if isinstance(value, float) and value.is_integer():  # JSON does not tell 48.0 from 48
            value = int(value)
        try:
            return whole_number(name, value, least, most)
        except InvalidArgumentError as error:
            raise FormatError(f"{self.source}: {error}") from None

    def number(self, name: str, default: float | None = None) -> float:
        """A positive number. Without a default, the field is required."""
        value = self._value(name, default)
        if type(value) not in (int, float) or not 0 < value < 1e38:
            self.reject(name, "a positive number")
        return float(value)

    def optional_number(self, name: str) -> float | None:
        """A positive number, or None if the field is absent."""
        return self.number(name) if self.has(name) else None

    def flag(self, name: str, default: bool = False) -> bool:
        """True or false."""
        value = self._value(name, default)
        if value not in (True, False):
            self.reject(name, "true or false")
        return bool(value)

    def choice(self, name: str, options: Mapping[str, Any], default: str | None = None) -> Any:
        """The option that the field names."""
        value = self._value(name, default)
        if not isinstance(value, str) or value not in options:
            raise UnsupportedError(
                f"{self.source}: {name} {excerpt(value)} is not supported; Budwood has {', '.join(options)}"
            )
        return options[value]

    def indices(self, name: str, default: Collection[int]) -> Collection[int]:
        """A list of whole numbers."""
        if not self.has(name):
            return default
        if not isinstance(self[name], list) or any(type(index) is not int for index in self[name]):
            self.reject(name, "a list of whole numbers")
        return list(self[name])

    def section(self, name: str) -> "Config":
        """A nested object, which is empty if the field is absent."""
        value = self._value(name, {})
        if not isinstance(value, dict):
            self.reject(name, "an object")
        return Config(value, f"{self.source}, in {name}")

    def refuse(self, *names: str) -> None:
        """Refuse settings that would change the model's results if they were ignored."""
        for name in names:
            if self.get(name):
                raise UnsupportedError(f"{self.source}: {name} = {excerpt(self[name])} is not supported")

    def require(self, **values: object) -> None:
        """Refuse any of these settings that is given another value."""
        for name, value in values.items():
            if self.has(name) and self[name] != value:
                raise UnsupportedError(f"{self.source}: {name} = {excerpt(self[name])} is not supported")

    def reject(self, name: str, expected: str) -> NoReturn:
        """Report that a field is not what it must be."""
        raise FormatError(f"{self.source}: {name} must be {expected}, not {excerpt(self.get(name))}")

    def _value(self, name: str, default: Any) -> Any:
        if self.has(name):
            return self[name]
        if default is None:
            raise FormatError(f"{self.source} does not give {name}")
        return default


def read_config(path: Path, *, optional: bool = False) -> Config:
    """A file that holds one JSON object. An optional one that is absent reads as empty."""
    return Config({} if optional and not path.exists() else read_json_object(path), str(path))


def generation_defaults(folder: Path) -> dict[str, Any]:
    """The sampling settings that a model's authors chose, under transformers' names, without null ones."""
    path = Path(folder, GENERATION_FILE)
    if path.exists():
        return {name: value for name, value in read_config(path).items() if value is not None}
    config = read_config(Path(folder, "config.json"), optional=True)
    return {name: config[name] for name in _GENERATION_KEYS if config.has(name)}


def save_end_tokens(source: Path, folder: Path, tokens: Collection[int]) -> None:
    """Write `source`'s generation config with these end tokens too, unless it has them already."""
    config, generation = read_config(source / "config.json"), source / GENERATION_FILE
    own = (read_config(generation) if generation.exists() else config).get("eos_token_id")
    known = own if isinstance(own, list) else [] if own is None else [own]
    if added := sorted(set(tokens) - set(known)):
        special = {key: config[key] for key in ("bos_token_id", "pad_token_id") if config.has(key)}
        write_json(
            folder / GENERATION_FILE, special | generation_defaults(source) | {"eos_token_id": known + added}
        )


def read_end_tokens(folder: Path) -> list[int]:
    """The end tokens of config.json, then those of generation_config.json."""
    tokens = []
    for name in ("config.json", GENERATION_FILE):
        config = read_config(folder / name, optional=True)
        if not config.has("eos_token_id"):
            config = config.section("text_config")
        if config.has("eos_token_id"):
            value = config["eos_token_id"]
            listed = value if isinstance(value, list) else [value]
            if any(type(token) is not int for token in listed):
                config.reject("eos_token_id", "a token id or a list of them")
            tokens += [token for token in listed if token >= 0]  # some authors write -1 for none
    return tokens
