"""A row's whole loss: the policy's, and the terms that the config adds to it."""

from collections.abc import Mapping

import torch
from torch import Tensor

from stream_rl.algorithms.feedback import feedback_weights
from stream_rl.algorithms.losses import LOSSES, LossInput, LossOutput, has_drifted, reference_kl, value_loss
from stream_rl.config.learning import AlgorithmConfig
from stream_rl.runtime.errors import InputError
from stream_rl.update.packing import Row
from stream_rl.update.policy import PolicyOutput
from stream_rl.update.rules.base import Rule
from stream_rl.update.samples import Sample, column
from stream_rl.update.users_code import UsersFunction

OF_THE_SAMPLER = ("importance_weight", "importance_weight_squared", "truncated_share", "logprob_gap", "drifted_share")
"""The statistics that compare with the sampler. A reply that came from elsewhere has no part in them."""


def own_loss(algorithm: AlgorithmConfig) -> UsersFunction | None:
    """One that wants more than the short form's arguments is called by group_loss.py, and not for each row."""
    if algorithm.loss in LOSSES:
        return None
    offered = "token_ids", "steps", "episodes", "rewards", "reference_logprobs"
    return UsersFunction("loss", algorithm.loss, ["tokens", "config"], offered)


def is_regularised(algorithm: AlgorithmConfig) -> bool:
    """Whether the loss gives a gradient to a token without advantage."""
    return bool(algorithm.kl_coef or algorithm.entropy_coef) or algorithm.loss not in LOSSES


def row_loss(output: PolicyOutput, row: Row, rule: Rule) -> LossOutput:
    return _imitation_loss(output) if row.samples[0].objective == "imitate" else _reinforcement_loss(output, row, rule)


def _imitation_loss(output: PolicyOutput) -> LossOutput:
    """Cross-entropy. A critic learns nothing from it, but DDP waits for a gradient of every parameter."""
    unused = 0 if output.values is None else 0 * output.values
    return LossOutput(unused - output.logprobs, {"entropy": output.entropy})


def loss_input(samples: list[Sample], logprobs: Tensor, rule: Rule) -> tuple[LossInput, dict[str, Tensor]]:
    """For samples that could share a row. With it come the statistics that compare with the sampler."""

    def given(name: str) -> Tensor:
        return column(samples, name).to(logprobs.device)

    algorithm = rule.algorithm
    start, sampler = given("start_logprobs"), given("sampler_logprobs")
    if samples[0].was_cold:  # all that follows compares the two, so they must be at one temperature
        sampler = start - (given("drawn_logprobs") - sampler)
    if is_foreign := samples[0].is_foreign:
        sampler = start
    untruncated = (start - sampler).exp()
    weights = untruncated.clamp(max=algorithm.max_importance_weight)
    sequences = torch.repeat_interleave(torch.tensor([len(sample.trained) for sample in samples])).to(start.device)
    advantages, drift = rule.advantages(given), {}
    if algorithm.max_drift is not None and any(may_be_stale := [sample.may_be_stale for sample in samples]):
        masked = has_drifted(start, sampler, advantages, sequences, algorithm.max_drift)
        masked &= torch.tensor(may_be_stale, device=start.device)[sequences]
        advantages, drift = advantages.masked_fill(masked, 0.0), {"drifted_share": masked}
    drawn = None if is_foreign else sampler
    used = feedback_weights(start, drawn, advantages, given("starts")) if samples[0].has_feedback else weights
    return LossInput(logprobs, start, sampler, used, advantages, sequences), drift | {
        "importance_weight": weights,
        "importance_weight_squared": weights.square(),
        "truncated_share": untruncated > weights,
        "logprob_gap": (start - sampler).abs(),
    }


def _reinforcement_loss(output: PolicyOutput, row: Row, rule: Rule) -> LossOutput:
    def given(name: str) -> Tensor:
        return column(row.samples, name).to(output.logprobs.device)

    algorithm, first = rule.algorithm, row.samples[0]
    tokens, of_the_sampler = loss_input(row.samples, output.logprobs, rule)
    if "slopes" in first.columns:  # group_loss.py has counted its value, and only its gradient is left
        loss, own = LossOutput(given("slopes") * (output.logprobs - output.logprobs.detach()))
    elif function := own_loss(algorithm):
        loss, own = output_of(function, tokens, algorithm, {})
    else:
        loss, own = LOSSES[algorithm.loss](tokens, algorithm)
    statistics = {**own, "entropy": output.entropy, **({} if first.is_foreign else of_the_sampler)}
    if algorithm.teacher:
        statistics["teacher_kl"] = tokens.start_logprobs - given("teacher_logprobs")
    if algorithm.entropy_coef:
        loss = loss - algorithm.entropy_coef * output.entropy
    if algorithm.kl_coef:
        statistics["kl"] = reference_kl(output.logprobs, given("reference_logprobs"))
        loss = loss + algorithm.kl_coef * of_the_sampler["importance_weight"] * statistics["kl"]
    if output.values is not None:
        statistics["value"] = output.values
        statistics["value_loss"] = value_loss(
            output.values, given("start_values"), given("returns"), algorithm.value_clip
        )
        loss = loss + algorithm.value_coef * statistics["value_loss"]
    return LossOutput(loss, statistics)


def output_of(
    function: UsersFunction, tokens: LossInput, algorithm: AlgorithmConfig, wanted: Mapping[str, Tensor]
) -> LossOutput:
    """Only a loss that sees a whole group may give one number for it. A row's share of a group is an accident."""
    result = function(tokens, algorithm, **wanted)
    loss, statistics = result if isinstance(result, LossOutput) else LossOutput(result)
    shapes = [tokens.logprobs.shape, *([()] if wanted else [])]
    if not isinstance(loss, Tensor) or loss.shape not in shapes:
        gave = f"the shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else f"a {type(loss).__name__}"
        raise InputError(
            f"{function.name} must give one loss a token, or one for the group if it names `episodes`. "
            f"It gave {gave} for {len(tokens.logprobs)} tokens."
        )
    if not loss.requires_grad:
        raise InputError(f"{function.name} gave a loss that is not computed from `tokens.logprobs`.")
    if not isinstance(statistics, Mapping) or not all(isinstance(values, Tensor) for values in statistics.values()):
        raise InputError(f"{function.name} must give its statistics as a dict of tensors.")
    if odd := [name for name, values in statistics.items() if wanted and values.shape not in shapes]:
        raise InputError(f"{function.name} must give '{odd[0]}' one number a token, or one for the group.")
    return LossOutput(loss, statistics)
