"""Which of a call's options a chat template reads. Any other is refused, unless it asks for what happens anyway."""

import inspect
import re
from collections.abc import Mapping, Set
from typing import Any

from jinja2 import Environment, meta

from stream_rl.runtime.errors import InputError

_GIVEN = {"messages", "raise_exception", "strftime_now"}
_THINKING_SWITCHES = ("enable_thinking", "thinking")


class OptionError(InputError):
    def __init__(self, name: str) -> None:
        super().__init__(f"This model's chat template does not read {name}, so it would have no effect")
        self.name = name


def options_read_by(tokenizer: Any) -> frozenset[str]:
    """The template's variables, but for those that transformers sets or takes for itself."""
    templates = tokenizer.chat_template
    source = "".join(templates.values()) if isinstance(templates, dict) else templates
    environment = Environment(extensions=["jinja2.ext.loopcontrols"])
    parsed = environment.parse(re.sub(r"\{%[-+]?\s*(?:end)?generation\s*[-+]?%\}", "", source))
    taken = {
        *_GIVEN,
        *inspect.signature(tokenizer.apply_chat_template).parameters,
        *tokenizer.SPECIAL_TOKENS_ATTRIBUTES,
    }
    return frozenset(meta.find_undeclared_variables(parsed) - taken)


def for_template(asked: Mapping[str, Any], read: Set[str], *, reasons: bool) -> dict[str, Any]:
    """The options in the template's own words. `reasons` says whether the model does so when it is not asked."""
    options, switch = {}, next((name for name in _THINKING_SWITCHES if name in read), None)
    for name, value in asked.items():
        wish = value if name in _THINKING_SWITCHES else False if (name, value) == ("reasoning_effort", "none") else None
        if isinstance(wish, bool) and switch:
            options[switch] = wish
        elif name in read:
            options[name] = value
        elif wish is not reasons:
            raise OptionError(name)
    return options
