"""The monitor's figures against a recount, on logs with every kind of repeat that workers can cause."""

import asyncio
import json
import random
import sys

import msgspec
import pytest

from stream_rl.broker.kafka import KafkaLog
from stream_rl.broker.log import Message
from stream_rl.episodes import LOGPROB, TOKEN, Ending, EndReason, TokenStep, pack
from stream_rl.monitor.horizon import KEPT_ROUNDS
from stream_rl.monitor.metrics import MAX_SOURCES, MonitorMetrics
from stream_rl.monitor.tallies import TALLIES, GroupTally, Sums, Totals, Window
from stream_rl.stream.events import (
    READY,
    STEPS,
    AttemptStarted,
    EpisodeEnded,
    GroupFailed,
    GroupRewarded,
    Round,
    StepTaken,
    Try,
)
from stream_rl.stream.stats import STATS, key_of, label_of
from stream_rl.stream.topics import Topics, ensure_topics
from tests.support import events as made
from tests.support.cluster import until
from tests.support.commands import started
from tests.support.recount import published_stats, records_of, recount, recount_log


def random_group(rng, number):
    """A group and its events. Attempts die or overlap, episodes fail and are retried, and events come twice.

    Every third has a group reward, which racing attempts may give at any point.
    """
    task = {"question": f"q{number % 23}", **({"data_source": "abc"[number % 23 % 3]} if number % 23 % 4 else {})}
    validation, version = number % 7 == 0, number // 20
    group = msgspec.structs.replace(
        made.group(offset=number, episodes=3),
        id=f"{'v' if validation else 'b'}{version}-{number}",
        task=json.dumps(task).encode(),
        round=Round(version, validation),
    )
    events = []
    for attempt in range(rng.randint(1, 3)):
        events.append(AttemptStarted(group.id, "worker", label_of(group)))
        for episode in rng.sample(range(3), rng.randint(1, 3)):
            for retry in range(tries := rng.randint(1, 2)):
                of, steps = Try(attempt, episode, retry), rng.randint(1, 3)
                for index in range(steps):
                    reply = [1] * rng.randint(1, 9)
                    tokens = b"", pack(reply, TOKEN), pack(reply, LOGPROB)
                    step = TokenStep(0, *tokens, version + rng.randint(0, 1), tool_errors=rng.randint(0, 2))
                    events.append(StepTaken(group.id, of, index, step))
                final = retry + 1 == tries
                reason = rng.choice([EndReason.DONE] * 4 + [EndReason.LENGTH_LIMIT, EndReason.ENV_ERROR])
                correct = rng.random() < [0, 0.5, 1][number % 23 % 3]
                ending = Ending(reason if final else EndReason.ENV_ERROR, rng.uniform(-1, 1), correct)
                if number % 3 == 0 and ending.reason.graded:
                    ending = msgspec.structs.replace(ending, text=b"{}")
                if rng.random() < 0.9:
                    events.append(EpisodeEnded(group.id, of, steps, ending, final))
                events += events[-rng.randint(1, 4) :] * (rng.random() < 0.3)
        if number % 3 == 0 and rng.random() < 0.6:
            tries = sorted({event.of for event in events if isinstance(event, EpisodeEnded)}, key=repr)
            rewarded = GroupRewarded(group.id, [(of, Ending(EndReason.DONE, rng.uniform(5, 6))) for of in tries])
            events.append(rewarded if rng.random() < 0.8 else GroupFailed(group.id, "why"))
    return group, events


@pytest.mark.parametrize("seed", range(5))
def test_tallies_equal_a_recount_wherever_delivery_starts_again(seed):
    rng, table = random.Random(seed), {}
    groups = [random_group(rng, number) for number in range(60)]
    for group, events in groups:
        died = rng.randint(1, len(events))
        for event in events[:died] + events[rng.randint(0, died) :]:
            tally = TALLIES.decode(table[group.id]) if group.id in table else GroupTally.starting_with(event)
            tally.add(event)
            table[group.id] = TALLIES.encode(tally)
    totals = Totals(map(TALLIES.decode, table.values()))
    figures = {key_of(s).decode(): json.loads(STATS.encode(s)) for s in [*totals.window_stats(), totals.task_stats()]}
    assert figures == recount([group for group, _ in groups], [event for _, events in groups for event in events])
    assert all(figures["tasks"][kind] for kind in ("always_solved", "sometimes_solved", "never_solved"))


def test_producers_cannot_make_a_time_series_for_each_source_or_version():
    metrics, labels = MonitorMetrics(), set()
    for version in range(10):
        windows = {Window(f'{version}\x1b"{i}', version, False): Sums(2, 1, 1.0, 2, 8, 0) for i in range(30)}
        metrics.update(windows, Totals().task_stats(), 0, run_ended=False)
        (episodes,) = [family for family in metrics.collect() if family.name == "stream_rl_window_episodes"]
        assert sum(sample.value for sample in episodes.samples) == 60
        labels |= {sample.labels["source"] for sample in episodes.samples}
    assert len(labels) == MAX_SOURCES + 1 and "other" in labels and '0?"0' in labels


@pytest.mark.slow
async def test_on_kafka_it_recovers_its_table_after_a_kill_in_mid_stream(broker, config_file, make_config, tmp_path):
    config, rng = make_config(f"broker={broker}"), random.Random(0)
    log, topics = KafkaLog(broker, config.kafka), Topics(config.run.name)
    await ensure_topics(log, config)
    groups = [random_group(rng, number) for number in range(400)]
    # Round robin over the groups, so that nearly all are half tallied when the monitor dies.
    ranked = [(i / len(events), n, event) for n, (_, events) in enumerate(groups) for i, event in enumerate(events)]
    ranked.sort(key=lambda entry: entry[:2])
    messages = [Message(topics.steps, STEPS.encode(event), event.group.encode(), n % 4) for _, n, event in ranked]
    messages.insert(100, Message(topics.steps, b"garbage", partition=0))
    third = len(messages) // 3

    async def committed():
        await asyncio.sleep(0.1)
        assert monitor.poll() is None, output.read_text()
        return sum(max(0, at) for at in (await offsets.committed(topics.monitor_group, topics.steps)).values())

    async def reaches(count):
        return await committed() >= count

    async def is_writing():
        return sum((await offsets.ends(topics.monitor_changelog)).values()) > changes

    async def agrees():
        await committed()
        return await published_stats(log, topics) == expected

    output, command = tmp_path / "monitor.log", ("monitor", config_file, f"broker={broker}")
    async with log.writer() as writer, log.offsets() as offsets:
        await writer.write([Message(topics.ready, READY.encode(group)) for group, _ in groups] + messages[:third])
        with started(*command, output=output) as monitor:
            await until(lambda: reaches(third))
            changes = sum((await offsets.ends(topics.monitor_changelog)).values())
            await writer.write(messages[third : 2 * third])
            await until(is_writing)
        await writer.write(messages[2 * third :])
        expected = await recount_log(log, topics)
        with started(*command, output=output) as monitor:
            await until(lambda: reaches(len(messages)))
            await until(agrees, timeout=30)
            monitor.terminate()
            assert await asyncio.to_thread(monitor.wait, 60) == 143
    assert "Recovered the tallies of 400 groups" in output.read_text() and "Traceback" not in output.read_text()
    assert len(expected) > 100


@pytest.mark.slow
async def test_no_record_is_lost_between_recovery_and_tallying(broker, config_file, make_config, tmp_path):
    """The first monitor commits offsets for two partitions. The second finds a backlog on all four."""
    config, rng, output = make_config(f"broker={broker}"), random.Random(0), tmp_path / "monitor.log"
    log, topics = KafkaLog(broker, config.kafka), Topics(config.run.name)
    await ensure_topics(log, config)

    async def has_caught_up():
        await asyncio.sleep(0.2)
        assert monitor.poll() is None, output.read_text()
        ends = {partition: end for partition, end in (await offsets.ends(topics.steps)).items() if end}
        committed = await offsets.committed(topics.monitor_group, topics.steps)
        return ends.items() <= committed.items() and await published_stats(log, topics) == expected

    async with log.writer() as writer, log.offsets() as offsets:
        for numbers, module in ((range(2), "stream_rl"), (range(2, 14), "tests.support.slow_monitor")):
            for number in numbers:
                group, events = random_group(rng, number)
                steps = [Message(topics.steps, STEPS.encode(event), None, number % 4) for event in events]
                await writer.write([Message(topics.ready, READY.encode(group)), *steps])
            expected, command = await recount_log(log, topics), [sys.executable, "-m", module]
            with started("monitor", config_file, f"broker={broker}", output=output, command=command) as monitor:
                await until(has_caught_up)
    assert output.read_text().splitlines()[0].endswith("Recovered the tallies of 2 groups")


@pytest.mark.slow
async def test_faust_reads_our_events_into_a_table(broker, config_file, make_config, tmp_path):
    """The monitor's own app and table, as its changelog shows them."""
    config = make_config(f"broker={broker}")
    log, topics, table = KafkaLog(broker, config.kafka), Topics(config.run.name), {}
    await ensure_topics(log, config)
    steps = [made.episode(Try(0, 0, 0), group, count) for group, count in (("a", 2), ("b", 1))]
    async with log.writer() as writer:
        await writer.write([Message(topics.steps, STEPS.encode(e), e.group.encode()) for own in steps for e in own])

    async def both_have_ended():
        assert monitor.poll() is None, (tmp_path / "monitor.log").read_text()
        if topics.monitor_changelog in await log.partition_counts():
            table.update(
                {r.key.decode(): TALLIES.decode(r.value) for r in await records_of(log, topics.monitor_changelog)}
            )
        return sum(bool(tally.ended) for tally in table.values()) == 2

    with started("monitor", config_file, f"broker={broker}", output=tmp_path / "monitor.log") as monitor:
        await until(both_have_ended)
    assert {group: tally.ended[0].sums.steps for group, tally in table.items()} == {"a": 2, "b": 1}


@pytest.mark.slow
async def test_its_table_stays_bounded_and_old_figures_stay_right(broker, config_file, make_config, tmp_path):
    config, output = make_config(f"broker={broker}"), tmp_path / "monitor.log"
    log, topics = KafkaLog(broker, config.kafka), Topics(config.run.name)
    await ensure_topics(log, config)

    async def has_tallied(versions):
        await asyncio.sleep(0.3)
        stats = await published_stats(log, topics)
        return [stats.get(f"train/{version}/unknown", {}).get("episodes") for version in versions] == [2] * len(
            versions
        )

    for rounds in (range(500), range(500, 520)):
        async with log.writer() as writer:
            events = [(slot, made.episode(Try(0, 0, 0), f"b{n}-{slot}", version=n)) for n in rounds for slot in (0, 1)]
            await writer.write(
                [Message(topics.steps, STEPS.encode(e), None, slot) for slot, own in events for e in own]
            )
        with started("monitor", config_file, f"broker={broker}", output=output) as monitor:
            await until(lambda last=rounds.stop: has_tallied(range(last)))
            await asyncio.sleep(2)
            monitor.terminate()
            await asyncio.to_thread(monitor.wait, 60)
    assert f"Recovered the tallies of {2 * (KEPT_ROUNDS + 1)} groups" in output.read_text()


@pytest.mark.slow
async def test_it_stops_when_told_to_as_it_starts_and_in_mid_stream(broker, config_file, make_config, tmp_path):
    config, output = make_config(f"broker={broker}"), tmp_path / "monitor.log"
    log, topics = KafkaLog(broker, config.kafka), Topics(config.run.name)
    await ensure_topics(log, config)
    events = [event for n in range(10_000) for event in made.episode(Try(0, 0, 0), f"b0-{n}")]

    async def has_joined():
        return await offsets.members(topics.monitor_group) > 0

    async def is_tallying():
        return any((await offsets.ends(topics.monitor_changelog)).values())

    async with log.writer() as writer, log.offsets() as offsets:
        await writer.write([Message(topics.steps, STEPS.encode(event), event.group.encode()) for event in events])
        for moment in (has_joined, is_tallying):
            with started("monitor", config_file, f"broker={broker}", output=output) as monitor:
                await until(moment)
                monitor.terminate()
                assert await asyncio.to_thread(monitor.wait, 60) == 143, output.read_text()
