"""A worker extension for vLLM. It imports nothing, so that it runs in a Python without stream-rl."""

from typing import Any


class Extension:
    model_runner: Any

    def pack_weights_again(self) -> None:
        """The CPU build packs some weights as it starts. A reload leaves a tied head stale, and experts unpacked."""
        model = self.model_runner.get_model()
        for name, module in model.named_modules(remove_duplicate=False):
            if name.endswith("lm_head") and hasattr(module, "cpu_linear") and module.weight.numel():
                module.quant_method.process_weights_after_loading(module)
            elif hasattr(module, "w13_weight"):
                module.quant_method.moe_kernel.fused_experts.process_weights_after_loading(module)
