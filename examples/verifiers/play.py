"""Plays one task of an environment that was written for Prime Intellect's `verifiers`, and prints its reward.

    play.py env.toml             reads a task from standard input, as `agent.command`
    play.py env.toml --list 200  prints the first 200 tasks, for `data.train`

It runs in a Python environment of its own, which has requirements.txt and the environment's package.
"""

import argparse
import asyncio
import copy
import json
import os
import sys
import tomllib
from pathlib import Path
from typing import Any

import verifiers.v1 as vf
from verifiers.v1.harnesses.null import NullHarness
from verifiers.v1.utils.loaders import load_environment, resolve_env_config

__all__ = ["ChatHarness"]  # verifiers looks here for the harness that env.toml names


class ChatHarness(NullHarness):
    """verifiers' chat loop with the task's tools. The stock one downloads its packages, and this one uses ours."""

    async def setup(self, runtime: vf.Runtime) -> None:
        """There is nothing to install."""

    async def launch(self, ctx: Any, trace: Any, runtime: vf.Runtime, *args: Any, **kwargs: Any) -> vf.ProgramResult:
        async def with_this_python(script: str, *_: Any, **__: Any) -> list[str]:
            return [sys.executable, "-c", script]

        runtime = copy.copy(runtime)  # a task's own scripts are still prepared as it expects
        runtime.prepare_uv_script = with_this_python
        return await super().launch(ctx, trace, runtime, *args, **kwargs)


async def play(env: vf.Env, row: dict[str, Any]) -> dict[str, Any]:
    kind = env.taskset.task_type()
    task = kind(kind.data_type().model_validate(row), env.config.taskset.task)
    client = vf.EvalClientConfig(base_url=os.environ["OPENAI_BASE_URL"], api_key_var="OPENAI_API_KEY")
    context = vf.ModelContext(model=os.environ["OPENAI_MODEL"], client=client, sampling=vf.SamplingConfig())
    async with env.serving():
        episode = await env.run_episode(task, context)

    # verifiers records a failure or a timeout and reports a reward of 0, which would be trained as a wrong answer.
    if not episode.ok:
        errors = [error for part in (episode, *episode.traces) for error in part.errors]
        raise RuntimeError("; ".join(f"{error.type}: {error.message}" for error in errors))
    if late := [trace.stop_condition for trace in episode.traces if trace.is_timeout]:
        raise RuntimeError(f"the environment ran out of time ({', '.join(late)})")
    ours = [trace for trace in episode.traces if trace.agent.config.client == client]
    if len(ours) != 1:
        raise RuntimeError(f"{len(ours)} agents ran on the trained model, and one must. Give the others a `client`.")
    (trace,) = ours
    if not trace.rewards or None in trace.rewards.values():
        raise RuntimeError("the environment gave no reward")
    parts = {name: reward.score for name, reward in trace.rewards.items()}
    return {"reward": trace.reward, "metrics": trace.metrics | parts}


async def play_until_killed(env: vf.Env, row: dict[str, Any], parent: int) -> dict[str, Any]:
    loop, playing = asyncio.get_running_loop(), asyncio.create_task(play(env, row))
    loop.add_reader(parent, lambda: (loop.remove_reader(parent), playing.cancel()))
    return await playing


def leave_the_process_group() -> int:
    """Go on as a child that outlives a kill of the episode, so that verifiers can stop its processes and sandboxes.

    Return a pipe, which ends when the parent is killed.
    """
    reading, writing = os.pipe()
    if child := os.fork():
        sys.exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    os.setsid()
    os.close(writing)
    return reading


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("config", type=Path)
    parser.add_argument("--list", type=int, metavar="TASKS")
    given = parser.parse_args()
    env = load_environment(resolve_env_config(tomllib.loads(given.config.read_text("utf-8-sig"))))
    if given.list is None:
        row, parent = json.load(sys.stdin), leave_the_process_group()
        print(json.dumps(asyncio.run(play_until_killed(env, row, parent))))
    else:
        for task in env.taskset.take(given.list):
            print(task.data.model_dump_json())


if __name__ == "__main__":
    main()
