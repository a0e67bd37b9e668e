"""A token tree gives the loss and gradients of one sample a row."""

import subprocess
import sys
import threading

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from stream_rl.model import tree as tree_module
from stream_rl.model.language_model import LanguageModel
from stream_rl.model.tree import TokenTree, trie_order
from stream_rl.update import policy
from stream_rl.update.packing import pack_row, split_samples
from stream_rl.update.samples import samples_of
from tests.support import ROOT
from tests.support.batches import Experiment, gradient_of, random_batch, reference_loss
from tests.support.models import ARCHITECTURES, RECURRENT, VOCABULARY, tiny_model


def assert_matches_reference(batch, architecture="llama", max_tokens=4096, temperature=1.0, **learner):
    stock = tiny_model(architecture)
    loss = reference_loss(stock, batch, temperature)
    loss.backward()
    experiment = Experiment(tiny_model(architecture), max_tokens, learner=learner)
    assert experiment.update(batch, temperature).metrics["loss"] == pytest.approx(loss.item(), abs=1e-5)
    assert gradient_of(stock).abs().max() > 1e-3
    torch.testing.assert_close(experiment.gradients[0], gradient_of(stock), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("seed", range(12))
def test_random_trees(seed):
    batch = random_batch(seed, longest=[8, 40, 200][seed % 3])
    assert_matches_reference(batch, max_tokens=[4096, 100][seed % 2], temperature=[1.0, 0.6][seed // 6])


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_other_architectures_are_exact_or_fall_back(architecture):
    assert LanguageModel(tiny_model(architecture)).takes_trees == (architecture not in RECURRENT)
    assert_matches_reference(random_batch(1), architecture)


def test_recomputed_blocks_and_chunks_change_nothing(monkeypatch):
    monkeypatch.setattr(tree_module, "_RECOMPUTE_ABOVE", 10)
    monkeypatch.setattr(policy, "_LOGITS_PER_CHUNK", 7 * VOCABULARY)
    assert_matches_reference(random_batch(2, longest=200))


@given(st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=7), min_size=1, max_size=10))
def test_a_node_is_one_distinct_prefix_and_sees_exactly_its_ancestors(lists):
    sequences = sorted((np.array(tokens) for tokens in lists), key=trie_order)
    tree, paths = TokenTree.build(sequences)
    assert len(tree.tokens) == len({tuple(tokens[:end]) for tokens in lists for end in range(1, len(tokens) + 1)})
    for sequence, path in zip(sequences, paths, strict=True):
        assert tree.tokens[path].tolist() == sequence.tolist()
        for depth, i in enumerate(path):
            assert [j for j in range(i + 1) if i < tree.subtree_end[j]] == path[: depth + 1].tolist()
            assert tree.depth[i] == depth


def test_rows_keep_to_the_budget_and_lose_no_token():
    samples = [sample for group in random_batch(3) for episode in group for sample in samples_of(episode)]
    rows = [pack_row(members) for members in split_samples(samples, 90, 1, share=True)]
    assert 1 < len(rows) < len(samples) and all(len(row.tree.tokens) <= 90 for row in rows)
    assert sum(len(row.targets) for row in rows) == sum(len(sample.trained) for sample in samples)


@pytest.mark.parametrize("ranks", [2, 3, 4])
def test_rows_are_balanced_across_ranks(ranks):
    samples = [sample for group in random_batch(3, groups=12) for episode in group for sample in samples_of(episode)]
    split = split_samples(samples, 4096, ranks, share=True)  # one row would hold them all
    sizes = [len(pack_row(members).tree.tokens) for members in split]
    assert len(sizes) == ranks and max(sizes) < 1.25 * min(sizes)
    assert sorted(map(id, samples)) == sorted(id(sample) for members in split for sample in members)


@pytest.mark.parametrize("architecture", ["llama", "gemma3_text", "qwen3_moe"])
def test_activation_checkpointing_changes_nothing(architecture):
    assert_matches_reference(random_batch(1), architecture, activation_checkpointing=True)


@pytest.mark.slow
def test_memory_grows_linearly_up_to_eight_episodes_of_8k_tokens():
    command = [sys.executable, "-m", "tests.support.long_episodes", "2048", "8192"]
    short, long = map(int, subprocess.run(command, cwd=ROOT, capture_output=True, check=True).stdout.split())
    assert short < long < 5 * short  # 4 is linear, and 16 quadratic
    assert long < (8 * 8192) ** 2 / 4  # a dense mask alone would take a byte a pair


@pytest.mark.usefixtures("either_library")
@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("checkpointing", [False, True])
def test_weight_gradients_are_exact_whether_deferred_or_not(monkeypatch, threads, checkpointing):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    assert_matches_reference(random_batch(1), max_tokens=100, activation_checkpointing=checkpointing)


@pytest.mark.usefixtures("either_library")
def test_deferred_weight_gradients_have_the_same_bits_from_either_thread():
    helped, alone = (Experiment(tiny_model(attention_bias=True), 100) for _ in range(2))
    release = threading.Event()
    busy = alone.updater._linears._helper.submit(release.wait)
    try:
        for experiment in (helped, alone):
            experiment.update(random_batch(4, longest=200))
        assert not busy.done()
    finally:
        release.set()
    assert torch.equal(helped.gradients[0], alone.gradients[0])
