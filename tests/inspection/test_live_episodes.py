"""What `inspect` shows of live episodes and their feedback."""

import asyncio
import json
import re
import time

import msgspec
import pytest

from stream_rl.data.demonstrations import demonstration_in
from stream_rl.episodes import TOKEN, TokenStep, pack, tokens_of
from stream_rl.inspection.episodes import Filter, Newest, taken_by
from stream_rl.inspection.live_episodes import LiveReader
from stream_rl.inspection.terminal import conversation_text
from stream_rl.inspection.turns import TurnReader
from stream_rl.rollout.chat_format import ChatFormat
from stream_rl.runtime.errors import InputError
from stream_rl.runtime.times import as_iso, parse_period
from tests.inspection.test_inspection import ESCAPED, HOSTILE
from tests.inspection.traffic import TOPICS, Traffic, example, stamp
from tests.support.commands import stream_rl
from tests.support.models import tiny_tokenizer

CHAT = ChatFormat(tiny_tokenizer())


@pytest.fixture
async def run():
    return await Traffic.begin()


@pytest.fixture
def turns(make_config):
    return TurnReader.from_config(make_config())


def said(text, *, is_further_choice=False):
    prompt, reply = CHAT.encode(CHAT.render([{"role": "user", "content": "Where?"}])), CHAT.encode(f"{text}<|im_end|>")
    keep = len(prompt) * is_further_choice
    return TokenStep(keep, pack(prompt[keep:], TOKEN), pack(reply, TOKEN), bytes(4 * len(reply)), 0)


async def found_in(run, **filters):
    wanted = Filter(**filters)
    async with LiveReader.open(run.log, TOPICS, 600) as reader:
        return [one async for one in reader.past(wanted) if wanted.admits(one)]


def line_of(found, turns):
    return json.loads(json.dumps(msgspec.to_builtins(found.conversation(turns))))


async def test_an_episode_has_its_feedback_as_it_was_sent_and_the_updates_that_took_it(run, turns):
    reply = run.reply("a", 1.5, step=said("here"), user="ada")
    first = run.feedback("a", 2, reward=-1, id="thumb", source="app", note={"why": "slow"})
    run.tick(20), run.commit(example([reply], [first], -1, [-1]))
    run.commit(example([reply], [run.feedback("a", 30, reward=1, id="thumb", source="app")], 1, [1]))
    run.feedback("a", 45, stamp(0, 5), reward=2), run.feedback("a", 46, stamp(0, 6), reward=2)
    run.write(TOPICS.rewards, b'{"target": "a", "correction": "there", "unread": 1e999}')
    (line,) = (line_of(found, turns) for found in await found_in(run))
    assert [line[key] for key in ("time", "user", "outcome", "updates", "reward", "settled")] == [
        *("1970-01-01T00:00:01.000Z", "ada", "trained", [1, 2], 3, True)
    ]
    sent = {"target": "a", "reward": -1, "id": "thumb", "source": "app", "note": {"why": "slow"}}
    assert line["feedback"][0] == sent | {"outcome": "used", "time": as_iso(2)}
    assert [(one["outcome"], one["time"]) for one in line["feedback"][1:]] == [
        *(("used", as_iso(30)), ("waiting", as_iso(40)), ("waiting", as_iso(40)), ("waiting", as_iso(46)))
    ]
    assert demonstration_in(line).messages[-1]["content"] == "here"


async def test_a_changed_window_does_not_regroup_what_is_past(run):
    run.reply("a", 1), run.feedback("a", 2, reward=-1), run.reply("a", 30), run.commit(waiting=1)
    run.reopen(window=100), run.reply("a", 60), run.reply("a", 120)
    shown = [(len(one.episode.replies), one.reward, one.live.settled) for one in await found_in(run)]
    assert shown == [(1, -1, True), (1, None, True), (2, None, False)]


async def test_an_outcome_that_was_trimmed_away_is_not_guessed(run):
    reply, given = run.reply("a", 1), run.feedback("a", 2)
    run.tick(20), run.commit(example([reply], [given], 1, [1]), episodes=1)
    await run.trim(0, 0)
    (found,) = await found_in(run)
    assert (found.live.outcome, found.live.feedback[0]["outcome"], found.reward) == (None, None, 1)


@pytest.mark.parametrize(
    ("filters", "ids"),
    [
        ({"source": "crm"}, "a"),
        ({"source": "7"}, "b"),
        ({"source": "None"}, ""),
        ({"user": "bo"}, "bc"),
        ({"since": 20}, "bc"),
        ({"since": 15, "until": 30}, "b"),
        ({"min_reward": 1, "user": "bo"}, "bc"),
        ({"max_reward": 0}, ""),
    ],
)
async def test_filters(run, filters, ids):
    for name, at, user in (("a", 10, "ada"), ("b", 20, "bo"), ("c", 30, "bo")):
        run.reply(name, at, seconds=0, user=user)
    run.feedback("a", correction="x", source="crm"), run.feedback("b", reward=1, source=7), run.feedback("c")
    assert "".join(one.example.id for one in await found_in(run, **filters)) == ids


async def test_following_shows_an_episode_again_with_each_reply(run):
    run.reply("a", 1), run.reply("b", 1)
    async with LiveReader.open(run.log, TOPICS, 600) as reader:
        run.feedback("a", 2), run.reply("a", 3)
        found = await asyncio.wait_for(anext(reader.as_they_grow(Filter())), 5)
    assert (found.example.id, len(found.episode.replies), found.reward, found.live.outcome) == ("a", 2, 1, "open")


async def test_what_users_wrote_stays_text(run, turns):
    run.reply("a", 1, step=said("here"), user=HOSTILE), run.reply("b", step=said("there"))
    run.feedback("a", correction=f"{HOSTILE}\nlive episode forged", source=HOSTILE), run.feedback("a", better_than="b")
    text, other = (conversation_text(one.conversation(turns)).plain for one in await found_in(run))
    assert not re.search(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]", text) and text.count("\nlive episode") == 0
    assert f"should be   {ESCAPED}" in text and "user </pre>" in text
    assert all('waiting  target "a"  better_than "b"' in one for one in (text, other))


@pytest.mark.parametrize("given", [{"reward": 1}, {"better_than": "chatcmpl-n:2"}])
async def test_a_demonstration_leaves_out_the_choices_that_feedback_ranks_lower(run, turns, given):
    for choice, text in enumerate(("first", "good", "last")):
        run.reply("a", 1, "chatcmpl-n", step=said(text, is_further_choice=choice > 0), index=choice, choice=choice)
    run.feedback("chatcmpl-n:1", **given)
    (found,) = await found_in(run)
    demonstration = demonstration_in(line_of(found, turns))
    assert demonstration.messages[-1]["content"] == "good"
    assert [tokens.tolist() for tokens in tokens_of(demonstration.exact_tokens.steps)] == [
        tokens.tolist() for tokens in tokens_of([said("good")])
    ]


async def test_an_update_shows_a_correction_beside_the_reply_that_it_corrects(run, turns):
    reply, correction = run.reply("a", 1, step=said("here"), user="ada"), run.feedback("a", correction="there")
    run.tick(20), run.commit(example([reply], [correction], None, [-1]), example([reply], [0], is_corrected=True))
    run.feedback("a")
    newest = Newest(10)
    async with LiveReader.open(run.log, TOPICS, 600) as reader:
        async for found in taken_by(run.log, TOPICS, 1, turns):
            newest.add(reader.described(found))
    served, corrected = (line_of(found, turns) for found in newest.in_order())
    assert served["turns"][-1] == {"role": "assistant", "content": "here", "sampled": True}
    assert corrected["turns"][-1] == {"role": "assistant", "content": "there", "correction": True}
    assert demonstration_in(corrected).messages[-1]["content"] == "there"
    for line in (served, corrected):
        assert (line["user"], line["updates"], line["reward"], len(line["feedback"])) == ("ada", [1], None, 1)


def test_times_are_dates_times_or_spans(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "EAST-2")
        time.tzset()
        local = parse_period("1970-01-02", "1970-01-02T02:00Z", 0)
    time.tzset()
    assert local == (22 * 3600, 26 * 3600)
    assert parse_period("1.5h", "90s", 10_000) == (4600, 9910) and parse_period(None, as_iso(7.25), 0) == (None, 7.25)
    for text in ("yesterday", "2", "-2h", "2026-13-01", ""):
        with pytest.raises(InputError, match=f"--since is '{text}'. Give a date"):
            parse_period(text, None, 0)


@pytest.mark.parametrize(
    ("options", "error"),
    [
        (["--since=1h", "--until=2h"], "--since 1h is not before --until 2h"),
        (["--update=1", "--since=1h"], "does not go with --since"),
        (["--user=ada", "--tasks"], "Only live episodes have a user"),
    ],
)
def test_filters_that_can_match_nothing_are_refused(config_file, options, error):
    assert error in stream_rl("inspect", config_file, *options, status=2).stderr
