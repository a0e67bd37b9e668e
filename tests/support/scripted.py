"""A sampler that says what it is told to, and episodes played with it."""

import asyncio

from stream_rl.chat_api.programs import ProgramRunner
from stream_rl.episodes import Episode, Sampling
from stream_rl.inference.base import Reply
from stream_rl.rollout.chat_format import ChatFormat
from stream_rl.rollout.dialogue import Limits, TokenDialogue, TokenPolicy
from stream_rl.rollout.episode import EpisodeRunner
from stream_rl.rollout.program import Program
from stream_rl.update.samples import samples_of
from tests.support.models import tiny_tokenizer


class ScriptedSampler:
    """Spells each reply letter by letter, which is never how the tokenizer would encode it."""

    max_length = 100_000
    pause = 0

    def __init__(self, tokenizer, replies):
        self.tokenizer = tokenizer
        self.replies = iter(replies)
        self.prompts, self.spoken = [], []

    async def generate(self, request):
        reply = next(self.replies)
        if isinstance(reply, Exception):
            raise reply
        tokens = [token for letter in reply for token in self.tokenizer.encode(letter, add_special_tokens=False)]
        whole = [*tokens, self.tokenizer.eos_token_id]
        tokens = []
        for token in whole[: request.max_tokens]:
            await asyncio.sleep(self.pause)
            tokens.append(token)
            if len(tokens) < len(whole) and request.watch and request.watch(token):
                break
        self.prompts.append(list(request.prompt))
        self.spoken.append(tokens)
        return Reply(tokens, [-1.0] * len(tokens), 0, tokens == whole)


async def play(code, replies, task=None, tokenizer=None, pause=0, is_trained=False, **limits):
    """`code` is a blueprint or a program."""
    tokenizer = tokenizer or tiny_tokenizer()
    sampler = ScriptedSampler(tokenizer, replies)
    sampler.pause = pause
    lengths = Limits(5000, 5000)._replace(**{name: limits.pop(name) for name in Limits._fields if name in limits})
    dialogue = TokenDialogue(TokenPolicy(sampler, ChatFormat(tokenizer), lengths), Sampling(), [0])
    steps = []

    async def on_step(step):
        steps.append(step)

    task = {"question": "6 times 7?", "ground_truth": "42"} if task is None else task
    async with (ProgramRunner if isinstance(code, Program) else EpisodeRunner)(code, **limits).opened() as runner:
        ending, sampler.trajectory = await runner.run(task, dialogue, on_step, is_trained=is_trained)
    return Episode(steps, ending), sampler


def assert_token_exact(episode, sampler):
    """Each sampled token is trained once, after the very tokens that the sampler had seen."""
    samples = [one for role in {step.role_name for step in episode.steps} for one in samples_of(episode, role=role)]
    trained = [tuple(sample.tokens[: at + 1].tolist()) for sample in samples for at in sample.trained]
    pairs = zip(sampler.prompts, sampler.spoken, strict=True)
    sampled = [(*prompt, *reply[: at + 1]) for prompt, reply in pairs for at in range(len(reply))]
    assert sorted(trained) == sorted(sampled)
