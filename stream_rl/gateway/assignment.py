"""Decides which of a gateway's versions answers a call. It does no I/O.

An episode goes to the candidate if a hash of its id is under the canary's share. So all gateways agree without a word
between them, and the candidate's number in the hash gives each canary other episodes. Only such a choice by chance is
a trial, and only a trial's feedback counts as a vote.
"""

import hashlib
import re
import secrets
from typing import NamedTuple

from stream_rl.chat_api.calls import ApiError, name_of


class Assignment(NamedTuple):
    version: int
    trial: int | None = None


class Held(NamedTuple):
    """The versions that a gateway can answer with at this moment."""

    served: int
    candidate: int | None = None
    share: float = 0.0

    @property
    def names(self) -> dict[str, int]:
        return {name_of(number): number for number in (self.served, self.candidate) if number is not None}

    def pinned(self, model: object) -> Assignment | None:
        """None unless the call's `model` has the form of a version's name."""
        if not isinstance(model, str) or not re.fullmatch("v[0-9]+", model):
            return None
        if model not in self.names:
            message = f"This gateway holds {' and '.join(self.names)}, and not {model[:30]}."
            hint = "A name of another form gets the served version."
            raise ApiError(404, f"{message} {hint}", param="model", code="model_not_found")
        return Assignment(self.names[model])

    def assign(self, episode: str, before: Assignment | None = None) -> Assignment:
        """`episode` is empty for a call without an id. `before` is what the episode's last call got."""
        if self.candidate is None:
            return Assignment(self.served)
        if before is not None and before.trial != self.candidate and before.version in self.names.values():
            return Assignment(before.version)
        digest = hashlib.blake2b(f"{self.candidate} {episode or secrets.token_hex(8)}".encode(), digest_size=8).digest()
        return Assignment(
            self.candidate if int.from_bytes(digest) < self.share * 2**64 else self.served, self.candidate
        )
