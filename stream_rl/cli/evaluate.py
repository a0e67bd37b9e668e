"""What `stream-rl eval` does."""

import contextlib
import logging
import shutil
import time
from pathlib import Path

import msgspec

from stream_rl.agents import Trajectory
from stream_rl.chat_api.runners import runner_for
from stream_rl.config import Config
from stream_rl.config.run_folder import RunFolder
from stream_rl.config.schema import LoraConfig
from stream_rl.config.sources import source_named_by
from stream_rl.data.sources import load_run_data
from stream_rl.engine.evaluation import LocalSession, Session, endpoint_session, play_all
from stream_rl.engine.results import pass_at_k, role_rewards, save_trajectories
from stream_rl.episodes import Sampling
from stream_rl.runtime.errors import InputError, StreamRLError
from stream_rl.weights.cache import own_folder

Figures = dict[str, float]

logger = logging.getLogger(__name__)


async def evaluate(
    config: Config, checkpoint: Path | None, output: Path | None
) -> tuple[Figures, dict[str, Figures], Figures, Path]:
    """The figures, those of each source, each role's reward, and where the trajectories were saved."""
    tasks = [msgspec.json.decode(task) for task in load_run_data(config, train=False).val]
    if not tasks:
        raise InputError("There is nothing to evaluate on. Set data.val or data.holdout.")
    output = output or Path(config.run.dir, "eval", time.strftime("%Y%m%d-%H%M%S.jsonl"))
    output.parent.mkdir(parents=True, exist_ok=True)  # fail now, not after the episodes
    if output.is_dir():
        raise InputError(f"--output must name a file, and {output} is a folder.")
    repeated = [task for task in tasks for _ in range(config.validation.samples)]

    def save_the_finished(trajectories: list[Trajectory]) -> None:
        save_trajectories(trajectories, output)
        logger.warning("The %d episodes that had ended are in %s.", len(trajectories), output)

    async with contextlib.AsyncExitStack() as stack:
        runner, session = runner_for(config), _session(config, checkpoint, stack)
        try:
            runner.require_reward()
        except InputError as error:  # the trajectories alone may be what is wanted
            logger.warning("%s", error)
        if isinstance(session, LocalSession):
            stack.push_async_callback(session.aclose)
        trajectories = await play_all(runner, session, repeated, config.rollout.concurrency, save_the_finished)
    save_trajectories(trajectories, output)
    if all(trajectory.error for trajectory in trajectories):
        raise StreamRLError(f"Every episode failed, so there is no score. They are in {output}.")
    own = {name: [one for one in trajectories if source_named_by(one.task) == name] for name in config.sources}
    sources = {name: pass_at_k(own[name]) for name in own if own[name]}
    return pass_at_k(trajectories), sources, role_rewards(trajectories), output


def _session(config: Config, checkpoint: Path | None, stack: contextlib.AsyncExitStack) -> Session:
    sampling = Sampling.for_validation(config)
    if config.rollout.engine == "openai":
        if checkpoint or not config.model.name:
            raise InputError("An endpoint needs model.name, the name it serves, and takes no --checkpoint.")
        parameters = {"model": config.model.name, "temperature": sampling.temperature, "top_p": sampling.top_p}
        return endpoint_session(
            config.rollout, None, parameters | ({"top_k": sampling.top_k} if sampling.top_k else {})
        )
    if checkpoint is None:
        return LocalSession(config, sampling)
    if (checkpoint / "config.json").exists():
        model = msgspec.structs.replace(config.model, name=str(checkpoint), lora=LoraConfig())
        config = msgspec.structs.replace(config, model=model)
        if not config.rollout.base_url:
            return LocalSession(config, sampling)
    if not (files := list(checkpoint.glob("adapter_*" if config.model.lora.rank else "model*.safetensors*"))):
        raise InputError(
            f"{checkpoint} is not a checkpoint of this config. Give a run's model/, or a folder in its checkpoints/."
        )
    # vLLM would load the optimiser's file too, and a running learner may delete the folder.
    weights = stack.enter_context(own_folder(RunFolder(config).weight_cache)) / "weights"
    weights.mkdir()
    for file in files:
        shutil.copy(file, weights)
    return LocalSession(config, sampling, weights=weights)
