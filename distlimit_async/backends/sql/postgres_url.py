"""Checks a PostgreSQL URL. Errors here leave the URL out, because it may hold a password."""

import re
from urllib.parse import parse_qsl, unquote, urlsplit

from distlimit_async._core.passwords import check_password_is_in_place

SCHEMES = ("postgresql", "postgres", "postgresql+asyncpg")

_HOST = re.compile(r"(\[[^\]]*\]|[^:\[\]]*)(:(?P<port>[0-9]{0,5}))?")
_HIGHEST_PORT = 65_535


def read_url(url: object) -> tuple[str, str]:
    """The URL as asyncpg takes it, and the server and the database for messages."""
    if not isinstance(url, str):
        kind = "None" if url is None else type(url)
        raise TypeError(f"expected a URL like postgresql://user@host/database, not {kind}")
    scheme, separator, rest = url.strip().partition("://")
    if not separator or scheme.lower() not in SCHEMES:
        raise ValueError("a PostgreSQL URL begins with postgresql:// or postgres://")
    check_password_is_in_place("PostgreSQL", rest)
    authority = re.split("[/?#]", rest, maxsplit=1)[0]
    if authority.count("@") > 1:  # asyncpg would take the first for the password's end.
        raise ValueError("the /, ?, # and @ of the PostgreSQL URL's password must be %-encoded")
    hosts = authority.rpartition("@")[2]
    # SQLAlchemy's URLs for asyncpg spell sslmode as ssl.
    address, mark, query = rest.partition("?")
    url = f"postgresql://{address}{mark}" + re.sub(r"(^|&)ssl=", r"\1sslmode=", query)
    try:
        options = options_of(url)
        is_valid = all(map(_is_host, hosts.split(",")))
    except ValueError:
        is_valid = False
    if not is_valid:
        raise ValueError("the PostgreSQL URL has a bad host, port or option")
    return url, unquote(hosts or options.get("host", "localhost")) + urlsplit(url).path


def options_of(url: str) -> dict[str, str]:
    query = urlsplit(url).query
    return dict(parse_qsl(query, strict_parsing=bool(query)))


def _is_host(text: str) -> bool:
    match = _HOST.fullmatch(text)
    return match is not None and int(match["port"] or 0) <= _HIGHEST_PORT
