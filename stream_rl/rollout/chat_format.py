"""A model's chat template, made to take any agent's messages."""

import itertools
import logging
import re
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from functools import cached_property, partial
from typing import Any

from jinja2 import TemplateError
from tokenizers.decoders import DecodeStream

from stream_rl.model.grammars import Grammars
from stream_rl.rollout.template_options import for_template, options_read_by
from stream_rl.runtime.errors import InputError
from stream_rl.tools.formats.base import Schemas
from stream_rl.tools.formats.conversations import as_user_text, new_mark, render_whole
from stream_rl.tools.formats.reasoning import ReasoningTags
from stream_rl.tools.formats.replies import ReplyFormat
from stream_rl.tools.formats.templates import Render, TemplateTraits, traits_of

logger = logging.getLogger(__name__)

Message = Mapping[str, Any]

# A Unicode noncharacter, put inside any control token that a user or a tool spells out. `encode` cuts the
# text there, so the token stays text and cannot end a turn or pose as another role.
_BREAK = "\ufdd0"
_BREAK_MARK = new_mark()  # holds the break's place in the template, whose `tojson` might escape the character itself


def with_roles(messages: Sequence[Message], *, system: bool, tool: bool) -> list[dict[str, Any]]:
    """The messages for a template or server that may lack these two roles: they become user turns."""
    adapted: list[dict[str, Any]] = []
    joinable = False
    for message in messages:
        role, content = message["role"], message.get("content") or ""
        converted = (role == "tool" and not tool) or (role == "system" and not system)
        if converted:
            content = as_user_text(message)
        if joinable and (converted or role == "user"):  # some templates insist that roles alternate
            adapted[-1]["content"] += f"\n{content}"
        else:
            adapted.append({"role": "user", "content": content} if converted else {**message, "content": content})
        joinable = converted
    return adapted


def without_breaks(rendered: str) -> str:
    return rendered.replace(_BREAK, "")


def _any_of(texts: Sequence[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, texts)) or "(?!)")


def _escaped(value: Any, control: re.Pattern[str]) -> Any:
    """A JSON value with a break in every control token that its strings spell out."""
    if isinstance(value, str):
        return control.sub(lambda match: match[0][0] + _BREAK_MARK + match[0][1:], value)
    if isinstance(value, list | tuple):
        return [_escaped(item, control) for item in value]
    if isinstance(value, Mapping):
        return {_escaped(key, control): _escaped(item, control) for key, item in value.items()}
    return value


class ChatFormat:
    """Turns conversations into a model's prompts, and the model's tokens back into text."""

    def __init__(self, tokenizer: Any, *, disable_thinking: bool = False, date: str | None = None) -> None:
        """`date` is the text for a template to print in the place of today's."""
        if not getattr(tokenizer, "chat_template", None):
            raise InputError(f"The tokenizer of {tokenizer.name_or_path} has no chat template. Use a chat model.")
        self._tokenizer = tokenizer
        self.end_token: int | None = tokenizer.eos_token_id
        self.grammars = Grammars(lambda: tokenizer)
        # Some templates print today's date. If it changed at midnight, no conversation would continue its own tokens.
        self._options: dict[str, Any] = {"strftime_now": (lambda _: date) if date else datetime.now().strftime}
        if disable_thinking:
            self._options["enable_thinking"] = False
        self._warned: set[str] = set()
        self._has_system_role = self._shows("system")
        self._has_tool_role = bool(re.search(r"""["']tool["']""", str(tokenizer.chat_template))) and self._shows("tool")
        sample = self._apply([{"role": role, "content": "x"} for role in ("user", "assistant", "user")])
        self._added_ids = frozenset(tokenizer.added_tokens_decoder)
        added = [token for token in tokenizer.added_tokens_decoder.values() if len(token.content.strip()) > 1]
        # Not every token that a template writes is marked as special. A prompt may name those that are plain tags,
        # such as <think>, to mean the token. A tool's output may not, or it could close its own <tool_response>.
        written = [token.content for token in added if token.content in str(tokenizer.chat_template)]
        control = [token.content for token in added if token.special or token.content in sample]
        self._control = _any_of(control + [token for token in written if "|" in token or "｜" in token])
        self._control_in_results = _any_of(control + written)

    @property
    def replies(self) -> ReplyFormat:
        """How this model writes its reasoning and its tool calls."""
        return self._traits.replies

    @property
    def reasoning_tags(self) -> ReasoningTags:
        return self._traits.reasoning_tags

    @property
    def takes_parallel_calls(self) -> bool:
        native = self._traits.native_tools
        return native is None or native.takes_parallel_calls

    @property
    def identity(self) -> str:
        """What decides the text that a conversation is rendered to, but for the date."""
        return f"{self._tokenizer.chat_template}{'enable_thinking' in self._options}"

    @cached_property
    def longest_token(self) -> int:
        """The most characters in one token, or a little more. A text has at least its length over this in tokens."""
        return max(map(len, self._tokenizer.get_vocab()))

    @cached_property
    def special_tokens(self) -> dict[str, int]:
        """Those that no text in a grammar matches, by llguidance's rule."""
        added = self._tokenizer.added_tokens_decoder.items()
        return {one.content: id for id, one in added if one.special or one.content[0] + one.content[-1] == "<>"}

    @cached_property
    def may_reason(self) -> bool:
        return self._reasons_in_a_channel or any(tag in self.identity for tag in self.reasoning_tags)

    def options_for(self, asked: Mapping[str, Any]) -> dict[str, Any]:
        """A call's options as `render` takes them. Raise OptionError for one that would be ignored."""
        return for_template(asked, self._options_read, reasons=self._always_reasons) if asked else {}

    def shows_name_of(self, role: str) -> bool:
        return ("system" if role == "developer" else role) in self._roles_with_names

    def render(
        self,
        messages: Sequence[Message],
        tools: Schemas = (),
        *,
        open_a_reply: bool = True,
        options: Mapping[str, Any] | None = None,
    ) -> str:
        """The text that the model continues. Raise InputError if the template refuses the conversation."""
        apply = partial(self._apply, open_a_reply=open_a_reply, options=_escaped(options, self._control))
        escaped = [self._escaped_message(message) for message in messages]
        if tools or any("tool_calls" in message or "reasoning_content" in message for message in messages):
            text = self._render_whole(apply, escaped, _escaped(tools, self._control))
        else:
            text = self._render_plain(apply, escaped)
        return text.replace(_BREAK_MARK, _BREAK)

    def reasoning_opened_by(self, prompt: str) -> str:
        """The prompt's ending, if that begins the reply's reasoning or closes an empty one."""
        start, end = map(re.escape, self.reasoning_tags)
        opening = re.search(rf"(?:{start}\s*(?:{end})?|{end})\s*\Z", prompt[-100:])
        return opening[0] if opening else ""

    def as_plain_text(self, text: str) -> str:
        """For what a user wrote in an assistant's place. `render` takes an assistant's own control tokens as meant."""
        return str(_escaped(text, self._control)).replace(_BREAK_MARK, _BREAK)

    def control_tokens_in(self, text: str) -> list[str]:
        return self._control.findall(text)

    def encode(self, text: str) -> list[int]:
        parts = text.encode(errors="replace").decode().split(_BREAK)
        return [token for part in parts for token in self._tokenizer.encode(part, add_special_tokens=False)]

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self._tokenizer.decode(list(tokens), skip_special_tokens=False, clean_up_tokenization_spaces=False))

    def decode_as_rendered(self, tokens: Sequence[int]) -> str:
        """As `render` gave it, so a control token that was only spelled out has its break again."""
        runs = itertools.groupby(tokens, self._added_ids.__contains__)
        texts = ((self.decode(list(run)), is_added) for is_added, run in runs)
        escaped = "".join(text if is_added else _escaped(text, self._control_in_results) for text, is_added in texts)
        # Some tokenizers drop the space that begins a text, so pieces are decoded apart only where they have to be.
        return escaped.replace(_BREAK_MARK, _BREAK) if _BREAK_MARK in escaped else self.decode(tokens)

    def text_stream(self) -> Callable[[int], str]:
        """A function that takes a reply's tokens one by one and returns the text that each adds.

        Special tokens are kept. A token that leaves a character incomplete adds nothing yet.
        """
        stream, backend = DecodeStream(skip_special_tokens=False), self._tokenizer.backend_tokenizer
        return lambda token: stream.step(backend, token) or ""

    @cached_property
    def _traits(self) -> TemplateTraits:
        return traits_of(self._apply, str(self._tokenizer.chat_template))

    @cached_property
    def _options_read(self) -> frozenset[str]:
        return options_read_by(self._tokenizer)

    @property
    def _reasons_in_a_channel(self) -> bool:
        return self.replies.syntax.reasoning != self.reasoning_tags

    @cached_property
    def _always_reasons(self) -> bool:
        prompt = self._apply([{"role": "user", "content": "x"}])
        return self._reasons_in_a_channel or self.reasoning_tags.are_opened_by(prompt)

    @cached_property
    def _roles_with_names(self) -> set[str]:
        roles = ("system", "user", "assistant", "user")[not self._has_system_role :]
        text = self._apply([{"role": role, "content": "x", "name": f"probe-{role}"} for role in roles])
        return {role for role in roles if f"probe-{role}" in text}

    def _render_plain(self, apply: Render, messages: Sequence[Message]) -> str:
        """Messages of text alone reach the template as they are, unless it would lose or refuse one of them."""
        adapted = with_roles(messages, system=self._has_system_role, tool=self._has_tool_role)
        if any(message["role"] == "system" for message in adapted[1:]) and not self._traits.keeps_later_system:
            return self._render_whole(apply, messages, ())
        try:
            return apply(adapted, ())
        except InputError:
            return self._render_whole(apply, messages, ())

    def _render_whole(self, apply: Render, messages: Sequence[Message], tools: Schemas) -> str:
        if tools and self._traits.has_unknown_format:
            self._warn_once(
                "The chat template writes tool calls in a format that stream-rl cannot read, so the model is prompted "
                "to use Qwen's. Serve the trained model with the same prompt."
            )
        return render_whole(apply, self._traits, messages, tools, has_tool_role=self._has_tool_role)

    def _warn_once(self, warning: str) -> None:
        if warning not in self._warned:
            self._warned.add(warning)
            logger.warning(warning)

    def _escaped_message(self, message: Message) -> Message:
        if message["role"] == "developer":  # most templates pass over this name for the system's role
            return {**message, "role": "system"}
        if message["role"] in ("user", "tool"):
            control = self._control_in_results if message["role"] == "tool" else self._control
            return {key: value if key == "role" else _escaped(value, control) for key, value in message.items()}
        if "tool_calls" in message:
            return {**message, "tool_calls": _escaped(message["tool_calls"], self._control)}
        return message

    def _apply(
        self,
        messages: Sequence[Message],
        tools: Schemas = (),
        *,
        open_a_reply: bool = True,
        options: Mapping[str, Any] | None = None,
    ) -> str:
        given = {**self._options, **(options or {})}
        try:
            text = self._tokenizer.apply_chat_template(
                messages, tools=list(tools) or None, tokenize=False, add_generation_prompt=open_a_reply, **given
            )
        except (TemplateError, TypeError, ValueError) as error:  # the last two, when a value is not what it expects
            raise InputError(f"The model's chat template refuses this conversation: {error}") from error
        return str(text)

    def _shows(self, role: str) -> bool:
        """Whether the template takes a message of this role where an agent would put it."""
        user, reply = {"role": "user", "content": "x"}, {"role": "assistant", "content": "x"}
        probe = {"role": role, "content": "probe-text"}
        try:
            return "probe-text" in self._apply([probe, user] if role == "system" else [user, reply, probe])
        except InputError:
            return False
