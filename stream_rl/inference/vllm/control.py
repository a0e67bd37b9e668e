"""Starts or reaches a vLLM server, takes it over, and notices when it has restarted.

Several samplers may share one, each with adapters of its own.
"""

import asyncio
import contextlib
import logging
import uuid
from pathlib import Path
from typing import Any

import transformers

from stream_rl.config import Config
from stream_rl.inference.base import SamplerError
from stream_rl.inference.vllm.client import Model, RefusedError, VllmClient
from stream_rl.inference.vllm.reloader import Reloader
from stream_rl.inference.vllm.server import EXTENSION, VllmServer
from stream_rl.inference.vllm.settings import Precision, objections, require_temperatures
from stream_rl.runtime.errors import InputError, StreamRLError

ADAPTER_PREFIX = "stream-rl-"
_START_DEADLINE = 1800.0
_MAX_RELAUNCHES = 3
_UNTAGGED = "default"
logger = logging.getLogger(__name__)


class ServerControl:
    def __init__(self, config: Config, folder: Path, servers: int = 1) -> None:
        """So many `servers` divide what one would take of the machine."""
        require_temperatures(config)
        rollout, text = config.rollout, transformers.AutoConfig.from_pretrained(folder).get_text_config()
        self._config = config
        self._folder = folder
        self._vocabulary: int = text.vocab_size
        self.dtype: str = config.model.dtype
        self.precision = Precision.of(config)
        wanted = rollout.max_prompt_length + rollout.max_response_length
        self.max_length = min(wanted, int(getattr(text, "max_position_embeddings", None) or wanted))
        on_gpu = config.model.device == "cuda"
        self._server = None
        if not rollout.base_url:
            self._server = VllmServer(config, folder, self.precision, self.max_length, on_gpu=on_gpu, servers=servers)
        self.client: VllmClient
        self.reloader: Reloader
        self.base: Model
        self._cleanup = contextlib.AsyncExitStack()
        self._settings: dict[str, Any] = {}
        self._tag = uuid.uuid4().hex
        """A label that we leave on the server. While it is there, the server still holds the weights that we loaded."""
        self._tag_check = asyncio.Lock()
        self._tag_checks = self._last_good_check = 0
        self._has_taken_over = False
        self.takeovers = 0
        """How often the server was found without our tag. Each time, it loses its adapters."""
        self.relaunches = 0

    @property
    def heeds_priority(self) -> bool:
        return bool(self._settings["scheduler_config"]["policy"] == "priority")

    async def start(self) -> None:
        """Only the first call does anything."""
        if self._settings:
            return
        self.client = VllmClient(self._server.url if self._server else self._config.rollout.base_url or "")
        self._cleanup.push_async_callback(self.client.close)
        if self._server:
            self._cleanup.push_async_callback(self._server.stop)
        await self._wait_for_server()
        await self._inspect()

    async def prepare_for_a_load(self, *, has_files: bool) -> None:
        if self._server and not await self._is_healthy():
            if (relaunches := self.relaunches + 1) > _MAX_RELAUNCHES:
                raise StreamRLError(f"vLLM died {relaunches} times with no update in between. See {self._server.log}.")
            self.relaunches = relaunches
            await self._wait_for_server()
        if (tag := await self.client.tag()) != self._tag:
            self.takeovers += 1
            await self._take_over(is_fresh=tag == _UNTAGGED, has_next=has_files)
            self._has_taken_over = True

    async def close(self) -> None:
        await self._cleanup.aclose()

    async def check_tag(self) -> None:
        """A restarted server answers as before, from its first weights. Replies that end together share a check."""
        arrived = self._tag_checks
        async with self._tag_check:
            if self._last_good_check <= arrived:
                self._tag_checks += 1
                if await self.client.tag() != self._tag:
                    raise SamplerError(f"vLLM at {self.client.url} has restarted, or another worker is using it")
                self._last_good_check = self._tag_checks

    async def _is_healthy(self) -> bool:
        try:
            await self.client.check_health()
        except RefusedError as error:
            if error.status < 500:
                raise InputError(f"{self.client.url} is no vLLM server, which training needs. {error}") from None
            return False
        except SamplerError:
            return False
        return True

    async def _wait_for_server(self) -> None:
        if self._server:
            logger.log(
                logging.WARNING if self.relaunches else logging.INFO, "Starting vLLM. It logs to %s", self._server.log
            )
            await self._server.launch()
        elif not await self._is_healthy():
            logger.warning("Waiting for vLLM at %s (rollout.base_url).", self.client.url)
        try:
            async with asyncio.timeout(_START_DEADLINE):
                while not await self._is_healthy():
                    if self._server:
                        self._server.check_alive()
                    await asyncio.sleep(0.5)
        except TimeoutError:
            raise StreamRLError(f"vLLM at {self.client.url} did not answer in {_START_DEADLINE:.0f} s.") from None

    async def _inspect(self) -> None:
        url = self.client.url
        try:
            await self.client.tag()
            info, self.base = await self.client.settings(), (await self.client.models())[0]
        except RefusedError as error:
            raise InputError(
                f"Cannot control the server at {url}. Training needs vLLM 0.32 or later, with VLLM_SERVER_DEV_MODE=1 "
                f"and pip in its environment, and its key in VLLM_API_KEY. {error}"
            ) from None
        if found := list(objections(info, self.precision, self._config.model.lora)):
            raise InputError(f"vLLM at {url} cannot be used for training: {'; '.join(found)}.")
        self._settings = info["vllm_config"]
        if (limit := self._settings["model_config"]["max_model_len"]) < self.max_length:
            logger.warning("vLLM at %s holds %d tokens, so episodes end there (--max-model-len).", url, limit)
            self.max_length = limit

    async def _take_over(self, *, is_fresh: bool, has_next: bool) -> None:
        """The server is new, or has served another worker, who may have left it paused and on any weights."""
        if self._has_taken_over:
            await self._inspect()
        await self.client.post("/resume")
        for model in await self.client.models():
            if model.parent and model.id.startswith(ADAPTER_PREFIX):
                await self.client.post("/v1/unload_lora_adapter", lora_name=model.id)
        has_extension = self._settings["parallel_config"].get("worker_extension_cls") == EXTENSION
        self.reloader = Reloader(self.client, self.base.root, self._vocabulary, self.dtype, has_extension=has_extension)
        has_adapters = self._config.model.lora.rank > 0
        # A fresh server reloads what it has, so one that cannot reload fails before the first batch is sampled.
        if reset := not (is_fresh if has_adapters else has_next):
            await self.reloader.reload(self.base.root)
        if not has_adapters and (reset or is_fresh):
            await self.reloader.check(self._folder)
        await self.client.post("/update_weight_version", new_version=self._tag)
