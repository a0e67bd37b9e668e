"""What the ledger says about a user's own code, and when a redo accepts that code."""

import sys

import pytest

from stream_rl.config import references
from stream_rl.config.learning import AlgorithmConfig, TrainConfig
from stream_rl.runtime.errors import InputError
from stream_rl.update.hyperparameters import Hyperparameters
from tests.support.models import tiny_model

RULES = "from scales import SCALE\n\ndef own(values, config=None):\n    return SCALE * values\n"


@pytest.fixture
def written(tmp_path_factory, monkeypatch):
    """Gives the reference to a function, as a new process would load it."""

    def write(rules=RULES, scales="SCALE = 1"):
        folder = tmp_path_factory.mktemp("code")
        (folder / "rules.py").write_text(rules), (folder / "scales.py").write_text(scales)
        monkeypatch.syspath_prepend(folder), sys.modules.pop("scales", None)
        references.digest_of(reference := f"{folder}/rules.py:own")
        return reference

    return write


@pytest.mark.parametrize("key", ["advantage", "loss"])
def test_a_redo_takes_the_same_code_wherever_it_lies_and_refuses_an_edit(written, key):
    recorded = Hyperparameters(AlgorithmConfig(**{key: written()}), TrainConfig()).for_ledger()
    assert "rules" not in str(recorded)
    moved = AlgorithmConfig(**{key: written(f"# A comment.\n\n{RULES}")})
    assert Hyperparameters.from_ledger(recorded, moved).algorithm == moved
    for edit in ({"rules": RULES.replace("SCALE *", "-SCALE *")}, {"scales": "SCALE = -1"}):
        with pytest.raises(InputError, match=f"algorithm.{key} .* is not the code that the logged updates used"):
            Hyperparameters.from_ledger(recorded, AlgorithmConfig(**{key: written(**edit)}))
    with pytest.raises(InputError, match="Keep it in the config"):
        Hyperparameters.from_ledger(recorded, AlgorithmConfig())


def test_another_function_of_the_same_file_is_other_code(written):
    own = written(f"{RULES}\ndef other(values):\n    return values\n")
    recorded = Hyperparameters(AlgorithmConfig(advantage=own), TrainConfig()).for_ledger()
    with pytest.raises(InputError, match="is not the code"):
        Hyperparameters.from_ledger(recorded, AlgorithmConfig(advantage=own.replace(":own", ":other")))


def test_an_update_that_was_stored_without_a_digest_takes_the_configs_code(written):
    now = AlgorithmConfig(loss=written())
    assert Hyperparameters.from_ledger({"algorithm": {"loss": "custom"}, "train": {}}, now).algorithm == now


def test_a_redo_takes_the_same_teacher_wherever_it_lies_and_refuses_another(tmp_path):
    def teacher(name, seed):
        tiny_model(seed=seed).save_pretrained(tmp_path / name)
        return AlgorithmConfig(teacher=str(tmp_path / name))

    recorded = Hyperparameters(teacher("first", 1), TrainConfig()).for_ledger()
    assert "first" not in str(recorded)
    assert Hyperparameters.from_ledger(recorded, moved := teacher("moved", 1)).algorithm == moved
    with pytest.raises(InputError, match="is not the model that the logged updates used"):
        Hyperparameters.from_ledger(recorded, other := teacher("other", 2))
    assert Hyperparameters.from_ledger({"algorithm": {"teacher": "custom"}, "train": {}}, other).algorithm == other
