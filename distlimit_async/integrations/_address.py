"""Who sent a request: the peer, or the address that a trusted proxy vouches for."""

import re
from collections.abc import Collection
from functools import lru_cache
from ipaddress import (
    IPv4Address,
    IPv4Network,
    IPv6Address,
    IPv6Network,
    ip_address,
    ip_network,
)

from distlimit_async.integrations._options import Scope, listed

Address = IPv4Address | IPv6Address
Network = IPv4Network | IPv6Network

_UNIX = "unix"  # The peer of a Unix socket, which has no address.
_HEADER_NAME = re.compile(r"[A-Za-z0-9-]+")
_WITH_PORT = re.compile(r"\[(.+)\](?::\w+)?|([^:]+):\w+")
_FORWARDED_FOR = re.compile(r'(?:^|;)\s*for="?([^";]*)', re.IGNORECASE)


class Proxies:
    """The peers whose forwarding header is believed."""

    def __init__(self, trusted: str | Collection[str], header: str) -> None:
        if not (isinstance(header, str) and _HEADER_NAME.fullmatch(header.strip())):
            raise ValueError(f"proxy_header must be a name such as 'X-Real-IP', not {header!r}")
        names = {name.lower() for name in listed("trusted_proxies", trusted)}
        self._unix = _UNIX in names
        self._networks = [_network(name) for name in names - {_UNIX}]
        self._header = header.strip().lower().encode("ascii")

    def __bool__(self) -> bool:
        return self._unix or bool(self._networks)

    def client(self, scope: Scope) -> str:
        """The key of the nearest hop that is not a trusted proxy.

        Each proxy appends its own peer, so only the right end of the header can be believed.
        """
        host = _peer(scope)
        if self._trusts(host):
            for hop in reversed(self._hops(scope)):
                if (address := _address(hop)) is None:
                    break  # Nothing beyond an unreadable hop is vouched for.
                host = str(address)
                if not self._trusts(host):
                    break
        return _key(host)

    def _trusts(self, host: str) -> bool:
        if host == _UNIX:
            return self._unix
        address = _address(host)
        return address is not None and any(address in network for network in self._networks)

    def _hops(self, scope: Scope) -> list[str]:
        lines = [value for name, value in scope["headers"] if name == self._header]
        hops = b",".join(lines).decode("latin-1").split(",")
        if self._header == b"forwarded":
            return [found[1] if (found := _FORWARDED_FOR.search(hop)) else "" for hop in hops]
        return hops


def peer_key(scope: Scope) -> str:
    """The key of the client where no proxy is trusted."""
    return _key(_peer(scope))


def _peer(scope: Scope) -> str:
    client = scope.get("client")
    return client[0] if client and client[0] else _UNIX


def _network(name: str) -> Network:
    try:
        network = ip_network(name, strict=False)
    except ValueError:
        raise ValueError(
            f"trusted_proxies takes addresses, networks such as '10.0.0.0/8', or 'unix', "
            f"not {name!r}"
        ) from None
    if isinstance(network, IPv6Network) and (mapped := network.network_address.ipv4_mapped):
        return IPv4Network((mapped, network.prefixlen - 96))  # As peers are read.
    return network


def _address(text: str) -> Address | None:
    text = text.strip()
    if with_port := _WITH_PORT.fullmatch(text):
        text = with_port[1] or with_port[2]
    try:
        address = ip_address(text)
    except ValueError:
        return None
    return getattr(address, "ipv4_mapped", None) or address


@lru_cache(maxsize=4096)
def _key(host: str) -> str:
    address = _address(host)
    if isinstance(address, IPv6Address):  # One subscriber gets a whole /64.
        return str(IPv6Network((int(address), 64), strict=False))
    return str(address or host)
