"""Stand-ins for the objects of the other process, and the rules for what they may decide.

A proxy forwards attributes, calls and operators. It never shows a solution's object the plain value that a test
compares it with: the object is asked for a plain value of its own, and the tests' process does the comparing.

That has these limits:

- A solution's object equals a plain value only if it is a number, a mapping, a set or a sequence with that value, so a
  custom `Money(5) == 5` is false. One that claims to equal or contain anything is caught, but a subtler one is not.
- Tests cannot subclass a solution's class, read its source, capture its logging or mock another library for it.
  Objects of other libraries, such as pandas' frames, arrive as proxies and fail `isinstance`.
- A container that the solution keeps from an earlier call is a copy, so later changes to it do not reach the tests.
- The solution's coroutines run one at a time, and each call takes a round trip between the processes.
"""

import contextlib
import operator
import os
from collections.abc import Callable
from typing import Any

Ask = Callable[..., Any]


def _special(names: str) -> frozenset[str]:
    return frozenset(f"__{name}__" for name in names.split())


_COMPARISONS = _special("eq lt le gt ge")
_OPERATORS = "add sub mul matmul truediv floordiv mod pow lshift rshift and or xor"
_ARITHMETIC = _special(" ".join(prefix + name for name in _OPERATORS.split() for prefix in ("", "r", "i")))
_TEXT = _special("repr str")
SPECIAL_METHODS = (
    _COMPARISONS
    | _ARITHMETIC
    | _TEXT
    | _special("call len iter next reversed getitem setitem delitem contains bool hash format enter exit")
    | _special("aiter anext aenter aexit neg pos abs invert int float complex index round")
)
# Other special attributes are hooks through which a library, such as NumPy, would hand a comparison to the object.
DESCRIPTIVE = _special("name qualname doc module")
_FORWARDED = DESCRIPTIVE | _special("dict wrapped annotations members")


class ProxyClass(type):
    """The type of a proxy for a class. Proxies for its instances are real instances of it, so `isinstance` works."""

    _ask: Ask

    def __call__(cls, /, *arguments: Any, **keywords: Any) -> Any:
        return cls._ask("__call__", cls, *arguments, **keywords)

    def __getattr__(cls, name: str) -> Any:
        return _get(cls._ask, cls, name)

    def __setattr__(cls, name: str, value: Any) -> None:
        cls._ask("setattr", cls, name, value)

    def __iter__(cls) -> Any:
        return cls._ask("__iter__", cls)

    def __len__(cls) -> Any:
        return cls._ask("__len__", cls)

    def __bool__(cls) -> bool:
        return True

    def __getitem__(cls, key: Any) -> Any:
        return cls._ask("__getitem__", cls, key)


def proxy_class(ask: Ask, name: str, bases: tuple[type, ...], methods: list[str], *, distrust: bool) -> type:
    """Make the proxy for a class that has these special methods. With `distrust`, the tests do the comparing."""

    def set_attribute(self: Any, name: str, value: Any) -> None:
        if name.startswith("__"):  # such as an exception's traceback
            object.__setattr__(self, name, value)
        else:
            ask("setattr", self, name, value)

    # Where a base is a plain type, as a named tuple's is, the proxy is a copy and behaves as that type does.
    copied = any(issubclass(base, int | float | str | bytes | tuple | frozenset | BaseException) for base in bases)
    wanted = _TEXT if copied else _TEXT | SPECIAL_METHODS.intersection(methods)
    namespace: dict[str, Any] = {method: _method(ask, method, distrust) for method in wanted}
    namespace |= {
        "_ask": staticmethod(ask),
        "__getattr__": lambda self, name: _get(ask, self, name),
        "__setattr__": set_attribute,
        "__delattr__": lambda self, name: ask("delattr", self, name),
        "__doc__": property(lambda self: ask("getattr", self, "__doc__")),
        "__dict__": property(lambda self: ask("getattr", self, "__dict__")),
        "__copy__": lambda self: ask("copy", self),
        "__deepcopy__": lambda self, memo: ask("deepcopy", self),
    }
    return ProxyClass(name, bases, namespace)


def is_proxy(value: Any) -> bool:
    return isinstance(type(value), ProxyClass)


def _get(ask: Ask, proxy: Any, name: str) -> Any:
    if name.startswith("__") and name not in _FORWARDED:
        raise AttributeError(name)
    return ask("getattr", proxy, name)


def _method(ask: Ask, name: str, distrust: bool) -> Callable[..., Any]:
    def forward(self: Any, /, *arguments: Any, **keywords: Any) -> Any:
        return ask(name, self, *arguments, **keywords)

    def compare(self: Any, other: Any) -> Any:
        if is_proxy(other) and not _is_copy(other):
            answer = forward(self, other)
            return answer if answer is NotImplemented else bool(answer) and not agrees_to_anything(self)
        own = ask("plain", self)
        return NotImplemented if own is NotImplemented or is_proxy(own) else getattr(operator, name)(own, other)

    def calculate(self: Any, other: Any) -> Any:
        if is_proxy(other) and not _is_copy(other):
            return forward(self, other)
        # `abs(result - expected)` is a comparison too, so a subtraction is always done here.
        if "sub" not in name and is_proxy(result := forward(self, other)) and not _is_copy(result):
            return result
        own = ask("plain", self)
        if own is NotImplemented or is_proxy(own):
            return NotImplemented
        if name[3:-2] in _OPERATORS.split() and name[2] == "r":
            return getattr(operator, f"__{name[3:]}")(other, own)
        return getattr(operator, name)(own, other)

    def contains(self: Any, item: Any) -> bool:
        return bool(forward(self, item)) and not agrees_to_anything(self)

    def agrees_to_anything(self: Any) -> bool:
        if name in ("__eq__", "__contains__"):
            with contextlib.suppress(Exception):  # an honest object may well raise at a value of a strange type
                answer = forward(self, os.urandom(8).hex())
                return answer is not NotImplemented and bool(answer)
        return False

    if distrust and name in _COMPARISONS:
        return compare
    if distrust and name in _ARITHMETIC:
        return calculate
    return contains if distrust and name == "__contains__" else forward


def _is_copy(proxy: Any) -> bool:
    return isinstance(proxy, int | float | str | bytes | tuple | frozenset)
