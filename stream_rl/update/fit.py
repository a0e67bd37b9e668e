"""How well an update's starting weights knew the good replies from elsewhere that it imitates."""

import math
from collections import Counter
from collections.abc import Sequence

from stream_rl.update.samples import Sample


def fit_sums(samples: Sequence[Sample]) -> Counter[str]:
    """A reply whose probability is 1 adds 1 to `agreement`."""
    sums = Counter[str]()
    for columns in (sample.columns for sample in samples if sample.is_foreign and sample.has_feedback):
        later_starts = columns["starts"].nonzero().flatten().tolist()[1:]
        replies = (columns[name].tensor_split(later_starts) for name in ("start_logprobs", "given"))
        for logprobs, advantages in zip(*replies, strict=True):
            if advantages[0] > 0:
                whole = float(logprobs.sum())
                sums.update({"imitated": 1, "agreement": math.exp(whole), "imitation_loss": -whole / len(logprobs)})
    return sums


def fit_means(sums: Counter[str], epochs: int) -> dict[str, float]:
    """It takes its own figures out of the sums."""
    if not (count := sums.pop("imitated", 0)):
        return {}
    return {"imitated": count // epochs} | {name: sums.pop(name) / count for name in ("agreement", "imitation_loss")}
