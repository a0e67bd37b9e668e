"""Turns the records of earlier releases into today's, as they are read. No other code knows the old shapes.

Each of today's events that has changed needs a field that its old shapes lack. So an old record fails to decode, and
only then comes here, as plain values. Nothing is written back, and tests/golden has a sample of every shape.
"""

import re
from collections.abc import Callable
from typing import Any

from stream_rl.broker.log import Log

Fields = dict[str, Any]

_DEMONSTRATION_ID = re.compile(r"demonstration-[0-9a-f]{12}-[0-9]+-[0-9]+")
_NOT_FINITE = "the gradient of its batch was not finite"


def upgraded(event: Fields) -> Fields:
    """Garbage may raise LookupError or TypeError."""
    return _BY_TYPE.get(event["type"], dict)(event)


async def has_topic(log: Log, topic: str) -> bool:
    """A stored run lacks the topics that later releases added, until a service opens it. Looking creates none."""
    return topic in await log.partition_counts()


def _group(old: Fields) -> Fields:
    """A group without a `due` was trained in its own round."""
    return old | {"due": old["round"][0]} if old.get("due") is None else old


def _updated(old: Fields) -> Fields:
    """Up to schema 2, it listed its groups in `outcomes`, and its live episodes apart from them in `live`."""
    if "examples" in old:
        return old
    live = old.get("live")
    examples = [_group_outcome(one, old["metrics"]) for one in old["outcomes"]]
    examples += [_live_outcome(one, live) for one in live.get("taken", ())] if live else []
    # Its loss was one mean over all tokens, whatever their objective, and a redo must give the same bits.
    hyperparameters = old["hyperparameters"] | {"one_denominator": True}
    return old | {"examples": examples, "traffic": live and _progress(live), "hyperparameters": hyperparameters}


def _group_outcome(old: Fields, metrics: Fields) -> Fields:
    is_imitated = "demonstrations" in metrics and _DEMONSTRATION_ID.fullmatch(old["task_id"])
    return old | {
        "id": old["task_id"],
        "source": "demonstrations" if is_imitated else "tasks",
        "objective": "imitate" if is_imitated else "reinforce",
        "baseline": old["group"],
        "episodes": [["steps", of] for of in old["tries"]],
    }


def _live_outcome(old: Fields, account: Fields) -> Fields:
    sampling = {"temperature": account.get("temperature", 1.0)}
    pointers: list[Any] = [["live", old["steps"], sampling, old["reward"], None if old["rated"] else []]]
    was_used = old["result"] != "failed" or old.get("reason") == _NOT_FINITE
    return old | {
        "id": old["episode"],
        "source": "traffic",
        "objective": "reinforce",
        "baseline": "traffic",
        "episodes": pointers if was_used else [],
        "left_out": [] if was_used else pointers,
    }


def _skipped(old: Fields) -> Fields:
    return old if "traffic" in old else old | {"traffic": _progress(old["live"])}


def _progress(old: Fields) -> Fields:
    """It gave an outcome to every episode that had ended, and no feedback counted for them afterwards."""
    episodes = sum(old["skipped"].values()) + len(old.get("taken", ()))
    return old | {"episodes": episodes, "silence_from": old["until"], "closes": True}


def _traffic_state(old: Fields) -> Fields:
    until, results = old["until"], dict(old["results"])
    counts = {"episodes": results.pop("unrated") + sum(results.values()), "results": results}
    return old | counts | {"silence_from": until, "closed_until": until}


def _verdict(old: Fields) -> Fields:
    return old if "result" in old else old | {"result": "promoted" if old["promoted"] else "refused"}


def _snapshot(old: Fields) -> Fields:
    """In schema 2, `feed` held the state of the tasks and of the dead letters, with the first data set apart."""
    if "tasks" in old:
        return old
    feed, state = old["feed"], old["state"]
    data_sets = [feed["data_set"], *feed.get("other_data_sets", ())] if feed.get("data_set") else []
    # Demonstrations filled every update from the first on, and their file was not named.
    a_batch = int(state["figures"].get("demonstrations", 0))
    demonstrations = {"": a_batch * state["latest"]["number"]} if a_batch else {}
    start = state["live"]["start"] if "live" in state else {}
    return old | {
        "state": state | ({"traffic": _traffic_state(state["live"])} if "live" in state else {}),
        "feedback": {"live_from": start.get("live", 0), "rewards_from": start.get("rewards", 0)},
        "tasks": feed | {"data_sets": data_sets, "demonstrations": demonstrations},
        "dead_letters": {
            "count": feed["dead_letters"],
            "until": feed["dead_letters_from"],
            "newest": feed["newest_dead_letters"],
        },
    }


_BY_TYPE: dict[str, Callable[[Fields], Fields]] = {
    "Group": _group,
    "Updated": _updated,
    "Skipped": _skipped,
    "Judged": _verdict,
    "RunSnapshot": _snapshot,
}
