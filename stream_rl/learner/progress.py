"""What the learner is held up by, in words for its status line."""

from stream_rl.config import Config
from stream_rl.learner.assembler import AssembledGroup
from stream_rl.learner.feed import Feed
from stream_rl.stream.topics import Topics


def batch_progress(feed: Feed, config: Config) -> str:
    groups, size = feed.batcher.untaken, config.train.groups_per_update
    if not all(assembled.complete for assembled in groups):
        return _progress("sampling", groups, min(size, len(groups)))
    have = len(groups) + feed.tasks_waiting
    if not have and (feed.live.has_traffic or config.serve.port):
        return f"waiting for rated live episodes ({feed.live.settled.waiting} of {config.serve.episodes_per_update})"
    return f"waiting for tasks on {Topics(config.run.name).tasks}" + (f" ({have} so far)" if have else "")


def validation_progress(feed: Feed) -> str:
    groups = feed.validating
    return "saving" if all(assembled.complete for assembled in groups) else _progress("validating", groups, len(groups))


def _progress(activity: str, groups: list[AssembledGroup], needed: int) -> str:
    running = [assembled for assembled in groups if assembled.started and not assembled.complete]
    if not running:
        return "waiting for a worker"
    if all(assembled.last_error for assembled in running):
        return f"waiting for episodes that are tried again, because {running[0].last_error}"
    done = min(len(groups) - sum(not assembled.complete for assembled in groups), needed - 1)
    return f"{activity}: {done} of {needed} groups done"
