"""Between an episode's ending and `agent.group_reward_fn`: the text that the function reads, and what it returns.

An episode that has ended is never played again, and its worker may die before the group is complete. So the ending
carries the episode's text into the log, and the function is given nothing but what it says there.
"""

import json
import reprlib
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from stream_rl.episodes import Ending, EndReason
from stream_rl.rewards.base import RewardOutput
from stream_rl.rewards.groups import GroupEpisode
from stream_rl.rollout.chat_format import Message
from stream_rl.rollout.guards import EpisodeFailedError, blame, figures_in, finite_reward
from stream_rl.rollout.roles import mean_reward, rewards_by_role
from stream_rl.tools.formats.reasoning import split_reasoning

CULPRIT = "the group reward"
_LONGEST_TEXT = 4 * 2**20
"""Half of what a record may hold."""


def text_of(answer: Any, conversations: Mapping[str, Sequence[Message]]) -> bytes:
    """Call it under `known_splits`. Only the episode itself knows for certain where a reply's reasoning ends."""
    said = {role: [*map(_with_reasoning_apart, messages)] for role, messages in conversations.items()}
    record = {"answer": split_reasoning(answer).content if isinstance(answer, str) else answer, "conversations": said}
    with blame("the episode's answer"):
        text = json.dumps(record, ensure_ascii=False, skipkeys=True, default=str).encode(errors="replace")
    if len(text) > _LONGEST_TEXT:
        message = f"its answer and conversations have {len(text):,} bytes, and {CULPRIT} takes {_LONGEST_TEXT:,}"
        raise EpisodeFailedError(EndReason.ENV_ERROR, message)
    return text


def episode_in(ending: Ending) -> GroupEpisode:
    assert ending.text is not msgspec.UNSET
    record = json.loads(ending.text)
    rewards = {role: ending.reward_of(role) for role in record["conversations"] if role}
    return GroupEpisode(record["answer"], record["conversations"], ending.reward, rewards, dict(ending.metrics))


def rewarded(endings: Sequence[Ending], returned: Any) -> list[Ending]:
    """The endings with the function's rewards in the place of their own."""
    given = returned.tolist() if hasattr(returned, "tolist") else returned
    if not isinstance(given, list | tuple) or len(given) != len(endings):
        message = f"{CULPRIT} must return a list of {len(endings)} rewards, and returned {reprlib.repr(given)}"
        raise EpisodeFailedError(EndReason.ENV_ERROR, message)
    return [_with_reward(*pair) for pair in zip(endings, given, strict=True)]


def _with_reward(ending: Ending, given: Any) -> Ending:
    """Being the best of its group does not make an episode correct, so its own verdict stands unless one is given."""
    output = given if isinstance(given, RewardOutput) else RewardOutput(given)
    reward: Any = output.reward
    rewards: dict[str, float] | msgspec.UnsetType = msgspec.UNSET
    if isinstance(reward, Mapping):
        reward = mean_reward(rewards := rewards_by_role(reward, episode_in(ending).conversations, CULPRIT))
    elif not hasattr(reward, "__float__"):
        message = f"{CULPRIT} gave an episode {reprlib.repr(reward)}, which is neither a number nor a dict by role"
        raise EpisodeFailedError(EndReason.ENV_ERROR, message)
    correct = ending.correct if output.is_correct is None else bool(output.is_correct)
    metrics = figures_in([{"own_reward": ending.reward}, ending.metrics, output.metadata])
    return Ending(ending.reason, finite_reward(reward), correct, metrics=metrics, rewards=rewards)


def _with_reasoning_apart(message: Message) -> Message:
    content = message.get("content")
    if message.get("role") != "assistant" or message.get("reasoning_content") or not isinstance(content, str):
        return message
    split = split_reasoning(content)
    return {**message, "content": split.content, "reasoning_content": split.reasoning} if split.reasoning else message
