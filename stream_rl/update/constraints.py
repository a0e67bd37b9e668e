"""The masks that a batch's constrained replies were drawn under, worked out again from their grammars."""

import logging
from collections.abc import Sequence

import numpy as np

from stream_rl.episodes import TOKEN, Episode, Objective, TokenStep, grammars_of
from stream_rl.model.grammars import GrammarError, Grammars
from stream_rl.stream.examples import Example
from stream_rl.update.samples import Choices

logger = logging.getLogger(__name__)


def screen_grammars(examples: Sequence[Example], grammars: Grammars) -> None:
    """Set aside the episodes whose grammar does not compile, or cannot have drawn their reply."""
    for example in examples:
        for episode in example.episodes:
            if fault := _fault_in(episode, example.objective, grammars):
                example.set_aside(episode, f"an episode has {fault}")


def _fault_in(episode: Episode, objective: Objective, grammars: Grammars) -> str:
    for step, text in zip(episode.steps, grammars_of(episode.steps), strict=True):
        try:
            if text and not grammars.compiled(text).begins_with(_reply_of(step)) and objective == "reinforce":
                return "a reply that its grammar does not allow"
        except GrammarError:  # the cause may quote a user's schema, and this goes into the ledger
            return "a grammar that cannot be compiled"
    return ""


class Masks:
    """One instance serves one update, and holds each distinct mask once."""

    def __init__(self, grammars: Grammars) -> None:
        self._grammars = grammars
        self._seen: dict[bytes, bytes | None] = {}
        """None stands for a mask that allows one token."""

    def of(self, episode: Episode, objective: Objective) -> list[Choices | None]:
        """For each step. It is None for one that is trained without a mask."""
        pairs = zip(episode.steps, grammars_of(episode.steps), strict=True)
        return [self._of_reply(_reply_of(step), text, objective) if text else None for step, text in pairs]

    def _of_reply(self, tokens: list[int], text: str, objective: Objective) -> Choices | None:
        masks = [self._shared(mask) for mask in self._grammars.trusted(text).masks(tokens)]
        if len(masks) < len(tokens):
            if objective == "imitate":
                return None
            logger.warning("A reply has a token that its grammar's mask lacks, so it is trained only up to there.")
        return {place: mask for place, mask in enumerate(masks) if mask is not None}

    def _shared(self, mask: bytes) -> bytes | None:
        if mask not in self._seen:
            self._seen[mask] = mask if int.from_bytes(mask).bit_count() > 1 else None
        return self._seen[mask]


def _reply_of(step: TokenStep) -> list[int]:
    tokens: list[int] = np.frombuffer(step.reply, TOKEN).tolist()
    return tokens
