"""Everything that a user's program may rely on, as one line each. `python -m tests.support.surface` prints it."""

import dataclasses
import importlib
import inspect
import pkgutil
import re
import typing

import msgspec
import typer

import stream_rl
from stream_rl import AgentTrainer, Config
from stream_rl.cli import app
from tests.support import ROOT

SOURCE = "\n".join(file.read_text() for file in sorted((ROOT / "stream_rl").rglob("*.py")))
# Stored runs hold pickles that name classes and functions by the module that defines them.
PICKLED = ("agents", "environments", "tools", "rewards")


def arguments(name, function):
    for position, argument in enumerate(inspect.signature(function).parameters.values()):
        place = f"position {position}" if argument.kind is argument.POSITIONAL_OR_KEYWORD else argument.kind.description
        default = "a text" if isinstance(argument.default, str) and len(argument.default) > 40 else argument.default
        need = ", required" if argument.default is argument.empty else f", default {default!r}"
        yield f"argument {name}({argument.name}): {place}{'' if 'variadic' in place else need}"


def members(name, cls):
    fields = [field.name for field in dataclasses.fields(cls)] if dataclasses.is_dataclass(cls) else ()
    fields = fields or getattr(cls, "__struct_fields__", getattr(cls, "_fields", ()))
    ours = [base for base in cls.__mro__ if base.__module__.startswith("stream_rl")]
    for member in sorted({*fields, *(key for base in ours for key in vars(base) if not key.startswith("_"))}):
        yield f"name {name}.{member}"
        if inspect.isroutine(value := getattr(cls, member, None)):
            yield from arguments(f"{name}.{member}", value)


def names():
    packages = [f"stream_rl.{found.name}" for found in pkgutil.iter_modules(stream_rl.__path__) if found.ispkg]
    public = {"Summary": typing.get_type_hints(AgentTrainer.train)["return"]}
    for package in map(importlib.import_module, ["stream_rl", *packages]):
        for name in getattr(package, "__all__", ()):
            yield f"name {package.__name__}.{name}"
            public[name] = getattr(package, name)
    for name, value in public.items():
        if callable(value) and not (inspect.isclass(value) and issubclass(value, Exception)):
            yield from arguments(name, value) if value is not Config else ()
        if inspect.isclass(value):
            yield from members(name, value)
        if getattr(value, "__module__", "").partition(".")[2].startswith(PICKLED):
            yield f"module {value.__module__}: {name}"


def commands():
    root = typer.main.get_command(app)
    for name, command in {"": root, **root.commands}.items():
        yield f"command stream-rl {name}".strip()
        positional = [parameter for parameter in command.params if parameter.param_type_name == "argument"]
        yield from (f"operand stream-rl {name}: {n} is {p.metavar.strip('[].')}" for n, p in enumerate(positional))
        for option in (parameter for parameter in command.params if parameter not in positional):
            yield from (
                f"flag stream-rl {name} {flag}".replace("  ", " ") for flag in option.opts + option.secondary_opts
            )


def keys(section=Config, prefix=""):
    for field in msgspec.structs.fields(section):
        key, default = prefix + field.encode_name, field.default
        if isinstance(default, msgspec.Struct):
            yield from keys(type(default), f"{key}.")
            continue
        yield f"key {key}: default {field.default_factory() if default is msgspec.NODEFAULT else default!r}"
        for kind in (field.type, *typing.get_args(field.type)):
            if typing.get_origin(kind) is typing.Literal:
                yield from (f"choice {key}: {choice}" for choice in typing.get_args(kind))


def spelled_in_the_source():
    """Names that the source holds as text. tests/deployment checks that the services really serve the metrics."""
    metrics = set(re.findall(r'"(stream_rl_[a-z_]+)"', SOURCE)) - {"stream_rl_tree"}
    yield from (f"metric {name}" for name in metrics)
    yield from (f"route GET {path}" for path in re.findall(r'web\.get\("(.*?)"', SOURCE))
    variables = set(re.findall(r'"((?:STREAM_RL|RETRIEVAL)_[A-Z_]+)"', SOURCE))
    yield from (f"variable {name}" for name in variables)


def surface():
    return {*names(), *commands(), *keys(), *spelled_in_the_source()}


if __name__ == "__main__":
    print("\n".join(sorted(surface())))
