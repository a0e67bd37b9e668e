"""What to tell a user who gave a key that does not exist.

A hint is right or absent. So a key is suggested only if it is the known counterpart of another trainer's key, or if
it alone is one slip of the finger away. Otherwise the message lists the keys that the section has.
"""

from collections.abc import Iterator, Mapping
from typing import Any, Literal, get_args, get_origin

from stream_rl.config.schema import Config
from stream_rl.config.section import keys_of
from stream_rl.runtime.errors import InputError

KEYS = dict(keys_of(Config))
_SECTIONS = {key[:end] for key in KEYS for end, letter in enumerate(key) if letter == "."}
_NO_CUT = (
    "Training refuses it, because cutting the distribution biases the ratio between learner and sampler. "
    "Lower `rollout.temperature` instead. Evaluation takes `validation.{}`."
)
_ACTOR, _ROLLOUT = "actor_rollout_ref.actor", "actor_rollout_ref.rollout"

RLLM_KEYS = {
    "actor_rollout_ref.model.path": "Use `model.name`.",
    "algorithm.adv_estimator": "Use `algorithm.name`: `grpo` for grpo, `rloo` for loop, and `ppo` for gae.",
    "algorithm.lam": "Use `algorithm.gae_lambda`.",
    "data.train_files": "Use `data.train`.",
    "data.val_files": "Use `data.val`.",
    "data.train_batch_size": "Use `train.groups_per_update`.",
    "data.max_prompt_length": "Use `rollout.max_prompt_length`.",
    "data.max_response_length": "Use `rollout.max_response_length`.",
    f"{_ROLLOUT}.n": "Use `rollout.group_size`.",
    f"{_ROLLOUT}.temperature": "Use `rollout.temperature`.",
    f"{_ROLLOUT}.top_p": _NO_CUT.format("top_p"),
    f"{_ROLLOUT}.top_k": _NO_CUT.format("top_k"),
    f"{_ROLLOUT}.val_kwargs.n": "Use `validation.samples`.",
    f"{_ROLLOUT}.val_kwargs.temperature": "Use `validation.temperature`.",
    f"{_ROLLOUT}.val_kwargs.top_p": "Use `validation.top_p`.",
    f"{_ACTOR}.optim.lr": "Use `train.lr`.",
    f"{_ACTOR}.optim.lr_warmup_steps": "Use `train.warmup_updates`.",
    f"{_ACTOR}.ppo_mini_batch_size": "Use `train.minibatches`, which is their number and not their size.",
    f"{_ACTOR}.ppo_epochs": "Use `train.epochs`.",
    f"{_ACTOR}.grad_clip": "Use `train.max_grad_norm`.",
    f"{_ACTOR}.ppo_max_token_len_per_gpu": "Use `learner.max_tokens_per_row`.",
    f"{_ACTOR}.clip_ratio_low": "Use `algorithm.clip`.",
    f"{_ACTOR}.clip_ratio_high": "Use `algorithm.clip_high`.",
    f"{_ACTOR}.use_kl_loss": "Use `algorithm.kl_coef`, which turns the term on when it is above 0.",
    f"{_ACTOR}.kl_loss_coef": "Use `algorithm.kl_coef`.",
    f"{_ACTOR}.entropy_coeff": "Use `algorithm.entropy_coef`.",
    f"{_ACTOR}.loss_agg_mode": "Leave it out: the loss is always the mean over tokens.",
    "critic.optim.lr": "Use `train.value_lr`. The critic is a head on the policy.",
    "critic.cliprange_value": "Use `algorithm.value_clip`.",
    "agent.max_steps": "Use `rollout.max_steps`.",
    "agent.trajectory_timeout": "Use `rollout.group_timeout`, which covers all the episodes of a task.",
    "trainer.total_training_steps": "Use `train.updates`.",
    "trainer.total_epochs": "Use `train.updates`, which counts batches and not passes over the data.",
    "trainer.save_freq": "Use `train.checkpoint_every`.",
    "trainer.test_freq": "Use `train.val_every`.",
    "trainer.experiment_name": "Use `run.name`.",
    "trainer.default_local_dir": "Use `run.dir`.",
}
"""`make generated` copies these into the config for Hydra."""

_COUNTERPARTS = RLLM_KEYS | {
    "rollout.top_p": _NO_CUT.format("top_p"),
    "rollout.top_k": _NO_CUT.format("top_k"),
    "rollout.max_tokens": "Use `rollout.max_response_length`, which covers all of an episode's steps.",
    "rollout.n": "Use `rollout.group_size`.",
    "model.path": "Use `model.name`.",
    "train.learning_rate": "Use `train.lr`.",
    "train.batch_size": "Use `train.groups_per_update`.",
    "train.max_steps": "Use `train.updates`.",
    "trainer": "Did you mean train?",
}


def without_placeholders(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Take out the rLLM keys that nobody has set.

    Hydra refuses, in its own words, to override a key that its file lacks. So our file lists rLLM's keys too, each with
    its hint as its value, and one that a user overrides gets as far as `refuse_unknown_keys`.
    """
    kept = {}
    for name, value in values.items():
        key = f"{prefix}{name}"
        if isinstance(value, Mapping) and value and key not in KEYS:
            if inner := without_placeholders(value, f"{key}."):
                kept[name] = inner
        elif key not in RLLM_KEYS or value != RLLM_KEYS[key]:
            kept[name] = value
    return kept


def refuse_unknown_keys(values: Mapping[str, Any]) -> None:
    """Name them all at once, since a config from another trainer has many."""
    if problems := [f"Unknown config key {key}. {_hint(key)}" for key in _unknown_keys(values)]:
        more = f" {len(problems) - 20} more keys are unknown." if len(problems) > 20 else ""
        raise InputError(" ".join(problems[:20]).replace("`", "") + more)


def choices_of(key: str) -> list[str]:
    """The values that a key takes, or takes in its list, if they are a fixed few."""
    kinds = [KEYS[key].type, *get_args(KEYS[key].type)] if key in KEYS else []
    words = [choice for kind in kinds if get_origin(kind) is Literal for choice in get_args(kind)]
    takes_numbers = any(float in get_args(kind) for kind in kinds)
    return [*words, "a number"] if words and takes_numbers else words


def _unknown_keys(values: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    for name, value in values.items():
        key = f"{prefix}{name}"
        if "." in str(name):
            raise InputError(f"A file cannot have a dot in the key {key}. Nest it, as in `train: {{lr: 1.0e-5}}`.")
        if key not in KEYS and isinstance(value, Mapping) and value:
            yield from _unknown_keys(value, f"{key}.")
        elif key not in KEYS and key not in _SECTIONS:
            yield key


def _hint(key: str) -> str:
    if key in _COUNTERPARTS:
        return _COUNTERPARTS[key]
    if key.startswith(("actor_rollout_ref.", "critic.", "trainer.")):
        return "It looks like one of rLLM's keys, and has no counterpart here."
    section = _known_part(key)
    name, dot, _ = key.removeprefix(section).partition(".")
    siblings = list(dict.fromkeys(k.removeprefix(section).partition(".")[0] for k in KEYS if k.startswith(section)))
    misspelt = [section + sibling for sibling in siblings if _slips(sibling) & _slips(name)]
    # A plain word such as `port` means something else in each section, so only a longer name is looked for elsewhere.
    misplaced = [known for known in KEYS if known.endswith(f".{name}") and not dot and ("_" in name or not section)]
    for candidates in (misspelt, misplaced):
        if len(candidates) == 1:
            return f"Did you mean {candidates[0]}?"
    return f"The keys of {section.rstrip('.') or 'a config'} are: {', '.join(siblings)}."


def _known_part(key: str) -> str:
    """The innermost section that exists at the start of this key, with its dot."""
    return max((f"{section}." for section in _SECTIONS if key.startswith(f"{section}.")), key=len, default="")


def _slips(word: str) -> set[str]:
    """Two words share one of these if a letter was added, dropped, mistyped or swapped with its neighbour."""
    word = word.lower().replace("-", "_")
    return {word, *(word[:index] + word[index + 1 :] for index in range(len(word)))}
