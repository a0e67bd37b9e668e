"""What the sums of an update's rows are divided by: for the gradient, and for the figures that it logs."""

from collections import Counter
from collections.abc import Mapping

import numpy as np

from stream_rl.episodes import Objective
from stream_rl.update.fit import fit_means
from stream_rl.update.hyperparameters import Hyperparameters
from stream_rl.update.objective import OF_THE_SAMPLER
from stream_rl.update.samples import Sample


def denominators_of(samples: list[Sample], hyper: Hyperparameters) -> Mapping[Objective, int]:
    """Each objective's loss is a mean over its own tokens, so that none dilutes another."""
    tokens = Counter[Objective]()
    for sample in samples:
        tokens[sample.objective] += len(sample.trained)
    return dict.fromkeys(tokens, tokens.total()) if hyper.one_denominator else tokens


def means_of(sums_by_rank: list[dict[str, float]], trained_tokens: int, epochs: int) -> dict[str, float]:
    total = Counter[str]()
    for sums in sums_by_rank:
        total.update(sums)
    tokens, computed = total.pop("tokens", 0), total.pop("computed_tokens", 0)
    fit = fit_means(total, epochs)
    counts = {"loss": trained_tokens * epochs} | dict.fromkeys(OF_THE_SAMPLER, tokens - total.pop("foreign", 0))
    means = {name: value / counts.get(name, tokens) for name, value in total.items()}
    if squared := means.pop("importance_weight_squared", 0):
        means["effective_sample_size"] = means["importance_weight"] ** 2 / squared
    return {"computed_tokens": computed, **{name: mean for name, mean in (means | fit).items() if np.isfinite(mean)}}
