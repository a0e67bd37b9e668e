"""A run's last retraction, as `status`, the report and the console show it."""

from typing import Any

import msgspec

from stream_rl.episodes import version_in_words
from stream_rl.stream.ledger_events import RunState


class RetractionStatus(msgspec.Struct, frozen=True):
    feedback: int
    first_version: int | None
    clean_version: int | None
    """What gateways went back to, if they had to."""
    updates: int
    done: int
    """How many of those have been done again."""
    version: int | None
    """Their result, once there is one."""

    @property
    def in_words(self) -> str:
        progress = f"version {self.version} is their result" if self.version else f"{self.done:,} are done"
        return _in_words(self.feedback, self.first_version, self.clean_version, self.updates) + f"; {progress}" * bool(
            self.updates
        )


def retraction_status(run: RunState) -> RetractionStatus | None:
    if (last := run.last_retraction) is None:
        return None
    result = last.at + 1 if 0 < last.updates == last.done else None
    return RetractionStatus(last.feedback, last.first_version, last.clean_version, last.updates, last.done, result)


def retraction_in_words(row: dict[str, Any]) -> str:
    """From its row in metrics.jsonl."""
    return _in_words(row["feedback"], row["first_version"], row["clean_version"], row["updates"])


def _in_words(feedback: int, first: int | None, clean: int | None, updates: int) -> str:
    parts = [f"{feedback:,} pieces of feedback are retracted"]
    parts.append(
        "no version learned from them" if first is None else f"version {first} was the first to learn from them"
    )
    parts += [f"gateways go back to {version_in_words(clean)}"] if clean is not None else []
    return "; ".join(parts + [f"{updates:,} updates are done again without them"] * bool(updates))
