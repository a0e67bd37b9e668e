r"""An advantage for each turn: what an episode earned from that turn on, less what the others did from the same turn.

So a good turn is not blamed for the mistakes before it, as it is when a whole episode has one advantage.

    stream-rl train examples/guessing_game.yaml algorithm.name=grpo \
        algorithm.advantage=examples/turn_advantages.py:by_turn
"""

from statistics import mean
from typing import Any

from torch import Tensor

DISCOUNT = 0.9


def by_turn(rewards: Tensor, episodes: list[Any]) -> list[list[float]]:
    returns = [returns_of(episode.steps) for episode in episodes]

    def baseline(turn: int) -> float:
        return mean(one[turn] for one in returns if turn < len(one))

    return [[value - baseline(turn) for turn, value in enumerate(own)] for own in returns]


def returns_of(steps: list[Any]) -> list[float]:
    return [sum(DISCOUNT**wait * step.reward for wait, step in enumerate(steps[turn:])) for turn in range(len(steps))]
