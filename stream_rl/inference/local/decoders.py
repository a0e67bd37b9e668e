"""One forward pass for the sequences in flight: on a shared token tree, or else one at a time."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from stream_rl.episodes import common_prefix
from stream_rl.inference.local.prefix_cache import PrefixCache
from stream_rl.model.attention import additive_mask, attend
from stream_rl.model.language_model import LanguageModel
from stream_rl.model.tree import trie_order

_PAIRS_A_GATHERED_KEY = 4
_BYTES_WORTH_FREEING = 2**28


@dataclass(eq=False)
class Sequence:
    """A prompt and what has been sampled after it, with the decoder's notes on what is cached."""

    tokens: list[int]
    priority: int = 0
    root: int = 0
    path: list[int] = field(default_factory=list)
    past: Any = None


class Decoder(Protocol):
    def advance(self, sequences: list[Sequence]) -> tuple[list[Sequence], Tensor, list[int]]:
        """Do one pass, earlier sequences first. Return those ready for a token, logits, and each one's row."""

    def weights_changed(self, sequences: list[Sequence]) -> bool:
        """Return whether it has let go of much host memory."""


class _Run(NamedTuple):
    """A sequence's path, of which the last `new` slots are computed in this pass."""

    path: np.ndarray
    new: int
    tokens: list[int]


class _Block(NamedTuple):
    queries: int
    keys: Tensor
    visible: Tensor
    query_depth: Tensor
    key_depth: Tensor


class TreeDecoder:
    """Each distinct (prefix, token) is computed once, whether in a prompt or sampled alike by two episodes."""

    def __init__(self, model: LanguageModel, capacity: int) -> None:
        self._model = model
        self._cache = PrefixCache(capacity)
        self._pools: list[Tensor] = []
        self._hidden: Tensor | None = None
        on_cpu = model.device.type == "cpu"
        # A pass should be just large enough to fill the device: beyond that it only delays urgent sequences.
        self._pass_tokens = 256 if on_cpu else 4096
        # Less urgent ones only fill it up to this, since the urgent ones gain one token a pass however long that takes.
        self._filled_tokens = 64 if on_cpu else 4096
        # The launches of a block's kernels take as long as attending over so many pairs of a query and a key.
        self._pairs_a_block = 2**10 if on_cpu else 2**21

    def weights_changed(self, sequences: list[Sequence]) -> bool:
        """A CPU pays only for the slots that were used, and a validation uses many. A few are kept for reuse."""
        is_large = self._cache.used * self._model.cache_bytes_per_token > _BYTES_WORTH_FREEING
        self._cache.start_over(sequence.path for sequence in sequences)
        if frees := is_large and self._model.device.type == "cpu" and not any(one.path for one in sequences):
            self._pools.clear()
        return frees

    def advance(self, sequences: list[Sequence]) -> tuple[list[Sequence], Tensor, list[int]]:
        if runs := self._plan(sequences):
            self._compute(sorted(runs, key=lambda run: trie_order(run.path)))
        ready = [sequence for sequence in sequences if len(sequence.path) == len(sequence.tokens)]
        self._cache.touch(sequence.path for sequence in ready)
        slots, rows = np.unique(np.array([sequence.path[-1] for sequence in ready], np.int64), return_inverse=True)
        assert self._hidden is not None
        return ready, self._model.logits(self._hidden[self._tensor(slots)]), rows.tolist()

    def _plan(self, sequences: list[Sequence]) -> list[_Run]:
        runs: list[_Run] = []
        planned, waiting = 0, list(reversed(sequences))
        while waiting:
            is_urgent = (sequence := waiting.pop()).priority == sequences[0].priority
            if (budget := (self._pass_tokens if is_urgent else self._filled_tokens) - planned) <= 0:
                break
            if not sequence.path:
                sequence.root = self._cache.root
            self._cache.follow(sequence.root, sequence.path, sequence.tokens)
            tokens = sequence.tokens[len(sequence.path) : len(sequence.path) + budget]
            while not self._cache.make_room(len(tokens), (other.path for other in sequences)):
                # The least urgent sequence gives up its slots, and is computed again later.
                if (victim := next((other for other in waiting if other.path), None)) is None:
                    return runs
                victim.path = []
            if tokens:
                self._cache.grow(sequence.root, sequence.path, tokens)
                runs.append(_Run(np.array(sequence.path), len(tokens), tokens))
                planned += len(tokens)
        return runs

    def _compute(self, runs: list[_Run]) -> None:
        slots = self._tensor(np.concatenate([run.path[-run.new :] for run in runs]))
        tokens = self._tensor(np.array([token for run in runs for token in run.tokens]))
        depth = self._tensor(np.concatenate([_depths(run) for run in runs]))
        attention = _CachedAttention(self._pools, self._cache.capacity, slots, self._blocks(runs))
        hidden = self._model.hidden(tokens, depth, attention)
        if self._hidden is None:
            self._hidden = hidden.new_empty(self._cache.capacity, hidden.shape[1])
        self._hidden[slots] = hidden

    def _blocks(self, runs: list[_Run]) -> list[_Block]:
        """Neighbours in the trie share most of their keys, so they go into one block.

        A block pays for every pair of its queries and keys. It ends when those that are masked would cost more than
        another block does, with its launches and its gathering of the shared keys.
        """
        blocks, start, queries, keys, needed = [], 0, 0, 0, 0
        for index, run in enumerate(runs):
            shared = common_prefix(runs[index - 1].path, run.path) if index > start else 0
            queries, keys, own = queries + run.new, keys + len(run.path) - shared, run.new * len(run.path)
            if queries * keys - (needed := needed + own) > self._pairs_a_block + _PAIRS_A_GATHERED_KEY * shared:
                blocks.append(self._block(runs[start:index]))
                start, queries, keys, needed = index, run.new, len(run.path), own
        return [*blocks, self._block(runs[start:])]

    def _block(self, runs: list[_Run]) -> _Block:
        keys = np.unique(np.concatenate([run.path for run in runs]))
        query_depth = np.concatenate([_depths(run) for run in runs])
        key_depth = np.zeros(len(keys), np.int64)
        on_path = np.zeros((len(runs), len(keys)), bool)
        for index, run in enumerate(runs):
            columns = np.searchsorted(keys, run.path)
            on_path[index, columns], key_depth[columns] = True, np.arange(len(run.path))
        visible = on_path.repeat([run.new for run in runs], 0) & (key_depth[None, :] <= query_depth[:, None])
        return _Block(len(query_depth), *map(self._tensor, (keys, visible, query_depth, key_depth)))

    def _tensor(self, array: np.ndarray) -> Tensor:
        return torch.as_tensor(array, device=self._model.device)


def _depths(run: _Run) -> np.ndarray:
    return np.arange(len(run.path) - run.new, len(run.path))


class _CachedAttention:
    """One pass's attention: each layer writes its new keys and values to its pools, then reads its blocks'."""

    def __init__(self, pools: list[Tensor], capacity: int, slots: Tensor, blocks: list[_Block]) -> None:
        self._pools = pools
        self._capacity = capacity
        self._slots = slots
        self._blocks = blocks
        self._masks: dict[tuple[int | None, int], list[Tensor]] = {}
        self._next_pool = 0

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None) -> Tensor:
        keys, values = self._store(key), self._store(value)
        # The query heads that share a key head go in as further queries of that one, so its keys are read once.
        heads, sharing = key.shape[1], query.shape[1] // key.shape[1]
        if (window, sharing) not in self._masks:
            self._masks[window, sharing] = [
                additive_mask(b.visible, b.query_depth, b.key_depth, window, query).repeat_interleave(sharing, 0)
                for b in self._blocks
            ]
        folded = query.unflatten(1, (heads, sharing)).transpose(1, 2).flatten(0, 1)
        queries = folded.split([block.queries * sharing for block in self._blocks])
        outputs = [
            attend(part, keys.index_select(0, block.keys), values.index_select(0, block.keys), mask, scale)
            for part, block, mask in zip(queries, self._blocks, self._masks[window, sharing], strict=True)
        ]
        return torch.unflatten(torch.cat(outputs), 0, (-1, sharing)).transpose(1, 2).flatten(1, 2)

    def _store(self, new: Tensor) -> Tensor:
        if self._next_pool == len(self._pools):
            self._pools.append(new.new_empty(self._capacity, *new.shape[1:]))
        pool = self._pools[self._next_pool]
        self._next_pool += 1
        return pool.index_copy_(0, self._slots, new)


class PlainDecoder:
    """For models that cannot take a tree: the stock forward pass, with the model's own cache."""

    _AT_ONCE = 8

    def __init__(self, model: LanguageModel) -> None:
        self._model = model

    def weights_changed(self, sequences: list[Sequence]) -> bool:
        """No cache outlives its request."""
        return False

    def advance(self, sequences: list[Sequence]) -> tuple[list[Sequence], Tensor, list[int]]:
        ready, hidden = sequences[: self._AT_ONCE], []
        for sequence in ready:
            tokens = sequence.tokens if sequence.past is None else sequence.tokens[-1:]
            ids = torch.tensor([tokens], device=self._model.device)
            cache = {} if sequence.past is None else {"past_key_values": sequence.past}
            output = self._model.model.base_model(input_ids=ids, use_cache=True, **cache)
            sequence.past = getattr(output, "past_key_values", None)
            hidden.append(output[0][0, -1])
        return ready, self._model.logits(torch.stack(hidden)), list(range(len(ready)))
