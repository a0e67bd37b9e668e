"""Kills, freezes, cuts off and rolls back a real `stream-rl train` at seeded random moments, then audits its log.

The run trains on tasks and on the traffic of its gateway, whose ratings are early, late, repeated or for nothing, and
whose users also correct and compare replies. Another producer holds a transaction open on `rewards` for a while.
Versions pass the gate and then a canary. A second gateway disagrees about one canary, and the learner dies between the
gate's verdict and the next. A source is retracted and a user erased while the learner, a gateway and the broker die.

make chaos ARGS="--kills 300 --seed 0"     on three real brokers
make chaos ARGS="--kills 20 --embedded"    on the broker that `train` runs itself
"""

import argparse
import asyncio
import contextlib
import itertools
import json
import os
import random
import re
import subprocess
import tempfile
import threading
import time
from collections import Counter
from pathlib import Path

import openai
import psutil
from aiokafka import AIOKafkaProducer

from stream_rl.broker.log import read_all
from stream_rl.config import load_config
from stream_rl.launcher.retracting import retract
from stream_rl.runtime.processes import free_port
from stream_rl.stream.connection import visit_run
from stream_rl.stream.ledger import Ledger
from stream_rl.stream.topics import Topics
from tests.support import ROOT, models
from tests.support.brokers import Brokers
from tests.support.commands import COMMAND, alive, audit, metrics, services_of, started, stream_rl, wait_for
from tests.support.users import WAYS, WINDOW, Users, client_for

FREEZE_SECONDS = 11  # longer than a worker's session with the broker
MARKER = "eves-secret"


def write_config(folder, broker, port):
    models.tiny_model().save_pretrained(folder / "model")
    models.tiny_tokenizer().save_pretrained(folder / "model")
    (folder / "tasks.jsonl").write_text("".join(f'{{"question": "task {i}"}}\n' for i in range(50)))
    config = {
        "run": {"name": "chaos", "dir": str(folder / "run")},
        "broker": broker,
        "kafka": {"partitions": 4},
        "model": {"name": str(folder / "model"), "device": "cpu"},
        "agent": {"args": {"system_prompt": "Play."}},
        "env": {"class": f"{ROOT}/tests/support/games.py:LetterGame", "args": {"turns": 4, "pause": 0.1}},
        "data": {"train": str(folder / "tasks.jsonl"), "holdout": 4},
        "rollout": {"workers": 2, "group_size": 4, "max_staleness": 2, "max_response_length": 400},
        "serve": {"port": port, "reward_window": WINDOW, "max_drop": 1, "canary": 0.5},
        "train": {"updates": None, "groups_per_update": 3, "lr": 1e-4, "checkpoint_every": 7, "val_every": 9},
    }
    (folder / "config.yaml").write_text(json.dumps(config))
    return folder / "config.yaml"


class Chaos:
    def __init__(self, folder, seed, brokers):
        self.brokers, self.cuts, self.rollbacks = brokers, 0, []
        self.most_in_a_round = 12 if brokers else 6
        self.rng, self.run, self.output = random.Random(seed), folder / "run", folder / "output.txt"
        self.kills, self.freezes = Counter(), Counter()

    def progress(self, train):
        """Wait for one more update, so that most blows land on work in flight."""
        seen = len(metrics(self.run, "train"))
        wait_for(lambda: len(metrics(self.run, "train")) > seen or train.poll() is not None, timeout=300)
        assert train.poll() is None, self.output.read_text()[-3000:]

    def pick(self, train, role):
        if role == "broker" and self.brokers:
            return psutil.Process(self.rng.choice(list(self.brokers.processes.values())).pid)
        found = []
        wait_for(lambda: found.extend(services_of(train, role)) or found)
        return self.rng.choice(found)

    def kill(self, train, role):
        (victim := self.pick(train, role)).kill()
        wait_for(lambda: not alive(victim))
        if role == "broker" and self.brokers:
            self.brokers.start(next(n for n, process in self.brokers.processes.items() if process.pid == victim.pid))
        self.kills[role] += 1

    def freeze(self, train, role):
        def thaw():
            with contextlib.suppress(psutil.NoSuchProcess):
                victim.resume()

        (victim := self.pick(train, role)).suspend()
        threading.Timer(FREEZE_SECONDS, thaw).start()
        self.freezes[role] += 1

    def cut(self):
        (link := self.rng.choice(self.brokers.links)).cut()
        threading.Timer(self.rng.uniform(1, FREEZE_SECONDS), link.mend).start()
        self.cuts += 1

    def roll_back(self):
        """The learner may be killed before it gets to it. A checkpoint that it deletes meanwhile is refused."""
        wanted = subprocess.Popen([*COMMAND, "rollback", self.run, "--to", "best"], stdout=subprocess.DEVNULL)
        self.rollbacks.append(wanted)
        return wanted

    def strike(self, train, kills):
        """Rounds of a few kills, so that some land during a recovery. Some rounds begin with another blow."""
        roles, rounds = [], 0
        while self.kills.total() < kills:
            self.progress(train)
            time.sleep(self.rng.uniform(0, 1))
            count = min(self.rng.randint(1, self.most_in_a_round), kills - self.kills.total())
            if rounds % 3 == 0:
                self.freeze(train, ["worker", "learner", "broker", "serve"][rounds // 3 % 4])
            elif rounds % 3 == 2 and self.brokers:
                self.cut()
            if rounds % 6 == 1 and all(asked.poll() is not None for asked in self.rollbacks):
                self.roll_back()
            for _ in range(count):
                roles = roles or self.rng.sample(["worker", "worker", "learner", "broker", "serve"], 5)
                self.kill(train, roles.pop())
                time.sleep(self.rng.choice([0, 0.3, 3]) * self.rng.random())
            rounds += 1
            print(f"{self.kills.total()} kills, {len(metrics(self.run, 'train'))} updates", flush=True)
        self.progress(train)
        for asked in self.rollbacks:
            asked.wait(300)

    def strand_a_spool(self, train, users):
        """The gateway dies while no broker answers, so its spool alone has what it promised meanwhile."""
        users.wait_for_replies(1)
        pids = (
            [one.pid for one in self.brokers.processes.values()] if self.brokers else [self.pick(train, "broker").pid]
        )
        with contextlib.ExitStack() as frozen:
            for broker in map(psutil.Process, pids):
                broker.suspend()
                frozen.callback(broker.resume)
            users.wait_for_replies(6)
            self.kill(train, "serve")

    def disagree_about_a_canary(self, train, users, config):
        """A second gateway loses its way to the weights, so only the first takes part in the next canary.

        Users talk to both, also within an episode. That candidate is then promoted by hand, while the learner is down.
        """

        def held_by(client):
            with contextlib.suppress(openai.APIConnectionError):
                return {model.id for model in client.models.list() if re.fullmatch(r"v\d+", model.id)}

        (store := self.run.with_name("second-store")).symlink_to(self.run / "weights")
        url = store.as_uri()  # a path would be resolved once, and the link never used
        own = f"serve.port={(port := free_port())}", f"weights.store={url}", f"weights.cache={store}-cache"
        with started("serve", self.run, *own, output=self.run.with_name("second-gateway.txt")):
            wait_for(lambda: held_by(client_for(port)))
            users.others.append(client_for(port))
            store.unlink()
            newest = asyncio.run(read_ledger(config)).version.number
            while not ((canary := asyncio.run(read_ledger(config)).canary) and canary.version > newest):
                if canary:  # nothing else might end it soon
                    self.roll_back().wait(300)
                self.progress(train)
            wait_for(lambda: f"v{canary.version}" in (held_by(users.client) or ()))
            users.wait_for_replies(24)
            assert f"v{canary.version}" not in held_by(users.others[0])
            self.kill(train, "learner")
            stream_rl("promote", self.run, "--version", canary.version)
            store.symlink_to(self.run / "weights")
            wait_for(lambda: held_by(users.others[0]) == held_by(users.client))
            users.others.clear()

    def take_back(self, train, users, config):
        """Both commands are under way while the learner, a gateway and the broker die, in any order."""

        def call(episode, **options):
            said, headers = [{"role": "user", "content": episode}], {"X-Episode-Id": episode}
            users.client.chat.completions.create(model="any", messages=said, extra_headers=headers, **options)

        for number in itertools.count():  # a rollback may abandon the version that replied
            with contextlib.suppress(openai.APIConnectionError, openai.InternalServerError):
                call(f"{MARKER}-{number}", user="eve")
                users.client.post(
                    "/rewards", body=users.feedback("erased", f"{MARKER}-{number}", reward=1.0), cast_to=object
                )
                call(f"poisoned-{number}")
                users.send("retracted", f"poisoned-{number}", reward=-1.0, source="crm")
            self.progress(train)
            if "retracted" in dict(users.meant.values()) and blame_on("crm", config).first_version:
                break
        commands = ["retract", self.run, "--source", "crm"], ["erase", self.run, "--user", "eve", "--retrain", "--wait"]
        with contextlib.ExitStack() as stack:
            outputs = [self.run.with_name(f"{command[0]}.txt") for command in commands]
            asked = [
                stack.enter_context(started(*one, output=file)) for one, file in zip(commands, outputs, strict=True)
            ]
            wait_for(lambda: metrics(self.run, "retraction"))
            for role in self.rng.sample(["learner", "serve", "broker"], 3):
                self.kill(train, role)
                time.sleep(self.rng.uniform(0, 4))
            assert [one.wait(300) for one in asked] == [0, 0], [file.read_text()[-2000:] for file in outputs]

    async def hold_feedback_back(self, train, users, config):
        """One transaction is aborted. The next stays open for two windows and a learner's death, and commits."""
        topic = Topics(config.run.name).rewards
        await asyncio.to_thread(users.wait_for_replies, 3 * len(WAYS))  # so that one is unrated
        async with (
            visit_run(config) as log,
            AIOKafkaProducer(bootstrap_servers=log.address, transactional_id="crm") as crm,
        ):
            for numbers in (users.aborted, users.accepted):
                await crm.begin_transaction()
                feedback = users.feedback("in a transaction", users.last_unrated, reward=1.0)
                await crm.send_and_wait(topic, json.dumps(feedback).encode())
                if numbers is users.aborted:
                    await crm.abort_transaction()
                else:
                    await asyncio.to_thread(self.kill, train, "learner")
                    await asyncio.sleep(2 * WINDOW)
                    await crm.commit_transaction()
                numbers.add(feedback["number"])


async def read_ledger(config):
    async with visit_run(config) as log:
        return await Ledger.read(log, Topics(config.run.name), history=False)


def blame_on(source, config):
    return asyncio.run(retract(config, source, (None, None), dry_run=True))


async def check(users, config):
    async with visit_run(config) as log:
        for topic in [one for one in await log.partition_counts() if one.startswith(config.run.name)]:
            async for records in read_all(log, topic, skip_deleted=True):
                assert not any(MARKER.encode() in (one.value or b"") for one in records), f"{topic} has erased text"
        return await users.check(log, Topics(config.run.name))


def main(folder, kills, seed, brokers=None):
    config = write_config(folder, brokers.address if brokers else "embedded", port := free_port())
    (users := Users(port, seed)).start()
    chaos, began = Chaos(folder, seed, brokers), time.monotonic()
    with started("train", config, output=chaos.output) as train:
        chaos.strike(train, kills)
        chaos.disagree_about_a_canary(train, users, load_config(chaos.run))
        chaos.strand_a_spool(train, users)
        asyncio.run(chaos.hold_feedback_back(train, users, load_config(chaos.run)))
        chaos.take_back(train, users, load_config(chaos.run))
        chaos.progress(train)
        wait_for(lambda: any(row.get("live", {}).get("trained") for row in metrics(chaos.run, "train")))
        family = psutil.Process(train.pid).children(recursive=True)
    wait_for(lambda: not any(map(alive, family)))  # `train` itself was killed, and all went with it

    updates = metrics(chaos.run, "train")[-1]["update"] + 8
    with started("train", config, f"train.updates={updates}", output=folder / "last-leg.txt") as train:
        assert train.wait(300) == 0, (folder / "last-leg.txt").read_text()[-3000:]
    users.leave.set(), users.join()
    report = audit(chaos.run)
    assert report["live"]["trained"] and not report["live"]["lost"] + report["live"]["trained_twice"]
    report["feedback_taken"] = taken = asyncio.run(check(users, load_config(chaos.run)))
    assert set(taken) == {*WAYS, "in a transaction", "retracted"} - {"never", "astray"}, taken
    assert all(report["feedback"][key] for key in ("used", "retracted", "erased")) and not report["feedback"]["lost"]
    assert [report[key] for key in ("lost", "trained_twice", "sampled_again", "breaches")] == [0, 0, 0, []]
    assert report["version"] == updates and report["max_staleness"] <= 2
    assert report["trained"] + report["no_signal"] + report["failed"] == 3 * (updates - report["rollbacks"])
    assert report["failure_reasons"] == {} and report["rollbacks"]
    assert [row["by"] for row in metrics(chaos.run, "verdict")].count("hand") == 1
    rows = metrics(chaos.run, "train") + metrics(chaos.run, "rollback")
    assert sorted(row["update"] for row in rows) == list(range(1, updates + 1))
    hashing = os.environ | {"PYTHONHASHSEED": "random"}  # forked processes would share one seed
    assert json.loads(stream_rl("replay", chaos.run, "--json", env=hashing).stdout)["identical"]
    blows = {"kills": chaos.kills, "freezes": chaos.freezes, "cuts": chaos.cuts}
    return {**blows, "seconds": round(time.monotonic() - began), **report}


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--kills", type=int, default=300)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--embedded", action="store_true")
    arguments = parser.parse_args()
    folder = Path(tempfile.mkdtemp(prefix="stream-rl-chaos-"))
    print(f"The run and its logs are in {folder}", flush=True)
    with contextlib.nullcontext() if arguments.embedded else Brokers(folder / "brokers") as cluster:
        print(json.dumps(main(folder, arguments.kills, arguments.seed, cluster)))
