"""`stream-rl erase`."""

from collections.abc import Iterator
from typing import Annotated

import typer

from stream_rl.cli.arguments import Json, Overrides, RunPath
from stream_rl.cli.running import command, print_json, run
from stream_rl.config import load_config
from stream_rl.launcher import erasing
from stream_rl.runtime.errors import InputError
from stream_rl.stream.erasures import Erase
from stream_rl.stream.ledger_events import RolledBack
from stream_rl.stream.live_events import LONGEST_ID

app = typer.Typer()


@app.command()
def erase(
    run_path: RunPath,
    overrides: Overrides = None,
    episode: Annotated[str, typer.Option(metavar="ID", help="An X-Episode-Id, or the id of a reply.")] = "",
    user: Annotated[str, typer.Option(metavar="ID", help="The user that the calls named.")] = "",
    retrain: Annotated[bool, typer.Option("--retrain", help="Also train again without what it taught.")] = False,
    wait: Annotated[bool, typer.Option("--wait", help="Return once nothing of it can be read.")] = False,
    json: Json = False,
) -> None:
    """Remove a conversation, or all of a user's, with its feedback, whether the run is stopped or running."""
    with command():
        if bool(episode) == bool(user):
            raise InputError("Give either --episode or --user.")
        if len(episode or user) > LONGEST_ID:
            raise InputError(f"No id has over {LONGEST_ID} characters.")
        request = Erase.of_user(user, retrain=retrain) if user else Erase.of_episode(episode, retrain=retrain)
        result = run(erasing.erase(load_config(run_path, overrides or ()), request, wait=wait))
    if json:
        print_json(_as_json(request, result))
    else:
        print("\n".join(_in_words(request, result)))


def _as_json(request: Erase, result: erasing.Result) -> dict[str, object]:
    if (erasure := result.erasure) is None or erasure.done is None:
        return {"id": request.id, "done": False}
    counts = {name: len(getattr(erasure, name)) for name in ("replies", "feedback", "dead_letters")}
    version = result.retraction.version.number if isinstance(result.retraction, RolledBack) else None
    return {"id": request.id, "done": True, **counts, "unrolled": erasure.done.unrolled, "version": version}


def _in_words(request: Erase, result: erasing.Result) -> Iterator[str]:
    if (erasure := result.erasure) is None or erasure.done is None:
        yield "The request is in the log, and the run's learner carries it out. `stream-rl status` shows when it has."
        return
    replies, feedback, letters = len(erasure.replies), len(erasure.feedback), len(erasure.dead_letters)
    if replies or feedback or letters:
        yield f"Erased from the log: replies {replies:,}, feedback {feedback:,}, dead letters {letters:,}."
    else:
        kind = "user" if request.user else "episode or reply"
        yield f"Nothing was found: the log holds no such {kind}. Check the id, unless it has been erased before."
    if request.user and not replies:
        yield "Calls that named no user, and those that an earlier release logged, are erased with --episode."
    if unrolled := erasure.done.unrolled:
        yield (
            f"Kafka did not allow a change of segment.ms on {', '.join(unrolled)}. No consumer can read the records, "
            "but they stay on the brokers' disks until that time has passed, by default 7 days."
        )
    if isinstance(result.retraction, RolledBack):
        yield f"Version {result.retraction.version.number} was trained without it."
    elif request.retrain:
        yield "No version has learned from it." if result.retraction else "The next learner trains again without it."
    if result.has_skipped_the_folder:
        yield "No learner is running. The next one removes the copies from the run's folder, as would `erase` there."
