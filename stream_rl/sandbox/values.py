"""How values cross between the tests' process and the solution's: as JSON, from which only plain values are rebuilt.

Pickle would let the sender choose what the receiver runs. Here the receiver builds only the types in these tables, so
a value that arrives has none of the sender's behaviour. Anything else stays where it is, behind a proxy.
"""

import importlib
import operator
import sys
from collections.abc import Callable
from typing import Any

_ATOMS = frozenset({type(None), bool, int, float, str})
_MAPPINGS = ("builtins.dict", "collections.OrderedDict", "collections.Counter", "collections.defaultdict")
_VIEWS: dict[str, Callable[[list[Any]], Any]] = {
    "builtins.dict_keys": lambda items: dict.fromkeys(items).keys(),
    "builtins.dict_values": lambda items: dict(enumerate(items)).values(),
    "builtins.dict_items": lambda items: dict(items).items(),
}
_CONSTANTS = (NotImplemented, Ellipsis, type(None))

# For each type that cannot change, the arguments that build the same value again.
_FIXED: dict[str, Callable[[Any], list[Any]]] = {
    "builtins.complex": lambda value: [value.real, value.imag],
    "builtins.bytes": lambda value: [value.decode("latin-1"), "latin-1"],
    "builtins.range": lambda value: [value.start, value.stop, value.step],
    "builtins.slice": lambda value: [value.start, value.stop, value.step],
    "decimal.Decimal": lambda value: [str(value)],
    "fractions.Fraction": lambda value: [value.numerator, value.denominator],
    "datetime.date": lambda value: [value.year, value.month, value.day],
    "datetime.time": lambda value: [value.hour, value.minute, value.second, value.microsecond, _zone(value)],
    "datetime.datetime": lambda value: [*value.timetuple()[:6], value.microsecond, _zone(value)],
    "datetime.timedelta": lambda value: [value.days, value.seconds, value.microseconds],
    "datetime.timezone": lambda value: [value.utcoffset(None)],
    "pathlib.PosixPath": lambda value: [str(value)],
    "uuid.UUID": lambda value: [str(value)],
}
# For each type that can change, the arguments that build an empty one.
_CHANGEABLE: dict[str, Callable[[Any], list[Any]]] = {
    **dict.fromkeys(("builtins.list", "builtins.set", "builtins.bytearray", *_MAPPINGS), lambda value: []),
    "collections.defaultdict": lambda value: [value.default_factory],
    "collections.deque": lambda value: [(), value.maxlen],
    "array.array": lambda value: [value.typecode],
    "numpy.ndarray": lambda value: [value.shape, value.dtype.str],
}
_COLLECTIONS = ("builtins.tuple", "builtins.frozenset")
PLAIN_TYPES = {*_FIXED, *_CHANGEABLE, *_COLLECTIONS, *(f"builtins.{name}" for name in ("bool", "int", "float", "str"))}


def name_of(cls: type) -> str:
    return f"{str(cls.__module__).partition('.')[0]}.{cls.__name__}"


def plain_type(name: str) -> Any:
    if name not in PLAIN_TYPES:
        raise ValueError(f"{name} is not a plain type")
    module, _, attribute = name.partition(".")
    return getattr(importlib.import_module(module), attribute)


class Exchange:
    """The values of one request and its reply.

    Both sides number the changeable containers in the order that they cross. A number then stands for the same
    container on each side, which keeps cycles and `is`, and lets the reply say what a call changed in place.
    """

    def __init__(self, encode_object: Callable[..., Any], decode_object: Callable[..., Any]) -> None:
        self._encode_object, self._decode_object = encode_object, decode_object
        self._containers: list[Any] = []
        self._numbers: dict[int, int] = {}

    def encode(self, value: Any) -> Any:
        if type(value) in _ATOMS:
            return value
        if id(value) in self._numbers:
            return ["same", self._numbers[id(value)]]
        name = name_of(type(value))
        if name in _CHANGEABLE:
            arguments = self._encode_all(_CHANGEABLE[name](value))
            self._number(value)
            return ["changeable", name, arguments, self._encode_all(_contents(value))]
        if name in _COLLECTIONS or name in _VIEWS:
            return ["collection", name, self._encode_all(list(value))]
        if name in _FIXED:
            return ["fixed", name, self._encode_all(_FIXED[name](value))]
        if name.startswith("numpy.") and isinstance(value, sys.modules["numpy"].generic):
            item = value.item()
            return ["scalar", value.dtype.str, self.encode(float(item) if type(item) is type(value) else item)]
        for number, constant in enumerate(_CONSTANTS):
            if value is constant:
                return ["constant", number]
        return self._encode_object(value, self)

    def decode(self, data: Any) -> Any:
        match data:
            case ["same", number]:
                return self._containers[number]
            case ["changeable", name, arguments, contents] if name in _CHANGEABLE:
                arguments = self._decode_all(arguments)
                value = plain_type(name)(*arguments[:2])
                self._number(value)
                _fill(value, self._decode_all(contents))
                return value
            case ["collection", name, items] if name in _COLLECTIONS or name in _VIEWS:
                return (_VIEWS.get(name) or plain_type(name))(self._decode_all(items))
            case ["fixed", name, arguments] if name in _FIXED:
                return plain_type(name)(*self._decode_all(arguments))
            case ["scalar", kind, item]:
                # Importing NumPy takes longer than most tests, and tests that have not done so expect plain numbers.
                numpy = sys.modules.get("numpy")
                return numpy.array(self.decode(item), str(kind))[()] if numpy else self.decode(item)
            case ["constant", number]:
                return _CONSTANTS[number]
            case list() | dict():
                return self._decode_object(data, self)
        return data

    def snapshot(self) -> list[list[Any]]:
        """What each container holds now."""
        return [_contents(container) for container in self._containers]

    def encode_changes(self, snapshot: list[list[Any]]) -> list[Any]:
        """The new contents of each container that has changed since the snapshot."""
        changes = []
        for number, before in enumerate(snapshot):
            now = _contents(self._containers[number])
            if len(now) != len(before) or not all(map(operator.is_, now, before)):
                changes.append([number, self._encode_all(now)])
        return changes

    def apply_changes(self, changes: list[Any]) -> None:
        for number, contents in changes:
            _fill(self._containers[number], self._decode_all(contents))

    def _number(self, container: Any) -> None:
        self._numbers[id(container)] = len(self._containers)
        self._containers.append(container)

    def _encode_all(self, items: list[Any]) -> list[Any]:
        return [item if type(item) in _ATOMS else self.encode(item) for item in items]

    def _decode_all(self, items: list[Any]) -> list[Any]:
        return [item if type(item) in _ATOMS else self.decode(item) for item in items]


def _zone(value: Any) -> Any:
    return None if value.utcoffset() is None else sys.modules["datetime"].timezone(value.utcoffset())


def _contents(container: Any) -> list[Any]:
    if isinstance(container, dict):
        return [*container, *container.values()]
    return list(container.ravel().tolist() if name_of(type(container)) == "numpy.ndarray" else container)


def _fill(container: Any, contents: list[Any]) -> None:
    if isinstance(container, dict):
        container.clear()
        for key, value in zip(contents[: len(contents) // 2], contents[len(contents) // 2 :], strict=True):
            container[key] = value
    elif isinstance(container, set):
        container.clear()
        container.update(contents)
    elif name_of(type(container)) == "numpy.ndarray":
        if len(contents) != container.size:  # the rest would show whatever the memory held before
            raise ValueError("an array arrived with the wrong number of items")
        for index, item in enumerate(contents if container.flags.writeable else ()):
            container.flat[index] = item
    else:
        while container:
            container.pop()
        container.extend(contents)
