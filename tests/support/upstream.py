"""A stand-in for a provider of chat completions, on loopback."""

import asyncio
import contextlib
import json

from aiohttp import web

from stream_rl.chat_api.server import listening

USAGE = {"prompt_tokens": 11, "completion_tokens": 7, "total_tokens": 18}
HEAD = {"id": "theirs", "created": 1, "model": "large-2031", "system_fingerprint": "fp_1", "service_tier": "default"}


def event(data):
    return f"data: {json.dumps(data)}\n\n".encode()


def chunk(delta, finish=None):
    choice = {"index": 0, "delta": delta, "finish_reason": finish}
    return event(HEAD | {"object": "chat.completion.chunk", "choices": [choice]})


class StandIn:
    """It says what `reply` gives, or calls the request's first tool. A `fault` handles the request in its place."""

    def __init__(self, reply=lambda body: "Good day"):
        self.reply, self.fault = reply, None
        self.requests, self.headers = [], []

    @contextlib.asynccontextmanager
    async def serving(self):
        """Gives the overrides that make it a run's upstream."""
        app = web.Application(client_max_size=2**24)
        app.add_routes([web.post("/v1/chat/completions", self._handle)])
        async with listening(app, "127.0.0.1", 0) as port:
            yield [f"serve.upstream.base_url=http://127.0.0.1:{port}/v1", "serve.upstream.model=large"]

    async def _handle(self, request):
        self.requests.append(body := await request.json())
        self.headers.append(dict(request.headers))
        if self.fault:
            return await self.fault(request)
        message, finish = {"role": "assistant", "content": self.reply(body)}, "stop"
        if body.get("tools") and body["messages"][-1]["role"] == "user":
            function = {"name": body["tools"][0]["function"]["name"], "arguments": '{"city":  "Oslo"}'}
            message |= {"content": None, "tool_calls": [{"id": "call_1", "type": "function", "function": function}]}
            finish = "tool_calls"
        if not body.get("stream"):
            choices = [{"index": at, "message": message, "finish_reason": finish} for at in range(body.get("n", 1))]
            return web.json_response(HEAD | {"object": "chat.completion", "choices": choices, "usage": USAGE})
        response = await begun(request, "")
        for letter in message["content"] or "":
            await response.write(chunk({"content": letter}))
        for call in message.get("tool_calls", ()):
            first, rest = (text := call["function"]["arguments"])[:5], text[5:]
            named = call | {"index": 0, "function": call["function"] | {"arguments": first}}
            await response.write(chunk({"tool_calls": [named]}))
            await response.write(chunk({"tool_calls": [{"index": 0, "function": {"arguments": rest}}]}))
        await response.write(chunk({}, finish))
        if body.get("stream_options"):
            await response.write(event(HEAD | {"object": "chat.completion.chunk", "choices": [], "usage": USAGE}))
        await response.write(b"data: [DONE]\n\n")
        return response


async def begun(request, text):
    await (response := web.StreamResponse(headers={"Content-Type": "text/event-stream"})).prepare(request)
    await response.write(chunk({"role": "assistant", "content": text}))
    return response


def refusing(status, message="No.", code=None, **headers):
    async def fault(request):
        return web.json_response({"error": {"message": message, "code": code}}, status=status, headers=headers)

    return fault


async def hanging(request):
    await asyncio.Future()
