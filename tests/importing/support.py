"""A run in memory that takes imports, with a learner that only commits what it takes."""

import contextlib
import json

import numpy as np

from stream_rl.config.loading import as_config
from stream_rl.episodes import TOKEN
from stream_rl.importing.importer import import_rows
from stream_rl.importing.inputs import rows_of, run_rows
from stream_rl.inspection.audit import audit
from stream_rl.rollout.chat_format import ChatFormat
from stream_rl.stream.live_events import LIVE, Replied
from tests.batching.bench import Bench
from tests.support.models import tiny_tokenizer

CHAT = ChatFormat(tiny_tokenizer())
HOUR = 3600


def talk(*texts):
    return [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]


class Run(Bench):
    """Its window is longer than any test waits."""

    def __init__(self, folder, chat=CHAT, **serve):
        super().__init__(**{"reward_window": HOUR, "episodes_per_update": 32} | serve)
        self.files, self.chat = folder, chat
        self.config = as_config(None, ["run.name=run", f"run.dir={folder / 'run'}", "model.name=model"])

    async def imports(self, rows, name="rows.jsonl"):
        (file := self.files / name).write_text("".join(json.dumps(row) + "\n" for row in rows))
        return await self.imports_file(file)

    async def imports_file(self, file):
        return await self._import(*rows_of(file, self.config))

    async def imports_run(self, config, log):
        return await self._import("old", run_rows(config, log))

    async def _import(self, name, rows):
        return await import_rows(self.config, self.chat, name, rows, contextlib.nullcontext(self.log), lambda _: None)

    def records(self, topic):
        return self.log._topics[topic][0].records

    @property
    def replies(self):
        return [one for record in self.records("run.live") if isinstance(one := LIVE.decode(record.value), Replied)]

    @property
    def feedback(self):
        return [json.loads(record.value) for record in self.records("run.rewards")]

    def text_of(self, step):
        return self.chat.decode(np.frombuffer(step.reply, TOKEN).tolist()).removesuffix("<|im_end|>")

    async def lessons(self, **serve):
        """Each reply that a learner trains, with its advantage. A correction's is `imitate`."""
        found = []
        async with self.learner(**serve):
            while examples := await self.update(within=40):
                for episode in (episode for example in examples for episode in example.episodes):
                    if episode.advantages is None:
                        found.append((bytes(np.frombuffer(episode.steps[0].reply, TOKEN).tolist()).decode(), "imitate"))
                    else:
                        found += zip(map(self.text_of, episode.steps), episode.advantages, strict=True)
        assert not (await audit(self.log, self.topics)).breaches
        return sorted((lesson for lesson in found if lesson[1]), key=str)
