"""Holds the log against what the users know. It shares no code with the learner's matching, nor with the audit."""

import json
from collections import Counter, defaultdict

from stream_rl.episodes import TOKEN, pack
from stream_rl.gateway.recorder import PATIENCE
from stream_rl.stream.ledger_events import LEDGER, RolledBack, RunOpened, Skipped, Updated, Verdict
from stream_rl.stream.live_events import LIVE, Replied, event_time
from tests.simulation.users import WINDOW

_LONGEST_WRITE = 0.5


class Promises:
    def __init__(self, world):
        self.world, self.serve, self.users = world, world.config.serve, world.service.users
        topics, self.calls = world.topics, {call.id: call for call in self.users.calls}
        self.replies, self.pieces = {}, {}
        """The users' answers and feedback, by their offsets."""
        self.times, self.began = {}, {}
        for record in self.records(topics.live):
            if isinstance(one := LIVE.decode(record.value), Replied):
                self.replies[record.offset] = answer = self.calls[one.reply].answers[one.choice]
                self.times.setdefault(answer, event_time(record))
                self.began.setdefault(answer, event_time(record) - one.seconds)
        for record in self.records(topics.rewards):
            if record.offset not in world.log.transactions.hidden and "number" in (sent := json.loads(record.value)):
                self.pieces[record.offset] = piece = self.users.pieces[sent["number"]]
                self.times.setdefault(piece, event_time(record))
        self.first_reply, self.first_piece = (world.log._topics[one][0].start for one in (topics.live, topics.rewards))

    def records(self, topic):
        return self.world.whole_log._topics[topic][0].records

    def described(self, pointer):
        """What `doubles.described` must have found in an episode."""
        answers = [self.replies[at] for at in pointer.offsets]
        if pointer.is_corrected:
            correction = self.pieces[pointer.feedback[0]].fields["correction"]
            return [answers[-1].prompt + pack(list(correction.encode()), TOKEN)], pointer
        return [answer.prompt + answer.tokens for answer in answers], pointer

    def bridges(self):
        """How many replies reached the log after both an earlier and a later one with their episode id.

        Each may have joined two episodes that the learner had counted by then.
        """
        count, logged = 0, defaultdict(list)
        for answer in dict.fromkeys(self.replies.values()):
            (times := logged[answer.call.episode]).append(self.times[answer])
            count += min(times) < times[-1] < max(times)
        return count

    def check(self):
        """Return the cases that the run had."""
        topics, answers = self.world.topics, [answer for call in self.users.calls for answer in call.answers]
        self.check_delivery("a reply", answers, self.replies, topics.live)
        self.check_delivery("feedback", self.users.pieces, self.pieces, topics.rewards)
        outcomes, cases = self.read_outcomes()
        for offset, piece in self.pieces.items():
            outcome, version = outcomes.get(offset, ("waiting", None))
            assert self.explains(outcome, offset, version), f"feedback was left {outcome} without cause: {piece}"
            cases.add(f"used {piece.way}" if outcome == "used" else f"feedback {outcome}")
        self.check_repeats({offset: outcome for offset, (outcome, _) in outcomes.items()})
        return cases | {"unlogged reply" for answer in answers if answer not in self.times}

    def check_delivery(self, what, sent, logged, topic):
        counts = Counter(one for offset, one in logged.items() if (topic, offset) not in self.world.copies)
        for one in sent:
            assert counts[one] or not one.is_promised, f"{what} that was promised is not in the log: {one}"
            assert counts[one] <= 1, f"{what} is in the log twice: {one}"
            late = self.times.get(one, one.time) - one.time
            assert -0.001 <= late <= PATIENCE + _LONGEST_WRITE + self.world.frozen_for, f"{what} has the wrong time"

    def read_outcomes(self):
        """For each piece of feedback that has an outcome, that and the version that the run had by then."""
        outcomes, cases, version, waiting, self.abandoned, self.ever_abandoned = {}, set(), 0, 0, set(), set()
        promoted, is_gated = 0, False
        for event in (LEDGER.decode(record.value) for record in self.records(self.world.topics.weights)):
            version = event.version.number if isinstance(event, Updated | RolledBack) else version
            if isinstance(event, RolledBack):  # what led to a version that stays in service is not abandoned
                self.abandoned |= set(range((event.to if event.is_served else max(event.to, promoted)) + 1, version))
                self.ever_abandoned |= self.abandoned
                promoted = version if event.is_served else promoted
            elif isinstance(event, Verdict) and event.promoted:
                self.abandoned.discard(promoted := event.version)
            elif isinstance(event, RunOpened) and event.gate and not is_gated:
                promoted, is_gated = version, True
            if not isinstance(event, Updated | Skipped) or event.traffic is None:
                continue
            served = [one for one in getattr(event, "examples", ()) if one.source == "traffic"]
            taken = [(one, at) for one in served for at in one.episodes + one.left_out]
            used = {offset for _, at in taken for offset in at.feedback}
            passed = [(offset, reason) for reason, offsets in event.traffic.passed.items() for offset in offsets]
            for offset, outcome in [*((offset, "used") for offset in used), *passed]:
                assert offset in self.pieces, "a record that is no feedback, or was aborted, has an outcome"
                assert offset not in outcomes, f"feedback has two outcomes: {self.pieces[offset]}"
                outcomes[offset] = outcome, version
            for example, pointer in taken:
                cases.add(self.check_example(example, pointer, event.traffic.until))
            for offset in used:
                self.check_sides(self.pieces[offset], [pair for pair in taken if offset in pair[1].feedback])
            waiting = event.traffic.waiting
        assert len(outcomes) + waiting == len(self.pieces), "feedback has no outcome and is not waiting for one"
        return outcomes, cases

    def named(self, target, piece, until=float("inf")):
        """The logged answers that a target is about. For an episode id, those of the last call that it means."""
        logged = {answer: None for offset, answer in self.replies.items() if offset < until}
        name, _, choice = target.partition(":")
        if name in self.calls:
            return [one for one in logged if one.call.id == name and choice in ("", str(one.choice))]
        own, time = sorted((one for one in logged if one.call.episode == name), key=self.began.get), self.times[piece]
        begun = [one for one in own if self.began[one] <= time]
        meant = begun or [one for one in own[:1] if self.began[one] <= time + WINDOW]
        last = max((one.call.number for one in meant), default=None)
        return [one for one in own if one.call.number == last]

    def episode_of(self, target):
        return call.episode if (call := self.calls.get(target.partition(":")[0])) else target

    def is_trimmed(self, episode):
        return any(one.call.episode == episode for at, one in self.replies.items() if at < self.first_reply)

    def check_sides(self, piece, taken):
        found = {(self.replies[pointer.offsets[0]].call.episode, pointer.is_corrected) for _, pointer in taken}
        meant = {(self.episode_of(target), False) for target in piece.targets}
        meant |= {(episode, True) for episode, _ in meant if "correction" in piece.fields}
        assert found == meant, f"feedback was used for other episodes than it was meant for: {piece}"

    def check_example(self, example, pointer, until):
        answers, pieces = [self.replies[at] for at in pointer.offsets], [self.pieces[at] for at in pointer.feedback]
        assert example.id == f"live-{pointer.offsets[0]}", "the ledger has a client's id"
        assert {one.call.episode for one in answers} == {episode := answers[0].call.episode} and len(
            set(answers)
        ) == len(answers)
        assert not any(one.version in self.abandoned for one in answers), "an abandoned reply was used"
        if example.result == "failed" and example.reason != "it broke":  # a freeze may put a window between two steps
            assert self.is_trimmed(episode) or self.world.frozen_for, example.reason
        if not pieces:
            assert self.serve.unrated == ("auto" if pointer.reward is None else pointer.reward), "silence was misused"
            return "balancing silence" if pointer.reward is None else "rated silence"
        own = [one for one in pieces if self.episode_of(one.targets[0]) == episode and "reward" in one.fields]
        assert pointer.reward == (sum(one.fields["reward"] for one in own) if own else None), "a reward is not as sent"
        if not (self.is_trimmed(episode) and any(episode in one.targets for one in pieces)):
            self.check_credit(episode, pointer, answers, pieces, until)
        return "rated episode"

    def check_credit(self, episode, pointer, answers, pieces, until):
        """Only the replies that were meant get credit, with those of earlier calls. A lone piece must reach its own."""
        sides = [
            (sign, self.named(target, piece, until))
            for piece in pieces
            for sign, target in zip((1, -1), piece.targets, strict=False)
            if self.episode_of(target) == episode
        ]
        meant = [answer for _, named in sides for answer in named]
        if pointer.is_corrected:
            assert answers[-1] in meant, f"a correction took the place of another reply: {pieces}"
            return
        credit, last = dict(zip(answers, pointer.advantages, strict=True)), max(one.call.number for one in meant)
        for answer in (answer for answer in answers if credit[answer]):
            is_earlier = answer.call.number < last or any(self.seems_earlier(answer, one) for one in meant)
            assert answer in meant or is_earlier, (
                f"feedback credited a reply that it was not meant for: {answer} {pieces}"
            )
        if len(pieces) == 1 and not self.is_trimmed(episode):
            for sign, named in sides:
                given = [credit.get(answer) for answer in named]
                expected = {"correction": -1, "preference": sign}.get(pieces[0].way, given[0])
                is_as_meant = set(given) == {expected if any(credit.values()) else 0}
                assert is_as_meant and given[0] is not None, f"feedback missed the replies it was meant for: {pieces}"

    def seems_earlier(self, answer, other):
        """A slow write makes a reply's time late. Only the tokens can then tell that another came after it."""
        goes_on = answer.prompt.startswith(other.prompt + other.tokens)
        return answer.call is not other.call and self.times[answer] <= self.times[other] and not goes_on

    def explains(self, outcome, offset, version):
        piece = self.pieces[offset]
        episodes, sides = set(map(self.episode_of, piece.targets)), [self.named(one, piece) for one in piece.targets]
        versions = [one.version for one in self.replies.values() if one.call.episode in episodes]
        match outcome:
            case "used":
                return True
            case "waiting":
                return not all(sides) or any(map(self.is_trimmed, episodes))
            case "unmatched" | "trimmed":
                return offset < self.first_piece
            case "replaced":
                return "id" in piece.fields or list(self.pieces.values()).count(piece) > 1
            case "abandoned":
                return any(one in self.ever_abandoned for one in versions)
            case "too_old":  # the next batch is chosen while an update is under way
                return self.serve.max_age is not None and version + 1 - min(versions) > self.serve.max_age
        return False

    def check_repeats(self, outcomes):
        """What was sent again, or copied, counts once. The last word is never replaced."""
        slots = defaultdict(list)
        for offset, piece in sorted(self.pieces.items(), key=lambda pair: (self.times[pair[1]], pair[0])):
            slots[piece.targets[0] if "id" in piece.fields else piece].append(offset)
        for offsets in slots.values():
            runs = []
            for offset in offsets:
                if not runs or self.pieces[runs[-1][0]].fields != self.pieces[offset].fields:
                    runs.append([])
                runs[-1].append(offset)
            piece = self.pieces[offsets[-1]]
            if min(offsets) >= self.first_piece:  # nothing tells a repeat of what has been deleted
                used = [sum(outcomes.get(offset) == "used" for offset in run) for run in runs]
                assert max(used) <= 1, f"feedback that was sent again counted twice: {piece}"
            assert {outcomes.get(offset) for offset in runs[-1]} != {"replaced"}, f"the last word was replaced: {piece}"
