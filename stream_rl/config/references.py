"""References to users' code in a config: `module:Name` or `path/to/file.py:Name`."""

import ast
import contextlib
import functools
import hashlib
import importlib
import importlib.util
import inspect
import os
import re
import shlex
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from stream_rl.runtime.errors import InputError, StreamRLError, describe

_FILE_REFERENCE = re.compile(r"([^\n]+\.py):([\w.]+)")


def resolve(reference: str) -> Any:
    source, _, name = reference.rpartition(":")
    if not source or not name:
        raise InputError(f"'{reference}' must be written module:Name or path/to/file.py:Name.")
    try:
        found: Any = _import(source)
        for part in name.split("."):
            found = getattr(found, part)
    except Exception as error:
        raise InputError(f"Cannot load {reference}: {describe(error)}") from error
    return found


@functools.cache
def digest_of(reference: str) -> str:
    """Of a reference's name and module, and of the modules that this imports from its own folder or below.

    Comments and layout do not count. A process imports a module once, so the first answer stands.
    """
    resolve(reference)
    source, _, name = reference.rpartition(":")
    modules, texts = [first := _import(source)], [name]
    folder = Path(first.__file__ or "").parent
    for module in modules:
        file = Path(getattr(module, "__file__", None) or "")
        is_installed = module.__name__.startswith("stream_rl") or "site-packages" in file.parts
        if file.suffix == ".py" and (module is first or (file.is_relative_to(folder) and not is_installed)):
            texts.append(ast.unparse(tree := ast.parse(file.read_bytes())))
            imported = map(sys.modules.get, _imports_in(tree, module))
            modules += [one for one in dict.fromkeys(imported) if one and one not in modules]
    return hashlib.sha256("\0".join(texts).encode()).hexdigest()[:12]


def resolve_args(args: Mapping[str, Any]) -> dict[str, Any]:
    """Constructor arguments, with the references under `reward_fn` and `tool_map` loaded."""
    resolved = dict(args)
    if "reward_fn" in args:
        resolved["reward_fn"] = resolve_reward(args["reward_fn"])
    if isinstance(args.get("tool_map"), Mapping):
        resolved["tool_map"] = {
            name: resolve(tool) if isinstance(tool, str) else tool for name, tool in args["tool_map"].items()
        }
    return resolved


def resolve_reward(written: Any, key: str = "reward_fn") -> Any:
    """One that is written `{class: reference, args: {...}}` is built by calling that class or factory."""
    if isinstance(written, str):
        return resolve(written)
    return _build_reward(written, key) if isinstance(written, Mapping) else written


def anchor_references(values: dict[str, Any], config_folder: Path) -> None:
    """Make file references absolute, in place. The working folder is tried first, then the config's."""
    _anchor_code(values, config_folder)
    match values:
        case {"env": {"args": {"mcp": servers} as env_args}}:
            env_args["mcp"] = _anchor_servers(servers, config_folder)


def anchor_command(command: list[str], config_folder: Path) -> list[str]:
    """The command with its files named by absolute paths. The working folder is tried first, then the config's.

    A word counts as a file only if it has a suffix or a slash, so `python` never means a file that happens to have that
    name. Links are not followed, because a virtual environment's `python` works only under its own path.
    """
    return [
        _anchored(word, config_folder, os.path.isfile) if "/" in word or Path(word).suffix else word for word in command
    ]


def _anchored(path: str, config_folder: Path, exists: Callable[[Path], bool]) -> str:
    places = (Path(os.path.expanduser(path)), config_folder / path)
    return next((str(place.absolute()) for place in places if exists(place)), path)


def _anchor_servers(servers: Any, config_folder: Path) -> Any:
    """This follows the forms that tools/mcp_servers.py reads, and leaves a malformed value for it to refuse."""
    match servers:
        case {"mcpServers": inner}:
            return servers | {"mcpServers": _anchor_servers(inner, config_folder)}
        case list():
            return [_anchor_server(server, config_folder) for server in servers]
        case dict() if not servers.keys() & {"command", "url"}:
            return {name: _anchor_server(server, config_folder) for name, server in servers.items()}
    return _anchor_server(servers, config_folder)


def _anchor_server(server: Any, config_folder: Path) -> Any:
    match server:
        case {"cwd": str(folder)}:  # the command's paths then start from that folder
            return server | {"cwd": _anchored(folder, config_folder, os.path.isdir)}
        case {"command": str(program), "args": list(args)}:
            program, *args = _anchor_server([program, *args], config_folder)
            return server | {"command": program, "args": args}
        case dict():
            return server | {k: _anchor_server(server[k], config_folder) for k in ("command", "args") if k in server}
        case list():
            return [anchor_command([word], config_folder)[0] if isinstance(word, str) else word for word in server]
        case str():
            with contextlib.suppress(ValueError):  # an unclosed quote
                words = shlex.split(server)
                if (anchored := anchor_command(words, config_folder)) != words:
                    return shlex.join(anchored)
    return server


def _build_reward(written: Mapping[str, Any], key: str) -> Any:
    form = 'Write it as {class: "stream_rl:Judge", args: {rubric: ..., model: ...}}.'
    if unknown := [name for name in written if name not in ("class", "args")]:
        raise InputError(f"{key} has no key '{unknown[0]}'. {form}")
    reference, args = written.get("class"), written.get("args") or {}
    factory = resolve(reference) if isinstance(reference, str) else reference
    if not callable(factory):
        raise InputError(f"{key}.class must name a class or a function that makes the reward. {form}")
    if not isinstance(args, Mapping):
        raise InputError(f"{key}.args must map the names of arguments to their values. {form}")
    name = getattr(factory, "__name__", reference)
    try:
        signature = inspect.signature(factory)
        try:
            signature.bind_partial(**args)  # a misspelt key is named before the one that it leaves missing
            signature.bind(**args)
        except TypeError as error:
            takes = ", ".join(signature.parameters) or "nothing"
            raise InputError(f"{key}.args do not fit {name}: {error}. It takes: {takes}.") from None
        reward_fn = factory(**args)
    except StreamRLError:
        raise
    except Exception as error:
        raise InputError(f"Cannot build {key} with {name}: {describe(error)}") from error
    if not callable(reward_fn):
        raise InputError(f"{key}.class must make a reward function, and {name} gave {type(reward_fn).__name__}.")
    return reward_fn


def _anchor_code(values: dict[str, Any], config_folder: Path) -> None:
    for key, value in values.items():
        if isinstance(value, dict):
            _anchor_code(value, config_folder)
        elif isinstance(value, str) and (match := _FILE_REFERENCE.fullmatch(value)):
            for file in (Path(match[1]).expanduser(), config_folder / match[1]):
                if os.path.isfile(file):
                    values[key] = f"{file.resolve()}:{match[2]}"
                    break


def _imports_in(tree: ast.Module, module: ModuleType) -> Iterator[str]:
    """Only those at the top level, since the others may or may not have run by now."""
    for node in tree.body:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield (package := importlib.util.resolve_name("." * node.level + (node.module or ""), module.__package__))
            yield from (f"{package}.{alias.name}" for alias in node.names)


def _import(source: str) -> ModuleType:
    return _import_file(Path(source)) if source.endswith(".py") else _import_module(source)


def _import_module(name: str) -> ModuleType:
    if os.getcwd() not in sys.path:  # `python -m` would see the working folder; a console script does not
        sys.path.append(os.getcwd())
    return importlib.import_module(name)


def _import_file(path: Path) -> ModuleType:
    path = path.resolve(strict=True)
    name = f"{path.stem}_{hashlib.sha256(bytes(path)).hexdigest()[:8]}"
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec is not None and spec.loader is not None
        if str(path.parent) not in sys.path:  # so that the file can import its neighbours
            sys.path.append(str(path.parent))
        sys.modules[name] = module = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(module)
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]
