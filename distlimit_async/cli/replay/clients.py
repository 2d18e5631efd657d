"""Who a request is from, by the middleware's rules, and whether that is only a proxy."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import lru_cache

from distlimit_async.cli.replay.formats import Values
from distlimit_async.cli.replay.source import Ambiguous
from distlimit_async.cli.replay.traffic import Traffic, highest
from distlimit_async.integrations._http.address import (
    INTERNAL,
    UNIX,
    Proxies,
    address_key,
    is_internal,
    parse_address,
)

MOST_CLIENTS = 2_000_000

_FEW_PROXIES, _NEARLY_ALL = 10, 0.9
_LOCAL = "::/64", "localhost", "unix:"  # the key of ::1, and the names that Apache and nginx log
_ENCODED_SPACE = re.compile(r"(?<=,)(?:\+|%20)")  # as W3C logs have it in a list


class Clients:
    """Numbers the clients from 0, as they appear."""

    def __init__(self, trusted_proxies: Sequence[str]) -> None:
        trusted = [UNIX, *map(str, INTERNAL), *trusted_proxies]
        self._listed = Proxies(trusted, "x-forwarded-for")
        self._forwarded = Proxies(trusted, "forwarded")
        self.numbers: dict[str, int] = {}
        self.number_of = lru_cache(maxsize=2**18)(self._number_of)

    def _number_of(self, text: str) -> int:
        number = self.numbers.setdefault(address_key(self._host(text)), len(self.numbers))
        if number >= MOST_CLIENTS:
            raise Ambiguous(f"a replay takes {MOST_CLIENTS:,} clients at most; give fewer days")
        return number

    def names(self, are_secret: bool) -> list[str]:
        """By number. Of a credential, only its end is shown."""
        if not are_secret:
            return [*self.numbers]
        return [
            key if parse_address(key.removesuffix("/64")) else f"...{key[-4:]}"
            for key in self.numbers
        ]

    def _host(self, text: str) -> str:
        """Of a forwarding header, the nearest hop that is not a proxy. Other text is kept."""
        proxies = self._forwarded if "for=" in text else self._listed if "," in text else None
        host = proxies.client(UNIX, lambda _: _ENCODED_SPACE.sub("", text)) if proxies else UNIX
        return text if host == UNIX else host

    def proxy_warning(
        self, traffic: Traffic, samples: Iterable[Values], key: str | None
    ) -> str | None:
        """`key` is the field that the user has chosen, if any."""
        names, requests = traffic.client_names, traffic.requests_of
        busiest = highest(requests, names, _FEW_PROXIES)
        proxies = {names[each]: requests[each] for each in busiest if _is_private(names[each])}
        if (share := sum(proxies.values()) / len(traffic)) < _NEARLY_ALL:
            return None
        if (field := self._field_of_clients(samples)) in (None, key) and key:
            return None
        advice = f"the clients are in the field {field!r}, so give --key {field}"
        return (
            f"{share:.0%} of requests come from {', '.join(proxies)}, which looks like a proxy; "
            + (advice if field else "no field has its clients, so log X-Forwarded-For")
        )

    def _field_of_clients(self, samples: Iterable[Values]) -> str | None:
        """The one with the most addresses that are public, or that a proxy has forwarded."""
        found = defaultdict(set)
        for values in samples:
            for name, text in values.items():
                host = self._host(text)
                if parse_address(host) and ("forwarded" in name.lower() or not is_internal(host)):
                    found[name].add(host)
        return max(sorted(found), key=lambda name: len(found[name]), default=None)


def _is_private(key: str) -> bool:
    return key in _LOCAL or is_internal(key.removesuffix("/64"))
