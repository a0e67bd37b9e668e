"""Runs that serve, in which a source's feedback is retracted and a user is erased while processes die.

Whatever dies when, the end must be the same: the newest weights are those of all logged batches without the retracted
feedback, no tainted version is served, and the log has nothing of that user and all of the others.
"""

import asyncio
import contextlib
import json

from msgspec.structs import replace

from stream_rl.broker.archived import ArchivedLog
from stream_rl.broker.log import Message, read_all
from stream_rl.inspection.audit import audit
from stream_rl.runtime.concurrency import run_all
from stream_rl.stream.erasures import ERASURES, Erase, Erasures
from stream_rl.stream.ledger import Ledger
from stream_rl.stream.ledger_events import LEDGER, Retracting, RolledBack, Updated
from stream_rl.stream.live_events import LIVE, Replied
from stream_rl.stream.requests import CONTROL, Retract
from tests.simulation import doubles
from tests.simulation.network import now
from tests.simulation.promises import Promises
from tests.simulation.users import WINDOW, Call
from tests.simulation.world import World

_PATIENCE = 2.0


class TakingBack(World):
    def __init__(self, seed, folder):
        super().__init__(2 * seed + 1, folder)
        config, self.tasks, self.users = self.config, [], self.service.users
        serve = replace(config.serve, promote=self.rng.choice(["always", "checked"]), canary=None, max_age=None)
        serve = replace(serve, unrated="skip", spool_bytes=2**20)
        self.config = replace(config, serve=serve, kafka=replace(config.kafka, keep_updates=None))
        self.rates |= {"rollback": 0, "lost weights": 0, "damaged checkpoint": 0}
        self.with_retraining, self.cases = self.rng.random() < 0.5, set()
        self.have_left, self.checkpoints_when_mended = set(), {}
        self.whole = ArchivedLog(self.log)

    def archive(self, messages, writer=None):
        """The learner may die before it hears that a step of either command is written."""
        for message in messages:
            if message.topic.endswith(".archive"):
                step = "a copy"
            else:
                self.whole_log._append(message)
                codec = {self.topics.weights: LEDGER, self.topics.erasures: ERASURES}.get(message.topic)
                step = type(event := codec and codec.decode(message.value)).__name__
                if codec is LEDGER:
                    self.promotion.add(event)
                if isinstance(event, RolledBack) and event.retrained:
                    self.checkpoints_when_mended[event.request] = set(self.disk.checkpoints)
            is_a_step = step in ("Retracting", "RolledBack", "Erasing", "Erased", "ErasureDone", "a copy")
            if is_a_step and writer and f"killed after {step}" not in self.cases and self.rng.random() < 0.3:
                self.cases.add(f"killed after {step}")
                writer.kill()

    async def serve(self):
        self.start("gateway"), self.start("gateway")
        visits = (self.visit(user) for user in ("ann", "bob", "eve"))
        await run_all([*visits, self.service.cut_links(), self.take_back()])
        while not await self.is_settled():
            await asyncio.sleep(1)
        for process in self.processes:
            process.kill()
        self.processes.clear()

    async def visit(self, user):
        for number in range(12 if user != "eve" else 4):
            await asyncio.sleep(self.rng.choice([0.1, 0.4, 1]))
            self.users.calls.append(call := Call(f"chatcmpl-{len(self.users.calls)}", f"{user}-{number}", 0))
            with contextlib.suppress(TimeoutError):
                gateway = await self.users.gateway()
                async with asyncio.timeout(_PATIENCE):
                    await gateway.answer(call, ["?"], 1, user)
                said = self.rng.choice([{"reward": 1}, {"reward": -1}, {"correction": f"RIGHT {user}"}])
                await self.users.send("once", target=call.id, source=self.rng.choice(["app", "app", "crm"]), **said)
        self.have_left.add(user)

    async def take_back(self):
        await asyncio.sleep(self.rng.uniform(3, 9))
        while "eve" not in self.have_left:
            await asyncio.sleep(0.1)
        for command in self.rng.sample([self.retract, self.erase], 2):
            command()
            await asyncio.sleep(self.rng.choice([0, 0.3, 3]))
        await asyncio.sleep(3 * WINDOW)
        await self.users.send("late", target="eve-0", correction="RIGHT eve")

    def retract(self):
        self.retracted_before = len(self.whole_log._topics[self.topics.rewards][0].records)
        self.requests["retract"] = request = Retract("retract", "crm", self.retracted_before)
        self.log._append(Message(self.topics.control, CONTROL.encode(request)))

    def erase(self):
        request = replace(Erase.of_user("eve", retrain=self.with_retraining), id="erase")
        self.requests["erase"] = request
        self.append(self.topics.erasures, ERASURES.encode(request))

    async def is_settled(self):
        gateways, ledger = self.service.gateways, await Ledger.read(self.log, self.topics, history=False)
        if any(spool.records for spool in self.service.spools) or any(one.recorder._memory for one in gateways):
            return False
        begun = {one.request for one in self.ledger_events() if isinstance(one, Retracting)}
        if begun != {"retract", *["erase"] * self.with_retraining} or ledger.retracting or now() < self.away_until:
            return False
        report = await audit(self.whole, self.topics, self.config.serve)
        assert not report.breaches, report.breaches
        is_served = len(gateways) == 2 and all(
            g.model.held and g.model.held.served == ledger.served.number for g in gateways
        )
        is_erased = not (await Erasures.read(self.log, self.topics)).open and not await self.eves_records()
        return is_served and is_erased and not report.feedback.waiting

    def ledger_events(self):
        return [LEDGER.decode(record.value) for record in self.whole_log._topics[self.topics.weights][0].records]

    async def eves_records(self):
        own = [
            call.id for call in self.users.calls if call.episode.startswith("eve") and call.id in self.logged_calls()
        ]
        names = [b"eve-", *(json.dumps(id).encode() for id in own)] if own else []
        return [
            record
            for topic in list(self.log._topics)
            async for records in read_all(self.log, topic, skip_deleted=True)
            for record in records
            if any(name in (record.value or b"") for name in names) and not self.names_nothing(record)
        ]

    def names_nothing(self, record):
        """Feedback on a call that never reached the log belongs to nobody."""
        return b'"eve-0"' in record.value and "eve-0" not in self.logged_calls().values()

    def logged_calls(self):
        events = (LIVE.decode(record.value) for record in self.whole_log._topics[self.topics.live][0].records)
        return {one.reply: one.episode for one in events if isinstance(one, Replied)}

    async def check(self):
        promises, erased = Promises(self), await Erasures.read(self.log, self.topics)
        kept = {one.offset async for records in read_all(self.whole, self.topics.live) for one in records}
        for offset, answer in promises.replies.items():
            assert (offset in kept) != answer.call.episode.startswith("eve"), "the wrong replies were erased"
        void = {
            at
            for at, one in promises.pieces.items()
            if one.fields.get("source") == "crm" and at < self.retracted_before
        }
        report = await audit(self.whole, self.topics, self.config.serve)
        assert (report.feedback.retracted, report.feedback.erased) == (
            len(void - {*erased.feedback}),
            len(erased.feedback),
        )
        assert report.feedback.records == len(promises.pieces) and not report.feedback.lost

        events = self.ledger_events()
        updates = {one.version.number: one for one in events if isinstance(one, Updated)}
        learned_from, final = {0: set()}, await Ledger.read(self.log, self.topics, history=False)
        is_retracted = False
        for event in events:
            is_retracted |= isinstance(event, Retracting) and event.request == "retract"
            if isinstance(event, Updated):
                learned_from[event.version.number] = learned_from[event.version.number - 1] | feedback_of(event)
            elif isinstance(event, RolledBack):
                again = {at for n in numbers_of(event) for at in feedback_of(updates[n])} - (
                    void if is_retracted else set()
                )
                learned_from[event.version.number] = learned_from[event.to] | again
                if event.retrained:
                    self.check_weights(event, updates, void if is_retracted else set(), erased, promises)
        void -= erased.feedback.keys()  # what was erased first no longer says what its source was
        for version in (final.served, final.latest):
            assert not learned_from[version.number] & void, "a version that learned from retracted feedback is in use"
        checkpoints = {*self.disk.checkpoints, *self.checkpoints_when_mended.get("retract", ())}
        assert not {n for n in checkpoints if learned_from[n] & void}, "a tainted checkpoint is left"
        self.struck.update(self.cases | {"went back" for one in events if isinstance(one, Retracting) and one.served})

    def check_weights(self, event, updates, void, erased, promises):
        """Erased episodes may still have been there for a retraction that came first."""

        def weights_without(replies):
            weights = self.promotion.weights(event.to)
            for number in numbers_of(event):
                left = [one for one in updates[number].examples if not void & feedback_of(one)]
                left = [one for one in left if not any(at.offsets[0] in replies for at in one.episodes)]
                if any(one.episodes and doubles.has_signal(one.id) for one in left):
                    weights = doubles.trained(
                        weights, [(one.id, [*map(promises.described, one.episodes)]) for one in left]
                    )
            return weights

        gone = sorted(erased.replies)
        possible = {weights_without(gone[:count]) for count in range(len(gone) + 1)}
        assert int(event.version.probe.logprobs[0]) in possible, "the weights are not those without the feedback"
        self.cases.add("mended")


def numbers_of(rollback):
    return [number for first, last in rollback.retrained for number in range(first, last + 1)]


def feedback_of(update_or_example):
    examples = getattr(update_or_example, "examples", [update_or_example])
    return {offset for one in examples for pointer in one.episodes for offset in pointer.feedback}
