"""Write what is derived from the config's declarations: the tables of keys in the docs, and the defaults for Hydra.

`make generated` runs it, and a test fails when the files are out of step.
"""

import ast
import inspect
import itertools
import re
from collections.abc import Iterator
from pathlib import Path

import msgspec
import yaml
from omegaconf import OmegaConf

from stream_rl.config import Config
from stream_rl.config.hints import KEYS, RLLM_KEYS, choices_of
from stream_rl.config.loading import dump_config
from stream_rl.config.section import Section

ROOT = Path(__file__).parent.parent
HYDRA_HEADING = """\
# Written by `make generated`. Hydra overrides only the keys that a file lists.
# So rLLM's keys are listed too: setting one gives the hint that stands here as its value.
"""


def docstrings(section: type[Section]) -> dict[str, str]:
    """The text under each field. Python keeps none of them, so they are read from the source."""
    (definition,) = ast.parse(inspect.getsource(section)).body
    return {
        field.target.id: " ".join(below.value.value.split())
        for field, below in itertools.pairwise(definition.body)
        if isinstance(field, ast.AnnAssign) and isinstance(below, ast.Expr)
    }


def rows(section: type[Section], prefix: str = "", only: str = "") -> Iterator[str]:
    meanings = docstrings(section)
    for field in msgspec.structs.fields(section):
        key, default = prefix + field.encode_name, field.default
        if only not in ("", key):
            continue
        if key in KEYS:
            unset = default in (None, "", msgspec.NODEFAULT)
            shown = "" if unset else f"`{str(default).lower() if isinstance(default, bool) else default}`"
            choices = ", ".join(choice if " " in choice else f"`{choice}`" for choice in choices_of(key))
            yield f"| `{key}` | {shown} | {meanings[field.name]}{f' The choices are {choices}.' * bool(choices)} |"
        else:
            yield from rows(type(default), f"{key}.")


def key_tables() -> Iterator[str]:
    header = ["| Key | Default | Meaning |", "|---|---|---|"]
    for field in msgspec.structs.fields(Config):
        if field.name in KEYS:
            yield "\n".join([f"### {field.name}", "", *header, *rows(Config, only=field.name)])
        else:
            section, title = type(field.default), f"### {field.name}"
            yield "\n".join([title, "", inspect.getdoc(section), "", *header, *rows(section, f"{field.name}.")])


def hydra_defaults() -> str:
    config = OmegaConf.create(dump_config(Config()))
    for key, hint in RLLM_KEYS.items():
        OmegaConf.update(config, key, hint)
    return HYDRA_HEADING + yaml.safe_dump(OmegaConf.to_container(config), sort_keys=False, width=200)


def with_generated(page: Path, text: str) -> str:
    marked = r"(?s)(<!-- `make generated` writes from here -->\n).*(<!-- to here -->)"
    return re.sub(marked, lambda match: f"{match[1]}\n{text}\n\n{match[2]}", page.read_text())


def render() -> dict[Path, str]:
    keys = ROOT / "docs" / "configuration.md"
    return {
        keys: with_generated(keys, "\n\n".join(key_tables())),
        ROOT / "stream_rl" / "trainer" / "config" / "ppo_trainer.yaml": hydra_defaults(),
    }


if __name__ == "__main__":
    for file, text in render().items():
        file.write_text(text)
