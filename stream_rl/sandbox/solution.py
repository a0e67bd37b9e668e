"""The solution's process: it runs the model's code, then does what the tests ask. It never holds the tests."""

import io
import os
import sys
import types
import warnings
from typing import Any, NoReturn

from stream_rl.sandbox.peer import Peer
from stream_rl.sandbox.program import explain, find_function, load


class Solution(Peer):
    def __init__(self, incoming: int, outgoing: int, job: dict[str, Any]) -> None:
        super().__init__(incoming, outgoing, distrust=False)
        self._job = job
        self._module = types.ModuleType("solution")
        self._printed = [io.BytesIO(), io.BytesIO()]
        self._warnings: list[tuple[str, list[str]]] = []
        self._replaced: list[tuple[Any, str, Any]] = []
        self._streams = [io.TextIOWrapper(data, "utf-8", "replace", write_through=True) for data in self._printed]
        sys.stdout, sys.stderr = self._streams
        warnings.simplefilter("always")
        warnings.showwarning = self._keep_warning
        self.operations |= {
            "load": self._load,
            "module": lambda: self._module,
            "function": lambda name: find_function(self._module, name),
            "patch": self._patch,
        }

    def broken(self, reason: str) -> NoReturn:
        os._exit(0)

    def take_effects(self) -> Any:
        printed = [data.getvalue().decode(errors="replace") for data in self._printed]
        for data in self._printed:
            data.seek(0)
            data.truncate()
        warned, self._warnings = self._warnings, []
        return [*printed, warned]

    def describe(self, error: BaseException) -> str:
        # These two are the everyday answers to `next` and `hasattr`, and a traceback is slow to make.
        return "" if type(error) in (StopIteration, AttributeError) else explain(error)

    def _load(self) -> list[str]:
        self._module = load(self._job, "solution")
        return list(vars(self._module))

    def _keep_warning(self, message: Any, category: type[Warning], *place: Any, **more: Any) -> None:
        self._warnings.append((str(message), [base.__name__ for base in category.__mro__]))

    def _patch(self, patches: list[tuple[Any, str, Any]]) -> None:
        """Replace here what the tests have replaced in their process, and put back what they have put back."""
        while self._replaced:
            setattr(*self._replaced.pop())
        for owner, name, value in patches:
            self._replaced.append((owner, name, getattr(owner, name)))
            setattr(owner, name, value)
