"""Reading a pickle as data. Nothing that it names is imported or called: a call is only written down."""

import pickletools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, BinaryIO

from budwood.errors import BudwoodError, FormatError, UnsupportedError

MAX_PICKLE_BYTES = 100_000_000
MAX_STEPS = 2_000_000  # a tensor takes about 35
MAX_KEY_CHARACTERS = 10_000  # also of a global; keys are compared and joined, perhaps a million times

_LITERALS = frozenset({
    "INT", "BININT", "BININT1", "BININT2", "LONG", "LONG1", "LONG4", "FLOAT", "BINFLOAT",
    "STRING", "BINSTRING", "SHORT_BINSTRING", "UNICODE", "BINUNICODE", "SHORT_BINUNICODE", "BINUNICODE8",
    "BINBYTES", "SHORT_BINBYTES", "BINBYTES8", "BYTEARRAY8", "NONE",
})  # fmt: skip
_MAPPINGS = ("collections.OrderedDict", "collections.defaultdict", "builtins.dict", "__builtin__.dict")


@dataclass(frozen=True, slots=True)
class Global:
    """A class or function, by its dotted name."""

    name: str


@dataclass(eq=False, repr=False, slots=True)
class Call:
    """An object that unpickling would have made by calling `function`, and what it would have been given."""

    function: str
    arguments: tuple[Any, ...]
    state: Any = None
    fields: dict[str, Any] = field(default_factory=dict)  # if it is a kind of mapping
    items: list[Any] = field(default_factory=list)  # if it is a kind of list


@dataclass(eq=False, repr=False, slots=True)
class Persistent:
    """A reference to something kept outside the pickle."""

    id: Any


class PickleReader:
    """Reads consecutive pickles from a range of a file, under one budget of bytes and steps.

    Sets come back as lists, and a mapping's keys as strings, so that no hostile value is ever hashed.

    Attributes:
        globals: The name of every `Global` met so far.
        persistent: Every `Persistent` met so far.
    """

    def __init__(self, file: BinaryIO, length: int) -> None:
        self.globals: set[str] = set()
        self.persistent: list[Persistent] = []
        self._source = _Bounded(file, length)
        self._steps = 0
        self._stack: list[Any] = []
        self._outer_stacks: list[list[Any]] = []  # one for each open MARK
        self._memo: dict[int, Any] = {}

    def read(self) -> Any:
        """The next pickle's value."""
        self._stack, self._outer_stacks, self._memo = [], [], {}
        try:
            for opcode, argument, _ in pickletools.genops(self._source):  # type: ignore[arg-type]
                self._spend(1)
                self._execute(opcode.name, argument)
            return self._stack.pop()
        except BudwoodError:
            raise
        except (ValueError, IndexError, DeprecationWarning):  # the last: a bad escape, under `-W error`
            raise FormatError("its pickle is damaged; download or copy the file again") from None

    def _spend(self, steps: int) -> None:
        self._steps += steps
        if self._steps > MAX_STEPS:
            raise FormatError(f"its pickle takes more than {MAX_STEPS:,} steps; save the weights alone")

    def _execute(self, opcode: str, argument: Any) -> None:
        stack = self._stack
        if opcode in _LITERALS:
            _require(type(argument) is not int or argument.bit_length() <= 4096)
            stack.append(argument)
            return
        match opcode:
            case "BINPUT" | "LONG_BINPUT" | "PUT":
                _require(0 <= argument < 1 << 32)
                self._memo[argument] = stack[-1]
            case "BINGET" | "LONG_BINGET" | "GET":
                _require(argument in self._memo)
                stack.append(self._memo[argument])
            case "MEMOIZE":
                self._memo[len(self._memo)] = stack[-1]
            case "MARK":
                self._outer_stacks.append(stack)
                self._stack = []
            case "TUPLE":
                self._close_mark(tuple)
            case "TUPLE1" | "TUPLE2" | "TUPLE3":
                stack.append(tuple(self._pop(int(opcode[-1]))))
            case "EMPTY_TUPLE":
                stack.append(())
            case "NEWTRUE" | "NEWFALSE":
                stack.append(opcode == "NEWTRUE")
            case "REDUCE" | "NEWOBJ":
                stack.append(self._call(*self._pop(2)))
            case "NEWOBJ_EX":
                stack.append(self._call(*self._pop(3)[:2]))
            case "BINPERSID" | "PERSID":
                stack.append(self._persistent(argument if opcode == "PERSID" else stack.pop()))
            case "GLOBAL":
                stack.append(self._global(argument.replace(" ", ".", 1)))
            case "STACK_GLOBAL":
                module, name = self._pop(2)
                _require(isinstance(module, str) and isinstance(name, str))
                stack.append(self._global(f"{module}.{name}"))
            case "INST":
                self._close_mark(
                    lambda items: self._call(self._global(argument.replace(" ", ".")), (*items,))
                )
            case "OBJ":
                self._close_mark(lambda items: self._call(items[0], tuple(items[1:])))
            case "BUILD":
                state = stack.pop()
                if isinstance(stack[-1], Call):  # a state_dict's state is only its layers' versions
                    stack[-1].state = state
            case "EMPTY_DICT":
                stack.append({})
            case "DICT":
                self._close_mark(lambda items: _set_items({}, items))
            case "SETITEM" | "SETITEMS":
                items = self._pop(2) if opcode == "SETITEM" else self._pop_to_mark()
                target = self._stack[-1]
                _set_items(target.fields if isinstance(target, Call) else target, items)
            case "EMPTY_LIST" | "EMPTY_SET":
                stack.append([])
            case "LIST" | "FROZENSET":
                self._close_mark(list)
            case "APPEND" | "APPENDS" | "ADDITEMS":
                items = self._pop(1) if opcode == "APPEND" else self._pop_to_mark()
                target = self._stack[-1]
                _require(isinstance(target, list | Call))
                (target.items if isinstance(target, Call) else target).extend(items)
            case "POP" if stack:
                stack.pop()
            case "POP" | "POP_MARK":
                self._pop_to_mark()
            case "DUP":
                stack.append(stack[-1])
            case "PROTO" | "FRAME" | "STOP":
                pass
            case _:
                raise UnsupportedError(
                    f"its pickle uses the opcode {opcode}, which torch.save does not write"
                )

    def _pop(self, count: int) -> list[Any]:
        _require(len(self._stack) >= count)
        items = self._stack[-count:]
        del self._stack[-count:]
        return items

    def _pop_to_mark(self) -> list[Any]:
        items, self._stack = self._stack, self._outer_stacks.pop()
        return items

    def _close_mark(self, build: Callable[[list[Any]], Any]) -> None:
        value = build(self._pop_to_mark())
        self._stack.append(value)

    def _global(self, name: str) -> Global:
        _require(len(name) <= MAX_KEY_CHARACTERS)
        if name not in self.globals:
            self._spend(len(name))  # it is kept, and may have cost the file only three bytes
            self.globals.add(name)
        return Global(name)

    def _persistent(self, reference: Any) -> Persistent | Global:
        match reference:
            case ("module", Global() as kind, *_):  # PyTorch's legacy format keeps a class with its source
                return kind
        self.persistent.append(Persistent(reference))
        return self.persistent[-1]

    def _call(self, function: Any, arguments: Any) -> Any:
        _require(isinstance(function, Global | Call) and isinstance(arguments, tuple))
        if isinstance(function, Call):
            return Call(function.function, ())
        if function.name not in _MAPPINGS:
            return Call(function.name, arguments)
        mapping: dict[str, Any] = {}
        if arguments and isinstance(arguments[0], list):  # Python 2 passed an OrderedDict its pairs
            self._spend(len(arguments[0]))
            for pair in arguments[0]:
                _require(isinstance(pair, list | tuple) and len(pair) == 2)
                _set_items(mapping, pair)
        return mapping


class _Bounded:
    """A stream that refuses to read past a limit, before a claimed length is allocated."""

    def __init__(self, file: BinaryIO, length: int) -> None:
        self._file = file
        self._left = min(length, MAX_PICKLE_BYTES)
        self._overrun = (
            f"its pickle is longer than {MAX_PICKLE_BYTES:,} bytes; save the weights alone"
            if length > MAX_PICKLE_BYTES
            else "its pickle is damaged or cut short; download or copy the file again"
        )

    def read(self, count: int) -> bytes:
        if count > self._left:
            raise FormatError(self._overrun)
        self._left -= count
        return self._file.read(count)

    def readline(self) -> bytes:
        line = self._file.readline(min(self._left, 1 << 20))
        self._left -= len(line)
        return line


def _require(condition: bool) -> None:
    if not condition:
        raise ValueError


def _set_items(mapping: Any, items: list[Any] | tuple[Any, ...]) -> Any:
    _require(isinstance(mapping, dict))
    for key, value in zip(items[::2], items[1::2], strict=True):
        if not isinstance(key, str):
            plain = key is None or isinstance(key, float) or (isinstance(key, int) and abs(key) < 1 << 64)
            key = str(key) if plain else f"<key {len(mapping)}>"
        if len(key) > MAX_KEY_CHARACTERS:
            raise FormatError(f"its pickle has a key of more than {MAX_KEY_CHARACTERS:,} characters")
        mapping[key] = value
    return mapping
