"""Who sent a request: the peer, or the address that a trusted proxy vouches for."""

import logging
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import lru_cache
from ipaddress import (
    IPv4Address,
    IPv4Network,
    IPv6Address,
    IPv6Network,
    ip_address,
    ip_network,
)

from distlimit_async.integrations._http.options import Names, listed

Address = IPv4Address | IPv6Address
Network = IPv4Network | IPv6Network

UNIX = "unix"  # The peer of a Unix socket, which has no address.

_HEADER_NAME = re.compile(r"[A-Za-z0-9-]+")
_PORT = re.compile(r":[\w.-]+\Z")  # RFC 7239 also allows a made-up name, such as `_a-1`.
_ALWAYS_WITH_PORT = "cloudfront-viewer-address"  # It does not bracket an IPv6 address.

# A Forwarded header is split backwards, so that a quote which a client leaves open cannot swallow
# what the proxies append. Backwards, a quote that is followed by a backslash is an escaped one.
_QUOTED_BACKWARDS = r'"(?:[^"]|"(?=\\))*"?'
_ELEMENT_BACKWARDS = re.compile(rf'(?:{_QUOTED_BACKWARDS}|[^",])+')
_PAIR_BACKWARDS = re.compile(rf'(?:{_QUOTED_BACKWARDS}|[^";])+')

# The last 32 bits of these are an IPv4 address: NAT64, IPv4-translated and IPv4-compatible.
_IPV4_PREFIXES = [IPv6Network(each) for each in ("64:ff9b::/96", "::ffff:0:0:0/96", "::/96")]
_LOCAL_NAT64 = IPv6Network("64:ff9b:1::/48")  # Its operator chooses the layout (RFC 8215).

# Where proxies are. Python's `is_private` also has the networks that are kept for documentation.
INTERNAL = [
    ip_network(each)
    for each in (
        *("10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16", "100.64.0.0/10", "169.254.0.0/16"),
        *("127.0.0.0/8", "::1", "fc00::/7", "fe80::/10"),
    )
]

_log = logging.getLogger("distlimit_async")


class Proxies:
    """The peers whose forwarding header is believed."""

    def __init__(self, trusted: Names, header: str) -> None:
        if not (isinstance(header, str) and _HEADER_NAME.fullmatch(header.strip())):
            raise ValueError(f"proxy_header must be a name such as 'X-Real-IP', not {header!r}")
        names = {name.lower() for name in listed("trusted_proxies", trusted)}
        self._unix = UNIX in names
        self._networks = [_network(name) for name in names - {UNIX}]
        self.header = header.strip().lower()
        self._has_warned = False

    def __bool__(self) -> bool:
        return self._unix or bool(self._networks)

    def client(self, peer: str, read_header: Callable[[str], str | None]) -> str:
        """The nearest hop that is not a trusted proxy.

        Each proxy appends its own peer, so only the right end of the header can be believed.
        """
        host = peer
        if self and self._trusts(host):
            for hop in self._hops_from_the_right(read_header(self.header) or ""):
                if (address := parse_address(hop)) is None:
                    break  # Nothing beyond an unreadable hop is vouched for.
                host = str(address)
                if not self._trusts(host):
                    break
        elif not self._has_warned and is_internal(peer) and (value := read_header(self.header)):
            self._warn_of(peer, value)
        return host

    def _warn_of(self, peer: str, header_value: str) -> None:
        # A server that has read the header itself gives one of its hops as the peer.
        if peer == UNIX or parse_address(peer) not in map(
            parse_address, self._hops_from_the_right(header_value)
        ):
            self._has_warned = True
            _log.warning(
                "requests from %s carry %s, which is not believed, so all of its clients share one "
                "key; if that is your proxy, pass trusted_proxies=[%r]",
                *(peer, self.header.title(), peer),
            )

    def _trusts(self, host: str) -> bool:
        if host == UNIX:
            return self._unix
        address = parse_address(host)
        return address is not None and any(address in network for network in self._networks)

    def _hops_from_the_right(self, value: str) -> Iterator[str]:
        if self.header == "forwarded":
            elements = _ELEMENT_BACKWARDS.findall(value[::-1])
            return (_forwarded_for(element) for element in elements if element.strip())
        hops = reversed(value.split(","))
        if self.header == _ALWAYS_WITH_PORT:
            return (_PORT.sub("", hop.strip()) for hop in hops)
        return hops


@lru_cache(maxsize=4096)
def address_key(host: str) -> str:
    """One key for each subscriber: an IPv4 address, or an IPv6 /64."""
    address = parse_address(host)
    if not isinstance(address, IPv6Address):
        return str(address or host)
    if (embedded := _embedded_ipv4(address)) is not None:
        return str(embedded)
    if address in _LOCAL_NAT64:
        return str(address)  # Whatever the layout, the whole address stands for one IPv4 client.
    return str(IPv6Network((int(address), 64), strict=False))


@lru_cache(maxsize=4096)
def is_internal(host: str) -> bool:
    address = parse_address(host)
    return any(address in network for network in INTERNAL) if address else host == UNIX


def _embedded_ipv4(address: IPv6Address) -> IPv4Address | None:
    """The IPv4 client behind a translator or a tunnel. It gives a key, and never any trust."""
    if address.teredo is not None:
        _server, client = address.teredo
        return client
    packed = address.packed
    ends_with_ipv4 = any(address in prefix for prefix in _IPV4_PREFIXES) or (
        address in _LOCAL_NAT64 and not any(packed[8:12])
    )
    if ends_with_ipv4 and packed[12]:  # No IPv4 client starts with 0, and ::1 is not one.
        return IPv4Address(packed[12:])
    return address.sixtofour


def _forwarded_for(element_backwards: str) -> str:
    """The `for` parameter of one element of a Forwarded header, unquoted."""
    for pair in _PAIR_BACKWARDS.findall(element_backwards):
        name, _, value = pair[::-1].partition("=")
        if name.strip().lower() == "for":
            return re.sub(r"\\(.)", r"\1", value.strip().strip('"'))
    return ""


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


def parse_address(text: str) -> Address | None:
    """Read an address, with or without brackets and a port."""
    text = text.strip()
    for candidate in text, _PORT.sub("", text):
        with suppress(ValueError):
            address = ip_address(candidate.removeprefix("[").removesuffix("]"))
            return getattr(address, "ipv4_mapped", None) or address
    return None
