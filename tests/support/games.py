"""Environments for runs of a random model. Configs name this file by its path."""

import builtins
import contextlib
import os
import random
import threading
import time
from pathlib import Path

from stream_rl import BaseEnv


class LetterGame(BaseEnv):
    """Two turns; each earns the share of letters in the reply. A task's `trouble` field makes it misbehave."""

    def __init__(self, task):
        self.task = task
        self.turns = 0
        self.replayable = task.get("replayable", True)

    def reset(self):
        return self.task, {}

    def step(self, action):
        self.turns += 1
        time.sleep(self.task.get("pause", 0))
        while not os.path.exists(self.task.get("wait_for", "/")):
            time.sleep(0.02)
        with contextlib.suppress(FileNotFoundError):  # the file names the error that an absent judge gives
            error = Path(self.task.get("away_while", "/no/such/file")).read_text() or "ConnectionError"
            raise getattr(builtins, error)("the judge is away")
        observation = "Again."
        reward = sum(map(str.isalpha, action)) / (len(action) + 1) + len(action) / 1000
        match self.task.get("trouble"):
            case "raise":
                raise RuntimeError("the grader is down")
            case "hang":
                threading.Event().wait()
            case "nan":
                reward = float("nan")
            case "flat":
                reward = 0.0
            case "random":
                observation = str(random.random())
            case "exit":
                os.kill(os.getpid(), 9)
        return observation, reward * self.task.get("scale", 1), self.turns == self.task.get("turns", 2), {}

    @staticmethod
    def from_dict(info):
        return LetterGame(info)


def length_reward(task_info, action):
    return len(action) / 100


def best_only(rewards):
    return (rewards == rewards.max()).float()


def reinforce(tokens, config):
    return -tokens.importance_weights * tokens.advantages * tokens.logprobs


def already_averaged(tokens, config):
    return reinforce(tokens, config).mean()


class QuizGame(LetterGame):
    """Also has a verdict, which a task's `verdict` field fixes, and a tool that fails on replies of odd length."""

    def step(self, action):
        observation, reward, done, _ = super().step(action)
        info = {"is_correct": self.task.get("verdict", len(action) > 4), "tool_errors": ["no"] * (len(action) % 2)}
        return observation, reward, done, info

    @staticmethod
    def from_dict(info):
        return QuizGame(info)
