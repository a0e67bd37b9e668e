"""Why a run's feedback teaches little, and what to do about it. `status`, `train` and the report say the same."""

from collections.abc import Iterator

import msgspec

from stream_rl.config.serving import ServeConfig
from stream_rl.inspection.feedback_counts import FeedbackCounts, Tail, count_feedback, in_words
from stream_rl.runtime.escaping import one_line
from stream_rl.stream.ledger import Ledger
from stream_rl.stream.live_events import MOST_STEPS

_EPISODES_TO_EXPECT_FEEDBACK = 20
_SHARE_OF_A_CAUSE = 0.2
"""Beside the commonest reason, those with this share of what taught nothing are named."""
_SHARE_REFUSED = 0.25
_LONGEST_REFUSAL = 200

# For each reason, what that feedback has in common, and what to do.
_REASONS = {
    "unmatched": (
        "named no logged reply",
        "As `target`, send the `id` of the gateway's response, or the X-Episode-Id of the call. "
        "Calls with `store: false` are not logged.",
    ),
    "too_late": (
        "came more than serve.feedback_days after the reply",
        "Send feedback sooner, or raise serve.feedback_days.",
    ),
    "too_old": (
        "had a reply that was more than serve.max_age versions old",
        "Raise serve.max_age, or set it to null so that replies of any age teach.",
    ),
    "abandoned": (
        "had a reply from a version that was rolled back",
        "Feedback on newer replies counts. If rollbacks go on, check the feedback with `stream-rl inspect --live`.",
    ),
    "trimmed": (
        "could not be trained before the log was trimmed",
        "Raise kafka.keep_updates, and any retention that is set on the topics `live` and `rewards`.",
    ),
    "too_long": (
        f"had an episode with over {MOST_STEPS:,} replies, or with too much feedback",
        "Many conversations probably share one X-Episode-Id. Give each its own, or send none.",
    ),
    "no_signal": (
        "favoured no reply",
        "Ratings of one reply may cancel, and a preference between equal replies says nothing. "
        "Rate good and bad replies differently, compare replies that differ, or send corrections.",
    ),
    "failed": (
        "had an episode that could not be trained on",
        "The learner's log and `stream-rl report` give the reasons.",
    ),
    "replaced": (
        "gave way to other feedback with the same target, source and id",
        "If each is meant to count, give each its own `id`, or leave `id` out.",
    ),
}


class Problem(msgspec.Struct, frozen=True):
    cause: str
    """One of the `reasons`, or `refused`, `behind` or `no_feedback`."""
    what: str
    advice: str


class FeedbackStatus(FeedbackCounts, frozen=True):
    problems: list[Problem]


def feedback_status(serve: ServeConfig, ledger: Ledger, tail: Tail) -> FeedbackStatus | None:
    """None for a run that has had neither calls nor feedback."""
    counts, traffic = count_feedback(serve, ledger, tail.unread), ledger.traffic
    if not (counts.records or tail.records or traffic.episodes):
        return None
    problems = list(_problems(counts, tail))
    if traffic.episodes >= _EPISODES_TO_EXPECT_FEEDBACK and not (counts.records or tail.records or traffic.rated):
        advice = (
            'Post {"target": "<the id of a response>", "reward": 1} to /v1/rewards, or write it to the topic '
            "`rewards`. If you do already, check the status that the gateway answers with."
        )
        problems.append(Problem("no_feedback", f"None of {traffic.episodes:,} live episodes has had feedback.", advice))
    return FeedbackStatus(**msgspec.structs.asdict(counts), problems=problems)


def feedback_lines(feedback: FeedbackStatus | None) -> Iterator[tuple[str, str]]:
    """The lines of `status`, each with its label."""
    if feedback is not None:
        yield "feedback", f"{feedback.records:,}: {in_words(feedback.outcomes)}" if feedback.records else "none"
        for problem in feedback.problems:
            yield "problem", problem.what
            yield "what to do", problem.advice


def _problems(counts: FeedbackCounts, tail: Tail) -> Iterator[Problem]:
    # What waits counts as sound. Bad feedback is often known for what it is a whole window before good feedback is.
    if 2 * (wasted := sum(counts.reasons.values())) > counts.records:
        for place, (reason, count) in enumerate(counts.reasons.items()):
            if place == 0 or count >= _SHARE_OF_A_CAUSE * wasted:
                what, advice = _REASONS[reason]
                yield Problem(reason, f"{count:,} of {counts.records:,} pieces of feedback {what}.", advice)
    if tail.refused > _SHARE_REFUSED * tail.records:
        yield Problem(
            "refused",
            f"{tail.refused:,} of the last {tail.records:,} records of `rewards` cannot be used. "
            f"The newest: {one_line(tail.refusal[:_LONGEST_REFUSAL])}.",
            "Mend their producer. `stream-rl inspect --dead-letters` lists them.",
        )
    if counts.overdue:
        yield Problem(
            "behind",
            f"The learner is behind: its batches are full, and {counts.waiting:,} pieces of feedback wait.",
            "It takes the newest first, and the rest when it has time. If their number keeps growing, raise "
            "serve.episodes_per_update or give the learner a faster device.",
        )
