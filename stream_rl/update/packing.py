"""Samples packed into rows, each a token tree that fits one forward pass."""

import bisect
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from stream_rl.episodes import common_prefix
from stream_rl.model.tree import Indices, TokenTree, trie_order
from stream_rl.update.samples import Sample


@dataclass(frozen=True)
class Row:
    """Nodes are shared, loss terms are not: `parents` and `targets` have one entry per trained token of each sample."""

    tree: TokenTree
    parents: Indices
    """The node whose output predicts the token."""
    targets: Indices
    samples: list[Sample]
    """They have one objective and one temperature."""

    def distinct_masks(self) -> tuple[list[bytes | None], Indices]:
        """None is the first, and stands for no mask. With them comes the index of each trained token's."""
        found: dict[bytes | None, int] = {None: 0}
        masks = (mask for sample in self.samples for mask in sample.masks or [None] * len(sample.trained))
        indices = np.array([found.setdefault(mask, len(found)) for mask in masks], np.int64)
        return list(found), indices


def split_samples(samples: Sequence[Sample], max_tokens: int, ranks: int, *, share: bool) -> list[list[Sample]]:
    """The samples of each row. Rank r takes the rows r, r + ranks, …, and those of one turn are alike in size.

    A row has at most `max_tokens` nodes, unless one sample alone has more. Without `share`, it has one sample.
    """
    ordered = sorted(samples, key=lambda sample: trie_order(_inputs(sample)))
    inputs = [_inputs(sample) for sample in ordered]
    shared = [0, *map(common_prefix, inputs, inputs[1:])]

    def fill(budget: int) -> list[tuple[int, list[Sample]]]:
        sizes: list[int] = []
        rows: list[list[Sample]] = []
        for sample, tokens, overlap in zip(ordered, inputs, shared, strict=False):
            if rows and share and sizes[-1] + len(tokens) - overlap <= budget:
                sizes[-1] += len(tokens) - overlap
                rows[-1].append(sample)
            else:
                sizes.append(len(tokens))
                rows.append([sample])
        return list(zip(sizes, rows, strict=True))

    rows = fill(max_tokens)
    if ranks > 1:  # a turn takes as long as its largest row, so take the least budget that needs no more turns
        most = len(rows) + -len(rows) % ranks
        rows = fill(bisect.bisect_left(range(max_tokens), True, key=lambda budget: len(fill(budget)) <= most))
        rows.sort(key=lambda row: -row[0])
    return [members for _, members in rows]


def _inputs(sample: Sample) -> NDArray[np.uint32]:
    return sample.tokens[:-1]  # the last token predicts nothing that is trained


def pack_row(samples: list[Sample]) -> Row:
    tree, paths = TokenTree.build([_inputs(sample) for sample in samples])
    return Row(
        tree,
        np.concatenate([path[sample.trained - 1] for sample, path in zip(samples, paths, strict=True)]),
        np.concatenate([sample.tokens[sample.trained] for sample in samples]).astype(np.int64),
        samples,
    )
