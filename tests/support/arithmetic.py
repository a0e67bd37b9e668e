"""Whether this machine's torch rounds as another's did. Only then can a stored run be repeated bit for bit."""

import hashlib
import os
import subprocess
import sys

PORTABLE = {
    "MKL_CBWR": "COMPATIBLE",
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "OMP_NUM_THREADS": "1",
}
"""Keeps torch to kernels that every recent x86 processor runs alike."""


def fingerprint(model_folder):
    """A hash of some training steps in stock transformers, which none of this project's code touches."""
    return subprocess.check_output([sys.executable, __file__, model_folder], env=os.environ | PORTABLE, text=True)


if __name__ == "__main__":
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(sys.argv[1])
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    for length in (7, 60, 250):
        ids = torch.arange(length)[None]
        model(input_ids=ids).logits.log_softmax(-1).exp().square().sum().backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    print(hashlib.sha256(b"".join(p.detach().numpy().tobytes() for p in model.parameters())).hexdigest(), end="")
