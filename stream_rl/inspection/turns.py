"""Token ids as the turns of a conversation. They need only the model's tokenizer.json, and no torch.

A demonstration needs the chat template too, which is loaded when the first one is asked for.
"""

import itertools
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec
import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray
from tokenizers import Tokenizer

from stream_rl.config import Config
from stream_rl.config.run_folder import RunFolder
from stream_rl.data.calls import Call, shortened
from stream_rl.data.messages import Message
from stream_rl.episodes import TOKEN, TokenStep, common_prefix, grammars_of, pack, tokens_of, with_grammar
from stream_rl.model.adapters import is_adapter
from stream_rl.model.hub import fetch_model
from stream_rl.runtime.errors import InputError, describe
from stream_rl.stream.live_events import Replied

if TYPE_CHECKING:
    from stream_rl.inspection.demonstrations import DemonstrationWriter

_FILE = "tokenizer.json"
_ROLES = {"model": "assistant", "ipython": "tool", "inst": "user", "/inst": "assistant"} | {
    role: role for role in ("system", "developer", "user", "assistant", "tool")
}
_ROLE_TOKEN = re.compile(r"[<\[][|｜]?(/?\w+)[|｜]?[>\]]")
_TOOL_RESPONSE = re.compile(r"<tool_response>\s*((?:(?!<tool_response>).)*?)\s*</tool_response>", re.DOTALL)


class Turn(msgspec.Struct, frozen=True, omit_defaults=True):
    role: str
    """As the chat template names it, or `context` if that cannot be told."""
    content: str
    sampled: bool = False
    """Whether the policy wrote it. A worked example in the prompt has the same role."""
    rewrites_history: bool = False
    """Whether the agent or its template dropped earlier tokens before it, or went back to an earlier branch."""
    correction: bool = False
    """Whether feedback gave it, in the place of the policy's reply."""
    as_role: str = ""
    """The part that the policy played in it, if the program named one."""

    @property
    def speaker(self) -> str:
        return self.as_role or self.role


class TurnReader:
    def __init__(self, tokenizer: Tokenizer, model: Path = Path(), *, disable_thinking: bool = False) -> None:
        """`model` is the tokenizer's folder, or its name on the hub."""
        self._model = model
        self._disable_thinking = disable_thinking
        self._tokenizer = tokenizer
        self._control: dict[int, str | None] = {}
        """The template's own tokens, each with the role that it opens, if it names one."""
        for id, token in tokenizer.get_added_tokens_decoder().items():
            named = _ROLE_TOKEN.fullmatch(token.content)
            role = _ROLES.get(named[1].lower()) if named else None
            if role or token.special:
                self._control[id] = role

    @classmethod
    def from_config(cls, config: Config) -> "TurnReader":
        name, saved = config.model.name, RunFolder(config).model / _FILE
        try:
            if saved.exists() and not Path(name, _FILE).exists():
                model, file = saved.parent, saved
            elif os.path.isdir(name):
                model = fetch_model(name) if is_adapter(Path(name)) else Path(name)
                file = model / _FILE
            else:
                from huggingface_hub import hf_hub_download

                model, file = Path(name), Path(hf_hub_download(name, _FILE))
            return cls(Tokenizer.from_file(str(file)), model, disable_thinking=config.rollout.disable_thinking)
        except Exception as error:  # tokenizers raises a bare Exception, and the hub's errors have no common base
            raise InputError(
                f"Cannot load the {_FILE} of '{name}' ({describe(error)[:200]}). "
                "Add model.name=FOLDER, with a folder that holds it."
            ) from None

    def turns(self, steps: Sequence[TokenStep]) -> list[Turn]:
        turns = list[Turn]()
        for index, (step, tokens) in enumerate(zip(steps, tokens_of(steps), strict=True)):
            seen, reply = tokens[: len(tokens) - step.sampled].tolist(), np.frombuffer(step.reply, TOKEN).tolist()
            # A template may close a reply with another token than it ended on.
            rewritten = index > 0 and (step.parent is not None or step.keep < steps[index - 1].length - 1)
            # A rewrite may begin in the middle of a turn, which is then shown whole.
            start = 0 if rewritten else step.keep
            new = [turn for end, turn in self._split(seen[start:]) if start + end > step.keep]
            stopped = bool(reply) and reply[-1] in self._control
            said = self._decode(reply[:-1] if stopped else reply)
            new.append(Turn("assistant", said, sampled=True, as_role=step.role_name))
            new[0] = replace(new[0], rewrites_history=rewritten)
            turns += new
        return turns

    def demonstration(self, steps: Sequence[TokenStep], kept: Sequence[int]) -> dict[str, Any]:
        """The keys that make a line of `inspect --json` a demonstration of the steps at these indexes."""
        return self._writer.row(steps if len(kept) == len(steps) else _only(steps, set(kept)))

    def calls(self, steps: Sequence[TokenStep], replies: Sequence[Replied], shown: list[Message]) -> list[Call]:
        """Each reply with its own prompt. There are none if the `shown` messages say just that."""
        weights = sum(message.get("weight", 0) for message in shown)
        is_straight = all(
            step.keep >= earlier.length - 1
            for earlier, step in itertools.pairwise(_only(steps, set(range(len(steps)))))
        )
        is_plain = not any(reply.choice or reply.step.cut_off for reply in replies)
        if not steps or (is_straight and is_plain and weights == len(steps) == len({one.reply for one in replies})):
            return []

        def call(reply: Replied, step: TokenStep, tokens: NDArray[np.uint32]) -> Call:
            alone = replace(step, keep=0, context=tokens[: len(tokens) - step.sampled].tobytes(), parent=None)
            own = self._writer.row([alone])
            messages = [{key: value for key, value in one.items() if key != "weight"} for one in own["messages"]]
            return Call(reply.reply, messages, own["tools"], choice=reply.choice, cut_off=step.cut_off)

        return list(shortened(map(call, replies, steps, tokens_of(steps))))

    def correction_tokens(
        self, prompt: list[int], said: list[int], correction: Message
    ) -> tuple[list[int], list[int], bool]:
        """As the learner writes one. The chat template is loaded only if there is a correction."""
        from stream_rl.rollout.demonstration import correction_tokens

        return correction_tokens(self._writer.chat, prompt, said, correction)

    @cached_property
    def _writer(self) -> "DemonstrationWriter":
        from stream_rl.inspection.demonstrations import DemonstrationWriter
        from stream_rl.model.loading import load_tokenizer  # it loads torch

        return DemonstrationWriter(load_tokenizer(self._model), disable_thinking=self._disable_thinking)

    def turns_of_text(self, steps: Sequence[Mapping[str, str]]) -> list[Turn]:
        """For steps that were saved as the text of their `context` and `reply`, with any `role`."""
        encoded, length = [], 0
        for step in steps:
            texts = step["context"], step["reply"]
            context, reply = (self._tokenizer.encode(text, add_special_tokens=False).ids for text in texts)
            packed = pack(context, TOKEN), pack(reply, TOKEN), bytes(4 * len(reply))
            encoded.append(TokenStep(length, *packed, 0, role=step.get("role", "")))
            length += len(context) + len(reply)
        return self.turns(encoded)

    def _split(self, tokens: list[int]) -> Iterator[tuple[int, Turn]]:
        """Turns, with where they end. Only a control token starts one, and a task cannot spell such a token."""
        cuts = [index for index, token in enumerate(tokens) if token in self._control]
        role = None
        for cut, end in zip([-1, *cuts], [*cuts, len(tokens)], strict=True):
            text = self._decode(tokens[cut + 1 : end])
            if cut >= 0:
                header, _, rest = text.partition("\n")
                role = self._control[tokens[cut]] or role
                if role is None and header in _ROLES:
                    role, text = _ROLES[header], rest
            if content := text.strip():
                response = _TOOL_RESPONSE.fullmatch(content) if role == "user" else None
                yield end, Turn("tool", response[1]) if response else Turn(role or "context", content)
                role = None

    def _decode(self, tokens: list[int]) -> str:
        return str(self._tokenizer.decode(tokens, skip_special_tokens=False))


def _only(steps: Sequence[TokenStep], kept: set[int]) -> list[TokenStep]:
    """Each of the kept steps has the same prompt as before, and goes on from the kept one before it."""
    found, before = list[TokenStep](), np.zeros(0, TOKEN)
    grammars = grammars_of(steps)
    for index, (step, tokens) in enumerate(zip(steps, tokens_of(steps), strict=True)):
        if index in kept:
            keep = common_prefix(before, prompt := tokens[: len(tokens) - step.sampled])
            step = replace(step, keep=keep, context=prompt[keep:].tobytes(), parent=None)
            found.append(with_grammar(step, grammars[index]))
            before = tokens
    return found
