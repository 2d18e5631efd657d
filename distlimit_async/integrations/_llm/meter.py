"""Reads a call's real tokens from its reply, as that passes by."""

import json
from typing import Any

from distlimit_async.integrations._llm.estimate import BYTES_IN_A_TOKEN, Tokens, count_in

_TOO_EARLY = "rate_limit", "overloaded", "too_many_requests"  # in an error's type or code
_TEXTS = "content", "text", "thinking", "reasoning_content", "refusal", "partial_json"
_UNEXPECTED = ValueError, TypeError, AttributeError, RecursionError


def tokens_in_reply(content: bytes) -> Tokens | None:
    """Those of a reply that came in one piece. None if it does not tell."""
    try:
        input, output = _usage(json.loads(content)["usage"])
    except (*_UNEXPECTED, KeyError):
        return None
    return None if input is None else Tokens(input, output or 0)


class StreamMeter:
    """`decoder` is the SDK's own for server-sent events."""

    is_refused = False  # An error event has said that the provider has too much to do.

    def __init__(self, decoder: Any, estimate: Tokens) -> None:
        self._decode, self._estimate = decoder.decode, estimate
        self._unfinished: list[bytes] = []  # the pieces of a line
        self._input: int | None = None
        self._output: int | None = None
        self._pieces = self._bytes = 0  # of the output so far
        self._is_understood = True

    def feed(self, chunk: bytes) -> None:
        self._unfinished.append(chunk)
        if b"\n" not in chunk and b"\r" not in chunk:
            return
        lines = b"".join(self._unfinished).splitlines(keepends=True)
        self._unfinished = [] if lines[-1].endswith(b"\n") else [lines.pop()]
        for line in lines:
            try:
                event = self._decode(line.rstrip(b"\r\n").decode())
                if event and event.data and event.data != "[DONE]":
                    self._read(json.loads(event.data))
            except _UNEXPECTED:
                self._is_understood = False

    def tokens(self) -> Tokens | None:
        """Where the stream has not told, its input is the estimate, and its output what came."""
        self.feed(b"\n\n")
        if self._output is None and not self._is_understood:
            return None
        so_far = max(self._pieces, -(-self._bytes // BYTES_IN_A_TOKEN))
        return Tokens(
            self._estimate.input if self._input is None else self._input,
            so_far if self._output is None else self._output,
        )

    def _read(self, event: dict[str, Any]) -> None:
        for choice in event.get("choices") or ():
            self._count(choice.get("delta") or choice)
        if delta := event.get("delta"):
            self._count(delta)
        whole = event.get("response") or event.get("message")
        whole = whole if isinstance(whole, dict) else event
        if usage := whole.get("usage"):
            input, output = _usage(usage)
            self._input = input or self._input
            if event.get("type") != "message_start":  # whose output has only begun
                self._output = output
        if (
            error := event.get("error")
            or whole.get("error")
            or (event.get("type") == "error" and event)
        ):
            names = f"{error.get('type')} {error.get('code')}" if isinstance(error, dict) else ""
            self.is_refused |= any(sign in names for sign in (*_TOO_EARLY, "429"))

    def _count(self, delta: str | dict[str, Any]) -> None:
        texts: list[Any] = [delta]
        if not isinstance(delta, str):
            texts = [*map(delta.get, _TEXTS)]
            for call in delta.get("tool_calls") or ():
                texts.append((call.get("function") or {}).get("arguments"))
        for text in texts:
            if text and isinstance(text, str):
                self._pieces += 1
                self._bytes += len(text.encode(errors="replace"))


def _usage(usage: dict[str, Any]) -> tuple[int | None, int | None]:
    """Anthropic gives cached input apart, and limits what is written there but not what is read."""
    input = count_in(usage, "prompt_tokens", "input_tokens")
    if input is not None:
        input += count_in(usage, "cache_creation_input_tokens") or 0
    return input, count_in(usage, "completion_tokens", "output_tokens")
