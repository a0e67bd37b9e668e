import copy

import pytest
import torch

from stream_rl.cpu.narrow_linear import NarrowLinears
from tests.support.models import tiny_model


@pytest.fixture(params=[1, 2])
def threads(request):
    usual = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(usual)


@pytest.mark.usefixtures("either_library")
@pytest.mark.parametrize("rows", [0, 1, 5, 8, 40, 41, 96, 97])
@pytest.mark.parametrize("bias", [False, True])
@torch.no_grad()
def test_a_narrow_linear_layer_computes_the_same(rows, bias, threads):
    torch.manual_seed(0)
    layer, x = torch.nn.Linear(8, 5, bias), torch.randn(1, rows, 8)
    expected = layer(x)
    NarrowLinears(layer)
    torch.testing.assert_close(layer(x), expected)
    assert layer(x).is_contiguous()


@pytest.mark.parametrize("rows", [2, 9, 50])
@torch.no_grad()
def test_joined_layers_follow_weights_that_are_copied_in_place(rows, threads):
    tuned, later, ids = tiny_model(), tiny_model(seed=1), torch.arange(rows)[None]
    NarrowLinears(tuned)
    tuned.load_state_dict(later.state_dict())
    torch.testing.assert_close(tuned(ids).logits, later(ids).logits)


@torch.no_grad()
def test_joined_layers_may_be_given_different_inputs():
    plain = tiny_model().model.layers[0].self_attn
    NarrowLinears(tuned := copy.deepcopy(plain))
    for name in ("q_proj", "k_proj", "k_proj", "v_proj"):
        x = torch.randn(6, plain.q_proj.in_features)
        torch.testing.assert_close(getattr(tuned, name)(x), getattr(plain, name)(x))
