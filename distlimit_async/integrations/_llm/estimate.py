"""Estimates a call's tokens from its request, with no tokenizer."""

import json
import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, NamedTuple

from distlimit_async import Strategy

BYTES_IN_A_TOKEN = 4
ATTACHMENT = 1000  # tokens for an image, a sound or a file, whose size in base64 is no guide
USUAL_OUTPUT = 256  # tokens, for a request that sets no maximum

_RUNS_A_MODEL = "/completions", "/responses", "/responses/compact", "/embeddings", "/messages"
_INPUTS = (
    "messages",
    "input",
    "prompt",
    "system",
    "instructions",
    "tools",
    "response_format",
    "text",
)
_MAXIMUMS = "max_completion_tokens", "max_output_tokens", "max_tokens"
_ATTACHMENTS = {
    *("image", "image_url", "input_image", "input_audio", "file", "input_file"),
    *("base64", "computer_screenshot", "image_generation_call"),
}
_NOT_TEXT = {"role", "type", "signature", "encrypted_content", "cache_control"}
_WORDS_FOR = {  # in the name of a limit that counts them; the first that fits holds
    "input": {"input", "itpm"},
    "output": {"output", "otpm"},
    "tokens": {"token", "tokens", "tpm", "tpd"},
}


class Tokens(NamedTuple):
    input: int = 0
    output: int = 0

    def by_limit(self, limits: Mapping[str, Strategy]) -> dict[str, int]:
        """The cost under each of these limits that counts tokens."""
        counts = {"tokens": self.input + self.output, "input": self.input, "output": self.output}
        kinds = {name: _counted_by(name) for name, each in limits.items() if not each.is_leased}
        return {name: counts[kind] for name, kind in kinds.items() if kind}


@lru_cache(maxsize=256)
def _counted_by(limit_name: str) -> str | None:
    words = set(re.findall(r"[a-z]+", limit_name.lower()))
    return next((kind for kind, names in _WORDS_FOR.items() if words & names), None)


class ModelCall(NamedTuple):
    model: str | None
    estimate: Tokens | None  # None if it runs no model


def read_request(request: Any) -> ModelCall:
    """`request` is one of httpx or httpx2."""
    if "json" not in request.headers.get("content-type", "") or not hasattr(request, "_content"):
        return ModelCall(None, None)
    try:
        body = json.loads(request.content)
    except ValueError:
        return ModelCall(None, None)
    model = body.get("model") if isinstance(body, dict) else None
    if not isinstance(model, str):
        return ModelCall(None, None)
    if not (path := request.url.path.rstrip("/")).endswith(_RUNS_A_MODEL):
        return ModelCall(model, None)
    input = -(-sum(_bytes_in(body[name]) for name in _INPUTS if name in body) // BYTES_IN_A_TOKEN)
    return ModelCall(model, Tokens(input, 0 if path.endswith("/embeddings") else _output(body)))


def count_in(fields: Mapping[str, Any], *names: str) -> int | None:
    """The first of these fields that is a whole number."""
    counts = (fields.get(name) for name in names)
    return next((each for each in counts if type(each) is int and each >= 0), None)


def _output(body: Mapping[str, Any]) -> int:
    most = count_in(body, *_MAXIMUMS)
    return (USUAL_OUTPUT if most is None else most) * (count_in(body, "n") or 1)


def _bytes_in(value: object) -> int:
    if isinstance(value, str):
        return len(value) if value.isascii() else len(value.encode(errors="replace"))
    if isinstance(value, list):
        return sum(map(_bytes_in, value))
    if isinstance(value, dict):
        if isinstance(kind := value.get("type"), str) and kind in _ATTACHMENTS:
            return ATTACHMENT * BYTES_IN_A_TOKEN
        return sum(_bytes_in(each) for name, each in value.items() if name not in _NOT_TEXT)
    return BYTES_IN_A_TOKEN if type(value) is int else 0  # An input may be a list of tokens.
