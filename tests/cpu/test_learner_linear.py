import copy

import pytest
import torch

from stream_rl.cpu.learner_linear import LearnerLinears


@pytest.mark.usefixtures("either_library")
@pytest.mark.parametrize("defers", [False, True])
@pytest.mark.parametrize("rounds", [False, True])
def test_the_gradients_are_those_of_plain_layers_also_around_a_frozen_one_and_for_a_wide_head(
    monkeypatch, defers, rounds
):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    torch.manual_seed(0)
    frozen = torch.nn.Linear(6, 7).requires_grad_(False)
    plain = torch.nn.Sequential(torch.nn.Linear(4, 6), frozen, torch.nn.Linear(7, 9000, bias=False))
    linears = LearnerLinears(tuned := copy.deepcopy(plain), defers=defers, rounds_gradients=rounds)
    for rows in (1, 3, 20):
        x = torch.randn(1, rows, 4)
        torch.testing.assert_close(tuned(x), plain(x), atol=1e-6, rtol=1e-5)
        for model in (plain, tuned):
            model(x).square().mean().backward()
        linears.catch_up()
    linears.deliver()
    found, expected = ([parameter.grad for parameter in model.parameters()] for model in (tuned, plain))
    if not rounds:
        torch.testing.assert_close(found, expected, atol=1e-7, rtol=1e-4)
        return
    errors = [(a - b).norm() / b.norm() for a, b in zip(found, expected, strict=True) if b is not None]
    assert 1e-4 < max(errors) < 1e-2
