"""What a response says before its body."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from distlimit_async.integrations._http.quotas import Quota, read_quotas
from distlimit_async.integrations._http.values import Headers, current_headers

# How the media types end whose bodies are read piece by piece.
_STREAM_TYPES = ("event-stream", "eventstream", "ndjson", "jsonl", "json-seq")


class Head(NamedTuple):
    status: int
    headers: Headers
    quotas: Sequence[Quota]

    @classmethod
    def read(cls, status: int, pairs: Iterable[tuple[str, str]]) -> "Head":
        headers = current_headers(pairs)
        return cls(status, headers, read_quotas(headers))

    @property
    def resource(self) -> str:
        """At GitHub, the one limit that the request counted under. It says nothing of the rest."""
        return self.headers.get("x-ratelimit-resource", "").lower()

    @property
    def is_stream(self) -> bool:
        media_type, _, _ = self.headers.get("content-type", "").partition(";")
        return media_type.strip().lower().endswith(_STREAM_TYPES)
