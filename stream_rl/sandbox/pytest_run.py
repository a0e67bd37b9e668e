"""Has pytest run the tests that need it, inside the tests' process. The first one that fails raises.

The solution can write to the working folder, so pytest reads nothing from it: no test file, no `conftest.py` and no
settings. It is handed a module that is already in memory.

Importing pytest takes longer than grading most answers, so it is imported only where it is used.

The sandbox cannot write bytecode, and without it pytest starts several times more slowly. pip compiles bytecode when
it installs, and uv needs `--compile-bytecode`. `caplog` and most of `monkeypatch` cannot reach the solution's process,
so tests that use them are refused.
"""

import functools
import importlib
import os
import types
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from stream_rl.sandbox.checks import BadTestsError
from stream_rl.sandbox.names import Names

if TYPE_CHECKING:
    import pytest

# Without `logging` there is no `caplog`, which could not see the solution's logs. Suite runs `unittest` cases itself.
# The other plugins only cost time.
_UNUSED = ("logging", "unittest", "cacheprovider", "stepwise", "faulthandler", "unraisableexception", "terminal")
_OPTIONS = ["--noconftest", "--config-file", os.devnull, "--rootdir=.", "--disable-plugin-autoload", "--assert=plain"]
_OPTIONS += ["--capture=no", *(f"-pno:{plugin}" for plugin in _UNUSED)]
# pytest passes over a test that it cannot collect, and a wrong solution would then pass.
_OPTIONS += ["-Werror::pytest.PytestCollectionWarning"]


def adapt_pytest() -> None:
    """A script's own call of `pytest.main` does nothing, and a missing package is a fault of the task, not a skip."""
    import pytest

    vars(pytest)["main"] = functools.wraps(pytest.main)(lambda *arguments, **keywords: 0)
    vars(pytest)["importorskip"] = lambda name, *arguments, **keywords: importlib.import_module(name)


def run_pytest(members: dict[str, Any], candidates: set[str], names: Names, finish: Callable[[Any], Any]) -> None:
    """Run the tests among these members of a module. A parameter in `candidates` is given the function under test."""
    import inspect

    import pytest

    module, fixtures = types.ModuleType("tests"), types.ModuleType("candidates")
    vars(module).update(members)
    # These come as a plugin, so that the tests' own fixtures and parameters of the same name outrank them.
    vars(fixtures).update({name: pytest.fixture(lambda: names.candidate(), name=name) for name in candidates})
    plugin = _Plugin(module, names, finish)
    status = inspect.unwrap(pytest.main)(_OPTIONS, plugins=[plugin, fixtures])
    if plugin.error:
        raise plugin.error
    if status not in (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED):
        raise RuntimeError(f"pytest ended with status {status}")


class _Plugin:
    """Collects the module, awaits what is async, and stops pytest at the first error."""

    def __init__(self, module: types.ModuleType, names: Names, finish: Callable[[Any], Any]) -> None:
        self._module, self._names, self._finish = module, names, finish
        self._uses_before = names.uses
        self.error: BaseException | None = None

    def pytest_collection(self, session: "pytest.Session") -> bool:
        import pytest

        module = self._module

        class InMemory(pytest.Module):
            def _getobj(self) -> types.ModuleType:
                return module

        session.items = list(session.genitems(InMemory.from_parent(session, path=session.path / "tests.py")))
        return True

    def pytest_collectreport(self, report: "pytest.CollectReport") -> None:
        if report.failed:
            self._stop(BadTestsError(f"pytest cannot collect them ({report.longreprtext[-500:]})"))

    def pytest_itemcollected(self, item: "pytest.Function") -> None:
        import pytest

        item.obj = self._awaited(item.obj)
        # A false assertion fails the solution wherever it stands, so a test that need not pass is not run.
        for mark in list(item.iter_markers("xfail")):
            item.add_marker(pytest.mark.skipif(*mark.args, **{**mark.kwargs, "reason": "it is expected to fail"}))

    def pytest_fixture_setup(self, fixturedef: Any) -> None:
        fixturedef.func = self._awaited(fixturedef.func)

    def pytest_runtest_logstart(self) -> None:
        self._uses_before = self._names.uses

    def pytest_runtest_makereport(self, item: "pytest.Item", call: "pytest.CallInfo[None]") -> None:
        import pytest

        match call.excinfo and call.excinfo.value:
            case pytest.skip.Exception() | pytest.xfail.Exception() as skip:
                if self._names.uses > self._uses_before:  # a solution must not be able to bring a skip about
                    self._stop(skip)
            case pytest.FixtureLookupError(argname=name):
                self._stop(BadTestsError(f"{item.name} needs {name!r}, which is neither a parameter nor a fixture"))
            case pytest.fail.Exception(pytrace=False) as misuse if call.when == "setup":
                self._stop(BadTestsError(f"pytest cannot set up {item.name} ({misuse})"))
            case BaseException() as error:
                self._stop(error)

    def _stop(self, error: BaseException) -> None:
        import pytest

        self.error = self.error or error
        pytest.exit("a test failed")

    def _awaited(self, function: Any) -> Any:
        import inspect

        if not inspect.iscoroutinefunction(function):
            return function
        return functools.wraps(function)(lambda *arguments, **keywords: self._finish(function(*arguments, **keywords)))
