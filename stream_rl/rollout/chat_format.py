"""A model's chat template, made to take any agent's messages."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from jinja2 import TemplateError

from stream_rl.errors import InputError

Message = Mapping[str, Any]

# A Unicode noncharacter, put inside any control token that a user or a tool spells out. `encode` cuts the
# text there, so the token stays text and cannot end a turn or pose as another role.
_BREAK = "\ufdd0"


def with_roles(messages: Sequence[Message], *, system: bool, tool: bool) -> list[dict[str, Any]]:
    """The messages for a template or server that may lack these two roles: they become user turns."""
    adapted: list[dict[str, Any]] = []
    joinable = False
    for message in messages:
        role, content = message["role"], message.get("content") or ""
        converted = (role == "tool" and not tool) or (role == "system" and not system)
        if converted and role == "tool":
            content = f"<tool_response>\n{content}\n</tool_response>"
        if joinable and (converted or role == "user"):  # some templates insist that roles alternate
            adapted[-1]["content"] += f"\n{content}"
        else:
            adapted.append({"role": "user", "content": content} if converted else {**message, "content": content})
        joinable = converted
    return adapted


def opens_reasoning(prompt: str) -> bool:
    """Whether the template has begun the model's reasoning for it, so that the reply has no opening tag of its own."""
    return prompt.rstrip().endswith("<think>")


def marked_if_unfinished(reply: str) -> str:
    """Mark a cut-off reply to such a prompt as reasoning if it is nothing else, so that agents and graders can tell."""
    return reply if "</think>" in reply else f"<think>\n{reply}"


class ChatFormat:
    def __init__(self, tokenizer: Any, *, disable_thinking: bool = False) -> None:
        if not getattr(tokenizer, "chat_template", None):
            raise InputError(f"The tokenizer of {tokenizer.name_or_path} has no chat template. Use a chat model.")
        self._tokenizer = tokenizer
        self._options = {"enable_thinking": False} if disable_thinking else {}
        self._has_system_role = self._shows("system")
        self._has_tool_role = bool(re.search(r"""["']tool["']""", str(tokenizer.chat_template))) and self._shows("tool")
        sample = self._apply([{"role": role, "content": "x"} for role in ("user", "assistant", "user")])
        control = [
            token.content
            for token in tokenizer.added_tokens_decoder.values()
            if len(token.content.strip()) > 1 and (token.special or token.content in sample)
        ]
        self._control = re.compile("|".join(map(re.escape, control)) or "(?!)")

    def render(self, messages: Sequence[Message]) -> str:
        """The text that the model continues."""
        escaped = [
            {**m, "content": self._control.sub(lambda match: match[0][0] + _BREAK + match[0][1:], m["content"])}
            if m["role"] in ("user", "tool") and m.get("content")
            else m
            for m in messages
        ]
        return self._apply(with_roles(escaped, system=self._has_system_role, tool=self._has_tool_role))

    def encode(self, text: str) -> list[int]:
        parts = text.encode(errors="replace").decode().split(_BREAK)
        return [token for part in parts for token in self._tokenizer.encode(part, add_special_tokens=False)]

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self._tokenizer.decode(list(tokens), skip_special_tokens=False, clean_up_tokenization_spaces=False))

    def _apply(self, messages: Sequence[Message]) -> str:
        return str(
            self._tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True, **self._options)
        )

    def _shows(self, role: str) -> bool:
        """Whether the template takes a message of this role where an agent would put it."""
        user, reply = {"role": "user", "content": "x"}, {"role": "assistant", "content": "x"}
        probe = {"role": role, "content": "probe-text"}
        try:
            return "probe-text" in self._apply([probe, user] if role == "system" else [user, reply, probe])
        except TemplateError:
            return False
