"""Users of a real gateway that may die at any moment. What it told them is checked against the log."""

import contextlib
import itertools
import json
import random
import threading
import time
from collections import Counter

import openai

from stream_rl.broker.log import read_all
from stream_rl.stream.erasures import Erasures
from stream_rl.stream.ledger import Ledger
from stream_rl.stream.live_events import LIVE, Replied
from tests.support.commands import wait_for

WINDOW = 8
WAYS = ["once", "early", "twice", "late", "never", "astray", "correction", "preference"]


def client_for(port):
    return openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0, timeout=30)


class Users(threading.Thread):
    def __init__(self, port, seed):
        super().__init__(daemon=True)
        self.client, self.rng = client_for(port), random.Random(seed)
        self.others = []
        """Further gateways. Any call may go to one of them."""
        self.leave, self.past, self.numbers = threading.Event(), [], itertools.count()
        self.logged, self.accepted, self.aborted = set(), set(), set()
        """The replies that were promised, as id and choice, and the numbers of feedback."""
        self.last_unrated = "nobody"
        self.meant = {}
        """For each number of feedback, how it was given and the episode that it is about."""

    def run(self):
        for number, way in enumerate(itertools.cycle(self.rng.sample(WAYS, len(WAYS)))):
            if self.leave.wait(0.2):
                return
            with contextlib.suppress(openai.APIConnectionError, openai.InternalServerError):
                self.visit(f"visit-{number}", way)

    def visit(self, episode, way):
        value, messages = self.rng.random(), []
        if way == "early":
            self.send(way, episode, reward=value)
        for choices in (1, 2 if way == "preference" else 1):
            messages.append({"role": "user", "content": "Go on."})
            response = self.rng.choice([self.client, *self.others]).chat.completions.with_raw_response.create(
                model="any", messages=messages, n=choices, extra_headers={"X-Episode-Id": episode}
            )
            messages.append((reply := response.parse()).choices[0].message)
            if response.headers["X-Logged"] == "true":
                self.logged.update((reply.id, choice) for choice in range(choices))
        for given in {"once": [value], "twice": [-1.0, value]}.get(way, []):
            self.send(way, episode, reward=given, id="thumb")
        if way == "astray":
            self.send(way, "nobody", reward=value)
        elif way == "correction":
            self.send(way, episode, target=reply.id, correction="a")
        elif way == "preference":
            self.send(way, episode, target=f"{reply.id}:1", better_than=f"{reply.id}:0")
        elif way == "never":
            self.last_unrated = episode
        elif way == "late":
            self.past.append((time.monotonic(), episode))
        while self.past and time.monotonic() > self.past[0][0] + 2 * WINDOW:
            self.send("late", self.past[0][1], reward=value, id="thumb")
            del self.past[0]

    def wait_for_replies(self, count):
        before = len(self.logged)
        wait_for(lambda: len(self.logged) >= before + count)

    def feedback(self, way, episode, **fields):
        """The learner ignores its number, which tells it apart in the log."""
        self.meant[number := next(self.numbers)] = way, episode
        return {"target": episode, **fields, "number": number}

    def send(self, way, episode, **fields):
        self.client.post("/rewards", body=(body := self.feedback(way, episode, **fields)), cast_to=object)
        self.accepted.add(body["number"])

    async def check(self, log, topics):
        """Return how much feedback of each way the updates took."""
        live = {one.offset: LIVE.decode(one.value) async for records in read_all(log, topics.live) for one in records}
        events = live.values()
        replies = Counter((one.reply, one.choice) for one in events if isinstance(one, Replied))
        sent = {one.offset: json.loads(one.value) async for records in read_all(log, topics.rewards) for one in records}
        pieces = Counter(one["number"] for one in sent.values())
        for what, promised, found in (("replies", self.logged, replies), ("feedback", self.accepted, pieces)):
            assert not promised - found.keys(), f"promised {what} that the log lacks: {promised - found.keys()}"
            assert max(found.values()) == 1, f"{what} that the log has twice: {found.most_common(3)}"
        assert not self.aborted & pieces.keys()

        ledger, taken = await Ledger.read(log, topics), []
        sides = {one.step.version == one.trial for one in events if isinstance(one, Replied) and one.trial is not None}
        assert sides == {True, False}, "no canary gave its users both versions"
        assert ledger.canary is None, "the run ended with a canary"
        erased = (await Erasures.read(log, topics)).replies
        for example in (one for update in ledger.updates.values() for one in update.examples):
            for pointer in example.episodes + example.left_out if example.source == "traffic" else ():
                if pointer.offsets[0] in erased:
                    continue
                own = [sent[offset] for offset in pointer.feedback]
                ratings = [one["reward"] for one in own if "reward" in one]
                assert all(self.meant[one["number"]][1] == live[pointer.offsets[0]].episode for one in own), (
                    "feedback went astray"
                )
                assert ratings == ([] if pointer.reward is None else [pointer.reward]), "a reward is not as it was sent"
                taken += [] if pointer.is_corrected else [one["number"] for one in own]
        assert len(set(taken)) == len(taken), "feedback was taken twice"
        return Counter(self.meant[number][0] for number in taken)
