"""From a checkpoint to a model that `from_pretrained` and vLLM load."""

from pathlib import Path

from safetensors import SafetensorError

from stream_rl.config import Config
from stream_rl.config.run_folder import RunFolder, checkpoint_versions
from stream_rl.model.hub import fetch_model
from stream_rl.model.loading import WEIGHTS_FILE, copy_weights, load_model, load_tokenizer
from stream_rl.model.merging import merged
from stream_rl.runtime.errors import InputError, StreamRLError, describe
from stream_rl.runtime.storage import atomic_folder, require_unused
from stream_rl.update.checkpoints import Checkpoints


def write_model(config: Config, checkpoint: Path | None, output: Path) -> None:
    """In float32, with adapters merged in. It takes the place of `output`. Version 0 has no checkpoint."""
    base = fetch_model(config.model.name)
    model = load_model(base, "float32")
    if checkpoint and config.model.lora.rank:
        model = merged(model, checkpoint)
    elif checkpoint:
        copy_weights(checkpoint / WEIGHTS_FILE, dict(model.named_parameters()))
    try:
        with atomic_folder(output) as draft:
            model.save_pretrained(draft)
            load_tokenizer(base).save_pretrained(draft)
    except (OSError, SafetensorError) as error:
        raise StreamRLError(f"Cannot write the model to {output} ({describe(error)}).") from error


def export(config: Config, name: str | None, output: Path | None) -> tuple[int, Path]:
    """Write a checkpoint as a model: the newest, or that of a number, `best` or `promoted`. Say which, and where."""
    folder = RunFolder(config)
    folder.require_run()
    folder.check()
    if not (versions := checkpoint_versions(folder.checkpoints)):
        raise InputError(f"{folder.path} has no checkpoint yet. One is saved every train.checkpoint_every updates.")
    version = versions[-1] if name is None else folder.version_named(name)
    if output:
        require_unused(output)
    output = (output or folder.path / "export" / f"{version:06d}").resolve()
    write_model(config, Checkpoints(folder.checkpoints, folder.run_id).verified(version) if version else None, output)
    return version, output
