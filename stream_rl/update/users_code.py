"""Calls a user's advantage rule or loss, and names the cause of what goes wrong there.

Each has a short form with fixed arguments. It asks for more by naming further parameters, and what it does not name is
never computed. A parameter with a default is its own business, so every short form keeps its meaning.
"""

import inspect
import traceback
from collections.abc import Sequence
from typing import Any

from stream_rl.config.references import resolve
from stream_rl.runtime.errors import InputError, describe


class UsersFunction:
    def __init__(self, key: str, reference: str, fixed: Sequence[str], offered: Sequence[str]) -> None:
        self.name = f"algorithm.{key} {reference}"
        self._function = resolve(reference)
        self._form = f"It takes ({', '.join(fixed)}), and may name after that: {', '.join(offered)}."
        self.wants = self._further_parameters(fixed)
        if unknown := [name for name in self.wants if name not in offered]:
            raise InputError(f"{self.name} has the parameter '{unknown[0]}'. {self._form}")

    def __call__(self, *fixed: Any, **wanted: Any) -> Any:
        try:
            return self._function(*fixed, **wanted)
        except Exception as error:
            theirs = traceback.extract_tb(error.__traceback__)[1:]
            place = f" in line {theirs[0].lineno}" if theirs else ""
            hint = f" {self._form}" if isinstance(error, AttributeError) else ""
            raise InputError(f"{self.name} raised {describe(error).rstrip('.')}{place}.{hint}") from error

    def _further_parameters(self, fixed: Sequence[str]) -> list[str]:
        try:
            signature = inspect.signature(self._function)
            bound = signature.bind_partial(*fixed).arguments
        except ValueError:  # one that is written in C may have no signature
            return []
        except TypeError as error:
            raise InputError(f"{self.name} cannot be called: {error}. {self._form}") from None
        named = (one for one in signature.parameters.values() if one.kind not in (one.VAR_POSITIONAL, one.VAR_KEYWORD))
        return [one.name for one in named if one.name not in bound and one.default is one.empty]
