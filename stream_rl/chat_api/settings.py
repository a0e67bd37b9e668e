"""What a gateway heeds of a call: which version, how to sample, and who the user is.

A worker heeds only how to sample, and only in a validation that is to show what a gateway would answer.
"""

from typing import Annotated, Any

import msgspec
from msgspec import Meta

from stream_rl.episodes import Sampling
from stream_rl.inference.vllm.settings import HIGHEST_TEMPERATURE
from stream_rl.stream.live_events import LONGEST_ID

_GREEDY_BELOW = 1e-3


class CallSettings(msgspec.Struct):
    model: Any = None
    temperature: Annotated[float, Meta(ge=0, le=HIGHEST_TEMPERATURE)] | None = None
    """The limit is vLLM's and OpenAI's. It holds on any sampler, so that gateways answer alike."""
    top_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    top_k: Annotated[int, Meta(ge=-1, le=2**31 - 1)] | None = None
    seed: int | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    user: Any = None
    safety_identifier: Any = None
    metadata: Any = None

    def sampling(self, usual: Sampling) -> Sampling:
        """`usual` is for what the call does not say."""
        temperature = usual.temperature if self.temperature is None else self.temperature
        if temperature < _GREEDY_BELOW or self.top_p == 0:
            return Sampling(0.0)
        return Sampling(
            temperature, self.top_p or usual.top_p, usual.top_k if self.top_k is None else max(0, self.top_k)
        )

    @property
    def penalties(self) -> list[str]:
        """The names of those that the call asks for. No sampler applies them."""
        return [name for name in ("frequency_penalty", "presence_penalty") if getattr(self, name)]

    @property
    def end_user(self) -> str:
        in_metadata = self.metadata.get("user_id") if isinstance(self.metadata, dict) else None
        names = (str(one) for one in (self.user, self.safety_identifier, in_metadata) if type(one) in (str, int))
        return next(filter(None, names), "")[:LONGEST_ID]
