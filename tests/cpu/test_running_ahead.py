import threading

import pytest
import torch

from stream_rl.cpu import running_ahead as module
from stream_rl.cpu.running_ahead import running_ahead
from stream_rl.cpu.spare_cores import lending
from tests.support.batches import Experiment, random_batch
from tests.support.models import tiny_model


@pytest.fixture
def lent(tmp_path, monkeypatch):
    """Gives the mark of the one sampler."""

    def lend():
        for name, value in lending(tmp_path, "learner", ["worker"], 1).items():
            monkeypatch.setenv(name, value)
        return tmp_path / "worker.busy"

    monkeypatch.setattr(module, "_LOOK_EVERY", 0)
    return lend


@pytest.mark.parametrize(("is_busy", "size", "early"), [(False, 2048, 2), (True, 2048, 0), (False, 2049, 0)])
def test_the_next_row_begins_early_only_on_idle_cores_and_if_both_are_small(lent, is_busy, size, early):
    def forward(row):
        begun[row].set()
        return row, threading.current_thread()

    mark, begun, results = lent(), [threading.Event() for _ in range(4)], []
    if is_busy:
        mark.touch()
    for row, thread in running_ahead(forward, [0, 1, 2], lambda row: size):
        begun[row + 1].wait(30 if early and row < 2 else 0.05)
        results.append((row, thread is not threading.current_thread()))
    assert [row for row, _ in results] == [0, 1, 2] and sum(was_early for _, was_early in results) == early


@pytest.mark.usefixtures("either_library")
@pytest.mark.parametrize("algorithm", [{}, {"name": "ppo", "entropy_coef": 0.1}])
def test_an_update_has_the_same_bits_with_borrowed_cores(lent, algorithm):
    def weights():
        model, threads = tiny_model(), set()
        experiment = Experiment(model, max_tokens=60, algorithm=algorithm)
        model.get_input_embeddings().register_forward_hook(lambda *_: threads.add(threading.current_thread()))
        for number in (1, 2):
            experiment.update(random_batch(number), number=number)
        return model.state_dict(), len(threads)

    alone, threads = weights()
    lent()
    borrowing, more_threads = weights()
    assert more_threads > threads == 1
    torch.testing.assert_close(borrowing, alone, atol=0, rtol=0)


def test_an_error_of_an_early_pass_is_raised_in_its_turn(lent):
    def forward(row):
        begun.set() if row == 0 else None
        return 1 / row

    lent()
    begun, ahead = threading.Event(), running_ahead(forward, [1, 0], lambda row: 1)
    assert next(ahead) == 1 and begun.wait(30)
    with pytest.raises(ZeroDivisionError):
        next(ahead)
