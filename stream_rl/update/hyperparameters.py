"""All that shapes an update besides its episodes. The ledger records it, so that the update can be redone."""

from typing import Any

import msgspec
from msgspec.structs import replace

from stream_rl.algorithms.losses import LOSSES
from stream_rl.config import Config
from stream_rl.config.learning import AlgorithmConfig, TrainConfig
from stream_rl.errors import InputError

_CUSTOM = "custom"


class Hyperparameters(msgspec.Struct, frozen=True):
    algorithm: AlgorithmConfig
    train: TrainConfig

    def for_ledger(self) -> dict[str, Any]:
        """A topic never holds an import path, so a user's advantage or loss is recorded only as being one."""
        loss = self.algorithm.loss if self.algorithm.loss in LOSSES else _CUSTOM
        algorithm = replace(self.algorithm, loss=loss, advantage=self.algorithm.advantage and _CUSTOM)
        return dict(msgspec.to_builtins(replace(self, algorithm=algorithm)))

    @classmethod
    def from_ledger(cls, recorded: dict[str, Any], config: Config) -> "Hyperparameters":
        """A user's code comes from the config, whatever the record says."""
        hyper, now = msgspec.convert(recorded, cls), config.algorithm
        then = hyper.algorithm
        if (then.advantage and not now.advantage) or (then.loss not in LOSSES and now.loss in LOSSES):
            raise InputError(
                "The updates since the last checkpoint used your own algorithm.advantage or algorithm.loss. "
                "Keep it in the config, so that they can be redone."
            )
        loss = then.loss if then.loss in LOSSES else now.loss
        return replace(hyper, algorithm=replace(then, loss=loss, advantage=then.advantage and now.advantage))

    def warm_up(self, update: int) -> float:
        """The share of the learning rate that an update gets; the first is number 1."""
        return min(1.0, update / (self.train.warmup_updates + 1))
