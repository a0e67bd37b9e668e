"""Advantage rules: what gives each trained token its advantage. base.py says what a rule is.

To add an algorithm, write its rule in a file here, list it in `_BY_NAME`, and allow the name in `AlgorithmConfig`.
"""

from collections.abc import Callable

from stream_rl.config.learning import AlgorithmConfig
from stream_rl.update.rules.base import Rule
from stream_rl.update.rules.comparing import Grpo, Rloo
from stream_rl.update.rules.critic import Critic
from stream_rl.update.rules.distillation import Distillation
from stream_rl.update.rules.own import OwnRule

_BY_NAME: dict[str, Callable[[AlgorithmConfig], Rule]] = {"grpo": Grpo, "rloo": Rloo, "ppo": Critic}


def rule_for(algorithm: AlgorithmConfig) -> Rule:
    from_rewards = OwnRule(algorithm) if algorithm.advantage else _BY_NAME[algorithm.name](algorithm)
    return Distillation(algorithm, from_rewards) if algorithm.teacher else from_rewards
