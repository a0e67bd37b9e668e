"""A row's whole loss: the policy's, and the terms that the config adds to it."""

from collections.abc import Mapping

import torch
from torch import Tensor

from stream_rl.algorithms.feedback import feedback_weights
from stream_rl.algorithms.losses import LOSSES, Loss, LossInput, LossOutput, has_drifted, reference_kl, value_loss
from stream_rl.config.learning import AlgorithmConfig
from stream_rl.config.references import resolve
from stream_rl.runtime.errors import InputError, describe
from stream_rl.update.packing import Row
from stream_rl.update.policy import PolicyOutput
from stream_rl.update.rules.base import Rule
from stream_rl.update.samples import column

OF_THE_SAMPLER = ("importance_weight", "importance_weight_squared", "truncated_share", "logprob_gap", "drifted_share")
"""The statistics that compare with the sampler. A reply that came from elsewhere has no part in them."""


def policy_loss(algorithm: AlgorithmConfig) -> Loss:
    return LOSSES.get(algorithm.loss) or resolve(algorithm.loss)


def is_regularised(algorithm: AlgorithmConfig) -> bool:
    """Whether the loss gives a gradient to a token without advantage."""
    return bool(algorithm.kl_coef or algorithm.entropy_coef) or algorithm.loss not in LOSSES


def row_loss(output: PolicyOutput, row: Row, rule: Rule) -> LossOutput:
    return _imitation_loss(output) if row.samples[0].objective == "imitate" else _reinforcement_loss(output, row, rule)


def _imitation_loss(output: PolicyOutput) -> LossOutput:
    """Cross-entropy. A critic learns nothing from it, but DDP waits for a gradient of every parameter."""
    unused = 0 if output.values is None else 0 * output.values
    return LossOutput(unused - output.logprobs, {"entropy": output.entropy})


def _reinforcement_loss(output: PolicyOutput, row: Row, rule: Rule) -> LossOutput:
    def given(name: str) -> Tensor:
        return column(row.samples, name).to(output.logprobs.device)

    algorithm = rule.algorithm
    start, sampler = given("start_logprobs"), given("sampler_logprobs")
    if row.samples[0].was_cold:  # all that follows compares the two, so they must be at one temperature
        sampler = start - (given("drawn_logprobs") - sampler)
    if is_foreign := row.samples[0].is_foreign:
        sampler = start
    untruncated = (start - sampler).exp()
    weights = untruncated.clamp(max=algorithm.max_importance_weight)
    sequences = torch.repeat_interleave(torch.tensor([len(sample.trained) for sample in row.samples])).to(start.device)
    advantages, drift = rule.advantages(given), {}
    if algorithm.max_drift is not None and any(may_be_stale := [sample.may_be_stale for sample in row.samples]):
        masked = has_drifted(start, sampler, advantages, sequences, algorithm.max_drift)
        masked &= torch.tensor(may_be_stale, device=start.device)[sequences]
        advantages, drift = advantages.masked_fill(masked, 0.0), {"drifted_share": masked}
    drawn = None if is_foreign else sampler
    used = feedback_weights(start, drawn, advantages, given("starts")) if row.samples[0].has_feedback else weights
    loss, own = _policy_term(LossInput(output.logprobs, start, sampler, used, advantages, sequences), algorithm)
    statistics = {
        **own,
        **drift,
        "entropy": output.entropy,
        "importance_weight": weights,
        "importance_weight_squared": weights.square(),
        "truncated_share": untruncated > weights,
        "logprob_gap": (start - sampler).abs(),
    }
    if is_foreign:
        statistics = {name: values for name, values in statistics.items() if name not in OF_THE_SAMPLER}
    if algorithm.teacher:
        statistics["teacher_kl"] = start - given("teacher_logprobs")
    if algorithm.entropy_coef:
        loss = loss - algorithm.entropy_coef * output.entropy
    if algorithm.kl_coef:
        statistics["kl"] = reference_kl(output.logprobs, given("reference_logprobs"))
        loss = loss + algorithm.kl_coef * weights * statistics["kl"]
    if output.values is not None:
        statistics["value"] = output.values
        statistics["value_loss"] = value_loss(
            output.values, given("start_values"), given("returns"), algorithm.value_clip
        )
        loss = loss + algorithm.value_coef * statistics["value_loss"]
    return LossOutput(loss, statistics)


def _policy_term(tokens: LossInput, algorithm: AlgorithmConfig) -> tuple[Tensor, Mapping[str, Tensor]]:
    function = policy_loss(algorithm)
    try:
        result = function(tokens, algorithm)
    except Exception as error:
        raise InputError(f"algorithm.loss {algorithm.loss} raised {describe(error)}") from error
    loss, statistics = result if isinstance(result, LossOutput) else LossOutput(result)
    if not isinstance(loss, Tensor) or loss.shape != tokens.logprobs.shape or not loss.requires_grad:
        raise InputError(f"algorithm.loss {algorithm.loss} must give one loss a token, computed from `logprobs`.")
    return loss, statistics
