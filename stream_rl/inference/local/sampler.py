"""The `transformers` sampler: continuous batching in this process, on CPU, CUDA or MPS."""

import asyncio
import logging
from collections import abc, defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch

from stream_rl.config import Config
from stream_rl.cpu.allocator import return_freed_memory
from stream_rl.cpu.models import tune_for_sampling
from stream_rl.cpu.narrow_linear import NarrowLinears
from stream_rl.cpu.spare_cores import cores_at_hand, using_own_cores
from stream_rl.episodes import Sampling
from stream_rl.inference.base import Alternatives, Reply, Request, SamplerError
from stream_rl.inference.local.decoders import Decoder, PlainDecoder, Sequence, TreeDecoder
from stream_rl.inference.local.drawing import draw
from stream_rl.inference.local.rounding import score_unrounded, should_round
from stream_rl.model.adapters import ADAPTER_FILE
from stream_rl.model.grammars import Cursor
from stream_rl.model.language_model import LanguageModel
from stream_rl.model.loading import WEIGHTS_FILE, end_token_ids, load_model
from stream_rl.model.lora import add_adapters, copy_for_another_version
from stream_rl.model.masks import masked
from stream_rl.model.published import load_published
from stream_rl.runtime.concurrency import CallThread, cancel_all, in_thread
from stream_rl.runtime.errors import describe

logger = logging.getLogger(__name__)


@dataclass(eq=False, kw_only=True)
class _Generation(Sequence):
    request: Request
    reply: "asyncio.Future[Reply]"
    rng: np.random.Generator
    version: int = 0
    begun: bool = False
    logprobs: list[float] = field(default_factory=list)
    alternatives: list[Alternatives] = field(default_factory=list)
    cursor: Cursor | None = None


class TransformersSampler:
    """Requests join and leave between forward passes. The model's own generation settings are ignored.

    A request in flight keeps its cached prefix through a weight swap, and so keeps its old version label.
    """

    rounded_to: str | None = None

    def __init__(
        self,
        model: Any,
        end_ids: abc.Set[int],
        cache_tokens: int | None = None,
        shared: CallThread | None = None,
        *,
        rounds: bool = False,
    ) -> None:
        """Samplers that are given one `shared` thread take turns with their passes, and so use the cores of one."""
        linears = NarrowLinears(model) if rounds else tune_for_sampling(model)
        self._model = LanguageModel(model)
        self._rounded = linears if rounds else None
        if self._rounded:
            self._rounded.round()
        self._end_ids = end_ids
        self.dtype = str(model.dtype).removeprefix("torch.")
        self.max_length = int(getattr(self._model.config, "max_position_embeddings", None) or 2**31)
        self._capacity = 0
        if self._model.takes_trees:
            self._capacity = cache_tokens or self._default_capacity()
            self.max_length = min(self.max_length, self._capacity)
        self._decoder = self._new_decoder()
        self._thread = shared or CallThread()
        self._load_with = in_thread if shared else self._thread.call  # the others' passes must not wait for a load
        self._generations: list[_Generation] = []
        self._version: int | None = None
        self._loop: asyncio.Task[None] | None = None

    @classmethod
    def several(cls, config: Config, folder: Path, tokenizer: Any, count: int) -> list["TransformersSampler"]:
        """They share the weights that LoRA freezes, and each has a prefix cache. Close them together."""
        model = add_adapters(load_model(folder, config.model.dtype), config.model.lora, config.run.seed)
        model = model.to(config.model.device)
        copies = [copy_for_another_version(model) for _ in range(count - 1)]
        end_ids, shared = end_token_ids(folder, tokenizer), CallThread() if copies else None
        if rounds := should_round(config, model):
            logger.info("Sampling in bfloat16 (rollout.precision)")
        first = cls(model, end_ids, config.rollout.cache_tokens, shared, rounds=rounds)
        return [first, *(cls(copy, end_ids, first._capacity, shared, rounds=rounds) for copy in copies)]

    async def start(self) -> None:
        """The model is in this process."""

    async def generate(self, request: Request) -> Reply:
        if not request.prompt or not 0 < request.max_tokens <= self.max_length - len(request.prompt):
            raise SamplerError(f"a request needs a prompt and a reply of at most {self.max_length} tokens in all")
        reply: asyncio.Future[Reply] = asyncio.get_running_loop().create_future()
        rng = np.random.default_rng(list(request.seed))
        self._generations.append(
            _Generation(list(request.prompt), request.priority, request=request, reply=reply, rng=rng)
        )
        self._wake()
        return await reply

    async def pause(self) -> None:
        self._version = None
        if self._loop is not None:
            await asyncio.wait([self._loop])

    async def load(self, folder: Path | None) -> None:
        if folder is not None:
            file = folder / (ADAPTER_FILE if (folder / ADAPTER_FILE).exists() else WEIGHTS_FILE)
            await self._load_with(self._load, file)
            if self._decoder.weights_changed(list(self._generations)):
                await self._load_with(return_freed_memory)

    async def score(self, tokens: abc.Sequence[int]) -> list[float]:
        try:
            if self._rounded:
                return await self._thread.call(score_unrounded, self._model, self._rounded, tokens)
            return await self._thread.call(self._model.score, tokens)
        except RuntimeError as error:
            raise SamplerError(f"the model failed: {describe(error)}") from error

    async def resume(self, version: int) -> None:
        self._version = version
        self._wake()

    async def close(self) -> None:
        await cancel_all([self._loop] if self._loop else [])
        self._thread.close()

    def _load(self, file: Path) -> None:
        _take_the_cores_at_hand()
        load_published(file, self._model.model)
        if self._rounded:
            self._rounded.round()

    def _wake(self) -> None:
        if self._loop is None or self._loop.done():
            self._loop = asyncio.create_task(self._run())

    async def _run(self) -> None:
        with using_own_cores():
            await self._pass_until_idle()

    async def _pass_until_idle(self) -> None:
        while self._version is not None:
            self._generations = [g for g in self._generations if not g.reply.done()]
            if not (batch := sorted(self._generations, key=lambda g: g.priority)):
                return
            try:
                advanced = await self._thread.call(self._pass, batch, self._version)
            except Exception as error:
                logger.exception("A forward pass failed: %s", describe(error))
                self._decoder = self._new_decoder()  # the pass may have left slots half written
                for generation in batch:
                    if not generation.reply.done():
                        generation.reply.set_exception(SamplerError(f"the model failed: {describe(error)}"))
            else:
                for generation in advanced:
                    if not generation.reply.done():
                        self._end_if_over(generation)

    def _end_if_over(self, generation: _Generation) -> None:
        request, token = generation.request, generation.tokens[-1]
        stopped = token in (request.held_to.end_ids if request.held_to else self._end_ids)
        if stopped or (request.watch and request.watch(token)) or len(generation.logprobs) == request.max_tokens:
            tokens = generation.tokens[len(request.prompt) :]
            reply = Reply(tokens, generation.logprobs, generation.version, stopped, generation.alternatives)
            generation.reply.set_result(reply)

    @torch.inference_mode()
    def _pass(self, batch: list[_Generation], version: int) -> list[_Generation]:
        """Return those that have drawn a token."""
        _take_the_cores_at_hand()
        ready, logits, rows = self._decoder.advance(list(batch))
        for generation in batch:
            if not generation.begun:  # it is labelled with the oldest weights that went into its cache
                generation.version = version
                generation.begun = bool(generation.path) or generation in ready
        alike: defaultdict[tuple[Sampling, bool, int], dict[_Generation, int]] = defaultdict(dict)
        for sequence, row in zip(ready, rows, strict=True):
            assert isinstance(sequence, _Generation)
            request = sequence.request
            if request.held_to and sequence.cursor is None:
                sequence.cursor = request.held_to.grammar.cursor()
            alike[request.sampling, sequence.cursor is not None, request.alternatives][sequence] = row

        for (sampling, _, alternatives), members in alike.items():
            own, rows = logits, list(members.values())
            if masks := [g.cursor.mask() for g in members if g.cursor]:
                own, rows = masked(logits[rows], masks, -torch.inf), list(range(len(rows)))
            drawn = draw(own, sampling, rows, [g.rng.random() for g in members], alternatives)
            for generation, token, logprob, likeliest in zip(members, *drawn, strict=True):
                generation.tokens.append(token)
                generation.logprobs.append(logprob)
                if alternatives:
                    generation.alternatives.append(likeliest)
                if generation.cursor:
                    generation.cursor.take(token)
        return [generation for members in alike.values() for generation in members]

    def _new_decoder(self) -> Decoder:
        return TreeDecoder(self._model, self._capacity) if self._capacity else PlainDecoder(self._model)

    def _default_capacity(self) -> int:
        device = self._model.device
        memory = torch.cuda.mem_get_info(device)[0] // 4 if device.type == "cuda" else 2**30
        return min(memory // self._model.cache_bytes_per_token, 2**20)


def _take_the_cores_at_hand() -> None:
    """With a thread too many, each small operation would wait for a core that the learner has taken back."""
    if (cores := cores_at_hand()) and cores != torch.get_num_threads():
        torch.set_num_threads(cores)
