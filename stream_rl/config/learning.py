"""The config keys that shape an update."""

import math
from typing import Annotated, Literal

from msgspec import Meta

from stream_rl.config.section import Count, CountOrZero, Fraction, NonNegative, Positive, Section


class AlgorithmConfig(Section, frozen=True):
    """How rewards become a loss. [Algorithms](algorithms.md) has the formulae."""

    name: Literal["grpo", "ppo", "rloo"] = "grpo"
    """Where advantages come from: an episode's group, or with `ppo` a critic."""
    advantage: str | None = None
    """Your own rule for a group's advantages, as `module:name` or `path/to/file.py:name`."""
    loss: str = "ppo"
    """The policy's loss: `ppo`, `cispo`, `gspo`, or a reference to your own."""
    normalize_std: bool = True
    """With `grpo`, divide advantages by their group's standard deviation. With `ppo`, whiten them over the batch."""
    clip: Positive = 0.2
    """How far a token's probability ratio may fall below 1. It acts from a batch's second optimiser step on."""
    clip_high: Positive | None = None
    """How far that ratio may rise above 1. By default it equals `algorithm.clip`."""
    max_importance_weight: Annotated[float, Meta(ge=1)] = 2.0
    """The cap on the weight that corrects for a token having been sampled by an older version."""
    max_drift: Positive | None = None
    """With it, a [live episode](algorithms.md#feedback) is not pushed down at all once the learner finds its tokens
    less likely than their sampler did, by this many nats a token."""
    kl_coef: NonNegative = 0.0
    """The weight of the KL divergence from `model.name`. Above 0, the learner holds a second model."""
    entropy_coef: NonNegative = 0.0
    """The weight of the entropy bonus."""
    gamma: Fraction = 1.0
    """The discount. `ppo` applies it to each token, and a step's `mc_return` applies it to each step."""
    gae_lambda: Fraction = 1.0
    """With `ppo`, the λ of generalised advantage estimation."""
    value_coef: Positive = 0.5
    """With `ppo`, the weight of the critic's loss."""
    value_clip: Positive = 0.2
    """With `ppo`, how far the critic's estimate may move in one update."""
    teacher: str | None = None
    """A model with the same tokenizer to [distil from](algorithms.md#a-teacher), given as `model.name` is. The learner
    then holds it too."""
    teacher_coef: Positive = 1.0
    """Each sampled token's advantage gains this much of the teacher's log-probability less the learner's."""


class TrainConfig(Section, frozen=True):
    """How long the run is, how large its batches are, and the optimiser."""

    updates: Count | None = 100
    """The run ends at this version, and with `null` it never does. A higher value reopens a run that has ended."""
    groups_per_update: Count = 32
    """How many tasks make a batch."""
    batch_timeout: Positive = 60.0
    """After this many seconds without a new task, a batch that is not full is trained anyway."""
    lr: NonNegative = 1e-6
    """AdamW's learning rate."""
    value_lr: NonNegative = 1e-4
    """With `ppo`, the learning rate of the critic's head."""
    warmup_updates: CountOrZero = 0
    """`train.lr` rises linearly over this many updates. The critic's rate does not."""
    lr_schedule: Literal["constant", "linear", "cosine"] = "constant"
    """How `train.lr` [falls](algorithms.md#the-learning-rate) after the warm-up, towards 0 at the run's end."""
    demonstration_updates: CountOrZero | None = None
    """How many updates imitate `data.demonstrations`, each on `train.groups_per_update` of them. They come first,
    and count towards `train.updates`. By default they make one pass over the file."""
    weight_decay: NonNegative = 0.0
    """AdamW's weight decay."""
    max_grad_norm: Positive = 1.0
    """A gradient with a larger norm is scaled down to this one."""
    epochs: Count = 1
    """How many passes an update makes over its batch."""
    minibatches: Count = 1
    """How many optimiser steps one pass takes. A group is never split between them."""
    checkpoint_every: Count = 10
    """How many updates lie between checkpoints. A resumed run redoes the updates since the last one. A version that is
    validated gets a checkpoint too, in case it is the best."""
    val_every: CountOrZero = 10
    """How many updates lie between validations. The first and last version are always validated, and with 0 only
    those are."""
    patience: Count = 50
    """The run ends after this many updates in a row that had no gradient, and fails after as many in which every task
    failed. A run without an end only warns."""

    @property
    def last_version(self) -> float:
        return math.inf if self.updates is None else self.updates


class LearnerConfig(Section, frozen=True):
    """How the learner uses its memory and its [GPUs](gpus.md). None of these keys changes the gradient."""

    max_tokens_per_row: Count = 4096
    """How many tokens go into one forward pass. Lower it if the learner runs out of memory. On a CPU, about 800
    lets the learner [use idle cores](design.md#on-a-cpu) for a second pass at the same time."""
    activation_checkpointing: bool | None = None
    """Whether to save memory by computing each layer again in the backward pass. By default it is on for GPUs."""
    gpus: Count | None = None
    """How many GPUs `train` gives the learner. By default it gets those that the workers leave."""
    fsdp: bool = False
    """With several ranks, whether to shard the model over them with FSDP2."""
    accelerate_config: str | None = None
    """A file that `train` passes to `accelerate launch`, which then decides the ranks."""
