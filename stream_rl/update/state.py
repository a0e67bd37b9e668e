"""What training changes, weights and optimiser state, as whole tensors on rank 0: the same for any number of ranks."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Literal

import torch
from torch import Tensor

from stream_rl.errors import StreamRLError
from stream_rl.update.parallel import like, whole
from stream_rl.update.ranks import Call, Ranks
from stream_rl.weights.snapshot import Snapshot

Part = Literal["weights", "critic", "optimizer"]


class State:
    def __init__(self, weights: dict[str, Tensor], critic: dict[str, Tensor], ranks: Ranks) -> None:
        self._weights = weights
        self._critic = critic
        self._ranks = ranks
        self.optimizer = torch.optim.AdamW([{"params": list(g.values())} for g in (weights, critic) if g], fused=True)

    def snapshot(self) -> Snapshot:
        """A copy of the weights as workers get them, so that the next update may start while it is published."""
        self._ranks.announce(Call("state.snapshot"))
        wanted = self._weights if self._ranks.index == 0 else {}
        snapshot = Snapshot({name: parameter.shape for name, parameter in wanted.items()}, self._ranks.dtype)
        for name, parameter in self._weights.items():
            tensor = whole(parameter)
            if wanted:
                snapshot.fill(name, tensor)
        return snapshot

    def collect(self, part: Part) -> dict[str, Tensor]:
        self._ranks.announce(Call("state.collect", (part,)))
        collected = {}
        for name, sharded in self._tensors(part).items():
            tensor = whole(sharded)
            if self._ranks.index == 0:
                collected[name] = tensor.cpu().contiguous()
        return collected

    def load(self, part: Part, tensors: Mapping[str, Tensor]) -> None:
        shapes = {name: tensor.shape for name, tensor in tensors.items()}
        if part != "optimizer" and shapes != {name: tensor.shape for name, tensor in self._tensors(part).items()}:
            raise StreamRLError("The checkpoint holds the weights of another architecture.")
        self._ranks.announce(Call("state._load", (part, shapes, {})))
        self._load(part, shapes, tensors)

    @torch.no_grad()
    def _load(self, part: Part, shapes: Mapping[str, torch.Size], tensors: Mapping[str, Tensor]) -> None:
        parameters = self._weights | self._critic
        moments: defaultdict[Tensor, dict[str, Tensor]] = defaultdict(dict)
        for label, shape in shapes.items():
            # The clone takes it off the mapped file, which will be deleted.
            tensor = self._ranks.share(tensors[label].clone() if tensors else torch.empty(shape))
            name, _, key = label.partition("/")
            parameter = parameters[name]
            if not key:
                parameter.copy_(like(parameter, tensor))
            else:
                moments[parameter][key] = tensor.to(parameter.device) if key == "step" else like(parameter, tensor)
        self.optimizer.state.update(moments)

    def _tensors(self, part: Part) -> Mapping[str, Tensor]:
        if part != "optimizer":
            return self._weights if part == "weights" else self._critic
        return {
            f"{name}/{key}": value
            for name, parameter in (self._weights | self._critic).items()
            for key, value in self.optimizer.state.get(parameter, {}).items()
        }
