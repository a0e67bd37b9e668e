"""A version as the ledger names it: its number, its files, and the probe that a sampler must reproduce."""

import msgspec


class Probe(msgspec.Struct, frozen=True):
    """The learner's log-probability of each token after the first, for checking a sampler's weights."""

    tokens: list[int]
    logprobs: list[float]
    dtype: str


class Delta(msgspec.Struct, frozen=True):
    """What changed in the weights file since the version before."""

    folder: str
    blake3: str
    rebuilt_blake3: str
    """Of the weights file with this delta applied."""


class WeightFiles(msgspec.Struct, frozen=True):
    """A full snapshot, and the deltas that lead from it to this version."""

    folder: str
    """Relative to the weight store."""
    blake3: dict[str, str]
    """Each file's checksum."""
    deltas: list[Delta] = []


class Version(msgspec.Struct, frozen=True):
    number: int
    files: WeightFiles | None
    """None while the weights are still those of `model.name`."""
    probe: Probe

    @property
    def weights(self) -> str:
        """The checksum of its weights file, which versions with equal weights share. It is empty without files."""
        if self.files is None or self.files.deltas:
            return self.files.deltas[-1].rebuilt_blake3 if self.files else ""
        return next((value for name, value in self.files.blake3.items() if name.endswith(".safetensors")), "")
