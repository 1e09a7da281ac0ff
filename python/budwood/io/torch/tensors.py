"""Finding the tensors in an unpickled PyTorch checkpoint, and checking each against its storage."""

from collections.abc import Iterable
from typing import Any, Literal, NamedTuple

from budwood.errors import FormatError, UnsupportedError
from budwood.io.dtypes import BY_NAME, ELEMENTS
from budwood.io.layout import MAX_ELEMENTS, Layout, TensorEntry, count_elements
from budwood.io.paths import excerpt
from budwood.io.torch.pickles import MAX_KEY_CHARACTERS, MAX_STEPS, Call, Global, Persistent

# A pickle can refer to one value many times over, so what it expands to needs limits of its own.
MAX_DEPTH = 100
MAX_TENSORS = 100_000
MAX_NAME_CHARACTERS = 32_000_000  # of all names and metadata together
MAX_EXPANSION = 64  # the tensors' bytes over the file's, which shared and zero-stride views raise
EXPANSION_ALLOWANCE = 64 << 20

_WRAPPERS = ("state_dict", "model_state_dict", "model")
_STORAGES = {
    "torch.DoubleStorage": "F64",
    "torch.FloatStorage": "F32",
    "torch.HalfStorage": "F16",
    "torch.BFloat16Storage": "BF16",
    "torch.LongStorage": "I64",
    "torch.IntStorage": "I32",
    "torch.ShortStorage": "I16",
    "torch.CharStorage": "I8",
    "torch.ByteStorage": "U8",
    "torch.BoolStorage": "BOOL",
    "torch.ComplexFloatStorage": "C64",
    "torch.storage.UntypedStorage": "U8",
}
_DTYPES = {f"torch.{name}": dtype for name, dtype in BY_NAME.items() if ELEMENTS[dtype].bits >= 8}
_REBUILD = "torch._utils._rebuild_"
_TENSORS = (f"{_REBUILD}tensor", f"{_REBUILD}tensor_v2", f"{_REBUILD}tensor_v3")
_PARAMETERS = (f"{_REBUILD}parameter", f"{_REBUILD}parameter_with_state", "torch.nn.parameter.Parameter")
_SUBCLASSES = ("torch._tensor._rebuild_from_type", "torch._tensor._rebuild_from_type_v2")
_UNDERSTOOD = {*_STORAGES, *_DTYPES, *_TENSORS, *_PARAMETERS, *_SUBCLASSES, "collections.OrderedDict"}


class Extent(NamedTuple):
    """A range of the file's bytes."""

    offset: int
    nbytes: int


class Storage(NamedTuple):
    """What a pickle says of a storage."""

    key: str
    dtype: str
    elements: int


def parse_storage(reference: Any) -> Storage:
    """Read the persistent id ("storage", type, key, device, elements), whose device does not matter."""
    match reference:
        case Persistent(id=("storage", Global(name=kind), str(key), _, int(elements), *view)) if (
            len(view) < 2 and len(key) < 256
        ):
            dtype = _STORAGES.get(kind.replace("torch.cuda.", "torch."))
            if dtype is None:
                raise UnsupportedError(
                    f"it holds a {excerpt(kind)}, an unsupported dtype; cast it in PyTorch"
                )
            if any(part is not None for part in view):
                raise UnsupportedError("it holds a storage view from PyTorch 0.3; save it again with PyTorch")
            if 0 <= elements <= MAX_ELEMENTS:
                return Storage(key, dtype, elements)
    raise FormatError("its pickle refers to a storage in a way that torch.save does not")


def find_tensors(
    format: Literal["pytorch-zip", "pytorch-legacy"],
    root: Any,
    globals: set[str],
    extents: dict[str, Extent],
    size: int,
    *,
    unwrap: bool,
) -> Layout:
    """The layout of a file of `size` bytes, given its pickle's value and its storages' extents by key."""
    found = _Flattener()
    found.visit(root, "", keyed=True)
    prefix = _weights_prefix(root, found.tensors) if unwrap else ""
    entries, offsets, strides = {}, {}, {}
    for path, call in found.tensors.items():
        if path.startswith(prefix):
            name = path.removeprefix(prefix)
            entries[name], offsets[name], strides[name] = _parse_tensor(name, call, extents)
    total = sum(entry.nbytes for entry in entries.values())
    if total > EXPANSION_ALLOWANCE + MAX_EXPANSION * size:
        raise FormatError(
            f"its tensors claim {total:,} bytes, over {MAX_EXPANSION} times what the file holds"
        )
    return Layout(
        format,
        found.metadata,
        entries,
        offsets,
        strides,
        ignored_globals=tuple(sorted(globals - _UNDERSTOOD)),
        left_out=tuple(path for path in found.tensors if not path.startswith(prefix)),
    )


class _Flattener:
    """Gives dotted names to the tensors, and to the numbers and strings that are in no list."""

    def __init__(self) -> None:
        self.tensors: dict[str, Call] = {}
        self.metadata: dict[str, str] = {}
        self._ancestors: set[int] = set()
        self._visits = 0
        self._characters = 0

    def visit(self, value: Any, path: str, *, keyed: bool) -> None:
        self._spend(1, len(path))
        if isinstance(value, str | int | float):
            if keyed and path:
                self.metadata[path] = text = str(value)
                self._spend(0, len(text))
        elif isinstance(value, Call) and (tensor := _as_tensor(value)):
            name = path or "tensor"
            if name in self.tensors:
                raise FormatError(f"two of its tensors would both be named {excerpt(name)}")
            if len(self.tensors) == MAX_TENSORS:
                raise FormatError(f"it holds more than {MAX_TENSORS:,} tensors")
            self.tensors[name] = tensor
        elif isinstance(value, dict | list | tuple | Call) and id(value) not in self._ancestors:
            if len(self._ancestors) == MAX_DEPTH:
                raise FormatError(f"its pickle nests deeper than {MAX_DEPTH} levels")
            self._ancestors.add(id(value))
            for key, child, named in self._children(value):
                self.visit(child, f"{path}.{key}" if path else key, keyed=keyed and named)
            self._ancestors.remove(id(value))

    def _children(self, value: Any) -> Iterable[tuple[str, Any, bool]]:
        if isinstance(value, dict):
            return ((key, child, True) for key, child in value.items())
        if not isinstance(value, Call):
            return ((str(index), child, False) for index, child in enumerate(value))
        state = value.state if isinstance(value.state, dict) else {}
        if "_parameters" in state and "_modules" in state:
            return self._module_children(state)
        parts = (value.fields, state, value.items or value.arguments)
        return (child for part in parts for child in self._children(part))

    def _module_children(self, state: dict[str, Any]) -> Iterable[tuple[str, Any, bool]]:
        """What `state_dict` would list for a whole pickled `nn.Module`."""
        match state.get("_non_persistent_buffers_set"):
            case list(names) | Call(arguments=(list(names),)):
                self._spend(len(names), 0)
                transient = {
                    name for name in names if isinstance(name, str) and len(name) <= MAX_KEY_CHARACTERS
                }
            case _:
                transient = set()
        for group in map(state.get, ("_parameters", "_buffers", "_modules")):
            if isinstance(group, dict):
                self._spend(len(group), 0)
                yield from ((key, child, False) for key, child in group.items() if key not in transient)

    def _spend(self, visits: int, characters: int) -> None:
        self._visits += visits
        self._characters += characters
        if self._visits > MAX_STEPS or self._characters > MAX_NAME_CHARACTERS:
            raise FormatError(
                "its pickle expands to too many values or too much text; save the weights alone"
            )


def _as_tensor(call: Call) -> Call | None:
    """The call that builds a tensor, from within any Parameter or subclass; None for another object."""
    for _ in range(4):
        match call.arguments:
            case (Call() as inner, *_) if call.function in _PARAMETERS:
                call = inner
            case (Global(name=function), _, tuple(arguments), *_) if call.function in _SUBCLASSES:
                call = Call(function, arguments)
    return call if call.function.startswith(_REBUILD) else None


def _weights_prefix(root: Any, paths: Iterable[str]) -> str:
    if isinstance(root, dict):
        for key in _WRAPPERS:
            if isinstance(root.get(key), dict | Call) and any(path.startswith(f"{key}.") for path in paths):
                return f"{key}."
    return ""


def _parse_tensor(
    name: str, call: Call, extents: dict[str, Extent]
) -> tuple[TensorEntry, int, tuple[int, ...]]:
    """A tensor's entry, its offset in the file and its strides in bytes."""
    label = f"tensor {excerpt(name)}"
    if call.function not in _TENSORS:
        kind = excerpt(call.function.removeprefix(_REBUILD))
        raise UnsupportedError(f"{label} is a {kind}; save it as an ordinary dense tensor")
    if not 4 <= len(call.arguments) <= 10:
        raise FormatError(f"{label} lacks a storage, an offset, a shape or strides")
    reference, start, shape, strides, *options = call.arguments
    storage = parse_storage(reference)
    dtype, flags = storage.dtype, options[2:]
    if call.function.endswith("v3"):
        named = flags.pop(0) if flags else None
        if not isinstance(named, Global):
            raise FormatError(f"{label} lacks a dtype")
        if named.name not in _DTYPES:
            raise UnsupportedError(
                f"{label} has the unsupported dtype {excerpt(named.name)}; cast it in PyTorch"
            )
        dtype = _DTYPES[named.name]
    if flags and isinstance(flags[0], dict) and flags[0].get("neg"):
        raise UnsupportedError(f"{label} is a lazily negated view; call resolve_neg() before saving it")

    count = count_elements(shape, name)
    if (
        not isinstance(strides, tuple | list)
        or len(strides) != len(shape)
        or not all(type(step) is int and 0 <= step <= MAX_ELEMENTS for step in (start, *strides))
    ):
        raise FormatError(f"{label} has an invalid offset or strides")
    if storage.key not in extents:
        raise FormatError(f"{label} needs the storage {excerpt(storage.key)}, which the file lacks")
    extent, itemsize = extents[storage.key], ELEMENTS[dtype].bits // 8
    end = start + sum((size - 1) * step for size, step in zip(shape, strides, strict=True)) + 1
    if count and end * itemsize > extent.nbytes:
        raise FormatError(f"{label} reaches {end * itemsize:,} bytes into a storage of {extent.nbytes:,}")
    entry = TensorEntry(dtype, tuple(shape), count * itemsize)
    return entry, extent.offset + start * itemsize, tuple(step * itemsize for step in strides)
