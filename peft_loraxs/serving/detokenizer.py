"""Text from a stream of tokens: incomplete characters, stop strings, and the bytes of single tokens."""

import re
from collections.abc import Sequence
from functools import lru_cache

import llguidance
import llguidance.hf
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream
from transformers import PreTrainedTokenizerBase
from transformers.convert_slow_tokenizer import bytes_to_unicode

_REPLACEMENT = "\ufffd"
_MAX_TOKEN_BYTES = 32
_BYTE_OF_CHARACTER = {character: byte for byte, character in bytes_to_unicode().items()}


class Vocabulary:
    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self.tokenizer = tokenizer
        # SentencePiece drops the leading space of a text's first token, so a continuation is decoded after another.
        self.context = tokenizer("a", add_special_tokens=False).input_ids
        # Any other special token is kept, since it may mark a tool call or reasoning.
        self.hidden_ids = {
            tokenizer.bos_token_id,
            tokenizer.eos_token_id,
            tokenizer.pad_token_id,
            tokenizer.unk_token_id,
        }
        self.get_token_bytes = lru_cache(maxsize=1 << 16)(self._compute_token_bytes)

    def decode_continuation(self, token_ids: Sequence[int]) -> str:
        prefix, text = list(
            self.tokenizer.decode([self.context, [*self.context, *token_ids]], clean_up_tokenization_spaces=False)
        )
        return text[len(prefix) :]

    def _compute_token_bytes(self, token_id: int) -> bytes:
        if _REPLACEMENT not in (text := self.decode_continuation([token_id])):
            return text.encode()
        piece = str(self.tokenizer.convert_ids_to_tokens(token_id))
        if match := re.fullmatch("<0x([0-9A-F]{2})>", piece):
            return bytes.fromhex(match[1])
        return (
            bytes(map(_BYTE_OF_CHARACTER.__getitem__, piece))
            if set(piece) <= _BYTE_OF_CHARACTER.keys()
            else text.encode()
        )


class Detokenizer:
    """Holds back an incomplete character, and any text that could be the start of a stop string."""

    def __init__(self, vocabulary: Vocabulary, stops: Sequence[str], is_continuation: bool) -> None:
        self.vocabulary = vocabulary
        self.stops = stops
        self.has_stopped = False
        self._backend: Tokenizer = getattr(vocabulary.tokenizer, "backend_tokenizer", None)  # type: ignore[assignment]
        self._strips_first_space = not is_continuation
        self._stream = DecodeStream(vocabulary.context)
        self._undecoded = list[int]()
        self._held_text = ""

    def decode_token(self, token_id: int) -> str:
        if token_id in self.vocabulary.hidden_ids:
            return ""
        self._undecoded.append(token_id)
        try:
            text = self._stream.step(self._backend, token_id)
        except Exception:  # invalid bytes have changed earlier text, or the tokenizer has no `tokenizers` backend
            text = self._decode_remaining()
        if text is None:
            return ""
        self._undecoded.clear()
        return self._release_text(text, is_final=False)

    def flush_text(self) -> str:
        return "" if self.has_stopped else self._release_text(self._decode_remaining(), is_final=True)

    def _decode_remaining(self) -> str:
        self._stream = DecodeStream(self.vocabulary.context)
        return self.vocabulary.decode_continuation(self._undecoded) if self._undecoded else ""

    def _release_text(self, text: str, is_final: bool) -> str:
        if self._strips_first_space and text:
            text = text.removeprefix(" ")
            self._strips_first_space = False
        text = self._held_text + text
        if starts := [index for stop in self.stops if (index := text.find(stop)) >= 0]:
            self.has_stopped = True
            return text[: min(starts)]
        first = len(text) if is_final else max(0, len(text) - max(map(len, self.stops), default=0))
        end = next(
            (i for i in range(first, len(text)) if any(stop.startswith(text[i:]) for stop in self.stops)), len(text)
        )
        self._held_text = text[end:]
        return text[:end]


class _TokenTable:
    """A tokenizer as `llguidance.TokenizerWrapper` takes it."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, size: int) -> None:
        self.special_token_ids = [index for text, index in tokenizer.get_added_vocab().items() if text.endswith(">")]
        self.special_token_ids += tokenizer.all_special_ids
        self.bos_token_id = tokenizer.bos_token_id
        self.eos_token_id = tokenizer.eos_token_id
        self.tokens = list(map(Vocabulary(tokenizer).get_token_bytes, range(len(tokenizer))))
        self.tokens += [b""] * (size - len(tokenizer))  # llguidance ignores its `n_vocab` beside this table
        self._ids = {token: index for index, token in enumerate(self.tokens) if token}

    def __call__(self, data: bytes) -> list[int]:
        """Longest match first. The tokenizer itself would add a leading space."""
        token_ids = []
        while length := next((n for n in range(min(len(data), _MAX_TOKEN_BYTES), 0, -1) if data[:n] in self._ids), 0):
            token_ids.append(self._ids[data[:length]])
            data = data[length:]
        return token_ids


def create_grammar_tokenizer(tokenizer: PreTrainedTokenizerBase, size: int, stops: list[int]) -> llguidance.LLTokenizer:
    try:
        return llguidance.hf.from_tokenizer(tokenizer, size, stops)  # type: ignore[arg-type]
    except ValueError:  # it knows only byte-level and byte-fallback decoders
        return llguidance.LLTokenizer(llguidance.TokenizerWrapper(_TokenTable(tokenizer, size)), size, stops)
