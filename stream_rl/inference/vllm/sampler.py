"""Token ids in, token ids and log-probabilities out, from a server whose weights change under its requests.

A swap pauses the server, reloads its weights and resumes it, and keeps the requests in flight. An adapter is loaded
under a new name instead, and those requests finish on the old one. Replies are held back until the probe has passed,
and those that ran under weights that failed it are sampled again. A refused reload leaves vLLM with no weights, so it
gets those of `model.name` back, and no reply from them is used.
"""

import asyncio
import contextlib
import shutil
import uuid
from collections import abc, deque
from pathlib import Path
from typing import Any

from stream_rl.config import Config
from stream_rl.inference.base import Alternatives, LoadRefusedError, Reply, Request, SamplerError
from stream_rl.inference.vllm.client import RefusedError, VllmClient
from stream_rl.inference.vllm.control import ADAPTER_PREFIX, ServerControl
from stream_rl.model.loading import end_token_ids
from stream_rl.runtime.concurrency import in_thread

# Whatever is left out, vLLM takes from the model's generation_config.json.
_UNBIASED = {"min_p": 0.0, "repetition_penalty": 1.0, "presence_penalty": 0.0, "frequency_penalty": 0.0}


class VllmSampler:
    """The server must run for its probe, so a pause holds replies back here, until the weights are verified."""

    def __init__(self, config: Config, control: ServerControl, end_ids: abc.Set[int], adapters_kept: int) -> None:
        self._control = control
        self._has_adapters = config.model.lora.rank > 0
        self._adapters_kept = adapters_kept
        self._end_ids = sorted(end_ids)
        self.dtype, self.max_length = control.dtype, control.max_length
        self.rounded_to = "fp8" if control.precision.in_fp8 else None
        self._target: dict[str, str] = {}
        """The model name and cache salt that select the newest weights."""
        self._adapters: deque[Path] = deque()
        self._version = self._takeovers = self._unverified_loads = 0
        self._verified = asyncio.Event()
        self._awaits_probe = False

    @classmethod
    def several(cls, config: Config, folder: Path, tokenizer: Any, count: int) -> list["VllmSampler"]:
        """With LoRA they share a server, and else each has its own. Close them together."""
        if config.model.lora.rank:
            controls = [ServerControl(config, folder)] * count
        else:
            controls = [ServerControl(config, folder, count) for _ in range(count)]
        # A lone sampler is loaded under its requests, which the learner waits for. One of several has none by then.
        kept = config.rollout.max_staleness + 2 if count == 1 else 1
        return [cls(config, control, end_token_ids(folder, tokenizer), kept) for control in controls]

    @property
    def _client(self) -> VllmClient:
        return self._control.client

    @property
    def _doubts(self) -> int:
        """How often the server may have sampled with wrong weights."""
        return self._unverified_loads + self._control.takeovers

    async def start(self) -> None:
        await self._control.start()
        self.max_length = self._control.max_length

    async def generate(self, request: Request) -> Reply:
        """The seed is not sent: it slows vLLM's sampler, and crashes its CPU build when a prompt is chunked."""
        sampling, end_ids = request.sampling, sorted(request.held_to.end_ids) if request.held_to else self._end_ids
        body = _UNBIASED | {
            "prompt": list(request.prompt),
            "max_tokens": request.max_tokens,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "top_k": sampling.top_k,
            "stop_token_ids": end_ids,
            "logprobs": request.alternatives,
        }
        if request.held_to:  # without `ignore_eos`, vLLM adds the model's other end tokens
            body |= {"structured_outputs": {"grammar": request.held_to.grammar.text}, "ignore_eos": True}
        if request.watch is not None:
            return await self._stream(body, request.priority, request.watch)
        while True:
            await self._until_verified()
            version, doubts = self._version, self._doubts
            completion = await self._client.complete(body | self._addressed(request.priority), deadline=None)
            await self._control.check_tag()
            await self._until_verified()
            if doubts == self._doubts:
                break
        tokens, logprobs, reason = completion.token_ids, completion.logprobs.token_logprobs, completion.finish_reason
        if reason not in ("stop", "length") or not tokens or len(tokens) != len(logprobs):
            raise SamplerError(f"vLLM ended a reply of {len(tokens)} tokens with '{reason}'")
        stopped = reason == "stop" or tokens[-1] in end_ids
        return Reply(tokens, logprobs, version, stopped, completion.logprobs.alternatives(request.alternatives))

    async def _stream(self, body: dict[str, Any], priority: int, watch: abc.Callable[[int], bool]) -> Reply:
        """Tokens that have been passed on cannot be taken back, so a doubt about the weights fails the reply."""
        await self._until_verified()
        alternatives, end_ids = list[Alternatives](), body["stop_token_ids"]
        reply, doubts, reason = Reply([], [], self._version, False, alternatives), self._doubts, None
        async with contextlib.aclosing(self._client.stream(body | self._addressed(priority))) as parts:
            async for part in parts:
                if not reply.tokens:  # one connection stays with one server
                    await self._control.check_tag()
                await self._until_verified()
                if doubts != self._doubts or len(part.token_ids) != len(part.logprobs.token_logprobs):
                    raise SamplerError("vLLM's weights came into doubt during a reply, or its tokens were incomplete")
                alternatives += part.logprobs.alternatives(body["logprobs"])
                for token, logprob in zip(part.token_ids, part.logprobs.token_logprobs, strict=True):
                    reply.tokens.append(token)
                    reply.logprobs.append(logprob)
                    if token not in end_ids and watch(token):
                        del alternatives[len(reply.tokens) :]
                        return reply  # closing the connection ends the request
                reason = part.finish_reason
        if reason not in ("stop", "length") or not reply.tokens:
            raise SamplerError(f"vLLM ended a reply of {len(reply.tokens)} tokens with '{reason}'")
        return reply._replace(stopped=reason == "stop" or reply.tokens[-1] in end_ids)

    async def pause(self) -> None:
        self._verified.clear()

    async def load(self, folder: Path | None) -> None:
        self._unverified_loads += self._awaits_probe
        self._awaits_probe, control = True, self._control
        await control.prepare_for_a_load(has_files=folder is not None)
        if self._takeovers != control.takeovers:
            self._takeovers = control.takeovers
            while self._adapters:
                shutil.rmtree(self._adapters.pop(), ignore_errors=True)
        model = control.base.id
        if folder is not None and self._has_adapters:
            model = await self._add_adapter(folder)
        elif folder is not None:
            await control.reloader.reload(str(folder))
            await control.reloader.check(folder)
        # vLLM keeps its prefix cache while any request uses it. Under a new salt, later requests cannot hit it.
        self._target = {"model": model, "cache_salt": uuid.uuid4().hex}

    async def score(self, tokens: abc.Sequence[int]) -> list[float]:
        body = {"prompt": list(tokens), "max_tokens": 1, "temperature": 1.0, "prompt_logprobs": 0}
        completion = await self._client.complete(_UNBIASED | body | self._addressed(-1))
        await self._control.check_tag()
        pairs = zip(tokens[1:], (completion.prompt_logprobs or [])[1:], strict=False)
        logprobs = [entries[token].logprob for token, entries in pairs if entries and token in entries]
        if len(logprobs) != len(tokens) - 1:
            raise SamplerError("vLLM did not give the prompt's log-probabilities")
        return logprobs

    async def resume(self, version: int) -> None:
        if version != self._version:
            self._control.relaunches = 0
        self._version, self._awaits_probe = version, False
        self._verified.set()

    async def close(self) -> None:
        await self._control.close()

    def _addressed(self, priority: int) -> dict[str, Any]:
        return {**self._target, "priority": priority if self._control.heeds_priority else 0}

    async def _until_verified(self) -> None:
        while not self._verified.is_set():
            await self._verified.wait()

    async def _add_adapter(self, folder: Path) -> str:
        """Requests in flight go on with their own adapter, which vLLM may read again, so each has its own copy."""
        copy = folder.with_name(f"{ADAPTER_PREFIX}{uuid.uuid4().hex[:12]}")
        await in_thread(shutil.copytree, folder, copy)
        try:
            await self._client.post("/v1/load_lora_adapter", lora_name=copy.name, lora_path=str(copy))
        except SamplerError as error:
            shutil.rmtree(copy)
            if isinstance(error, RefusedError):
                raise LoadRefusedError(f"vLLM did not load the adapter in {copy}. {error}") from None
            raise
        self._adapters.append(copy)
        if len(self._adapters) > self._adapters_kept:
            shutil.rmtree(oldest := self._adapters.popleft())
            await self._client.post("/v1/unload_lora_adapter", lora_name=oldest.name)
        return copy.name
