"""Updates on however many ranks this is launched with. test_ranks compares the outcomes."""

import sys
from pathlib import Path

import msgspec
import psutil
import torch
from msgspec.structs import replace

from stream_rl.config import Config
from stream_rl.config.schema import ModelConfig
from stream_rl.episodes import Episode
from stream_rl.update.checkpoints import Checkpoints
from stream_rl.update.hyperparameters import Hyperparameters
from stream_rl.update.ranks import Ranks
from stream_rl.update.updater import Updater
from tests.support import ROOT
from tests.support.batches import examples_of, random_batch
from tests.support.models import tiny_model

PPO = {"algorithm": {"name": "ppo", "kl_coef": 0.1}, "train": {"minibatches": 2}}
DPO = {"algorithm": {"loss": f"{ROOT}/examples/dpo.py:dpo"}, "train": {"minibatches": 2}}
CASES = {
    f"{name} {'fsdp' if fsdp else 'ddp'}": values | {"learner": values.get("learner", {}) | {"fsdp": fsdp}}
    for fsdp in (False, True)
    for name, values in {
        "many rows": {"learner": {"max_tokens_per_row": 50}},
        "idle rank": {},
        "ppo": PPO | {"learner": {"max_tokens_per_row": 50, "activation_checkpointing": True}},
        "dpo": DPO | {"learner": {"max_tokens_per_row": 50}},
        "lora": {"model": {"lora": {"rank": 2}}},
    }.items()
}


def config_of(case, device):
    values = CASES[case]
    train, model = {"lr": 1e-4} | values.get("train", {}), {"device": device, "dtype": "float32"}
    return msgspec.convert(values | {"train": train, "model": model | values.get("model", {})}, Config)


def batch_of(case, seed):
    batch = random_batch(seed)
    if case.startswith("idle"):  # of two episodes one has no step, so the whole batch is one sample
        step, ending = batch[0][0].steps[0], batch[0][0].ending
        return [[Episode([step], replace(ending, reward=1.0)), Episode([], replace(ending, reward=0.0))]]
    return [[replace(e, steps=[replace(s, reward=e.ending.reward) for s in e.steps]) for e in group] for group in batch]


def update(updater, config, case, number):
    return updater.update(examples_of(batch_of(case, number)), Hyperparameters(config.algorithm, config.train), number)


def outcome(case, ranks, folder, resume_from=None):
    """Three updates, with a checkpoint after the second. With `resume_from`, only the third."""
    config = config_of(case, ranks.device.type)
    updater = Updater(tiny_model, config, ranks)
    if resume_from:
        assert Checkpoints(resume_from / case, "run").restore(updater.state, None) == 2
    else:
        for number in (1, 2):
            update(updater, config, case, number)
            updater.score([1, 2, 3])  # it must leave no stale gathered weights behind
        Checkpoints(folder / case, "run").save(updater.state.collect, 2, {}, keep=())
    metrics = update(updater, config, case, 3).metrics
    return {
        "weights": {name: tensor.clone() for name, tensor in updater.state.snapshot().tensors.items()},
        "figures": [metrics["loss"], metrics["grad_norm"], *updater.score([1, 2, 3, 4])],
    }


if __name__ == "__main__":
    device, folder, one_rank = sys.argv[1], *map(Path, sys.argv[2:])
    ranks = Ranks(ModelConfig(device=device, dtype="float32"))
    if ranks.index == 0:
        family = [launcher := psutil.Process().parent(), *launcher.children()] if ranks.count > 1 else []
        listening = [one.laddr.ip for member in family for one in member.net_connections() if one.status == "LISTEN"]
        results = {"ranks": ranks.count, "listening": listening}
        for case in CASES:
            results[case] = [outcome(case, ranks, folder), outcome(case, ranks, folder, resume_from=one_rank)]
            ranks.announce(None)
        torch.save(results, folder / "results.pt")
    else:
        for case in CASES:
            Updater.follow(tiny_model, config_of(case, device), ranks)
    ranks.leave()
