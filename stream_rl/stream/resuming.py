"""Refuses a log and a run folder that do not belong together, and a config that ends in the run's past."""

from stream_rl.config import Config
from stream_rl.config.run_folder import RunFolder, checkpoint_versions
from stream_rl.runtime.errors import InputError
from stream_rl.stream.ledger import Ledger

NO_UPSTREAM = (
    "This run's gateways serve the upstream, and the config has no serve.upstream. Put it back. It can be left out "
    "once a version has taken over, which `stream-rl promote RUN --version N` brings about by hand."
)


def check_resume(ledger: Ledger, config: Config) -> None:
    identity = (folder := RunFolder(config)).identity()
    if ledger.opened is not None and (identity is None or identity.id != ledger.opened.run_id):
        raise InputError(
            f"The topic {ledger.topic} belongs to another run than the one in {folder.path}. "
            "Choose another run.name, or give that run's folder as run.dir."
        )
    if ledger.opened is None and identity is not None and not identity.in_memory and folder.read_metrics():
        raise InputError(
            f"The run in {folder.path} has made progress, but this broker's {ledger.topic} is empty. "
            "Give the broker that the run began on, or a new run.dir to start afresh."
        )
    if ledger.serves_upstream and not config.serve.has_upstream:
        raise InputError(NO_UPSTREAM)
    version = ledger.last_update if ledger.latest else max(checkpoint_versions(folder.checkpoints), default=0)
    if config.train.last_version < version:
        raise InputError(
            f"The run in {folder.path} is at version {version}, so train.updates cannot be {config.train.updates}. "
            "`stream-rl export --version` writes an earlier checkpoint, and a new run.dir starts afresh."
        )
