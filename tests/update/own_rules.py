"""Users' rules and losses, right and wrong. Configs name them."""

import torch

from stream_rl.algorithms import LossOutput
from stream_rl.algorithms.losses import gspo_loss

CALLS = []


def watching_rule(rewards, episodes):
    CALLS.append((rewards, episodes))
    return rewards


def by_token(rewards, episodes):
    """Each token's advantage is its id, so that a loss can check where it landed."""
    return [[step.token_ids for step in episode.steps] for episode in episodes]


def in_every_form(rewards, episodes):
    """The same as the rewards themselves."""
    forms = (
        lambda reward, steps: reward,
        lambda reward, steps: torch.full((len(steps),), reward),
        lambda reward, steps: [[reward] * len(steps[0].token_ids), *[reward] * (len(steps) - 1)],
    )
    return [forms[n % 3](float(rewards[n]), episode.steps) for n, episode in enumerate(episodes)]


def with_a_default(rewards, episodes=2):
    return rewards * episodes / 2


def watching_loss(tokens, config, token_ids, steps, episodes, rewards):
    CALLS.append((tokens, token_ids, steps, episodes, rewards))
    return -tokens.advantages * tokens.logprobs


def gspo_by_group(tokens, config, episodes):
    return gspo_loss(tokens, config)


def too_few(rewards, episodes):
    return rewards[1:]


def wrong_steps(rewards, episodes):
    return [[1.0] * 9 for _ in episodes]


def wrong_tokens(rewards, episodes):
    return [[[1.0] * 99 for _ in episode.steps] for episode in episodes]


def words(rewards, episodes):
    return ["good" for _ in episodes]


def nothing(rewards, episodes):
    pass


def not_finite(rewards, episodes):
    return rewards / 0


def short_and_not_finite(rewards):
    return rewards / 0


def misnamed(rewards, group):
    return rewards


def without_config(tokens):
    return tokens.logprobs


def guessing_at_a_field(tokens, config):
    return tokens.episodes


def one_an_episode(tokens, config, episodes, rewards):
    return rewards.index_add(0, episodes, tokens.logprobs)


def detached(tokens, config, episodes):
    return tokens.start_logprobs.sum()


def of_its_own_parameter(tokens, config, episodes):
    return torch.ones((), requires_grad=True)


def mean_of_nothing(tokens, config, episodes):
    return tokens.logprobs[:0].mean()


def plain_statistic(tokens, config, episodes):
    return LossOutput(tokens.logprobs, {"pairs": 3})


def statistic_an_episode(tokens, config, rewards):
    return LossOutput(tokens.logprobs, {"reward": rewards})
