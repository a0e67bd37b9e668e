"""The environment poses a task, answers the agent's actions and gives the rewards."""

from typing import Any

from stream_rl import BaseEnv


class Stockroom(BaseEnv):
    """Each episode gets a new one. Only the environment knows the count, so the model has to look it up."""

    def __init__(self, question: str, item: str, count: int, max_turns: int) -> None:
        self.question, self.item, self.count = question, item, count
        self.turns_left = max_turns
        self.has_looked = False

    @staticmethod
    def from_dict(info: dict[str, Any]) -> "Stockroom":
        """`info` holds one line of tasks.jsonl, and the config's `env.args`."""
        return Stockroom(info["question"], info["item"], info["count"], info["max_turns"])

    def reset(self) -> tuple[str, dict[str, Any]]:
        """Return the first observation, and a dict of notes."""
        return self.question, {}

    def step(self, action: tuple[str, str]) -> tuple[str, float, bool, dict[str, Any]]:
        """Return the next observation, the reward, whether the episode is over, and a dict of notes."""
        command, rest = action
        self.turns_left -= 1
        if command == "LOOK" and rest == self.item:
            reward = 0.0 if self.has_looked else 0.2  # partial credit shows the way to the full reward
            self.has_looked = True
            return f"The shelf holds {self.count} {self.item}.", reward, self.turns_left == 0, {}
        is_correct = command == "ANSWER" and rest == str(self.count)
        return "", 0.8 * is_correct, True, {"is_correct": is_correct}
