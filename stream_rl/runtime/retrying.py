"""The one policy for trying a failed call again."""

import asyncio
import logging
import math
from collections.abc import Awaitable, Callable
from typing import TypeVar

import tenacity

from stream_rl.runtime.concurrency import queueing

T = TypeVar("T")
FIRST_WAIT = 0.2


async def retry(
    call: Callable[[], Awaitable[T]],
    when: type[Exception] | tuple[type[Exception], ...] | Callable[[BaseException], bool],
    *,
    longest_wait: float = 1.0,
    tries: int | None = None,
    on_failure: Callable[[BaseException], None] | None = None,
) -> T:
    """Call again for as long as it raises the errors that `when` names or accepts, up to `tries` times in all.

    The waits double up to `longest_wait`. They are random, so that many callers do not come back together, and never
    shorter than an error's own `retry_after`. For a deadline, put `asyncio.timeout` around the call.
    """
    try:
        return await call()  # setting tenacity up costs as much as a request over loopback, so it waits for a failure
    except Exception as error:
        first_failure = [error]

    def error_of(state: tenacity.RetryCallState) -> BaseException:
        error = None if state.outcome is None else state.outcome.exception()
        assert error is not None
        return error

    backoff = tenacity.wait_random_exponential(FIRST_WAIT, max=longest_wait, min=FIRST_WAIT / 2)
    attempts = tenacity.AsyncRetrying(
        retry=tenacity.retry_if_exception_type(when)
        if isinstance(when, type | tuple)
        else tenacity.retry_if_exception(when),
        wait=lambda state: max(backoff(state), getattr(error_of(state), "retry_after", 0)),
        stop=tenacity.stop_never if tries is None else tenacity.stop_after_attempt(tries),
        before_sleep=None if on_failure is None else lambda state: on_failure(error_of(state)),
        sleep=_wait,
        reraise=True,
    )

    async def awaited() -> T:  # tenacity would not await what a lambda returns
        if first_failure:
            raise first_failure.pop()
        return await call()

    result: T = await attempts(awaited)
    return result


async def _wait(seconds: float) -> None:
    with queueing():  # a wait that a server asks for may be longer than `env_timeout`
        await asyncio.sleep(seconds)


class Reminder:
    """An `on_failure` that warns at once, and then once a minute."""

    def __init__(self, logger: logging.Logger, message: str) -> None:
        self._logger = logger
        self._message = message
        self._next = -math.inf

    def __call__(self, error: object) -> None:
        if (now := asyncio.get_running_loop().time()) >= self._next:
            self._logger.warning(self._message, error)
            self._next = now + 60
