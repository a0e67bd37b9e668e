"""The GPU's block-sparse mask, as far as a CPU runs it: FlexAttention has no backward pass there."""

import numpy as np
import pytest
import torch
from torch.nn.attention.flex_attention import flex_attention

from stream_rl.model import sparse_attention
from stream_rl.model.sparse_attention import BLOCK, AttentionShape, SparseTreeAttention, block_mask
from stream_rl.model.tree import TokenTree, WholeTreeAttention, trie_order

CPU = torch.device("cpu")


def random_tree(seed, longest=700):
    rng = np.random.default_rng(seed)
    sequences = [rng.integers(9, size=longest)]
    for _ in range(5):
        stem = sequences[rng.integers(len(sequences))][: rng.integers(longest)]
        sequences.append(np.r_[stem, rng.integers(9, size=rng.integers(1, longest))])
    return TokenTree.build(sorted(sequences, key=trie_order))[0]


def blocks_of(counts, indices):
    listed = torch.arange(indices.shape[-1]) < counts[0, 0, :, None]
    return torch.zeros_like(listed).scatter(1, indices[0, 0].long(), listed)


@pytest.mark.parametrize("window", [None, 5, 400])
@pytest.mark.parametrize("seed", range(5))
def test_the_listed_blocks_and_the_mask_give_exactly_the_trees_pairs(seed, window):
    tree = random_tree(seed)
    mask, size = block_mask(tree, window, CPU), len(tree.tokens)
    partial = blocks_of(mask.kv_num_blocks, mask.kv_indices)
    full = blocks_of(mask.full_kv_num_blocks, mask.full_kv_indices)
    nodes = torch.arange(len(full) * BLOCK)
    i, j = nodes[:, None], nodes[None, :]
    seen = full[i // BLOCK, j // BLOCK] | (partial[i // BLOCK, j // BLOCK] & mask.mask_mod(0, 0, i, j))

    i, j = np.arange(size)[:, None], np.arange(size)[None, :]
    expected = (j <= i) & (i < tree.subtree_end[j]) & (tree.depth[i] - tree.depth[j] < (window or size))
    assert np.array_equal(seen[:size, :size], expected) and not seen[:size, size:].any()
    assert seen.any(1).all() and not (full & partial).any()


def test_eight_episodes_of_16k_tokens_visit_only_their_own_paths():
    tree, _ = TokenTree.build([np.r_[np.zeros(1024, int), np.full(15360, n)] for n in range(1, 9)])
    mask = block_mask(tree, None, CPU)
    assert (mask.kv_num_blocks.sum() + mask.full_kv_num_blocks.sum()) * BLOCK**2 < 1.02 * (tree.depth + 1).sum()


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("window", [None, 40])
def test_it_gives_the_outputs_of_the_plain_blocks(monkeypatch, window):
    monkeypatch.setattr(sparse_attention, "_kernel", lambda: flex_attention)
    tree = random_tree(0, longest=200)
    inputs = [torch.randn(len(tree.tokens), heads, 16) for heads in (4, 2, 2)]
    sparse, plain = (kind(tree, CPU)(*inputs, 0.3, window) for kind in (SparseTreeAttention, WholeTreeAttention))
    torch.testing.assert_close(sparse, plain, atol=1e-5, rtol=1e-4)


def test_a_kernel_that_fails_its_check_is_not_used(monkeypatch, warnings):
    monkeypatch.setattr(sparse_attention, "_kernel", lambda: lambda query, key, value, **_: query + key + value)
    assert not sparse_attention.works([AttentionShape(2, 2, 16, None)], torch.float32, CPU)
    assert "Block-sparse attention is off" in warnings()
