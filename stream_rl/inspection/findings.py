"""What goes into a report: a run's metrics rows, and a few episodes picked from all of them."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import msgspec

from stream_rl.broker.log import Log
from stream_rl.config.run_folder import RunFolder
from stream_rl.episodes import EndReason
from stream_rl.inspection.dead_letters import read_dead_letters
from stream_rl.inspection.episodes import Conversation, EpisodeReader, FoundEpisode, Newest
from stream_rl.inspection.feedback_counts import Tail, read_tail
from stream_rl.inspection.serving import Serving, read_serving
from stream_rl.inspection.turns import TurnReader
from stream_rl.stream.events import read_events
from stream_rl.stream.examples import NOUNS
from stream_rl.stream.ledger import Ledger
from stream_rl.stream.ledger_events import LEDGER, Verdict
from stream_rl.stream.rows import metrics_row
from stream_rl.stream.topics import Topics

_PAIRS = 5
_VALIDATION_TASKS = 50
"""The pairs are picked from this many."""
_OF_A_KIND = 3


@dataclass
class Findings:
    rows: list[dict[str, Any]]
    outcome: str
    pairs: list[tuple[Conversation, Conversation]]
    """A validation task at the first version that was scored, and at the last."""
    latest: dict[str, list[Conversation]] = field(default_factory=dict)
    """Training episodes, by how they came out."""
    problems: Counter[tuple[str, str]] = field(default_factory=Counter)
    """Failed tasks and dead letters, by reason."""
    serving: Serving | None = None
    feedback: tuple[Ledger, Tail] | None = None
    """What its feedback is counted from."""


async def from_log(log: Log, topics: Topics, reader: TurnReader, saved_rows: Sequence[dict[str, Any]] = ()) -> Findings:
    """`saved_rows`, from metrics.jsonl, stand in for the updates whose records have been deleted."""
    ledger = await Ledger.read(log, topics)
    scored = sorted(ledger.validations)
    validations: dict[int, list[FoundEpisode]] = {version: [] for version in scored[:1] + scored[-1:]}
    latest: defaultdict[str, Newest] = defaultdict(lambda: Newest(_OF_A_KIND))
    counts, offered = Counter[str](), set[tuple[str, str]]()
    async with EpisodeReader.open(log, topics) as episodes:
        async for found in episodes.past():
            example = found.example
            if found.reward is None:  # it was imitated
                continue
            version, _, slot, number = found.order
            if not found.is_validation:
                counts[kind := _kind(found)] += 1
                if (kind, example.baseline) not in offered:  # a group's episodes of one kind are much alike
                    offered.add((kind, example.baseline))
                    latest[kind].add(found)
            elif version in validations and number == 0 and slot < _VALIDATION_TASKS:
                validations[version].append(found)

    def readable(found: list[FoundEpisode]) -> list[Conversation]:
        return [one.conversation(reader, as_demonstration=False) for one in sorted(found, key=lambda one: one.order)]

    failed = [
        outcome for update in ledger.updates.values() for outcome in update.examples if outcome.result == "failed"
    ]
    problems = Counter((f"failed {NOUNS[outcome.source]}", outcome.reason) for outcome in failed)
    problems.update(("dead letter", letter.reason) for letter in await read_dead_letters(log, topics))
    rows = [*saved_rows, *map(metrics_row, ledger.updates.values()), *map(metrics_row, ledger.validations.values())]
    if ledger.last_verdict:
        events = read_events(log, topics.weights, LEDGER, skip_deleted=True)
        rows += [metrics_row(event) async for _, event in events if isinstance(event, Verdict)]
    distinct = {(row["update"], row["kind"], row.get("by", "gate"), row.get("request", "")): row for row in rows}
    return Findings(
        sorted(distinct.values(), key=lambda row: (row["update"], row["kind"])),
        f"The run ended because {ledger.ended.reason}." if ledger.ended else "The run has not ended.",
        _pairs([readable(found) for found in validations.values()]),
        {f"{kind} ({counts[kind]:,} in all)": readable(latest[kind].in_order()) for kind in sorted(latest)},
        problems,
        await read_serving(log, topics, ledger),
        (ledger, await read_tail(log, topics, ledger.traffic)),
    )


def from_folder(folder: RunFolder, reader: TurnReader) -> Findings:
    """For a run whose log was in memory. Its folder has the rows and the validation episodes."""
    rows = folder.read_metrics()
    scored = [row["update"] for row in rows if row["kind"] == "val" and folder.validation(row["update"]).exists()]
    saved = [_saved_validation(folder, version, reader) for version in dict.fromkeys(scored[:1] + scored[-1:])]
    return Findings(rows, "The run's log was in memory, so its training episodes are gone.", _pairs(saved))


def _saved_validation(folder: RunFolder, version: int, reader: TurnReader) -> list[Conversation]:
    lines = folder.validation(version).read_bytes().splitlines()[:_VALIDATION_TASKS]
    return [
        Conversation(
            task_id=f"line {number}",
            task=saved["task"],
            group=f"v{version}",
            episode=0,
            validation=True,
            version=version,
            reward=saved["reward"],
            correct=saved["correct"],
            end_reason=EndReason(saved["reason"]),
            error=saved["error"],
            turns=reader.turns_of_text(saved["steps"]),
            rewards=saved.get("rewards", msgspec.UNSET),
        )
        for number, saved in enumerate(map(msgspec.json.decode, lines), 1)
    ]


def _kind(found: FoundEpisode) -> str:
    ending = found.episode.ending
    if ending.reason is EndReason.DONE:
        return "Correct" if ending.correct else "Wrong"
    return f"Ended by {ending.reason.value}"


def _pairs(validations: list[list[Conversation]]) -> list[tuple[Conversation, Conversation]]:
    """Tasks whose result changed come first, be it for better or worse."""
    if len(validations) < 2:
        return []
    after = {one.task_id: one for one in validations[1]}
    pairs = [(one, later) for one in validations[0] if (later := after.get(one.task_id)) and later.task == one.task]
    return sorted(pairs, key=lambda pair: pair[0].correct == pair[1].correct)[:_PAIRS]
