"""Write topics/ from the code: `python scripts/export_topics.py`. A test fails when the two differ."""

import json
from pathlib import Path
from typing import Any

import msgspec
import yaml

from stream_rl.broker import archive
from stream_rl.config.deployment import KafkaConfig
from stream_rl.data.tasks import MAX_TASK_BYTES, MAX_TASK_DEPTH, RESERVED_KEYS
from stream_rl.stream import erasures, events, feedback, ledger_events, live_events, requests, stats
from stream_rl.stream.topics import Topics

FOLDER = Path(__file__).parent.parent / "topics"
DIALECT = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
TASK = {
    "title": "Task",
    "description": (
        f"One UTF-8 JSON object of at most {MAX_TASK_BYTES} bytes and {MAX_TASK_DEPTH} levels. "
        "Its fields are up to the environment; the built-in ones read question and ground_truth."
    ),
    "type": "object",
    "properties": dict.fromkeys(RESERVED_KEYS, False),
}
ONE_KIND = {"anyOf": [{"required": [kind]} for kind in ("reward", "correction", "better_than")]}


def render() -> dict[str, str]:
    topics = Topics("RUN")
    formats: dict[str, tuple[str, dict[str, Any]]] = {
        topics.tasks: ("JSON", TASK),
        topics.ready: ("MessagePack", msgspec.json.schema(events.READY.events)),
        topics.steps: ("MessagePack", msgspec.json.schema(events.STEPS.events)),
        topics.weights: ("MessagePack", msgspec.json.schema(ledger_events.LEDGER.events)),
        topics.live: ("MessagePack", msgspec.json.schema(live_events.LIVE.events)),
        topics.rewards: ("JSON", msgspec.json.schema(feedback.Feedback)["$defs"]["Feedback"] | ONE_KIND),
        topics.control: ("JSON", msgspec.json.schema(requests.CONTROL.events)),
        topics.erasures: ("JSON", msgspec.json.schema(erasures.ERASURES.events)),
        topics.stats: ("JSON", msgspec.json.schema(stats.STATS.events)),
        topics.dead_letters: ("JSON", msgspec.json.schema(events.DEAD_LETTERS.events)),
    }
    files, listing = {}, {}
    for spec in topics.specs(KafkaConfig().partitions):
        form, schema = formats[spec.name]
        listing[spec.name] = {"format": form, "partitions": spec.partitions, "settings": dict(spec.settings)}
        listing[spec.name]["schema"] = name = f"{spec.name.removeprefix('RUN.')}.schema.json"
        files[name] = json.dumps(DIALECT | schema, indent=2) + "\n"
    heading = (
        "# Written by scripts/export_topics.py. RUN stands for run.name.\n"
        "# Where a MessagePack topic's schema says base64, the record holds raw bytes.\n"
    )
    archives = {
        archive.archive_of(f"RUN{suffix}"): {"partitions": 1, "settings": dict(archive.SETTINGS)}
        for suffix in archive.SUFFIXES
    }
    note = "# Written by scripts/export_topics.py. The first erasure creates these, with their topics' retention.\n"
    return files | {
        "topics.yaml": heading + yaml.safe_dump(listing, sort_keys=False),
        "archives.yaml": note + yaml.safe_dump(archives, sort_keys=False),
    }


if __name__ == "__main__":
    for name, text in render().items():
        (FOLDER / name).write_text(text)
