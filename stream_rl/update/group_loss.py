"""A user's loss that sees a whole group in one call, however its episodes are spread over rows and ranks.

A row holds only part of a group, and a whole group may fit no forward pass. So the chain rule is applied in two halves.
Before each optimiser step, a pass without gradients gives every rank every token's log-probability. The loss is taken
of those, group by group, which gives each token its slope: the loss's derivative by that log-probability. The rows
then only carry the slopes back through the model. The gradient is exact, and the price is one more forward pass.
"""

from collections import Counter
from collections.abc import Callable, Mapping

import numpy as np
import torch
from torch import Tensor

from stream_rl.algorithms.losses import LossInput
from stream_rl.runtime.errors import InputError
from stream_rl.update.objective import loss_input, output_of
from stream_rl.update.rules.base import GradedGroup, Rule, samples_in
from stream_rl.update.samples import column, set_column
from stream_rl.update.users_code import UsersFunction


def set_slopes(function: UsersFunction, groups: list[GradedGroup], rule: Rule, logprobs: str) -> Counter[str]:
    """Give a minibatch's reinforced samples the column `slopes`, and return the sums of the loss and its statistics.

    `logprobs` names the column that has the present weights' log-probabilities.
    """
    groups = [[one for one in group if one.samples] for group in groups if group[0].objective == "reinforce"]
    # The updater divides all sums by the number of tokens. That turns this share into a mean over the groups.
    share = sum(len(sample.trained) for sample in samples_in(*groups)) / max(1, len(groups))

    def total(values: Tensor) -> Tensor:
        return values.sum() if values.ndim else values * share

    sums = Counter[str]()
    for group in groups:
        present = column(samples_in(group), logprobs).requires_grad_()
        wanted = {name: _OFFERED[name](group) for name in function.wants}
        tokens = _tokens_of(group, present.clone(), rule)
        loss, statistics = output_of(function, tokens, rule.algorithm, wanted)
        if bool(loss.isnan().any()) and bool(present.isfinite().all()):
            raise InputError(f"{function.name} gave a loss that is not a number, as the mean of an empty tensor is.")
        (slopes,) = torch.autograd.grad(total(loss), present, allow_unused=True)
        if slopes is None:
            raise InputError(f"{function.name} gave a loss that is not computed from `tokens.logprobs`.")
        set_column(samples_in(group), "slopes", slopes)
        sums.update({name: float(total(values.detach())) for name, values in {**statistics, "loss": loss}.items()})
    return sums


def _tokens_of(group: GradedGroup, logprobs: Tensor, rule: Rule) -> LossInput:
    """Sample by sample, since unlike a row's they may have been drawn in different ways."""
    samples = samples_in(group)
    parts = zip(samples, logprobs.split([len(sample.trained) for sample in samples]), strict=True)
    inputs = [loss_input([sample], part, rule)[0] for sample, part in parts]
    numbered = (one._replace(sequences=one.sequences + number) for number, one in enumerate(inputs))
    return LossInput(*(torch.cat(tensors) for tensors in zip(*numbered, strict=True)))


def _token_ids(group: GradedGroup) -> Tensor:
    return torch.from_numpy(np.concatenate([one.tokens[one.trained] for one in samples_in(group)]).astype(np.int64))


def _episodes(group: GradedGroup) -> Tensor:
    return torch.repeat_interleave(torch.tensor([len(column(episode.samples, "steps")) for episode in group]))


_OFFERED: Mapping[str, Callable[[GradedGroup], Tensor]] = {
    "token_ids": _token_ids,
    "steps": lambda group: column(samples_in(group), "steps"),
    "episodes": _episodes,
    "rewards": lambda group: torch.tensor([episode.reward for episode in group], dtype=torch.float32),
    "reference_logprobs": lambda group: column(samples_in(group), "reference_logprobs"),
}
