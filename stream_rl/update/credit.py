"""Gives a batch's tokens their advantages, and decides which groups the update trains on.

The rule credits what is reinforced, and feedback overrides the rule. What is imitated always has signal. Each role of
an example is a group of its own, so a role without signal is left out just as a task without signal is.
"""

from stream_rl.update.rules.base import GradedGroup, Rule, Score, samples_in
from stream_rl.update.samples import column, set_column


def with_signal(examples: list[list[GradedGroup]], rule: Rule, score: Score) -> list[list[GradedGroup]]:
    """For each example, those of its groups that have signal."""
    reinforced = [group for groups in examples for group in groups if group[0].objective == "reinforce"]
    without = set[int]()
    for group, has_signal in zip(reinforced, rule.credit(reinforced, score), strict=True):
        if given := [sample for sample in samples_in(group) if sample.has_feedback]:
            set_column(given, "advantages", advantages := column(given, "given"))
            has_signal = bool(advantages.any()) or (rule.trains_every_sample and has_signal)
        if not has_signal:
            without.add(id(group))
    return [[group for group in groups if id(group) not in without and samples_in(group)] for groups in examples]
