"""Replies that are held to a schema, from a client's call to the learner's update, on the tiny model."""

import json
import math
from pathlib import Path

import jsonschema
import msgspec
import openai
import pytest

from stream_rl.batching.fetch import steps_of
from stream_rl.episodes import AS_ITS_PARENT, grammars_of
from stream_rl.learner.replay import replay
from tests.gateway.support import LIVE_ONLY, Served, say
from tests.support.commands import metrics
from tests.support.schemas import PET, SUM, held_to, object_of, strict_tool


async def assert_held_and_trained(run):
    """tests/vllm runs this too."""

    async def streamed(**options):
        chunks = [chunk async for chunk in await say(client, stream=True, **options)]
        entries = [one for chunk in chunks if chunk.choices[0].logprobs for one in chunk.choices[0].logprobs.content]
        return chunks[0].id, "".join(chunk.choices[0].delta.content or "" for chunk in chunks), entries

    asked = {"response_format": held_to(PET), "temperature": 0.8, "logprobs": True, "top_logprobs": 3}
    async with run.learning(), run.gateway() as client:
        with pytest.raises(openai.BadRequestError, match="uniqueItems"):
            await say(client, stream=True, response_format=held_to({"type": "array", "uniqueItems": True}))
        several = await say(client, n=5, **asked)
        said = [(f"{several.id}:{one.index}", one.message.content, one.logprobs.content) for one in several.choices]
        said.append(await streamed(**asked))
        calling = await say(client, tools=[strict_tool("add", SUM)], tool_choice="required", parallel_tool_calls=False)
        short = await say(client, response_format=held_to(PET), max_tokens=12, temperature=0)
        targets = [*(target for target, _, _ in said), calling.id, short.id]
        feedback = [{"target": one, "reward": (-1) ** index} for index, one in enumerate(targets)]
        feedback[5] = {"target": targets[5], "correction": '{"name": "Tom", "age": 7}'}
        await client.post("/rewards", body=feedback, cast_to=object)
        await run.settled()
    for _, text, entries in said:
        jsonschema.validate(json.loads(text), PET)
        assert bytes(byte for entry in entries for byte in entry.bytes).decode() == text
        assert [(one.token, one.logprob) for one in entries[0].top_logprobs] == [("{", 0)]
        name = entries[text.index('"', len('{"name":')) + 1]  # its first letter, of which the schema allows three
        assert sum(math.exp(one.logprob) for one in name.top_logprobs) == pytest.approx(1, abs=1e-4)
        assert {one.token: one.logprob for one in name.top_logprobs}[name.token] == pytest.approx(name.logprob)
    jsonschema.validate(json.loads(calling.choices[0].message.tool_calls[0].function.arguments), SUM)
    assert {one.finish_reason for one in several.choices} == {"stop"} and short.choices[0].finish_reason == "length"
    first = metrics(Path(run.config.run.dir), "train")[0]
    assert first["logprob_gap"] < 1e-4 and 8 <= first["trained_tokens"] <= 9 * 8
    assert (await replay(run.config, run.log, [], None)).identical


ROOMY = [*LIVE_ONLY, "serve.episodes_per_update=8", "rollout.max_prompt_length=800", "rollout.max_response_length=100"]


async def test_replies_fit_their_schema_and_are_trained_with_the_samplers_probabilities(make_config):
    await assert_held_and_trained(Served(make_config(*ROOMY)))


@pytest.mark.parametrize("stands_alone", [False, True])
async def test_a_step_names_its_parents_grammar_unless_it_must_stand_alone(make_config, monkeypatch, stands_alone):
    if stands_alone:  # as after a write that the broker sat on
        monkeypatch.setattr("stream_rl.gateway.reply_log.PATIENCE", 0)
    run, messages = Served(make_config(*ROOMY, "serve.reward_window=600")), []
    async with run.learning(), run.gateway() as client:
        for schema in (PET, PET, None, object_of()):
            messages.append({"role": "user", "content": "Next."})
            options = {"response_format": held_to(schema)} if schema else {}
            messages.append((await say(client, messages, "chat", **options)).choices[0].message.to_dict())
    steps = steps_of(await run.replies())
    first, second, free, other = grammars_of(steps)
    assert steps[1].grammar == (first if stands_alone else AS_ITS_PARENT) and "Rex" in first == second
    assert steps[2].grammar is msgspec.UNSET and not free and other and "Rex" not in other
