"""The advantage rule and the loss in examples/, each in a whole run."""

import math

import pytest

from tests.support import ROOT
from tests.support.commands import metrics, stream_rl
from tests.support.models import save_parrot

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("recipe", ["advantage=examples/turn_advantages.py:by_turn", "loss=examples/dpo.py:dpo"])
def test_it_teaches_a_parrot_to_guess_with_digits(recipe, tmp_path):
    parrot = save_parrot(tmp_path / "parrot", ["1 2", "no idea"])
    run = [f"run.dir={tmp_path}/run", f"model.name={parrot}", "broker=memory", "rollout.max_response_length=400"]
    pace = ["train.updates=5", "train.groups_per_update=4", "train.lr=0.05", "rollout.max_staleness=0"]
    rules = ["algorithm.name=grpo", f"algorithm.{recipe}"]
    stream_rl("train", "examples/guessing_game.yaml", *run, *pace, *rules, cwd=ROOT)
    first, *later = metrics(tmp_path / "run", "train")
    # Neither batch has a secret of 1, so its reward is what replies without a digit cost.
    assert first["trained"] and first["reward"] / 2 < later[-1]["reward"] <= 0
    if "dpo" in recipe:
        assert first["loss"] == pytest.approx(math.log(2)) and later[0]["margin"] > 0
