"""Another run's log, directly and as `inspect --live --json` writes it."""

import json

import msgspec
import numpy as np
import pytest

from stream_rl.broker.log import Message
from stream_rl.config.loading import as_config
from stream_rl.episodes import TOKEN, TokenStep, pack, tokens_of
from stream_rl.importing.inputs import rows_of, run_rows
from stream_rl.inspection.audit import audit
from stream_rl.rollout.foreign import ForeignEpisode
from stream_rl.runtime.errors import InputError
from stream_rl.stream.canary import Vote
from stream_rl.stream.erasures import ERASURES, Erase
from stream_rl.stream.ledger_events import LEDGER, Retracting, Updated
from stream_rl.stream.live_events import LIVE
from stream_rl.stream.retraction import Retraction, digest_of_name
from tests.batching.bench import in_virtual_time
from tests.importing.support import CHAT, Run, talk
from tests.inspection.traffic import TOPICS, Traffic
from tests.support.batches import Experiment
from tests.support.models import tiny_model
from tests.tools.formats.families import FAMILIES, QUESTION, TOOLS, chat_of, tokenizer_of


@pytest.fixture
def old_config(make_config):
    return make_config("run.name=forged")


def step(*texts, chat=CHAT, end="<|im_end|>", tools=(), before=None):
    prompt, reply = chat.encode(chat.render(before or talk(*texts[:-1]), tools)), chat.encode(texts[-1] + end)
    return TokenStep(0, pack(prompt, TOKEN), pack(reply, TOKEN), pack([-1.0] * len(reply), "<f4"), 3, cut_off=not end)


async def old_run():
    old = await Traffic.begin()
    old.reply("talk", 1, step=step("a", "early"), user="ada")
    old.feedback("talk", 2, reward=1, source="thumbs")
    old.reply("talk", 3, step=step("a", "early", "b", "late"), user="ada")
    old.reply("quiet", 4, step=step("c", "unrated"))
    old.reply("wrong", 5, step=step("d", "oops"))
    old.feedback("wrong", 6, correction="mended")
    for choice, said in enumerate([step("e", "cut", end=""), step("e", "whole")]):
        old.reply("pair", 7, "chatcmpl-pair", step=said, index=choice, choice=choice)
    old.feedback("chatcmpl-pair:1", 8, better_than="chatcmpl-pair:0")
    old.reply("left", 9, step=step("f", "better"))
    old.reply("right", 9, step=step("f", "worse"))
    old.feedback("left", 10, better_than="right")
    old.reply("talk", 100, step=step("g", "anew"))
    old.feedback("talk", 101, reward=-1, source="thumbs", id="thumb")
    old.feedback("talk", 102, reward=-1, source="thumbs", id="thumb")
    return old


async def exported(config, log):
    return [json.loads(msgspec.json.encode(row.fields)) async for row in run_rows(config, log)]


@pytest.mark.parametrize("through_a_file", [False, True])
@in_virtual_time
async def test_all_that_a_runs_feedback_said_is_taught_again(tmp_path, old_config, through_a_file):
    old, run = await old_run(), Run(tmp_path)
    lines = await exported(old_config, old.log)
    report = await (run.imports(lines) if through_a_file else run.imports_run(old_config, old.log))
    assert (report.conversations, report.replies, report.feedback, report.refused) == (7, 9, 5, 0)
    assert dict(await run.lessons()) == {"early": 1, "whole": 1, "better": 1, "mended": "imitate"} | dict.fromkeys(
        ("oops", "cut", "worse", "anew"), -1
    )
    assert {(one.episode, one.reply) for one in run.replies} == {
        (n["target"], id) for n in lines for id in n["replies"]
    }
    assert [one.user for one in run.replies if one.user] == ["ada"] * 2
    assert [run.text_of(one.step) for one in run.replies if one.step.cut_off] == ["cut"]
    assert {one["source"] for one in run.feedback} == {"thumbs", report.source}
    again = await (run.imports_run(old_config, old.log) if through_a_file else run.imports(lines))
    assert (again.replies, again.feedback) == (0, 0)


@in_virtual_time
async def test_a_run_that_has_gone_on_adds_what_is_new(tmp_path, old_config):
    old, run = await old_run(), Run(tmp_path)
    await run.imports_run(old_config, old.log)
    await run.lessons()
    old.reply("talk", 103, step=step("g", "anew", "h", "further"))
    old.feedback("talk", 104, reward=1, source="thumbs")
    old.feedback("quiet", 105, reward=1, source="thumbs")
    report = await run.imports_run(old_config, old.log)
    assert (report.replies, report.feedback) == (1, 2)
    assert await run.lessons() == [("further", 1), ("unrated", 1)]


@in_virtual_time
async def test_a_runs_own_export_adds_only_the_feedback_that_was_written_into_it(tmp_path, old_config):
    old, run = await old_run(), Run(tmp_path)
    run.log, run.config = old.log, msgspec.structs.replace(old_config, model=run.config.model.__class__(name="m"))
    lines = await exported(old_config, old.log)
    next(line for line in lines if line["target"] == "quiet")["feedback"].append({"correction": "said"})
    report = await run.imports(lines)
    assert (report.replies, report.feedback, report.refused) == (0, 1, 0)


@pytest.mark.parametrize(("family", "mark"), [("llama3_1", '"parameters"'), ("qwen3_coder", "<function=calculator>")])
@in_virtual_time
async def test_tool_calls_are_trained_in_the_new_models_own_format(tmp_path, make_config, family, mark):
    tokenizer_of("qwen2_5").save_pretrained(tmp_path / "qwen")
    old, qwen = await Traffic.begin(), {"chat": chat_of("qwen2_5"), "tools": TOOLS}
    call = {"id": "1", "type": "function", "function": {"name": "calculator", "arguments": {"expression": "6 * 7"}}}
    result = {"role": "tool", "tool_call_id": "1", "content": "result-42"}
    answered = [*QUESTION, {"role": "assistant", "content": "", "tool_calls": [call]}, result]
    made = '<tool_call>\n{"name": "calculator", "arguments": {"expression": "6 * 7"}}\n</tool_call>'
    old.reply("sum", 1, step=step(made, before=QUESTION, **qwen))
    old.reply("sum", 2, step=step("It is 42.", before=answered, **qwen))
    old.feedback("sum", 3)
    run = Run(tmp_path, chat := chat_of(family))
    await run.imports_run(make_config("run.name=forged", f"model.name={tmp_path / 'qwen'}"), old.log)
    async with run.learner():
        (example,) = await run.update(within=40)

    first, second = steps = example.episodes[0].steps
    whole = [tokens.tolist() for tokens in tokens_of(steps)]
    assert chat.decode(whole[0][: -first.sampled]) == chat.render(QUESTION, TOOLS)
    assert chat.decode(whole[1][: -second.sampled]) == chat.render(answered, TOOLS)
    said = chat.decode(np.frombuffer(first.reply, TOKEN).tolist())
    (read,) = chat.replies.parse(said.removesuffix(FAMILIES[family].end), "", TOOLS).calls
    assert mark in said and (read.name, read.arguments) == ("calculator", {"expression": "6 * 7"})
    experiment = Experiment(tiny_model(vocab_size=len(tokenizer_of(family))), lr=1e-3)
    before = sum(experiment.updater.score(whole[0])[-first.sampled :])
    assert experiment.update([example]).metrics["trained_tokens"] == first.sampled + second.sampled
    assert sum(experiment.updater.score(whole[0])[-first.sampled :]) > before + 1


def test_a_run_is_not_imported_into_itself(tmp_path):
    (folder := tmp_path / "run").mkdir()
    (folder / "config.yaml").write_text("{broker: '127.0.0.1:9092', run: {name: shop}}")
    for overrides in ([f"run.dir={folder}"], ["broker=127.0.0.1:9092", "run.name=shop"]):
        with pytest.raises(InputError, match="is the run that it would be imported into"):
            rows_of(folder, as_config(None, overrides))


async def erase(log, topics, *requests):
    async with log.writer() as writer:
        await writer.write([Message(topics.erasures, ERASURES.encode(request)) for request in requests])


def retracting(source):
    rule = Retraction(digest_of_name(source), before=1000)
    return LEDGER.encode(Retracting("request", 0, rule, 0, {}, [], None, 0))


@in_virtual_time
async def test_what_either_run_has_taken_back_is_left_out(tmp_path, old_config):
    old, run = await old_run(), Run(tmp_path)
    old.reply("hers", 103, step=step("i", "private"), user="eve")
    old.write(TOPICS.weights, retracting("thumbs"))
    await erase(old.log, TOPICS, Erase.of_episode("wrong"))
    await run.log.create_topics(run.topics.specs(1))
    await erase(run.log, run.topics, Erase.of_user("eve"), Erase.of_episode("right"))
    report = await run.imports_run(old_config, old.log)
    assert {one.episode for one in run.replies} == {"talk", "quiet", "pair", "left"}
    assert [one["target"] for one in run.feedback] == ["chatcmpl-pair:1"] and (report.erased, report.refused) == (2, 1)


@in_virtual_time
async def test_a_retracted_file_comes_back_only_under_another_name(tmp_path):
    run, rows = Run(tmp_path), [{"messages": talk("a", "one")}]
    report = await run.imports(rows)
    run.log._append(Message(run.topics.weights, retracting(report.source)))
    again, mended = await run.imports(rows), await run.imports(rows, "mended.jsonl")
    assert (again.feedback, mended.feedback, mended.replies) == (0, 1, 0)


@in_virtual_time
async def test_a_reply_that_is_only_imitated_gives_no_vote_and_later_feedback_does(tmp_path):
    (reply,) = ForeignEpisode(CHAT, "talk", "upstream").records(talk("a"), (), talk("a", "one")[1], "chatcmpl-1")
    async with Run(tmp_path, reward_window=5).learner() as run:
        run.log._append(Message(run.topics.live, LIVE.encode(msgspec.structs.replace(reply, trial=4))))
        run.send("talk", imitate=True)
        assert await run.advantages() == {"talk": [1]}
        run.send("talk", -1)
        assert await run.advantages() == {"talk": [-1]}
    events = [LEDGER.decode(record.value) for record in run.records(run.topics.weights)]
    assert [event.traffic.votes for event in events if isinstance(event, Updated)] == [[], [Vote(4, False, -1, "")]]
    assert not (await audit(run.log, run.topics)).breaches
