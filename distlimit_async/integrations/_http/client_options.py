"""The options of every client's integration, declared once."""

from collections.abc import Collection, Mapping
from typing import TypedDict

from distlimit_async.integrations._http.options import Cost, Identity, Key, PerRequest, spelled_out
from distlimit_async.units import Duration


class ClientOptions(TypedDict, total=False):
    """`httpx.limit` says what each means."""

    key: Key | PerRequest[Key | None] | None
    cost: Cost | PerRequest[Cost]
    priority: int | PerRequest[int]
    tenant: Identity | PerRequest[Identity | None] | None
    weight: float | PerRequest[float]
    max_wait: Duration | None
    max_pause: Duration
    retries: int
    refused_if: PerRequest[bool] | None
    follow: Mapping[str, str] | None
    headroom: float | None
    pause: Collection[str] | None
    settle: PerRequest[Cost | None] | None


DEFAULTS: ClientOptions = {
    "key": None,
    "cost": 1,
    "priority": 0,
    "tenant": None,
    "weight": 1,
    "max_wait": None,
    "max_pause": 300,
    "retries": 0,
    "refused_if": None,
    "follow": None,
    "headroom": None,
    "pause": None,
    "settle": None,
}

takes_client_options = spelled_out(DEFAULTS)
