"""Reads a PostgreSQL URL as hosts and frameworks write it, into libpq's options.

Errors here leave the URL out, because it may hold a password.
"""

import os
import re
import ssl
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import cycle
from urllib.parse import parse_qsl, quote, unquote

import psycopg
from psycopg.conninfo import conninfo_to_dict
from psycopg.pq import Conninfo

from distlimit_async._core.passwords import check_password_is_in_place
from distlimit_async.backends.spellings import POSTGRES_SCHEME, is_true, unwrapped
from distlimit_async.units import DAY, SECOND

_LIBPQ = {option.keyword.decode() for option in Conninfo.get_defaults()}
# What asyncpg, JDBC and Prisma call an option, in lower case.
_SYNONYMS = {
    "applicationname": "application_name",
    "channelbinding": "channel_binding",
    "connecttimeout": "connect_timeout",
    "currentschema": "search_path",
    "database": "dbname",
    "username": "user",
}
# These tune another client's pool or caches, or tell a host whose URL it is. None is for security.
_NOT_FOR_US = re.compile(
    r"pool_\w+|connection_limit|max_(idle_)?connection_lifetime|conn_max_age|socket_?timeout"
    r"|(prepared_)?statement_cache_(size|capacity)|prepare_?threshold|default_query_exec_mode"
    r"|command_timeout|targetservertype|uselibpqcompat|supa|workaround|reconnect|pool|encoding"
)
_TAKE_ONE_WORD = {"sslmode", "sslnegotiation", "channel_binding", "gssencmode", "sslaccept", "ssl"}
_SSL_MODES = "disable", "allow", "prefer", "require", "verify-ca", "verify-full"  # weakest first
_PRISMA_SSL_MODES = {"strict": "verify-full", "accept_invalid_certs": "require"}
_DEFAULTS = {
    "fallback_application_name": "distlimit",
    # The system's default is two hours, by when a load balancer has forgotten an idle connection.
    "keepalives_idle": "30",
    "keepalives_interval": "5",
    "keepalives_count": "3",
}
_FIXED = {"target_session_attrs": "read-write", "client_encoding": "UTF8"}
_LONGEST_CONNECT = 60.0  # seconds, for a connect_timeout of 0, which asks for no end
_HOST_AND_PORT = re.compile(r"(?:\[(.*)\]|([^:/]*))(?::(\d*))?")
_HIGHEST_PORT = 65_535
_BAD_URL = "the PostgreSQL URL has a bad host, port or option"


@dataclass(frozen=True)
class Target:
    options: dict[str, str] = field(repr=False)  # libpq's
    schema: str | None
    connect_timeout: float | None
    is_pooled: bool  # The URL says so. A pooler that it does not mention is found out.

    def __str__(self) -> str:
        hosts = self.options.get("host") or self.options.get("hostaddr") or "localhost"
        ports = self.options.get("port", "").split(",")
        places = [
            (f"[{host}]" if ":" in host and "/" not in host else host) + (port and f":{port}")
            for host, port in zip(hosts.split(","), cycle(ports))
        ]
        return f"{','.join(places)}/{self.options.get('dbname', '')}".removesuffix("/")

    @property
    def has_search_path(self) -> bool:
        return "search_path" in self.options.get("options", "")


def read_url(url: object) -> Target:
    if not isinstance(url, str):
        kind = "None" if url is None else type(url)
        raise TypeError(f"expected a URL like postgresql://user@host/database, not {kind}")
    scheme, separator, rest = unwrapped(url).partition("://")
    if not separator or not POSTGRES_SCHEME.fullmatch(scheme):
        raise ValueError("a PostgreSQL URL begins with postgresql:// or postgres://")
    check_password_is_in_place("PostgreSQL", rest)
    address, _, query = rest.partition("?")
    options = _read_address(address) | _read_query(query)
    _check_ports(options)
    _choose_tls(options)
    if "replication" in options:
        raise ValueError("the PostgreSQL URL's replication is for another kind of client")
    if is_true(read_only := "default_transaction_read_only", options.get(read_only, "off")):
        raise ValueError(f"the PostgreSQL URL has {read_only}, but a limiter writes")
    schema, is_pooled = options.pop("schema", None), options.pop("pgbouncer", "false")
    connect_timeout = options.pop("connect_timeout", os.environ.get("PGCONNECT_TIMEOUT"))
    return Target(
        options=_DEFAULTS | _with_settings_apart(options) | _FIXED,
        schema=schema,
        connect_timeout=_seconds(connect_timeout) if connect_timeout else None,
        is_pooled=is_true("pgbouncer", is_pooled),
    )


def _read_address(address: str) -> dict[str, str]:
    login, at, place = (
        address.rpartition("@") if "@" in address.split("/")[0] else ("", "", address)
    )
    if "@" in login:  # Either one could be the password's end.
        raise ValueError("the /, ?, # and @ of the PostgreSQL URL's password must be %-encoded")
    # libpq refuses a raw space, and a % that escapes nothing.
    login = ":".join(quote(unquote(part), safe="") for part in login.split(":", 1))
    with suppress(psycopg.Error, UnicodeError):  # whose message may quote a password
        found = conninfo_to_dict(f"postgresql://{login}{at}{place.replace(' ', '%20')}")
        return {name: str(value) for name, value in found.items()}
    raise ValueError(_BAD_URL)


def _read_query(query: str) -> dict[str, str]:
    if not all("=" in each for each in query.split("&") if each) or "\0" in unquote(query):
        raise ValueError(_BAD_URL)
    options: dict[str, str] = {}
    for written, value in parse_qsl(query):
        name = _SYNONYMS.get(written.lower(), written.lower())
        if name in ("host", "port") and name in options:  # as SQLAlchemy spells a list
            options[name] += f",{value}"
        elif not _NOT_FOR_US.fullmatch(name):
            options[name] = value.strip().lower() if name in _TAKE_ONE_WORD else value
    if "host" in options:
        hosts, ports = zip(*map(_host_and_port, options["host"].split(",")), strict=True)
        options["host"] = ",".join(hosts)
        if any(ports):
            options["port"] = ",".join(port or options.get("port", "") for port in ports)
    return options


def _host_and_port(text: str) -> tuple[str, str]:
    """A socket's folder, or an IPv6 address without brackets, has no port."""
    match = _HOST_AND_PORT.fullmatch(text.strip())
    return (match[1] or match[2], match[3] or "") if match else (text, "")


def _check_ports(options: dict[str, str]) -> None:
    ports = options.get("port", "").split(",")
    if not all(re.fullmatch("[0-9]{0,5}", p) and int(p or 0) <= _HIGHEST_PORT for p in ports):
        raise ValueError(_BAD_URL)
    if "host" in options and len(ports) not in (1, options["host"].count(",") + 1):
        raise ValueError("the PostgreSQL URL must have one port, or one for each host")


def _choose_tls(options: dict[str, str]) -> None:
    """Put all that the URL says of TLS into libpq's words. Whatever asks for most prevails."""
    if "sslidentity" in options:
        raise ValueError("sslidentity is not read; give its parts as sslcert and sslkey, in PEM")
    asked = {name: options.pop(name) for name in ("sslmode", "ssl", "sslaccept") if name in options}
    if "sslaccept" in asked and "sslcert" in options and "sslkey" not in options:
        options["sslrootcert"] = options.pop("sslcert")  # Prisma means the server's.
    modes = [_ssl_mode(name, value) for name, value in asked.items()]
    if "disable" in modes and set(modes) != {"disable"}:
        raise ValueError(f"the PostgreSQL URL's {' and '.join(asked)} contradict each other")
    if options.get("sslrootcert") == "system":  # Anybody can get a certificate from those roots.
        if "disable" in modes:
            raise ValueError("sslrootcert=system asks for TLS, which the PostgreSQL URL disables")
        modes.append("verify-full")
    elif (
        not modes and "PGSSLMODE" not in os.environ and options.keys() & {"sslrootcert", "sslcert"}
    ):
        modes.append("require")
    if modes:
        options["sslmode"] = max(modes, key=_SSL_MODES.index)
    has_own_roots = "PGSSLROOTCERT" in os.environ or os.path.exists(_users_roots())
    if options.get("sslmode") == "verify-full" and not has_own_roots:
        options.setdefault("sslrootcert", "system")
    # The OpenSSL that comes with psycopg's wheels does not know where the system's roots are.
    if options.get("sslrootcert") == "system" and (roots := ssl.get_default_verify_paths().cafile):
        options["sslrootcert"] = roots


def _ssl_mode(name: str, value: str) -> str:
    mode = value.replace("_", "-").replace("no-verify", "require")
    if name == "sslaccept":
        if value not in _PRISMA_SSL_MODES:
            raise ValueError(f"sslaccept is {' or '.join(_PRISMA_SSL_MODES)}, not {value!r}")
        return _PRISMA_SSL_MODES[value]
    if mode in _SSL_MODES:
        return mode
    if name == "sslmode":
        raise ValueError(f"sslmode is one of {', '.join(_SSL_MODES)}, not {value!r}")
    return "require" if is_true(name, value) else "disable"


def _users_roots() -> str:
    return os.path.expanduser("~/.postgresql/root.crt")


def _with_settings_apart(options: dict[str, str]) -> dict[str, str]:
    """What libpq does not know goes to the server as a setting, which refuses it if it is none."""
    kept = {name: value for name, value in options.items() if name in _LIBPQ}
    for name in options.keys() - _LIBPQ:
        setting = re.sub(r"[\\\s]", r"\\\g<0>", f"{name}={options[name]}")
        kept["options"] = f"{kept.get('options', '')} -c {setting}".lstrip()
    return kept


def _seconds(connect_timeout: str) -> float:
    with suppress(ValueError):
        if 0 <= (seconds := float(connect_timeout)) <= DAY / SECOND:
            return seconds or _LONGEST_CONNECT
    raise ValueError(f"connect_timeout must be 0 to 86,400 seconds, not {connect_timeout!r}")
