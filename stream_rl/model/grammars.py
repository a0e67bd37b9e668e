"""Grammars, compiled for one tokenizer, and the tokens that they allow at each place of a reply.

A grammar is a text in llguidance's Lark notation. vLLM compiles the same text with the same library, so both samplers
and the learner get the same masks. A mask has one bit for each token, the lowest first.
"""

import functools
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from llguidance import LLMatcher, LLTokenizer

from stream_rl.model.grammar_trial import LIMITS, cause_in, fault_in
from stream_rl.runtime.errors import InputError

LONGEST_GRAMMAR = 2**18
_CACHED = 64


class GrammarError(InputError):
    """Its message is the cause alone."""


class Cursor:
    """Follows one reply. If a step passes the library's limits, only the end token is allowed from there on."""

    def __init__(self, matcher: LLMatcher) -> None:
        self._matcher = matcher

    def mask(self) -> bytes:
        return self._matcher.compute_bitmask()

    def take(self, token: int) -> None:
        self._matcher.consume_token(token)


class Grammar:
    def __init__(self, text: str, tokenizer: LLTokenizer) -> None:
        self.text = text
        self._tokenizer = tokenizer
        self._start = LLMatcher(tokenizer, text, log_level=0, limits=LIMITS)
        self._start.compute_bitmask()
        if self._start.is_error():
            raise GrammarError(cause_in(self._start.get_error()))

    def cursor(self) -> Cursor:
        return Cursor(self._start.deep_copy())

    def masks(self, tokens: Iterable[int]) -> Iterator[bytes]:
        """The one that each token was drawn under. They end before the first token that is not allowed."""
        cursor = self.cursor()
        for token in tokens:
            mask = cursor.mask()
            if token // 8 >= len(mask) or not mask[token // 8] >> token % 8 & 1:
                return
            yield mask
            cursor.take(token)

    def begins_with(self, tokens: Sequence[int]) -> bool:
        """This is far quicker than `masks`, and also takes other ways to spell a forced text in tokens."""
        return self._start.deep_copy().consume_tokens(list(tokens))

    def matches(self, text: bytes) -> bool:
        matcher = self._start.deep_copy()
        tokens = self._tokenizer.greedy_tokenize(text.decode())  # this never takes text for a control token
        return matcher.consume_tokens(tokens) and matcher.is_accepting()


class Grammars:
    """It keeps the grammars that were used last. Its methods block, and any thread may call them."""

    def __init__(self, load_tokenizer: Callable[[], Any]) -> None:
        self._load_tokenizer = load_tokenizer
        self._loading = threading.Lock()
        self._loaded: LLTokenizer | None = None
        self.trusted = functools.lru_cache(_CACHED)(lambda text: Grammar(text, self._tokenizer))
        """For a text that `compiled` has taken before, in this process or another."""
        self._fault_in = functools.lru_cache(_CACHED)(fault_in)

    def compiled(self, text: str) -> Grammar:
        """Raise GrammarError for any text that is no grammar, or would take too much."""
        if len(text) > LONGEST_GRAMMAR:
            raise GrammarError(f"its grammar has {len(text):,} characters, and the limit is {LONGEST_GRAMMAR:,}")
        if fault := self._fault_in(text):
            raise GrammarError(fault)
        return self.trusted(text)

    def bytes_of(self, token: int) -> bytes:
        """A model may have more tokens than its tokenizer, and those are empty."""
        return self._tokenizer.decode_bytes([token]) if token < self._tokenizer.vocab_size else b""

    @property
    def _tokenizer(self) -> LLTokenizer:
        from llguidance.hf import from_tokenizer  # it loads transformers

        with self._loading:
            if self._loaded is None:
                try:
                    self._loaded = from_tokenizer(self._load_tokenizer())
                except ValueError as error:
                    raise GrammarError(f"llguidance cannot read this model's tokenizer ({error})") from None
            return self._loaded
