"""A sampler that says what it is told to, and episodes played with it."""

from stream_rl.episodes import Episode, Sampling
from stream_rl.inference.base import Reply
from stream_rl.rollout.blueprint import Blueprint
from stream_rl.rollout.chat_format import ChatFormat
from stream_rl.rollout.dialogue import Lengths, TokenDialogue, TokenPolicy
from stream_rl.rollout.episode import EpisodeRunner
from tests.support.models import tiny_tokenizer


class ScriptedSampler:
    """Spells each reply letter by letter, which is never how the tokenizer would encode it."""

    max_length = 100_000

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
        tokens = whole[: request.max_tokens]
        self.prompts.append(list(request.prompt))
        self.spoken.append(tokens)
        return Reply(tokens, [-1.0] * len(tokens), 0, tokens == whole)


async def play(blueprint: Blueprint, replies, task=None, tokenizer=None, **limits):
    tokenizer = tokenizer or tiny_tokenizer()
    sampler = ScriptedSampler(tokenizer, replies)
    lengths = Lengths(limits.pop("max_prompt_length", 5000), limits.pop("max_response_length", 5000))
    dialogue = TokenDialogue(TokenPolicy(sampler, ChatFormat(tokenizer), lengths), Sampling(), [0])
    steps = []

    async def on_step(step):
        steps.append(step)

    task = {"question": "6 times 7?", "ground_truth": "42"} if task is None else task
    ending, sampler.trajectory = await EpisodeRunner(blueprint, **limits).run(task, dialogue, on_step)
    return Episode(steps, ending), sampler
