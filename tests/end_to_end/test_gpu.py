"""What only a GPU can show, besides `make gpu-check`: `make test-slow ARGS="-m gpu"`."""

import pytest
import torch

from stream_rl.model import sparse_attention
from stream_rl.model.sparse_attention import AttentionShape
from tests.support import ROOT
from tests.support.commands import audit, metrics, stream_rl

pytestmark = [pytest.mark.gpu, pytest.mark.slow]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_block_sparse_attention_gives_the_plain_blocks_outputs_and_gradients(dtype, warnings):
    shapes = [AttentionShape(16, 8, 128, None), AttentionShape(4, 1, 64, 100)]
    assert sparse_attention.works(shapes, dtype, torch.device("cuda")), warnings()


@pytest.mark.timeout(1800)
@pytest.mark.parametrize("lora", [[], ["model.lora.rank=16", "train.lr=3e-4"]], ids=["full", "lora"])
@pytest.mark.parametrize("engine", ["transformers", "vllm"])
def test_the_quickstart_learns_in_bf16(tmp_path, engine, lora):
    if engine == "vllm":
        pytest.importorskip("vllm")
    settings = [f"run.dir={tmp_path}", "model.device=cuda", f"rollout.engine={engine}", *lora]
    stream_rl("train", ROOT / "examples" / "calculator.yaml", *settings, timeout=1700)
    assert metrics(tmp_path, "val")[-1]["pass_at_1"] >= 0.85 and not audit(tmp_path)["breaches"]
