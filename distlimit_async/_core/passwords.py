"""Keeps the passwords in URLs out of messages and pickles."""

import re

_KEYWORD = r"(?:password|passwd|pwd)\s*(?:=|%3d)"
_LOGIN = re.compile(r"(?<=://)([^/?#@\s]*:).*@")
_OPTION = re.compile(rf"({_KEYWORD})[^\s'\"]*", re.IGNORECASE)
_HOSTS = re.compile(r"[\w.%:,\[\] -]*")


def redacted(text: str) -> str:
    """The text, without whatever may be the password of a URL in it."""
    return _OPTION.sub(r"\1***", _LOGIN.sub(r"\1***@", text))


def has_password(url: str) -> bool:
    authority = re.split("[/?#]", url.partition("://")[2], maxsplit=1)[0]
    _, _, password = authority.rpartition("@")[0].partition(":")
    return bool(password or _OPTION.search(url))


def check_password_is_in_place(store: str, rest: str) -> None:
    """Refuse a URL in which part of a password would be read, and shown, as something else.

    `rest` is what follows the scheme.
    """
    authority = re.split("[/?#]", rest, maxsplit=1)[0]
    hosts = authority.rpartition("@")[2]
    path, _, query = rest[len(authority) :].partition("?")
    options = [option.partition("=") for option in query.split("&")]
    holds_login = re.compile("password|user|name")
    strays = [path, *(n if holds_login.search(n) else n + value for n, _, value in options)]
    if ":" in authority and any("@" in text for text in strays):
        raise ValueError(f"the /, ?, # and @ of the {store} URL's password must be %-encoded")
    misplaced = [hosts, path, *(value for name, _, value in options if "password" not in name)]
    is_misspelt = any(not re.fullmatch(r"[\w.-]*", name) for name, _, _ in options)
    if not _HOSTS.fullmatch(hosts) or is_misspelt or any(map(_OPTION.search, misplaced)):
        raise ValueError(
            f"the {store} URL has a bad host or option; write it like "
            "scheme://user:password@host:port/database?option=value&option=value"
        )
