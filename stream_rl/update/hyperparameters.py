"""All that shapes an update besides its episodes. The ledger records it, so that the update can be redone."""

import math
from typing import Any

import msgspec
from msgspec.structs import replace

from stream_rl.algorithms.losses import LOSSES
from stream_rl.config.learning import AlgorithmConfig, TrainConfig
from stream_rl.config.references import digest_of
from stream_rl.runtime.errors import InputError
from stream_rl.update.teacher import digest_of_teacher

_CUSTOM = "custom"


class Hyperparameters(msgspec.Struct, frozen=True):
    algorithm: AlgorithmConfig
    train: TrainConfig
    one_denominator: bool = False
    """Whether the loss is one mean over the tokens of all objectives. Only stored updates ask for that."""
    fullness: float = 1.0
    """That of its batch. Adam's step is as long for one rating as for many, so a trickle would be mostly noise."""

    def for_ledger(self) -> dict[str, Any]:
        """A topic never holds an import path. A user's code and a teacher are recorded by their digests."""
        own = {key: f"{_CUSTOM}:{digest_of(reference)}" for key, reference in _own_code(self.algorithm).items()}
        if self.algorithm.teacher:
            own["teacher"] = f"{_CUSTOM}:{digest_of_teacher(self.algorithm.teacher)}"
        algorithm = replace(self.algorithm, **own)
        return dict(msgspec.to_builtins(replace(self, algorithm=algorithm)))

    @classmethod
    def from_ledger(cls, recorded: dict[str, Any], now: AlgorithmConfig) -> "Hyperparameters":
        """A user's code comes from the config, and must be that which the record names."""
        hyper, references = msgspec.convert(recorded, cls), _own_code(now)
        then = _own_code(hyper.algorithm)
        if not then.keys() <= references.keys() or (hyper.algorithm.teacher and not now.teacher):
            raise InputError(
                "The updates since the last checkpoint used an algorithm.teacher, or your own algorithm.advantage or "
                "algorithm.loss. Keep it in the config, so that they can be redone."
            )
        for key, name in then.items():
            if (digest := name.partition(":")[2]) and digest != digest_of(references[key]):
                raise InputError(
                    f"algorithm.{key} {references[key]} is not the code that the logged updates used, so repeating "
                    "them would give other weights. Put the earlier code back until the next checkpoint, or go back "
                    "to the last one with `stream-rl rollback`. To replay with the new code, give "
                    f"algorithm.{key} as an override."
                )
        taught_by = (hyper.algorithm.teacher or "").partition(":")[2]
        if now.teacher and taught_by and taught_by != digest_of_teacher(now.teacher):
            raise InputError(
                f"algorithm.teacher {now.teacher} is not the model that the logged updates used, so repeating them "
                "would give other weights. Put the earlier one back until the next checkpoint, or go back to the last "
                "one with `stream-rl rollback`. To replay with the new one, give algorithm.teacher as an override."
            )
        own = {key: references[key] for key in then}
        return replace(
            hyper, algorithm=replace(hyper.algorithm, teacher=hyper.algorithm.teacher and now.teacher, **own)
        )

    def lr_share(self, update: int) -> float:
        """The share of the learning rate that an update gets. The first is number 1, and the last still gets some."""
        return self._scheduled_share(update) * math.sqrt(self.fullness)

    def _scheduled_share(self, update: int) -> float:
        warm_up = self.train.warmup_updates
        if update <= warm_up:
            return update / (warm_up + 1)
        done = (update - warm_up - 1) / (self.train.last_version - warm_up)
        return {"constant": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}[
            self.train.lr_schedule
        ]


def _own_code(algorithm: AlgorithmConfig) -> dict[str, str]:
    """The keys that name a user's function, with their values."""
    named = {"advantage": algorithm.advantage, "loss": None if algorithm.loss in LOSSES else algorithm.loss}
    return {key: value for key, value in named.items() if value}
