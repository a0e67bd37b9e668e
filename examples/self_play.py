"""Self-play at Nim: two players take 1, 2 or 3 stones in turn, and whoever takes the last one wins.

python examples/self_play.py model.name=HuggingFaceTB/SmolLM2-135M-Instruct

The model wins as often as it loses against itself, however well it plays. So the held-out games are against a perfect
player, from piles that can be won.
"""

import itertools
import sys
from typing import Any

import openai
from omegaconf import OmegaConf

from stream_rl import AgentTrainer, Endpoint

OPENING = [
    {"role": "system", "content": "Take 1, 2 or 3 stones. Whoever takes the last one wins. Say the number alone."}
]
for pile, taken in (("13", "1"), ("15", "3"), ("14", "2")):
    OPENING += [{"role": "user", "content": f"Stones left: {pile}"}, {"role": "assistant", "content": taken}]


async def move(endpoint: Endpoint, stones: int) -> str:
    messages = [*OPENING, {"role": "user", "content": f"Stones left: {stones}"}]
    async with openai.AsyncOpenAI(base_url=endpoint.base_url, api_key=endpoint.api_key) as client:
        reply = await client.chat.completions.create(model=endpoint.model, messages=messages, max_tokens=2)
    return (reply.choices[0].message.content or "").strip()


async def play(task: dict[str, Any], endpoint: Endpoint) -> dict[str, float]:
    """A player who never got to move may have a reward too. It is not trained, and counts in no mean."""
    stones, turns = task["stones"], itertools.cycle([("first", "second"), ("second", "first")])
    while True:
        player, other = next(turns)
        if player == "second" and task["opponent"] == "perfect":
            taken = str(stones % 4 or 1)
        else:
            taken = await move(endpoint.as_role(player), stones)
        if taken not in ("1", "2", "3") or int(taken) > stones:
            return {player: -1.0, other: 1.0}
        if not (stones := stones - int(taken)):
            return {player: 1.0, other: -1.0}


games = [{"stones": stones, "opponent": "itself"} for stones in range(1, 8)]
held_out = [{"stones": stones, "opponent": "perfect"} for stones in range(1, 8) if stones % 4]
defaults = {
    "run": {"name": "self-play"},
    "validation": {"samples": 16},
    "train": {"updates": 30, "groups_per_update": 7, "lr": 2e-5},
}
config = OmegaConf.merge(defaults, OmegaConf.from_dotlist(sys.argv[1:]))
print(AgentTrainer(run=play, config=config, train_dataset=games, val_dataset=held_out).train())
