"""What the monitor should say about a log, worked out in one plain pass that shares no code with it."""

import json
from collections import defaultdict

import pytest
from msgspec.structs import replace

from stream_rl.broker.log import read_all
from stream_rl.stream.events import READY, STEPS, EpisodeEnded, GroupFailed, GroupRewarded, StepTaken


async def records_of(log, topic):
    return [record async for chunk in read_all(log, topic) for record in chunk]


def recount(groups, events):
    """The newest record of each key on `stats`, as JSON values."""
    groups = {group.id: group for group in groups}
    steps = {(e.group, e.of, e.index): e.step for e in events if isinstance(e, StepTaken)}
    first, closed = {}, set()
    for event in events:
        if isinstance(event, EpisodeEnded) and event.final:
            first.setdefault((event.group, event.of.episode), event)
        elif isinstance(event, GroupRewarded | GroupFailed) and event.group not in closed:
            closed.add(event.group)
            for of, ending in getattr(event, "endings", ()):
                if (end := first.get((event.group, of.episode))) and end.of == of and end.ending.awaits_its_group:
                    first[event.group, of.episode] = replace(end, ending=ending)
    windows, verdicts, ids = defaultdict(list), defaultdict(list), defaultdict(list)
    for end in first.values():
        if end.ending.reason in ("done", "step_limit", "length_limit") and not end.ending.awaits_its_group:
            group, own = groups[end.group], [steps[end.group, end.of, index] for index in range(end.steps)]
            source = json.loads(group.task).get("data_source", "unknown")
            windows[source, own[0].version, group.round.validation].append((end.ending, own))
            if not group.round.validation:
                verdicts[group.task].append(end.ending.correct)
                ids[group.task].append(group.task_id)

    expected = {}
    for (source, version, validation), episodes in windows.items():
        taken = [step for _, own in episodes for step in own]
        expected[f"{'val' if validation else 'train'}/{version}/{source}"] = {
            "type": "WindowStats",
            "schema": 1,
            "source": source,
            "version": version,
            "validation": validation,
            "episodes": len(episodes),
            "reward": pytest.approx(sum(ending.reward for ending, _ in episodes) / len(episodes)),
            "pass_rate": sum(ending.correct for ending, _ in episodes) / len(episodes),
            "length": sum(len(step.reply) // 4 for step in taken) / len(episodes),
            "tool_error_rate": sum(step.tool_errors for step in taken) / len(taken),
        }
    tried = sorted((t for t in verdicts if len(verdicts[t]) > 1), key=lambda t: (-len(verdicts[t]), min(ids[t])))
    always = [min(ids[task]) for task in tried if all(verdicts[task])]
    never = [min(ids[task]) for task in tried if not any(verdicts[task])]
    expected["tasks"] = {
        "type": "TaskStats",
        "schema": 1,
        "always_solved": len(always),
        "sometimes_solved": len(tried) - len(always) - len(never),
        "never_solved": len(never),
        "always_solved_ids": always[:100],
        "never_solved_ids": never[:100],
    }
    return expected


async def recount_log(log, topics):
    groups = [READY.decode(record.value) for record in await records_of(log, topics.ready)]
    return recount(groups, [event for _, event in STEPS.decode_all("", await records_of(log, topics.steps))])


async def published_stats(log, topics):
    return {record.key.decode(): json.loads(record.value) for record in await records_of(log, topics.stats)}
