"""A small taskset in verifiers' format. It stands in for one from the Environments Hub, and needs no download."""

import random
import re
from collections.abc import Iterator

import verifiers.v1 as vf

__all__ = ["LargerNumberTaskset"]


class LargerNumberData(vf.TaskData):
    answer: str


class LargerNumberTask(vf.Task[LargerNumberData]):
    @vf.reward(weight=1.0)
    async def correct(self, trace: vf.Trace) -> float:
        return float(re.findall(r"\d+", trace.last_reply)[-1:] == [self.data.answer])


class LargerNumberTaskset(vf.Taskset[LargerNumberTask]):
    INFINITE = True

    def load(self) -> Iterator[LargerNumberTask]:
        draw = random.Random(0)
        while True:
            a, b = draw.sample(range(10, 100), 2)
            prompt = f"Which is larger, {a} or {b}? End your reply with that number."
            yield LargerNumberTask(LargerNumberData(prompt=prompt, answer=str(max(a, b))), self.config.task)
