"""What a program that is the agent is told about the model."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Endpoint:
    """Where a program finds the model. The key belongs to one episode, and stops working when that ends."""

    base_url: str
    """What the `openai` client takes. It ends in `/v1`."""
    api_key: str = field(repr=False)
    model: str

    @property
    def root_url(self) -> str:
        """What the `anthropic` client takes."""
        return self.base_url.removesuffix("/v1")
