"""The rules in examples/. The DPO recipe is held against TRL's own trainer."""

import os
from unittest import mock

import pytest
import torch

from stream_rl.config.references import resolve
from stream_rl.episodes import LOGPROB, TOKEN, Ending, EndReason, Episode, TokenStep, pack
from tests.support import ROOT
from tests.support.batches import Experiment, examples_of, gradient_of, random_batch
from tests.support.models import tiny_model, tiny_tokenizer
from tests.update import own_rules
from tests.update.test_roles import turn

DPO = {"loss": f"{ROOT}/examples/dpo.py:dpo"}
PAIRS = [
    {"prompt": "Six times nine? ", "chosen": "54", "rejected": "It is 42, I think."},
    {"prompt": "Six times seven? ", "chosen": "It is forty-two.", "rejected": "It is 41."},
    {"prompt": "Say something. ", "chosen": "Something, as you wish.", "rejected": "No"},
]
STEPS, LR = 3, 1e-3


@pytest.fixture(scope="module")
@mock.patch.dict(os.environ)  # its trainer leaves its settings there
def trl_run(tmp_path_factory):
    """Its tokens, and the loss and gradient of each optimiser step. The reference differs, or a loss would be log 2."""
    from datasets import Dataset
    from transformers import TrainerCallback
    from trl import DPOConfig, DPOTrainer

    model, gradients = tiny_model(), []

    class Watcher(TrainerCallback):
        def on_pre_optimizer_step(self, *_, **__):
            gradients.append(gradient_of(model))

    settings = DPOConfig(
        tmp_path_factory.mktemp("trl"),
        beta=resolve(f"{ROOT}/examples/dpo.py:BETA"),
        per_device_train_batch_size=len(PAIRS),
        max_steps=STEPS,
        learning_rate=LR,
        lr_scheduler_type="constant",
        max_grad_norm=1e9,
        logging_steps=1,
        save_strategy="no",
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        disable_tqdm=True,
        report_to="none",
    )
    data = {"train_dataset": Dataset.from_list(PAIRS), "processing_class": tiny_tokenizer()}
    trainer = DPOTrainer(model, tiny_model(seed=1), settings, **data, callbacks=[Watcher()])
    trainer.train()
    return list(trainer.train_dataset), trainer.state.log_history[:STEPS], gradients


def as_group(pair):
    def episode(reply, reward):
        tokens = pack(pair["prompt_ids"], TOKEN), pack(reply, TOKEN), pack([-5.0] * len(reply), LOGPROB)
        return Episode([TokenStep(0, *tokens, 0)], Ending(EndReason.DONE, reward))

    return [episode(pair["rejected_ids"], 0.0), episode(pair["chosen_ids"], 1.0)]


@pytest.mark.slow
@pytest.mark.parametrize("max_tokens", [1, 4096], ids=["a row for each episode", "one row for all"])
def test_dpo_has_the_loss_and_the_gradient_of_trl(trl_run, max_tokens):
    pairs, logged, gradients = trl_run
    experiment = Experiment(tiny_model(), max_tokens, DPO, tiny_model(seed=1), lr=LR)
    ours = [experiment.update(list(map(as_group, pairs))).metrics for _ in range(STEPS)]
    assert [row["loss"] for row in ours] == pytest.approx([row["loss"] for row in logged], abs=1e-4)
    assert [row["margin"] for row in ours] == pytest.approx([row["rewards/margins"] for row in logged], abs=1e-4)
    torch.testing.assert_close(experiment.gradients, gradients, atol=1e-4, rtol=0)
    assert ours[-1]["loss"] < ours[0]["loss"] - 0.05


def test_dpo_passes_over_an_episode_that_has_nothing_to_be_compared_with():
    alone = examples_of([[one] for one in random_batch(0)[0]], baseline="traffic")
    experiment = Experiment(tiny_model(), algorithm=DPO, reference=tiny_model(seed=1))
    assert experiment.update(alone).metrics["loss"] == 0 and not experiment.gradients[0].any()


def test_each_turn_is_compared_with_the_same_turn_of_the_others():
    def episode(*rewards):
        steps = [turn("", 2 * index, 4, reward=reward) for index, reward in enumerate(rewards)]
        return Episode(steps, Ending(EndReason.DONE, sum(rewards)))

    own_rules.CALLS.clear()
    rules = {"advantage": f"{ROOT}/examples/turn_advantages.py:by_turn", "loss": f"{own_rules.__name__}:watching_loss"}
    Experiment(tiny_model(), algorithm=rules).update([[episode(-1.5, 1), episode(0, 0, 0), episode(0.6)]])
    # The returns are -0.6 and 1; 0, 0 and 0; and 0.6. So the first episode's second turn is good, though it lost.
    assert own_rules.CALLS[0][0].advantages.tolist() == pytest.approx([-0.6, 0.5, 0, -0.5, 0, 0.6])
