"""The rows of metrics.jsonl in TensorBoard and Weights & Biases, through Accelerate's trackers."""

import contextlib
import importlib.util
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from stream_rl.config.deployment import TelemetryConfig
from stream_rl.config.schema import RunConfig
from stream_rl.runtime.errors import InputError, describe


def require_trackers(config: TelemetryConfig) -> None:
    for name in config.trackers:
        if importlib.util.find_spec(name) is None:
            raise InputError(f"telemetry.trackers names {name}, which is not installed. Install stream-rl[{name}].")


@contextlib.contextmanager
def tracking(config: TelemetryConfig, run: RunConfig, run_id: str) -> Iterator[Callable[[Mapping[str, Any]], None]]:
    """Yield what takes a row. Accelerate's state must be set up, as it is once there is an Updater."""
    trackers: list[Any] = []

    def track(row: Mapping[str, Any]) -> None:
        nested = {
            f"{key}/{name}": n for key in ("end_reasons", "metrics", "live") for name, n in row.get(key, {}).items()
        }
        nested |= {f"live/feedback/{name}": n for name, n in row.get("live", {}).get("feedback", {}).items()}
        for key in ("sources", "roles"):
            nested |= {f"{key}/{part}/{name}": n for part, own in row.get(key, {}).items() for name, n in own.items()}
        nested |= {f"{key}/{name}": n for key in ("candidate", "served") for name, n in row.get(key, {}).items()}
        kind = "canary" if row.get("by") == "canary" else row["kind"]  # its score has another unit than the gate's
        values = {
            f"{kind}/{name}": int(value) if isinstance(value, bool) else value
            for name, value in {**row, **nested}.items()
            if name != "update" and isinstance(value, int | float)
        }
        for tracker in trackers:
            if tracker.name == "wandb":  # it holds a row with a step back until the next, and drops earlier steps
                tracker.log(values | {"update": row["update"]})
            else:
                tracker.log(values, step=row["update"])

    require_trackers(config)
    with contextlib.ExitStack() as started:
        for name in dict.fromkeys(config.trackers):
            trackers.append(_start(name, run, run_id))
            started.callback(trackers[-1].finish)
        yield track


def _start(name: str, run: RunConfig, run_id: str) -> Any:
    from accelerate.tracking import TensorBoardTracker, WandBTracker

    if name == "tensorboard":
        tracker = TensorBoardTracker("tensorboard", run.dir)
    else:
        tracker = WandBTracker(
            os.environ.get("WANDB_PROJECT", "stream-rl"),
            name=run.name,
            id=run_id,
            resume="allow",
            dir=run.dir,
            # Left to itself it uploads the logs and the command line, which may hold a password.
            settings={"console": "off", "silent": True, "x_disable_meta": True, "x_save_requirements": False},
        )
    try:
        tracker.start()
        if name == "wandb":
            tracker.run.define_metric("*", step_metric="update")
    except Exception as error:  # the two libraries' errors have no common base
        raise InputError(f"Cannot start the {name} tracker: {describe(error)}") from None
    return tracker
