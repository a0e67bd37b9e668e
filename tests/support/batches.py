"""Seeded random batches, and the learning rule written out plainly."""

import random
import statistics
import uuid

import msgspec
import numpy as np
import torch

from stream_rl.config import Config
from stream_rl.episodes import LOGPROB, TOKEN, Ending, EndReason, Episode, Sampling, TokenStep, pack
from stream_rl.stream.events import Try
from stream_rl.stream.examples import Example, LoggedEpisode, StepsPointer
from stream_rl.update.hyperparameters import Hyperparameters
from stream_rl.update.ranks import Ranks
from stream_rl.update.updater import Updater
from tests.support.models import stock_logprobs


def random_batch(seed, groups=3, episodes=4, longest=40):
    """Few distinct tokens, so that sequences share prefixes by chance too. Some steps rewrite their history."""
    rng = random.Random(seed)

    def tokens(most):
        return rng.choices([1, 2, 3], k=rng.randint(1, most))

    def episode(prompt):
        steps, length = [], 0
        for _ in range(rng.randint(1, 3)):
            keep = rng.choice([length, length, rng.randint(0, length)])
            context, reply = tokens(5) if steps else prompt, tokens(longest // 4)
            logprobs = [rng.uniform(-8, -4) for _ in reply]
            steps.append(TokenStep(keep, pack(context, TOKEN), pack(reply, TOKEN), pack(logprobs, LOGPROB), 0))
            length = keep + len(context) + len(reply)
        return Episode(steps, Ending(EndReason.DONE, rng.choice([0.0, 0.5, 1.0])))

    system = tokens(longest)
    return [[episode(prompt) for _ in range(episodes)] for prompt in [system + tokens(9) for _ in range(groups)]]


def batch_with_roles(seed, **size):
    """Each step has one of two roles, so an episode may have either or both, in one history or in several."""
    rng = random.Random(seed)

    def cast(episode):
        steps = [msgspec.structs.replace(step, role=rng.choice(["solver", "checker"])) for step in episode.steps]
        rewards = {step.role: rng.choice([0.0, 0.5, 1.0]) for step in steps}
        return Episode(steps, Ending(EndReason.DONE, statistics.mean(rewards.values()), rewards=rewards))

    return [[cast(episode) for episode in group] for group in random_batch(seed, **size)]


def examples_of(batch, temperature=1.0, **kind):
    """Each group of episodes as the example of a task, unless `kind` says otherwise."""

    def example(group):
        sampling = Sampling(temperature)
        episodes = [
            LoggedEpisode(one.steps, one.ending, StepsPointer(Try(0, number, 0)), sampling)
            for number, one in enumerate(group)
        ]
        own = {"id": "task", "source": "tasks", "objective": "reinforce", "baseline": uuid.uuid4().hex}
        return Example(**own | kind, ended=episodes, episodes=episodes)

    return [group if isinstance(group, Example) else example(group) for group in batch]


def reference_loss(model, batch, temperature=1.0, start_model=None):
    """One step a row, through transformers' own forward pass."""
    terms = []
    for group in batch:
        rewards = [episode.ending.reward for episode in group]
        if len(set(rewards)) == 1:
            continue
        for episode in group:
            advantage = (episode.ending.reward - statistics.mean(rewards)) / (statistics.stdev(rewards) + 1e-6)
            tokens = []
            for step in episode.steps:
                reply = np.frombuffer(step.reply, TOKEN).tolist()
                tokens = tokens[: step.keep] + np.frombuffer(step.context, TOKEN).tolist() + reply
                now = stock_logprobs(model, tokens, temperature)[-len(reply) :]
                start = (
                    stock_logprobs(start_model, tokens, temperature)[-len(reply) :] if start_model else now
                ).detach()
                weight = (start - torch.tensor(np.frombuffer(step.logprobs, LOGPROB))).exp().clamp(max=2.0)
                ratio = (now - start).exp()
                terms.append(-weight * torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage))
    return torch.cat(terms).mean()


class Experiment:
    """An updater that keeps the gradient of each optimiser step."""

    def __init__(self, model, max_tokens=4096, algorithm=None, reference=None, learner=None, name=None, **train):
        values = {
            "model": {"device": "cpu"} | ({"name": name} if name else {}),
            "algorithm": algorithm or {},
            "learner": {"max_tokens_per_row": max_tokens} | (learner or {}),
            "train": {"lr": 1e-3, "max_grad_norm": 1e9} | train,
        }
        self.config = msgspec.convert(values, Config)
        self.updater = Updater(iter([model, reference]).__next__, self.config, Ranks(self.config.model))
        self.gradients = []
        self.updater.optimizer.register_step_pre_hook(lambda *_: self.gradients.append(gradient_of(model)))

    def update(self, batch, temperature=1.0, number=1, **settings):
        hyper = Hyperparameters(self.config.algorithm, self.config.train, **settings)
        return self.updater.update(examples_of(batch, temperature), hyper, number)


def gradient_of(model):
    return torch.cat([parameter.grad.flatten() for parameter in model.parameters()])


def weights_of(model):
    return torch.cat([parameter.detach().flatten() for parameter in model.parameters()])
