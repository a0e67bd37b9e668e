"""Asks a judge's endpoint for a verdict, and tells its ways of giving none apart.

An outage is waited out, a refusal is about the episode, and an account without credit stops the run. Any other failure
is an error of the one episode.
"""

import os
import re
import urllib.parse
from collections.abc import Mapping
from typing import Annotated, Any

import msgspec

from stream_rl.runtime.errors import InputError, OutOfCreditError, StreamRLError, describe
from stream_rl.runtime.providers import OPENAI, certificates, is_out_of_credit, wait_asked_in
from stream_rl.runtime.retrying import retry
from stream_rl.runtime.urls import is_http_url
from stream_rl.tools.formats.reasoning import seems_opened, split_reasoning

_TOO_LONG = ("length", "max_tokens", "model_length")
_BROKEN_OFF = ("error", "abort")
_FILTERED = ("content_filter", "refusal", "safety", "prohibited_content")
# Only an error's own fields count, because its message may quote the graded text.
_FILTERED_REQUEST = re.compile(
    r'"(?:code|type)"\s*:\s*"(?:content_filter|content_policy_violation|invalid_prompt|data_inspection_failed)"'
    r'|"flagged_input"\s*:'
)
_TRIES = 3


class JudgeError(StreamRLError):
    """The judge gave no score, so the episode cannot be graded."""


class JudgeUnavailableError(JudgeError):
    """The judge's server is away or overloaded. The episode loop knows this for an outage by the class's name."""

    retry_after = 0.0


class JudgeRefusedError(JudgeError):
    """The judge, or a content filter in front of it, will not grade this episode."""


class _Part(msgspec.Struct):
    type: str = "text"
    text: str | None = None
    refusal: str | None = None


class _Message(msgspec.Struct):
    content: str | list[_Part] | None = None
    refusal: str | None = None


class _Choice(msgspec.Struct):
    message: _Message
    finish_reason: str | None = None


class _Completion(msgspec.Struct):
    choices: Annotated[list[_Choice], msgspec.Meta(min_length=1)]
    usage: dict[str, Any] | None = None


async def ask(body: dict[str, Any], base_url: str | None, key_variable: str) -> tuple[str, Any]:
    """The verdict, and the count of tokens that the server reports."""
    # Asking again is far cheaper than playing the episode again, which is what a failure here leads to.
    completion = await retry(lambda: _post(body, base_url, key_variable), JudgeUnavailableError, tries=_TRIES)
    return _verdict_in(completion.choices[0]), (completion.usage or {}).get("total_tokens")


async def _post(body: dict[str, Any], base_url: str | None, key_variable: str) -> _Completion:
    """Other errors are not chained to ours, because they may quote the key."""
    import httpx

    url = endpoint_at(base_url or os.environ.get("OPENAI_BASE_URL") or OPENAI)
    key = os.environ.get(key_variable, "").strip()
    key_name = f"The judge's key, the variable {key_variable},"
    if not (key.isascii() and key.isprintable()):
        raise InputError(f"{key_name} must be one line of ASCII text.")
    judge = f"The judge {body['model']} at {url.netloc}"

    def quoted(text: str) -> str:
        return (text.replace(key, "***") if key else text)[:300]

    try:
        # A client belongs to one event loop, and connecting takes little time beside a verdict, so none is kept.
        async with httpx.AsyncClient(verify=certificates(), timeout=httpx.Timeout(600, connect=15)) as client:
            headers = {"Authorization": f"Bearer {key}"} if key else {}
            response = await client.post(url.geturl(), json=body, headers=headers, follow_redirects=True)
    except httpx.RequestError as error:
        raise JudgeUnavailableError(f"{judge} gave no answer: {quoted(describe(error))}") from None
    status, answer = response.status_code, response.text
    if response.is_success:
        try:
            return msgspec.json.decode(response.content, type=_Completion)
        except (msgspec.DecodeError, UnicodeError):
            # Some proxies answer 200 to everything.
            if not (relayed := re.search(r'"code"\s*:\s*"?([45]\d\d)\b', answer[:300])):
                raise JudgeError(f"{judge} answered with no chat completion: {quoted(answer)}") from None
            status = int(relayed[1])
    key_fault = f"{key_name} {'was refused' if key else 'is not set'}."
    raise _explain(status, answer, response.headers, f"{judge} answered {status}: {quoted(answer)}", key_fault)


def _explain(status: int, answer: str, headers: Mapping[str, str], problem: str, key_fault: str) -> StreamRLError:
    if status in (400, 403) and _FILTERED_REQUEST.search(answer):
        return JudgeRefusedError(problem)
    if is_out_of_credit(status, answer):
        return OutOfCreditError(f"The judge's account has no quota or credit left. {problem}")
    if status in (408, 429) or status >= 500:
        error = JudgeUnavailableError(problem)
        error.retry_after = wait_asked_in(headers)
        return error
    if status in (401, 403):
        return InputError(f"{key_fault} {problem}")
    if status in (404, 405):
        return InputError(f"Check the judge's model and its base_url, which usually ends in /v1. {problem}")
    return JudgeError(problem)


def _verdict_in(choice: _Choice) -> str:
    """What the judge said after its own reasoning, where it may have tried out scores that it then dropped."""
    message, reason = choice.message, (choice.finish_reason or "").lower()
    parts = message.content if isinstance(message.content, list) else [_Part(text=message.content)]
    refusal = message.refusal or "".join(part.refusal or "" for part in parts)
    if refusal or reason in _FILTERED:
        raise JudgeRefusedError(f"The judge refused to grade it: {(refusal or reason)[:300]}")
    if reason in _TOO_LONG:
        raise JudgeError(
            f"The judge's verdict was cut off ({reason}). Raise max_tokens in its parameters, or "
            "max_completion_tokens for OpenAI's reasoning models, which refuse the former."
        )
    if reason in _BROKEN_OFF:
        raise JudgeError(f"The judge's verdict was cut off ({reason}).")
    text = "\n".join(part.text or "" for part in parts if part.type == "text")
    return split_reasoning(text, is_opened=seems_opened(text)).content.strip()


def endpoint_at(base_url: str) -> urllib.parse.SplitResult:
    if not is_http_url(base_url):
        raise InputError("The judge's base_url must be an http:// or https:// address, as in http://host:8000/v1.")
    url = urllib.parse.urlsplit(base_url)
    if "@" in url.netloc:
        raise InputError("The judge's base_url is saved, so it cannot hold a password. Use api_key_variable.")
    return url._replace(path=f"{url.path.rstrip('/')}/chat/completions")
