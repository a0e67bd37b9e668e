"""A game of your own, with its own agent: find a number from hints. guessing_game.yaml trains it."""

import random
import re
from typing import Any

from stream_rl import BaseEnv, ChatAgent


class GuessingGame(BaseEnv):
    def __init__(self, secret: int, turns: int) -> None:
        self.secret, self.turns_left = secret, turns

    def reset(self) -> tuple[str, dict[str, Any]]:
        return "Guess my number from 1 to 9. Reply with one digit.", {}

    def step(self, guess: int | None) -> tuple[str, float, bool, dict[str, Any]]:
        self.turns_left -= 1
        if guess == self.secret:
            return "Right.", 1.0, True, {"is_correct": True}
        if guess is None:
            return "Reply with one digit.", -0.1, self.turns_left == 0, {"is_correct": False}
        return "Higher." if guess < self.secret else "Lower.", 0.0, self.turns_left == 0, {"is_correct": False}

    @staticmethod
    def from_dict(info: dict[str, Any]) -> "GuessingGame":
        # Seeded by the task, so that all episodes of a group look for the same number.
        return GuessingGame(random.Random(info["seed"]).randint(1, 9), info["turns"])


class Guesser(ChatAgent):
    def action_for(self, response: str) -> int | None:
        return int(digit[0]) if (digit := re.search("[1-9]", response)) else None
