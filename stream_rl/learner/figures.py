"""What came of a batch or a validation: each example's outcome, and the figures of its row in metrics.jsonl."""

import logging
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Collection, Sequence
from typing import Any

import msgspec
import numpy as np

from stream_rl.batching.batcher import Batch
from stream_rl.config.sources import source_of
from stream_rl.episodes import MAX_ROLES, NO_VERSION
from stream_rl.learner.metrics import LEARNER_IDLE
from stream_rl.runtime.escaping import one_line
from stream_rl.stream.examples import NOUNS, Example, LoggedEpisode, Outcome
from stream_rl.stream.traffic_state import FEEDBACK_OUTCOMES, TrafficProgress, TrafficState
from stream_rl.update.updater import UpdateResult

_MOST_METRICS = 100
logger = logging.getLogger(__name__)


def outcomes_of(examples: Sequence[Example], result: UpdateResult) -> list[Outcome]:
    def outcome(example: Example, has_signal: bool) -> Outcome:
        if not example.episodes:
            return example.outcome("failed", example.problem)
        if not has_signal:
            return example.outcome("no_signal", "none of its episodes has an advantage")
        if not result.changed:
            return example.outcome("failed", "the gradient of its batch was not finite")
        return example.outcome("trained", example.problem)

    return [outcome(*pair) for pair in zip(examples, result.has_signal, strict=True)]


def batch_metrics(batch: Batch, outcomes: Sequence[Outcome], number: int, sources: Collection[str]) -> dict[str, Any]:
    """What is imitated counts among the outcomes. It was neither sampled nor graded, so it is in nothing else."""
    examples = [example for example in batch.examples if example.objective == "reinforce"]
    steps = [step for episode in _episodes_of(examples) for step in episode.steps if step.version != NO_VERSION]
    bounded = _episodes_of([example for example in examples if not example.may_be_stale])
    results, tokens = Counter(outcome.result for outcome in outcomes), sum(step.sampled for step in steps)
    demonstrations = sum(example.source == "demonstrations" for example in batch.examples)
    live = [pair for pair in zip(batch.examples, outcomes, strict=True) if pair[0].source == "traffic"]
    return {
        **_rewards_of(examples),
        "staleness": max((number - 1 - step.version for episode in bounded for step in episode.steps), default=0),
        "mean_staleness": sum((number - 1 - step.version) * step.sampled for step in steps) / max(1, tokens),
        **{result: results[result] for result in ("trained", "no_signal", "failed")},
        "end_reasons": _end_reasons(examples),
        "cut_short": sum(example.is_cut_short for example in examples),
        "set_aside": sum(example.set_aside_count for example in examples),
        "sampled_tokens": tokens,
        **({"demonstrations": demonstrations} if demonstrations else {}),
        **({"live": _live_metrics(live, batch.traffic, number)} if batch.traffic else {}),
        **_own_metrics(examples),
        **_by_role(examples),
        **by_source(examples, sources, lambda members: {"tasks": len(members), **_rewards_of(members)}),
    }


def by_source(
    examples: Sequence[Example], names: Collection[str], figures: Callable[[list[Example]], dict[str, Any]]
) -> dict[str, Any]:
    """A row's `sources`: the figures of each of the config's `sources` that has a task among these examples."""
    own: dict[str | None, list[Example]] = {name: [] for name in names}
    for example in examples if names else ():
        if example.group:
            own.get(source_of(msgspec.json.decode(example.group.task), names), []).append(example)
    return {"sources": {name: figures(members) for name, members in own.items() if members}} if names else {}


def validation_metrics(examples: Sequence[Example]) -> dict[str, Any]:
    return {
        **scores_of(examples),
        "failed_episodes": sum(example.size - len(example.episodes) for example in examples),
        "end_reasons": _end_reasons(examples),
        **_own_metrics(examples),
        **_by_role(examples),
    }


def scores_of(examples: Sequence[Example]) -> dict[str, Any]:
    """An episode that could not be graded counts as wrong, so the score is always over the same tasks."""
    correct = sum(episode.ending.correct for episode in _episodes_of(examples))
    episodes = sum(example.size for example in examples)
    return {"pass_at_1": correct / episodes, "reward": _rewards_of(examples)["reward"], "tasks": len(examples)}


def warn_of_failures(examples: Sequence[Example]) -> None:
    failed: dict[str, list[Example]] = {}
    for example in examples:
        if not example.episodes:
            failed.setdefault(example.problem, []).append(example)
    for reason, (first, *rest) in list(failed.items())[:10]:
        others = f" and {len(rest)} more" if rest else ""
        logger.warning(
            "%s %s%s failed: %s.", NOUNS[first.source].capitalize(), one_line(first.logged_id), others, reason
        )
    if partial := [example for example in examples if example.episodes and example.problem]:
        left_out = sum(example.size - len(example.episodes) for example in partial)
        logger.warning("Episodes that were left out: %d. The first: %s.", left_out, one_line(partial[0].problem))


def _live_metrics(taken: Sequence[tuple[Example, Outcome]], progress: TrafficProgress, number: int) -> dict[str, Any]:
    """The counts are of all that the update accounts for, and the rest is about the episodes that it took."""
    (results := TrafficState()).count(progress, [outcome for _, outcome in taken])
    episodes = [episode for example, _ in taken for episode in example.ended if example.objective == "reinforce"]
    latencies = [reply.seconds for episode in episodes for reply in episode.replies if not reply.origin]
    versions = [{step.version for step in episode.steps} - {NO_VERSION} for episode in episodes]
    feedback = Counter[str]()
    for reason, count in results.feedback.items():
        feedback.update({FEEDBACK_OUTCOMES[reason]: count} if reason in FEEDBACK_OUTCOMES else {})
    decided = sum(results.results.values())
    return {
        **results.results,
        "unrated": max(0, progress.episodes - decided),
        "episodes": max(progress.episodes, decided),
        "rated": progress.rated,
        "feedback": dict(feedback),
        "reward": _mean([episode.ending.reward for episode in episodes if episode.has_a_reward]),
        "age": _mean([number - 1 - min(own) for own in versions if own]),
        "latency": float(np.median(latencies)) if latencies else None,
    }


def _episodes_of(examples: Sequence[Example]) -> list[LoggedEpisode]:
    return [episode for example in examples for episode in example.episodes]


def _rewards_of(examples: Sequence[Example]) -> dict[str, float | None]:
    endings = [episode.ending for episode in _episodes_of(examples) if episode.has_a_reward]
    return {"reward": _mean([one.reward for one in endings]), "pass_rate": _mean([one.correct for one in endings])}


def _mean(values: Sequence[float]) -> float | None:
    return sum(values) / len(values) if values else None


def _own_metrics(examples: Sequence[Example]) -> dict[str, Any]:
    """The mean of each figure that environments and rewards gave, over the episodes that have it."""
    given = [episode.ending.metrics for episode in _episodes_of(examples)]
    names = Counter(name for figures in given for name in figures).most_common(_MOST_METRICS)
    means = {name: sum(figures.get(name, 0.0) for figures in given) / count for name, count in sorted(names)}
    return {"metrics": means} if means else {}


def _by_role(examples: Sequence[Example]) -> dict[str, Any]:
    """A row's `roles`. Programs may make up any number of names, so it has only those in the most episodes."""
    rewards, tokens = defaultdict[str, list[float]](list), Counter[str]()
    for episode in _episodes_of(examples):
        for role in filter(episode.ending.has_reward_for, {step.role_name for step in episode.steps} - {""}):
            rewards[role].append(episode.ending.reward_of(role))
        for step in episode.steps:
            tokens[step.role_name] += step.sampled
    shown = sorted(rewards, key=lambda role: (-len(rewards[role]), role))[:MAX_ROLES]
    roles = {
        role: {"episodes": len(rewards[role]), "reward": _mean(rewards[role]), "sampled_tokens": tokens[role]}
        for role in sorted(shown)
    }
    return {"roles": roles} if roles else {}


def _end_reasons(examples: Sequence[Example]) -> dict[str, int]:
    return dict(Counter(episode.ending.reason.value for example in examples for episode in example.ended))


class Pace:
    """Throughput over the last few updates. One alone says little, since its batch may have been waiting."""

    def __init__(self) -> None:
        self._last, self._idle = time.monotonic(), LEARNER_IDLE.ran
        self._recent: deque[tuple[int, float]] = deque(maxlen=5)

    def lap(self, tokens: int) -> dict[str, float]:
        now = time.monotonic()
        seconds, self._last = now - self._last, now
        self._recent.append((tokens, seconds))
        rate = sum(tokens for tokens, _ in self._recent) / sum(seconds for _, seconds in self._recent)
        idle_before, self._idle = self._idle, LEARNER_IDLE.ran
        return {"seconds": seconds, "idle_seconds": min(seconds, self._idle - idle_before), "tokens_per_second": rate}
