"""Finding the tests in test source and running each of them. The first one that fails raises."""

import ast
import contextlib
import itertools
import sys
import types
from collections.abc import Callable
from typing import Any

from stream_rl.sandbox.checks import BadTestsError, Checks
from stream_rl.sandbox.names import Names
from stream_rl.sandbox.pytest_stand_in import FIXTURES, Mark, SkippedError, pytest_module


class Suite:
    def __init__(
        self, tree: ast.Module, checks: Checks, names: Names, from_solution: Callable[[BaseException], bool]
    ) -> None:
        self._tree, self._checks, self._names, self._from_solution = tree, checks, names, from_solution
        self._namespace = vars(names.module)
        self._loop: Any = None

    def run(self) -> None:
        """Run the source as a script, and then every test that it defined but did not run itself."""
        self._namespace["__checks__"] = self._checks
        sys.modules["__main__"], sys.modules["pytest"] = self._names.module, pytest_module()
        if any("unittest" in str(getattr(n, f, "")) for n in self._names.nodes for f in ("id", "name", "module")):
            import unittest

            # It would exit, with a status that nobody reads. Its tests are run below.
            vars(unittest)["main"] = lambda *arguments, **keywords: None
        try:
            self._run_script()
            defined = dict(self._namespace)
            for name, value in defined.items():
                if self._is_test_function(name, value):
                    self._run_function(value)
            self._run_classes([v for v in defined.values() if isinstance(v, type) and v.__module__ == "__main__"])
        except ModuleNotFoundError as error:
            if self._from_solution(error):
                raise
            raise BadTestsError(f"they import {error.name}, which is not installed") from None

    def _run_script(self) -> None:
        try:
            exec(self._checks.code, self._namespace)
        except SystemExit as error:
            if error.code or self._from_solution(error):
                raise

    def _is_test_function(self, name: str, value: Any) -> bool:
        function = _innermost(value) if isinstance(value, types.FunctionType) else None
        if function is None or function.__code__.co_filename != "tests.py" or hasattr(value, "fixture"):
            return False
        if name in self._checks.completed:
            return False
        required = _required(value)
        if name.startswith("test") or (name == "check" and len(required) <= 1):
            return True
        # A function of another name is a test if it checks something, nothing else uses it, and it can be called.
        loads = (n.id for n in self._names.nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Load))
        if name not in self._checks.functions_that_check or name in loads:
            return False
        return not required or (len(required) == 1 and self._calls(name, required[0]))

    def _calls(self, function: str, parameter: str) -> bool:
        definitions = [node for node in self._tree.body if getattr(node, "name", None) == function]
        calls = [node for definition in definitions for node in ast.walk(definition) if isinstance(node, ast.Call)]
        return any(getattr(call.func, "id", None) == parameter for call in calls)

    def _run_classes(self, classes: list[Any]) -> None:
        unittest = sys.modules.get("unittest")
        cases = [cls for cls in classes if unittest and issubclass(cls, unittest.TestCase)]
        if cases:
            self._run_cases(cases)
        for cls in classes:
            if cls not in cases and cls.__name__.startswith("Test"):
                _call_hook(cls, "setup_class")
                for name in dir(cls):
                    if name.startswith("test") and callable(getattr(cls, name)):
                        self._run_function(getattr(cls, name), cls, name)
                _call_hook(cls, "teardown_class")

    def _run_cases(self, cases: list[Any]) -> None:
        import unittest

        names, errors = self._names, []

        class Result(unittest.TestResult):
            uses_before = names.uses

            def startTest(self, test: Any) -> None:
                self.uses_before = names.uses

            def addError(self, test: Any, err: Any) -> None:
                errors.append(err[1])
                self.stop()

            addFailure = addError

            def addSubTest(self, test: Any, subtest: Any, err: Any) -> None:
                if err:
                    self.addError(test, err)

            def addSkip(self, test: Any, reason: str) -> None:
                if names.uses > self.uses_before:
                    errors.append(AssertionError(f"{test} was skipped after it had used the solution: {reason}"))

            def addUnexpectedSuccess(self, test: Any) -> None:
                errors.append(AssertionError(f"{test} was expected to fail"))

        unittest.TestSuite(map(unittest.defaultTestLoader.loadTestsFromTestCase, cases)).run(Result())
        if errors:
            raise errors[0]

    def _run_function(self, function: Any, cls: Any = None, name: str = "") -> None:
        """Run a test once for each combination of its parameters, as pytest does."""
        marks = [*getattr(function, "marks", []), *getattr(cls, "marks", [])]
        choices = [mark.cases() for mark in marks if mark.name == "parametrize"]
        fixtures = self._fixtures(cls)
        automatic = [name for name, fixture in fixtures.items() if fixture.fixture.get("autouse")]
        automatic += [name for mark in marks if mark.name == "usefixtures" for name in mark.arguments]
        for needed in self._needed([*automatic, *_required(function)], fixtures):
            if params := fixtures[needed].fixture.get("params"):
                choices.append(Mark("parametrize", (f"param:{needed}", params), {}).cases())
        for combination in itertools.product(*choices):
            values = {name: value for given, _ in combination for name, value in given.items()}
            if any(mark.excuses() for mark in [*marks, *(mark for _, more in combination for mark in more)]):
                continue
            instance, uses_before = cls and cls(), self._names.uses
            test = getattr(instance, name) if cls else function
            try:
                with contextlib.ExitStack() as cleanup:
                    owner, unit = (instance, "method") if cls else (self._names.module, "function")
                    _call_hook(owner, f"setup_{unit}", test)
                    cleanup.callback(_call_hook, owner, f"teardown_{unit}", test)
                    for needed in [*automatic, *_required(test)]:
                        self._provide(needed, test, values, instance, cleanup)
                    self._finish(test(**{needed: values[needed] for needed in _required(test)}))
            except SkippedError:
                if self._names.uses > uses_before:  # a solution must not be able to bring a skip about
                    raise

    def _fixtures(self, cls: Any) -> dict[str, Any]:
        members = [*self._namespace.items(), *((name, getattr(cls, name)) for name in (dir(cls) if cls else ()))]
        found = [(n, v) for n, v in members if isinstance(v, types.FunctionType) and hasattr(v, "fixture")]
        return FIXTURES | {vars(value)["fixture"].get("name", name): value for name, value in found}

    def _needed(self, names: list[str], fixtures: dict[str, Any]) -> set[str]:
        direct = {name for name in names if name in fixtures}
        return direct.union(*(self._needed(_required(fixtures[name]), fixtures) for name in direct))

    def _provide(
        self, name: str, test: Any, values: dict[str, Any], instance: Any, cleanup: contextlib.ExitStack
    ) -> None:
        """Put the value of one of a test's parameters into `values`."""
        if name in values:
            return
        fixture = self._fixtures(instance and type(instance)).get(name)
        if fixture is None:
            if name != "candidate" and test.__name__ != "check" and not self._calls(test.__name__, name):
                raise BadTestsError(f"{test.__name__} needs {name!r}, which is neither a parameter nor a fixture")
            values[name] = self._names.candidate()
            return
        fixture = types.MethodType(fixture, instance) if _required(fixture)[:1] == ["self"] else fixture
        for needed in _required(fixture):
            if needed != "request":
                self._provide(needed, test, values, instance, cleanup)
        request = types.SimpleNamespace(param=values.get(f"param:{name}"), addfinalizer=cleanup.callback)
        value = self._finish(fixture(**{n: request if n == "request" else values[n] for n in _required(fixture)}))
        if _innermost(fixture).__code__.co_flags & 0x20:  # it yields its value, and tidies up afterwards
            cleanup.callback(next, value, None)
            value = next(value)
        values[name] = value

    def _finish(self, result: Any) -> Any:
        if not isinstance(result, types.CoroutineType):
            return result
        import asyncio

        self._loop = self._loop or asyncio.new_event_loop()
        return self._loop.run_until_complete(result)


def _innermost(function: Any) -> Any:
    while isinstance(getattr(function, "__wrapped__", None), types.FunctionType):
        function = function.__wrapped__
    return function


def _required(function: Any) -> list[str]:
    """The parameters that a caller must give. This is done by hand because `inspect` is slow to import."""
    inner = _innermost(function)
    names = inner.__code__.co_varnames[: inner.__code__.co_argcount - len(inner.__defaults__ or ())]
    names = names[isinstance(function, types.MethodType) :]
    # `mock.patch` fills the first parameters itself.
    default = getattr(sys.modules.get("unittest.mock"), "DEFAULT", None)
    return list(names[sum(patch.new is default for patch in getattr(function, "patchings", ())) :])


def _call_hook(owner: Any, name: str, test: Any = None) -> None:
    if hook := getattr(owner, name, None):
        hook(*[owner if test is None else test][: len(_required(hook))])
