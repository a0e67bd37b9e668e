"""Plays one Harbor task folder with Harbor's Terminus 2 agent in Docker, and prints the reward of the task's tests.

A task is `{"folder": "count-errors"}`: an absolute path, or one from this file's folder. The agent runs here and types
into the container, which needs no route to the model. It runs in a Python environment that has requirements.txt.
"""

import asyncio
import json
import os
import secrets
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

os.environ["HARBOR_TELEMETRY"] = "off"
os.environ["LITELLM_OFFLINE_MODE"] = "true"  # or LiteLLM downloads a price list, among other things

from harbor.models.trial.config import AgentConfig, TaskConfig, TrialConfig
from harbor.models.trial.error_policy import ERROR_POLICIES
from harbor.models.trial.result import ExceptionInfo
from harbor.trial.trial import Trial

TERMINUS = {"max_turns": 6, "enable_summarize": False, "record_terminal_session": False}

# It waits on a pipe that only this process holds, so it also runs after a SIGKILL. Docker may then still be creating
# a container, hence the pause. Harbor starts the name of each Compose project and image with that of the trial.
CLEAN_UP = """
read ended || sleep 2
for project in "$1__env" $(docker compose ls --all --quiet --filter "name=$1__verifier"); do
  docker compose --project-name "$project" down --timeout 0 --volumes
done
docker image ls --format '{{.Repository}}' "$1__*" | xargs docker image rm
rm -rf "$2"
"""


def is_the_models_doing(error: ExceptionInfo) -> bool:
    """Whether it ran out of context, say, or closed its own terminal. Harbor would grade any unknown error too."""
    if policy := ERROR_POLICIES.get(error.exception_type):
        return policy.has_valid_reward
    return "no server running" in error.exception_message


async def play(folder: Path, scratch: Path) -> dict[str, Any]:
    model, url = f"openai/{os.environ['OPENAI_MODEL']}", os.environ["OPENAI_BASE_URL"]
    config = TrialConfig(
        task=TaskConfig(path=folder),
        agent=AgentConfig(name="terminus-2", model_name=model, kwargs=TERMINUS | {"api_base": url}),
        agent_timeout_multiplier=1000,  # that clock counts waits for the sampler, and `rollout.env_timeout` does not
        trial_name=scratch.name,
        trials_dir=scratch,
    )
    result = await (await Trial.create(config)).run()

    errors = [part.exception_info for part in (result, *(result.step_results or ())) if part.exception_info]
    rewards = result.verifier_result and result.verifier_result.rewards
    if not rewards or not all(map(is_the_models_doing, errors)):
        causes = "; ".join(f"{error.exception_type}: {error.exception_message}" for error in errors)
        raise RuntimeError(causes or "the task's tests gave no reward")
    if "reward" not in rewards and len(rewards) > 1:
        raise RuntimeError(f"the task's tests gave {', '.join(rewards)}, and one of them must be named reward")
    return {"reward": rewards.pop("reward") if "reward" in rewards else rewards.popitem()[1], "metrics": rewards}


def main() -> None:
    folder = Path(__file__).parent / json.load(sys.stdin)["folder"]
    # Its name becomes an image's, in which Docker refuses some of the underscores that mkdtemp draws.
    scratch = Path(tempfile.gettempdir(), f"stream-rl-trial-{secrets.token_hex(8)}")
    scratch.mkdir(mode=0o700)
    tempfile.tempdir = str(scratch)  # Harbor's own temporary files go with it
    clean_up = ["sh", "-c", CLEAN_UP, "sh", scratch.name, scratch]
    unread = subprocess.DEVNULL  # after a kill nobody reads our pipes, and a write to one would end Docker's client
    with subprocess.Popen(
        clean_up, stdin=subprocess.PIPE, stdout=unread, stderr=unread, start_new_session=True
    ) as guard:
        try:
            print(json.dumps(asyncio.run(play(folder, scratch))))
        finally:
            guard.stdin.write(b"\n")


if __name__ == "__main__":
    main()
