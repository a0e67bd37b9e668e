"""Users' code behind deadlines, with whatever it raises turned into an episode's ending."""

import asyncio
import contextlib
import inspect
import logging
import math
import re
import reprlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from numbers import Real
from typing import Any, cast

import numpy as np

from stream_rl.environments import BaseEnv
from stream_rl.episodes import Ending, EndReason
from stream_rl.rollout.blueprint import Blueprint
from stream_rl.runtime.concurrency import CallThread, Deadline
from stream_rl.runtime.errors import OutOfCreditError, TaskError, describe
from stream_rl.runtime.stuck_threads import Job

HELD_UP = "another episode blocked the event loop that the programs share"
"""The error of a try that never counts against its own episode."""
_OUTAGE = re.compile("Connect|Disconnect|Timeout|Unavailable|RateLimit|TransportError|URLError|gaierror")
_MOST_METRICS, _LONGEST_NAME, _LARGEST = 64, 100, 1e300
logger = logging.getLogger(__name__)


class EpisodeFailedError(Exception):
    def __init__(self, reason: EndReason, error: str, *, outage: bool = False) -> None:
        self.ending = Ending(reason, error=error, outage=outage)


@contextlib.contextmanager
def blame(culprit: str) -> Iterator[None]:
    try:
        yield
    except (EpisodeFailedError, OutOfCreditError):
        raise
    except TaskError as error:
        raise EpisodeFailedError(EndReason.BAD_TASK, describe(error)) from error
    except Exception as error:
        logger.info("An episode failed in %s", culprit, exc_info=True)
        message = f"{culprit} raised {describe(error)}"
        raise EpisodeFailedError(EndReason.ENV_ERROR, message, outage=_is_an_outage(error)) from error


def _is_an_outage(error: BaseException | None, depth: int = 5) -> bool:
    """Each HTTP client has errors of its own, so they are known by their names, their status and their cause."""
    if error is None or not depth:
        return False
    status = getattr(error, "status_code", None) or getattr(getattr(error, "response", None), "status_code", None)
    status = status or getattr(error, "status", None)
    if isinstance(status, int):
        return status in (408, 429) or status >= 500
    is_named_so = any(_OUTAGE.search(kind.__name__) for kind in type(error).__mro__)
    return is_named_so or _is_an_outage(error.__cause__ or error.__context__, depth - 1)


class Guard:
    """Calls users' functions, each behind a deadline. Those that block all run on one thread."""

    def __init__(self, timeout: float | None) -> None:
        self._timeout = timeout
        self._thread = CallThread()
        self._job = Job(timeout)

    async def call(self, culprit: str, function: Callable[..., Any], *args: Any) -> Any:
        deadline = Deadline(self._timeout)
        try:
            async with deadline.running(for_queues=True):
                with self._job.running():
                    is_async = inspect.iscoroutinefunction(function)
                    result = function(*args) if is_async else await self._thread.call(function, *args)
                    return await result if inspect.isawaitable(result) else result
        except (TimeoutError, asyncio.CancelledError) as error:
            self._thread.close()  # it may be stuck for good, and an environment's `close` must still run
            self._thread = CallThread()
            if isinstance(error, TimeoutError) and deadline.has_passed:
                message = f"{culprit} took more than {self._timeout:g} s (env_timeout)"
                raise EpisodeFailedError(EndReason.ENV_TIMEOUT, message) from None
            raise

    def close(self) -> None:
        self._thread.close()
        self._job.close()


class GuardedEnvironment:
    """A user's environment behind a guard."""

    def __init__(self, timeout: float | None) -> None:
        self._guard = Guard(timeout)
        self._env: Any = None

    async def open(self, blueprint: Blueprint, task: dict[str, Any]) -> None:
        with blame("the environment's from_dict"):
            self._env = await self._call(blueprint.new_env, task)

    @property
    def replayable(self) -> bool:
        with blame("the environment's replayable"):
            return bool(getattr(self._env, "replayable", False))

    async def reset(self) -> tuple[Any, dict[str, Any]]:
        with blame("the environment's reset"):
            observation, info = await self._call(self._env.reset)
            return observation, dict(info or {})

    async def step(self, action: Any) -> tuple[Any, float, bool, dict[str, Any]]:
        with blame("the environment's step"):
            match await self._call(self._env.step, action):
                case observation, reward, done, info:
                    return observation, finite_reward(reward), bool(done), dict(info or {})
                case observation, reward, terminated, truncated, info:  # as in gymnasium
                    limit = {"step_limit": True} if truncated and not terminated else {}
                    return observation, finite_reward(reward), bool(terminated or truncated), dict(info or {}) | limit
                case other:
                    raise TypeError(
                        "step must return (observation, reward, done, info), or gymnasium's five values, "
                        f"and not {reprlib.repr(other)}"
                    )

    async def final_reward(self, last_reward: float) -> float:
        if not hasattr(self._env, "compute_final_reward"):
            return last_reward
        with blame("compute_final_reward"):
            return finite_reward(await self._call(self._env.compute_final_reward))

    async def close(self) -> None:
        try:
            if getattr(type(self._env), "close", BaseEnv.close) is not BaseEnv.close:  # that one does nothing
                with blame("the environment's close"):
                    await self._call(self._env.close)
        except EpisodeFailedError as failure:
            logger.warning("An environment did not close: %s", failure.ending.error)
        finally:
            self._guard.close()

    async def _call(self, method: Callable[..., Any], *args: Any) -> Any:
        return await self._guard.call(f"the environment's {getattr(method, '__name__', 'call')}", method, *args)


def finite_reward(reward: Any) -> float:
    if not math.isfinite(value := float(reward)):
        raise EpisodeFailedError(EndReason.ENV_ERROR, f"the reward is {value}, not a finite number")
    return value


def figures_in(given: Iterable[Any]) -> dict[str, float]:
    """The finite numbers in those of these values that are dicts. A name's last value stands."""
    numbers = {
        str(name)[:_LONGEST_NAME].encode(errors="replace").decode(): float(value)
        for values in given
        if isinstance(values, Mapping)
        for name, value in values.items()
        if isinstance(value, Real | np.bool_) and -_LARGEST < cast(float, value) < _LARGEST
    }
    return dict(list(numbers.items())[:_MOST_METRICS])
