"""Statuses, conversations and dead letters as terminal text. What a task or a model wrote is never markup."""

import json
from typing import Any

from rich.text import Text

from stream_rl.episodes import NO_VERSION, UPSTREAM
from stream_rl.inspection.episodes import Conversation, LiveConversation
from stream_rl.inspection.feedback_advice import feedback_lines
from stream_rl.inspection.promotion import in_points, verdict_in_words
from stream_rl.inspection.status import Status
from stream_rl.runtime.escaping import one_line, printable
from stream_rl.stream.canary import FEWEST_VOTES
from stream_rl.stream.events import DeadLetter

_MARGIN = 12
_PREVIEW = 300


def status_text(status: Status) -> Text:
    def shown(value: float | None, form: str) -> str | None:
        return None if value is None else format(value, form)

    idle = status.learner_idle_share
    because = "" if idle is None else f" (the learner waited for {idle:.0%} of its last updates' time)"
    lines = {
        "bottleneck": status.bottleneck and status.bottleneck + because,
        "version": shown(status.version, "d"),
        "reward": shown(status.reward, ".3f"),
        "pass@1": shown(status.pass_at_1, ".1%"),
        "workers": str(status.workers),
        "queues": f"{status.tasks_waiting} tasks waiting, {status.groups_open} groups open, "
        f"{status.groups_unsampled} of them not sampled yet",
        "dead letters": str(status.dead_letters),
        "rollbacks": shown(status.rollbacks or None, "d"),
    }
    if status.serving or status.promoted != status.version:
        waiting = f"; newer versions wait for `stream-rl promote RUN --version {status.version}`"
        promoted = "the upstream" if status.promoted == UPSTREAM else status.promoted
        lines["promoted"] = None if promoted is None else f"{promoted}{waiting * status.awaits_promote}"
    lines["takeover"] = status.takeover
    if (canary := status.canary) is not None:
        lines["canary"] = f"version {canary.version} has {canary.share:.0%} of the episodes, {canary.rated:,} are rated"
        if canary.rated >= FEWEST_VOTES:
            lines["difference"] = f"{in_points(canary.difference, canary.low, canary.high)} against the promoted one"
        lines["outlook"] = canary.outlook
    lines["last verdict"] = verdict_in_words(status.last_verdict) if status.last_verdict else None
    lines["retraction"] = status.retraction.in_words if status.retraction else None
    if (serving := status.serving) is not None:
        if serving.requests:
            lines["requests"] = f"{serving.requests_a_second or 0:.3g} a second over the last {serving.requests}"
            lines["latency"] = f"median {serving.latency_median:.2f} s, 99th percentile {serving.latency_p99:.2f} s"
        if serving.forwarded or status.promoted == UPSTREAM:
            lines["own model"] = serving.own_share_in_words
        if serving.kept_out:
            share = f"{serving.kept_out:,} of the last {serving.kept_out + serving.requests:,} calls"
            lines["kept out"] = f"{share} had `store: false`, and teach nothing without the header `X-Store: true`"
        if serving.episodes:
            lines["live episodes"] = f"{serving.episodes}, of which {serving.rated_share:.0%} were rated"
    text = Text.assemble((status.state.capitalize(), "bold"), f". {printable(status.detail)}")
    for name, value in [*lines.items(), *feedback_lines(status.feedback)]:
        if value is not None:
            text.append(f"\n{name:<14}", "dim").append(value)
    return text


def conversation_text(episode: Conversation) -> Text:
    text = _live_heading(episode) if isinstance(episode, LiveConversation) else _task_heading(episode)
    for turn in episode.turns:
        if turn.rewrites_history:
            text.append("  (the history was rewritten here)\n", "dim")
        label = "correction" if turn.correction else turn.speaker + "*" * turn.sampled
        _add(text, label, turn.content, "cyan" if turn.sampled else "")
    for record in episode.feedback if isinstance(episode, LiveConversation) else ():
        _add_feedback(text, record)
    if episode.error:
        _add(text, "error", episode.error, "red")
    return text


def exchange_text(episode: Conversation) -> Text:
    """An episode in short: from the message that the model first answered, with each long turn cut in its middle."""
    text, first_reply = Text(), next((index for index, turn in enumerate(episode.turns) if turn.sampled), 0)
    for turn in episode.turns[max(0, first_reply - 1) :]:
        content = turn.content
        if len(content) > 2 * _PREVIEW:
            content = f"{content[:_PREVIEW]} … {content[-_PREVIEW:]}"
        _add(text, turn.speaker, content, "cyan" if turn.sampled else "")
    if episode.error:
        _add(text, "error", episode.error, "red")
    text.rstrip()
    return text


def dead_letter_text(letter: DeadLetter) -> Text:
    text = Text.assemble((f"{one_line(letter.topic)} {letter.partition}:{letter.offset}\n", "bold"))
    _add(text, "reason", letter.reason, "red")
    if letter.key is not None:
        _add(text, "key", letter.key, "")
    _add(text, "value", _preview(letter.value), "")
    return text


def _task_heading(episode: Conversation) -> Text:
    verdict = "correct" if episode.correct else "wrong" if episode.end_reason.graded else "not graded"
    kind = "validation" if episode.validation else "training"
    if episode.reward is None:
        return Text.assemble((f"demonstration {episode.group}", "bold"), f"  {one_line(episode.task_id)}\n")
    text = Text.assemble(
        (f"{kind} episode {episode.group}/{episode.episode}", "bold"),
        f"  task {one_line(episode.task_id)}  version {episode.version}  reward {episode.reward:.4g}  ",
        (verdict, "green" if episode.correct else "red"),
        f"  {episode.end_reason.value}\n",
    )
    _add(text, "task", _preview(json.dumps(episode.task, ensure_ascii=False)), "dim")
    if isinstance(episode.rewards, dict):
        _add(text, "rewards", "  ".join(f"{one_line(role)} {own:.4g}" for role, own in episode.rewards.items()), "")
    return text


def _live_heading(episode: LiveConversation) -> Text:
    reward = "no reward" if episode.reward is None else f"reward {episode.reward:.4g}"
    author = "from elsewhere" if episode.version == NO_VERSION else f"version {episode.version}"
    figures = f"  {author}  {reward}  {'settled' if episode.settled else 'open'}"
    if episode.settled and episode.outcome:
        figures += "  waiting" if episode.outcome == "open" else f"  {episode.outcome}"
    if episode.updates:
        figures += f"  update{'s' * (len(episode.updates) > 1)} {', '.join(map(str, episode.updates))}"
    text = Text.assemble((f"live episode {one_line(episode.target)}", "bold"), f"{figures}\n")
    if episode.time:
        _add(text, "began", episode.time + (f"  user {one_line(episode.user)}" if episode.user else ""), "dim")
    return text


def _add_feedback(text: Text, record: dict[str, Any]) -> None:
    """What a user wrote is quoted or has lines of its own, so it cannot pass for an outcome."""
    fields = ("target", "reward", "better_than", "source")
    said = [f"{name} {json.dumps(record[name], ensure_ascii=False)}" for name in fields if record.get(name) is not None]
    _add(text, "feedback", "  ".join(filter(None, [record["time"], record["outcome"], *said])), "yellow")
    if correction := record.get("correction"):
        whole = correction if isinstance(correction, str) else json.dumps(correction, ensure_ascii=False)
        _add(text, "should be", whole, "yellow")


def _add(text: Text, label: str, content: str, style: str) -> None:
    """Every line of the content stays right of the margin, so it cannot pass for a turn or a heading."""
    for line in printable(content).split("\n"):
        text.append(f"  {one_line(label):<{_MARGIN - 1}} ", "dim").append(f"{line}\n", style)
        label = ""


def _preview(text: str) -> str:
    return text if len(text) <= _PREVIEW else f"{text[:_PREVIEW]} …"
