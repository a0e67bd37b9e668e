"""The part of pytest that published tests use.

Tests get this in place of pytest itself, which may not be installed and takes several times as long to import as a
solution takes to grade.
"""

import contextlib
import importlib
import io
import numbers
import os
import re
import sys
import types
import warnings
from collections.abc import Iterator
from typing import Any, NoReturn

from stream_rl.sandbox.checks import BadTestsError


class SkippedError(BaseException):
    """A test called `pytest.skip`."""


class FailedError(BaseException):
    """A test failed in a way that `except Exception` must not hide."""


class Param:
    def __init__(self, *values: Any, marks: Any = (), id: str | None = None) -> None:
        self.values, self.marks = values, [marks] if isinstance(marks, Mark) else list(marks)


class Mark:
    def __init__(self, name: str, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        self.name, self.arguments, self.keywords = name, arguments, keywords

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        if len(arguments) == 1 and not keywords and isinstance(arguments[0], type | types.FunctionType):
            test: Any = arguments[0]
            test.marks = [*getattr(test, "marks", []), self]
            return test
        return Mark(self.name, arguments, keywords)

    def excuses(self) -> bool:
        """Whether the test's author says that it need not pass."""
        condition = self.arguments[0] if self.arguments else self.keywords.get("condition", True)
        return self.name == "skip" or (self.name in ("skipif", "xfail") and bool(condition))

    def cases(self) -> list[tuple[dict[str, Any], list["Mark"]]]:
        """Each case of a `parametrize` mark: its values by name, and its own marks."""
        if self.keywords.get("indirect"):
            raise BadTestsError("they use parametrize(indirect=...), which is not supported")
        given = dict(zip(("argnames", "argvalues"), self.arguments, strict=False)) | self.keywords
        names = given["argnames"]
        is_single = isinstance(names, str) and "," not in names
        names = names.replace(",", " ").split() if isinstance(names, str) else names
        rows = [r if isinstance(r, Param) else Param(r) if is_single else Param(*r) for r in given["argvalues"]]
        return [(dict(zip(names, row.values, strict=True)), row.marks) for row in rows]


class Marks:
    def __getattr__(self, name: str) -> Mark:
        return Mark(name, (), {})


class Approx:
    __array_ufunc__ = None  # so that `array == approx(...)` is decided here

    def __init__(self, expected: Any, rel: float | None = None, abs: float | None = None, nan_ok: bool = False) -> None:
        self._expected, self._nan_ok = expected, nan_ok
        self._relative = rel if rel is not None else 1e-6 if abs is None else 0.0
        self._absolute = 1e-12 if abs is None else abs

    def __eq__(self, actual: object) -> bool:
        return self._matches(actual, self._expected)

    def _matches(self, actual: Any, expected: Any) -> bool:
        actual, expected = (v.tolist() if type(v).__module__ == "numpy" else v for v in (actual, expected))
        if isinstance(expected, dict):
            same_keys = isinstance(actual, dict) and actual.keys() == expected.keys()
            return same_keys and all(self._matches(actual[key], expected[key]) for key in expected)
        if isinstance(expected, list | tuple):
            same_length = isinstance(actual, list | tuple) and len(actual) == len(expected)
            return same_length and all(map(self._matches, actual, expected))
        if actual == expected:
            return True
        if not all(isinstance(value, numbers.Number) for value in (actual, expected)) or isinstance(expected, bool):
            return False
        if expected != expected:
            return bool(self._nan_ok and actual != actual)
        tolerance = max(self._relative * float(abs(expected)), self._absolute)
        return bool(abs(actual - expected) <= tolerance < float("inf"))


class Raises:
    def __init__(self, expected: Any, match: Any) -> None:
        self._expected, self._pattern = expected, match

    def __enter__(self) -> "Raises":
        return self

    def __exit__(self, kind: Any, error: Any, trace: Any) -> bool:
        if kind is None:
            fail(f"did not raise {self._expected}")
        self.type, self.value, self.typename = kind, error, kind.__name__
        return issubclass(kind, self._expected) and (self._pattern is None or self.match(self._pattern))

    def match(self, pattern: Any) -> bool:
        return bool(re.search(pattern, str(self.value))) or fail(f"{str(self.value)!r} does not match {pattern!r}")


def raises(expected: Any, function: Any = None, /, *arguments: Any, match: Any = None, **keywords: Any) -> Raises:
    context = Raises(expected, match)
    if function is not None:
        with context:
            function(*arguments, **keywords)
    return context


@contextlib.contextmanager
def warns(expected: Any = Warning, *, match: str = "") -> Iterator[list[Any]]:
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        yield seen
    if not any(issubclass(warning.category, expected) and re.search(match, str(warning.message)) for warning in seen):
        fail(f"did not warn with {expected}")


def fail(reason: str = "", **_: Any) -> NoReturn:
    raise FailedError(reason)


def skip(reason: str = "", **_: Any) -> NoReturn:
    raise SkippedError(reason)


def fixture(function: Any = None, **options: Any) -> Any:
    if function is None:
        return lambda function: fixture(function, **options)
    function.fixture = options
    return function


def _capsys() -> Iterator[Any]:
    import collections

    streams, captured = (io.StringIO(), io.StringIO()), collections.namedtuple("captured", "out err")

    def readouterr() -> Any:
        texts = captured(*(stream.getvalue() for stream in streams))
        for stream in streams:
            stream.seek(0)
            stream.truncate()
        return texts

    with contextlib.redirect_stdout(streams[0]), contextlib.redirect_stderr(streams[1]):
        yield types.SimpleNamespace(readouterr=readouterr)


def _tmp_path() -> Any:
    import pathlib
    import tempfile

    return pathlib.Path(tempfile.mkdtemp(dir=os.getcwd()))


def _monkeypatch() -> Iterator[Any]:
    from unittest import mock

    with contextlib.ExitStack() as undo:

        def replace(target: Any, *rest: Any, raising: bool = True) -> None:
            patch: Any = mock.patch if isinstance(target, str) else mock.patch.object
            undo.enter_context(patch(target, *rest, create=not raising))

        yield _offering("monkeypatch", setattr=replace)


FIXTURES = {"capsys": fixture(_capsys), "tmp_path": fixture(_tmp_path), "monkeypatch": fixture(_monkeypatch)}


def pytest_module() -> types.ModuleType:
    return _offering(
        "pytest",
        mark=Marks(),
        param=Param,
        approx=Approx,
        raises=raises,
        warns=warns,
        fail=fail,
        skip=skip,
        fixture=fixture,
        importorskip=lambda name, *arguments, **keywords: importlib.import_module(name),
        main=lambda *arguments, **keywords: 0,  # the tests that it would run are run afterwards
    )


def _offering(name: str, **members: Any) -> types.ModuleType:
    """A module with these members, which blames the task for asking for any other."""

    def unsupported(member: str) -> NoReturn:
        if member.startswith("_") or sys._getframe(1).f_code.co_filename != "tests.py":
            raise AttributeError(member)  # a library is only looking
        raise BadTestsError(f"they use {name}.{member}, which is not supported")

    module = types.ModuleType(name)
    vars(module).update(members, __getattr__=unsupported)
    return module
