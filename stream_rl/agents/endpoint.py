"""What a program that is the agent is told about the model."""

import re
from dataclasses import dataclass, field, replace
from typing import Self

from stream_rl.runtime.errors import InputError

RESULT_KEYS = ("answer", "reward", "rewards", "is_correct", "metrics", "metadata")
"""These have a meaning of their own in the dict that a program returns, so no role can have such a name."""
_ROLE = re.compile(r"[A-Za-z0-9_-]{1,32}")


def check_role(role: object) -> None:
    """Names become keys of metrics and labels of time series, so they are short and plain."""
    if not (isinstance(role, str) and _ROLE.fullmatch(role)):
        raise InputError(f"A role's name has 1 to 32 ASCII letters, digits, '_' and '-', unlike {role!r:.80}.")
    if role in RESULT_KEYS:
        raise InputError(f"A role cannot be named '{role}', which is a key of a program's result.")


@dataclass(frozen=True)
class Endpoint:
    """Where a program finds the model. The key belongs to one episode, and stops working when that ends."""

    base_url: str
    """What the `openai` client takes. It ends in `/v1`."""
    api_key: str = field(repr=False)
    model: str

    @property
    def root_url(self) -> str:
        """What the `anthropic` client takes."""
        return self.base_url.removesuffix("/v1")

    def as_role(self, role: str) -> Self:
        """An endpoint whose replies have this role. Another server than a worker knows no roles, and is not told."""
        check_role(role)
        return self


class WorkerEndpoint(Endpoint):
    """Its key also names the role, because a key is the one thing that every client can be given."""

    def as_role(self, role: str) -> Self:
        check_role(role)
        return replace(self, api_key=f"{self.split_key(self.api_key)[0]}.{role}")

    @staticmethod
    def split_key(key: str) -> tuple[str, str]:
        """The episode's own key, and the role or nothing."""
        episode, _, role = key.partition(".")
        return episode, role
