"""From a YAML file and overrides to a checked Config with absolute paths, and back."""

import difflib
import os
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec
import yaml
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from stream_rl.config.references import anchor_references
from stream_rl.config.schema import LOCAL_BROKERS, Config
from stream_rl.errors import InputError

PASSWORD_VARIABLE = "STREAM_RL_KAFKA_PASSWORD"
_ADDRESS = re.compile(r"(\[[0-9a-fA-F:]+\]|[\w.-]+):(\d{1,5})")
_PATH_KEYS = {
    "model": ["name"],
    "data": ["train", "val"],
    "kafka": ["ca_file", "cert_file", "key_file"],
    "learner": ["accelerate_config"],
}


def load_config(path: str | Path, overrides: Sequence[str] = ()) -> Config:
    """Read a config file, or the config of a run folder, and apply `key=value` overrides."""
    path = Path(path)
    if path.is_dir():
        overrides = [f"run.dir={_quoted(str(path))}", *overrides]  # the folder may have been moved
        path /= "config.yaml"
    return _build(_merge(lambda: OmegaConf.load(path), str(path), overrides), path.parent)


def as_config(config: Config | Mapping[str, Any] | None) -> Config:
    """Check a config that a program made: a Config, a nested dict, or Hydra's."""
    values = _escape_interpolations(msgspec.to_builtins(config)) if isinstance(config, Config) else config or {}

    def load() -> object:
        return values if isinstance(values, DictConfig) else OmegaConf.create(dict(values))

    return _build(_merge(load, "The config", ()), Path())


def _build(values: dict[str, Any], folder: Path) -> Config:
    _refuse_unknown_keys(values, Config)
    anchor_references(values, folder)
    try:
        config = msgspec.convert(values, Config)
    except msgspec.ValidationError as error:
        problem, _, key = str(error).partition(" - at `$.")
        raise InputError(f"Bad value for {key.rstrip('`')}: {problem}.") from None
    _check(config)
    return _resolve(config, folder)


def require_trainable(config: Config) -> None:
    if config.rollout.engine == "openai":
        raise InputError(
            "rollout.engine=openai is for `stream-rl eval`. Training needs the ids of the sampled tokens and must "
            "swap the weights, and a chat endpoint offers neither."
        )


def dump_config(config: Config) -> str:
    """YAML that loads to the same config. It holds no password."""
    values = msgspec.to_builtins(config)
    values["kafka"]["password"] = None
    return yaml.safe_dump(_escape_interpolations(values), sort_keys=False, allow_unicode=True)


def _merge(load: Callable[[], object], name: str, overrides: Sequence[str]) -> dict[str, Any]:
    for override in overrides:
        if "=" not in override:
            raise InputError(f"'{override}' is not an override. Write key=value, as in train.lr=1e-5.")
    try:
        loaded = load()
        if not isinstance(loaded, DictConfig):
            raise InputError(f"{name} must hold a mapping of config keys.")
        loaded.merge_with_dotlist(list(overrides))
        values = OmegaConf.to_container(loaded, resolve=True, throw_on_missing=True)
    except OSError as error:
        raise InputError(f"Cannot read the config {name}: {error.strerror or error}.") from None
    except MissingMandatoryValue as error:
        raise InputError(f"{name} needs a value for {error.full_key}. Add {error.full_key}=…") from None
    except (yaml.YAMLError, UnicodeError, OmegaConfBaseException) as error:
        raise InputError(f"{name} or an override is not valid: {' '.join(str(error).split())}") from None
    assert isinstance(values, dict)
    return {str(key): _without_paths(value) for key, value in values.items()}


def _without_paths(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_paths(item) for key, item in value.items()}
    return str(value) if isinstance(value, Path) else value


def all_keys(section: type[msgspec.Struct] = Config, prefix: str = "") -> list[str]:
    keys = []
    for name, kind in _fields(section).items():
        keys += all_keys(kind, f"{prefix}{name}.") if kind else [prefix + name]
    return keys


def _fields(section: type[msgspec.Struct]) -> dict[str, type[msgspec.Struct] | None]:
    """Each key of a section, with its own section type if it has one."""
    return {
        field.encode_name: type(field.default) if isinstance(field.default, msgspec.Struct) else None
        for field in msgspec.structs.fields(section)
    }


def _refuse_unknown_keys(values: Mapping[str, Any], section: type[msgspec.Struct], prefix: str = "") -> None:
    fields = _fields(section)
    for name, value in values.items():
        key = f"{prefix}{name}"
        if key in ("rollout.top_p", "rollout.top_k"):
            raise InputError(
                f"{key} cannot be used in training: cutting the distribution biases the ratio between "
                f"learner and sampler. Lower rollout.temperature instead. Evaluation takes validation.{name}."
            )
        if name not in fields:
            nearest = (
                [prefix + near for near in difflib.get_close_matches(str(name), fields, 1)]
                or [known for known in all_keys() if known.endswith(f".{name}")]
                or difflib.get_close_matches(key, all_keys(), 1, 0.0)
            )
            raise InputError(f"Unknown config key {key}. Did you mean {nearest[0]}?")
        if (inner := fields[name]) and isinstance(value, Mapping):
            _refuse_unknown_keys(value, inner, f"{key}.")


def _check(config: Config) -> None:
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,199}", config.run.name):
        raise InputError("run.name becomes part of topic names: use letters, digits, '.', '_' and '-'.")
    if config.broker not in LOCAL_BROKERS:
        for address in config.broker.split(","):
            match = _ADDRESS.fullmatch(address.strip())
            if not match or int(match[2]) > 65535:
                raise InputError(f"broker must be host:port, embedded, memory or auto, not '{address}'.")
    if config.data.holdout and (config.data.val or not config.data.train):
        raise InputError("data.holdout splits validation tasks off data.train: set that, and not data.val.")
    algorithm = config.algorithm
    if algorithm.name != "ppo" and not algorithm.advantage and config.rollout.group_size < 2:
        raise InputError(f"{algorithm.name} compares a group's episodes, so rollout.group_size must be at least 2.")
    if algorithm.name == "ppo" and algorithm.advantage:
        raise InputError("ppo takes its advantages from its critic. Use algorithm.advantage with algorithm.name=grpo.")
    if algorithm.loss not in ("ppo", "cispo", "gspo") and ":" not in algorithm.loss:
        raise InputError(f"algorithm.loss must be ppo, cispo, gspo or module:Name, not '{algorithm.loss}'.")
    _check_sampler(config)


def _check_sampler(config: Config) -> None:
    rollout = config.rollout
    if rollout.base_url and rollout.engine == "transformers":
        raise InputError("rollout.base_url names a server, so it needs rollout.engine=vllm or openai.")
    if rollout.base_url and not rollout.base_url.startswith(("http://", "https://")):
        raise InputError(f"base_url must start with http:// or https://, and is {rollout.base_url}")
    for_own_server = {"vllm_args": rollout.vllm_args, "tensor_parallel": rollout.tensor_parallel > 1}
    for key, given in (for_own_server | {"gpu_memory": rollout.gpu_memory}).items():
        if given and (rollout.base_url or rollout.engine == "transformers"):
            raise InputError(f"rollout.{key} is for a vLLM server that the worker starts, and this one starts none.")


def _resolve(config: Config, config_folder: Path) -> Config:
    """Make paths absolute, so that every process and a later resume mean the same files."""
    values = msgspec.to_builtins(config)
    run_dir = Path(config.run.dir or f"runs/{config.run.name}").expanduser().resolve()
    values["run"]["dir"] = str(run_dir)
    if config.weights.store and "://" not in config.weights.store:
        values["weights"]["store"] = str(Path(config.weights.store).expanduser().resolve())
    if config.weights.cache:
        values["weights"]["cache"] = str(Path(config.weights.cache).expanduser().resolve())
    for section, keys in _PATH_KEYS.items():
        for key in keys:
            if given := values[section][key]:
                exists = os.path.isdir if section == "model" else os.path.isfile
                found = [p for p in (Path(given).expanduser(), config_folder / given) if exists(p)]
                values[section][key] = str(found[0].resolve()) if found else given
    values["kafka"]["password"] = config.kafka.password or os.environ.get(PASSWORD_VARIABLE)
    return msgspec.convert(values, Config)


def _escape_interpolations(value: Any) -> Any:
    if isinstance(value, str):
        return re.sub(r"(\\*)\$\{", r"\1\1\\${", value)
    if isinstance(value, dict):
        return {key: _escape_interpolations(item) for key, item in value.items()}
    return [_escape_interpolations(item) for item in value] if isinstance(value, list) else value


def _quoted(text: str) -> str:
    return msgspec.json.encode(_escape_interpolations(text)).decode()
