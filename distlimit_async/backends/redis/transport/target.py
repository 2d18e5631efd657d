"""Where Redis is and how to connect to it, read from a URL or from a client's settings."""

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from os import R_OK, access
from os.path import isfile
from typing import Any
from urllib.parse import parse_qsl, unquote, urlencode, urlsplit

from redis.asyncio import ConnectionPool, Redis, RedisCluster
from redis.asyncio.connection import Connection, SSLConnection, parse_url
from redis.asyncio.sentinel import SentinelConnectionPool

from distlimit_async._core.passwords import check_password_is_in_place
from distlimit_async.backends.redis.transport.pool import Pool
from distlimit_async.backends.spellings import is_true, unwrapped
from distlimit_async.errors import BackendMisconfigured

Address = tuple[str, int]

_SCHEMES = (
    *("redis", "rediss", "unix"),
    *("redis+cluster", "rediss+cluster", "redis+sentinel", "rediss+sentinel"),
)
_CERT_REQS = ("none", "optional", "required")


@dataclass(frozen=True, repr=False)
class Target:
    """One server; or the seeds of a cluster; or, with a `service`, its sentinels."""

    options: Mapping[str, Any]
    seeds: list[Address] = field(default_factory=list)
    service: str | None = None
    sentinel_options: Mapping[str, Any] = field(default_factory=dict)
    remap: Callable[[Address], Address] | None = None

    def __str__(self) -> str:
        """Never with a password."""
        options = self.options
        address = options.get("host", "localhost"), options.get("port", 6379)
        return options.get("path") or ",".join(map(node_name, self.seeds or [address]))

    def reach(self, host: str, port: int) -> Address:
        """Where to reach a server that a sentinel or a cluster node names so."""
        return self.remap((host, port)) if self.remap else (host, port)

    def check_files(self) -> None:
        """redis-py reports a TLS file that it cannot read as it does a server that is down."""
        for option in "ssl_ca_certs", "ssl_certfile", "ssl_keyfile":
            if (path := self.options.get(option)) and not (isfile(path) and access(path, R_OK)):
                raise BackendMisconfigured(f"{option} must be a readable file, not {path!r}")


def node_name(address: Address) -> str:
    return f"{address[0]}:{address[1]}"


def read_target(source: object) -> Target:
    if isinstance(source, str):
        target = _from_url(unwrapped(source))
    elif isinstance(source, RedisCluster):
        nodes = source.nodes_manager
        options = _lent(source.connection_kwargs)
        options.pop("redis_connect_func", None)
        seeds = [(node.host, int(node.port)) for node in nodes.startup_nodes.values()]
        target = Target(options, seeds, remap=nodes.address_remap)
    elif isinstance(source, Redis):
        target = _from_pool(source.connection_pool)
    else:
        kind = "None" if source is None else type(source)
        raise TypeError(f"expected a URL, or a Redis or RedisCluster of redis.asyncio, not {kind}")
    try:
        Pool(target.options)
    except TypeError as error:
        raise ValueError(f"the Redis settings have an unknown option: {error}") from None
    return target


def _lent(options: Mapping[str, Any]) -> dict[str, Any]:
    """A client's options, without the lack of keepalive that is the default before redis-py 8."""
    return {name: value for name, value in options.items() if value or name != "socket_keepalive"}


def _options_of(pool: ConnectionPool) -> dict[str, Any]:
    return {**_lent(pool.connection_kwargs), "connection_class": pool.connection_class}


def _from_pool(pool: ConnectionPool) -> Target:
    options = _options_of(pool)
    if not isinstance(pool, SentinelConnectionPool):
        return Target(options)
    tls = issubclass(pool.connection_class, SSLConnection)
    options["connection_class"] = SSLConnection if tls else Connection
    sentinels = [_options_of(client.connection_pool) for client in pool.sentinel_manager.sentinels]
    seeds = [(sentinel["host"], int(sentinel["port"])) for sentinel in sentinels]
    forced_host = getattr(pool.sentinel_manager, "_force_master_ip", None)
    remap = partial(_on_host, forced_host) if forced_host else None
    return Target(options, seeds, pool.service_name, sentinels[0], remap)


def _on_host(host: str, address: Address) -> Address:
    return host, address[1]


def _from_url(url: str) -> Target:
    """Errors here leave the URL out, because it may hold a password."""
    written, separator, rest = url.partition("://")
    scheme = re.sub("^valkey", "redis", written.lower())
    if not separator or scheme not in _SCHEMES:
        is_scheme = separator and re.fullmatch(r"[\w+.-]+", written)
        found = f"not {written.lower()}://" if is_scheme else "this has no scheme"
        raise ValueError(
            f"a Redis URL begins with {'://, '.join(_SCHEMES)}://, or with valkey in place of "
            f"redis; {found}"
        )
    check_password_is_in_place("Redis", rest)
    base, _, topology = scheme.partition("+")
    base, rest = _with_tls_in_the_scheme(base, rest)
    if not topology:
        return Target(_parse(f"{base}://{rest}"))

    # urlsplit takes one host, so the list of them comes out first.
    hosts_end = min((rest + "/?").index(mark) for mark in "/?")
    login, at, hosts = rest[:hosts_end].rpartition("@")
    _, _, path, query, _ = urlsplit(rest[hosts_end:])
    service, _, db = path.strip("/").partition("/") if topology == "sentinel" else ("", "", path)
    arguments = dict(parse_qsl(query))
    secrets = {name: arguments.pop(f"sentinel_{name}", None) for name in ("username", "password")}
    forced_host = arguments.pop("force_master_ip", None) if topology == "sentinel" else None
    options = _parse(f"{base}://{login}{at}host/{db.strip('/')}?{urlencode(arguments)}")
    port = 26379 if topology == "sentinel" else 6379
    places = [_parse(f"redis://{host.strip()}") for host in hosts.split(",")]
    seeds = [(place.get("host", "localhost"), place.get("port", port)) for place in places]
    if topology == "cluster":
        if options.get("db"):
            raise ValueError(f"a cluster has only database 0, not {options['db']}")
        return Target(options, seeds)
    if not service:
        raise ValueError(f"a Sentinel URL names its service: {scheme}://{hosts}/mymaster")
    remap = partial(_on_host, forced_host) if forced_host else None
    return Target(options, seeds, unquote(service), {**options, **secrets, "db": 0}, remap)


def _with_tls_in_the_scheme(scheme: str, rest: str) -> tuple[str, str]:
    """Some hosts and clients ask for TLS with `ssl=true` or `tls=true`."""
    address, _, query = rest.partition("?")
    kept = []
    for option in filter(None, query.split("&")):
        name, _, value = option.partition("=")
        if name.lower() not in ("ssl", "tls"):
            kept.append(option)
        elif is_true(name, value) and scheme != "unix":
            scheme = "rediss"
        elif is_true(name, value) or scheme == "rediss":
            raise ValueError(f"the Redis URL's {option} contradicts its scheme, {scheme}://")
    return scheme, f"{address}?{'&'.join(kept)}"


def _parse(url: str) -> dict[str, Any]:
    options = None
    with suppress(ValueError):  # whose message, which may quote a password, must not be chained
        options = dict(parse_url(url))
    if options is None:
        raise ValueError("the Redis URL has a bad port or option")
    parts = urlsplit(url)
    if parts.scheme != "unix" and parts.path.strip("/") and "db" not in options:
        raise ValueError("the path of a Redis URL must be a database number, like /0")
    if written := options.get("ssl_cert_reqs"):
        # Celery spells these as the ssl module does, CERT_REQUIRED; redis-py knows only "required".
        options["ssl_cert_reqs"] = str(written).lower().removeprefix("ssl.").removeprefix("cert_")
        if options["ssl_cert_reqs"] not in _CERT_REQS:
            raise ValueError(f"ssl_cert_reqs is one of {', '.join(_CERT_REQS)}, not {written!r}")
        if options["ssl_cert_reqs"] == "none":  # redis-py 6.0.0 does not see that this follows.
            options["ssl_check_hostname"] = False
    return options
