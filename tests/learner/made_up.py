"""Made-up models before the real gate and canary. `python -m tests.learner.made_up` prints how often each errs."""

import json
import random
import statistics

import numpy as np
from msgspec.structs import replace

from stream_rl.learner.gate import Gate
from stream_rl.stream.canary import Canary, Vote
from stream_rl.stream.scores import Scores

MAX_DROP = 0.05


class Trials:
    """One gate over many validations. A model is each task's chance of a right answer."""

    def __init__(self, model, seed, parts=None, is_greedy=False):
        self._rng, self._is_greedy = np.random.default_rng(seed), is_greedy
        self._luck = self._rng.random(len(model))
        self._gate, self.plays, plays = Gate(len(model), 1, parts or {}, MAX_DROP), 0, []
        while (best := self._gate.measure(0, plays)) is None:
            plays.append(self._play(model))
        self.best = best

    def judge(self, model):
        plays = [self._play(model)]
        while (verdict := self._gate.judge(1, self.best, plays)) is None:
            plays.append(self._play(model))
        self.best, self.plays = verdict.best or self.best, self.plays + len(plays)
        self.best = replace(self.best, was_missed=True) if verdict.result == "refused" else self.best
        return verdict

    def _play(self, model):
        rewards = ((self._luck if self._is_greedy else self._rng.random(len(model))) < model).astype(float)
        return Scores(rewards.tolist(), float(rewards.min()), float(rewards.max()), bool(rewards.all()))


def model_of(tasks, is_mixed=False):
    """It is right 70% of the time."""
    return np.linspace(0.4, 1, tasks) if is_mixed else np.full(tasks, 0.7)


def labels(tasks):
    return {f"data_source {label}": list(range(label, tasks, 6)) for label in range(6)}


def refusals_of_an_unchanged_model(tasks, validations, runs, parts=None, is_mixed=False):
    """The share in the first tenth of the validations and in the last, and the plays that each took."""
    model = model_of(tasks, is_mixed)
    trials = [Trials(model, seed, parts) for seed in range(runs)]
    refused = np.array([[not one.judge(model).promoted for _ in range(validations)] for one in trials])
    tenth, plays = max(1, validations // 10), sum(one.plays for one in trials) / refused.size
    return float(refused[:, :tenth].mean()), float(refused[:, -tenth:].mean()), plays


def deepest_fall_that_is_served(tasks, seed, rollbacks=1):
    """Each version loses a point, and two refusals in a row go back to the promoted one, for so many tries."""
    trials, served, newest, failures = Trials(model := model_of(tasks), seed), 0, 0, 0
    while rollbacks:
        newest += 1
        if trials.judge(model - newest / 100).promoted:
            served, failures = newest, 0
        elif (failures := failures + 1) == 2:
            newest, failures, rollbacks = served, 0, rollbacks - 1
    return served


def share_refused(worse, runs, parts=None, is_greedy=False):
    model = model_of(len(worse))
    return statistics.mean(not Trials(model, seed, parts, is_greedy).judge(worse).promoted for seed in range(runs))


def without_one_label(tasks):
    return np.where(np.arange(tasks) % 6, model_of(tasks), 0)


def canary_run(served, candidate, seed, share=0.2, up=1.0, down=1.0, most=5000, is_takeover=False):
    """The verdict and the votes that it took, with a look after each. `up` and `down` are how often users say so."""
    rng, canary = random.Random(seed), Canary(1, share, is_takeover=is_takeover)
    while canary.tally.count < most:
        is_candidate = rng.random() < share
        is_right = rng.random() < (candidate if is_candidate else served)
        if rng.random() < (up if is_right else down):
            canary.add([Vote(1, is_candidate, 1.0 if is_right else -1.0)])
            if verdict := canary.verdict(MAX_DROP):
                return verdict, canary.tally.count
    return None, most


def share_promoted(served, candidate, runs, **kind):
    return statistics.mean(canary_run(served, candidate, seed, **kind)[0] == "promoted" for seed in range(runs))


def median_votes(served, candidate, runs, **kind):
    return statistics.median(canary_run(served, candidate, seed, most=50_000, **kind)[1] for seed in range(runs))


def main():
    def show(name, value):
        print(json.dumps({name: value}), flush=True)

    for tasks, parts in ((32, None), (200, labels(200))):
        figures = refusals_of_an_unchanged_model(tasks, 1000, 20, parts, is_mixed=bool(parts))
        show(f"unchanged, {tasks} tasks: refused first, last; plays", figures)
    for rollbacks, runs in ((1, 1000), (10, 200), (500, 20)):
        falls = [deepest_fall_that_is_served(200, seed, rollbacks) for seed in range(runs)]
        show(f"a point a version, {rollbacks} rollbacks: stopped before 10", statistics.mean(f < 10 for f in falls))
    show("a fall of 15 refused", share_refused(model_of(200) - 0.15, 1000))
    show("one label of six refused, named", share_refused(without_one_label(200), 1000, labels(200)))
    show("one label of six refused, not named", share_refused(without_one_label(200), 1000))
    for name, kind in {"thumbs": {}, "only down": {"up": 0, "down": 0.3}, "only up": {"up": 0.3, "down": 0}}.items():
        show(f"canary, {name}: 5.1 points worse is promoted", share_promoted(0.7, 0.649, 1000, most=2000, **kind))
    for share in (0.2, 0.5):
        for gap in (5, 10, 30):
            better, worse = (median_votes(0.6, 0.6 + sign * gap / 100, 41, share=share) for sign in (1, -1))
            show(f"canary, share {share}, gap {gap}: votes to promote, to withdraw", [better, worse])


if __name__ == "__main__":
    main()
