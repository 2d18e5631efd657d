"""Tells PostgreSQL's outages from the faults that will not pass by themselves."""

import ssl
from os import R_OK, access
from os.path import isfile

from distlimit_async.backends.sql.postgres_url import options_of
from distlimit_async.errors import BackendMisconfigured, BackendUnavailable, LimiterError

_BAD_OPTION = (
    "remove or correct that option of the URL: asyncpg sends the server, as a setting, each one "
    "that it does not know itself"
)
# By SQLSTATE, or by its first two characters.
_REMEDIES = {
    "22023": _BAD_OPTION,  # invalid_parameter_value
    "28": "check the URL's user and password",
    "3D": "create the database, or correct its name in the URL",
    "3F": "create the schema, or correct the role's search_path",
    "42": "the table must be this library's own, and the role needs the right to read and write it",
    "42501": "the role needs the right to connect, and to read and write the table",
    "42704": _BAD_OPTION,  # undefined_object
    "55P02": _BAD_OPTION,  # cant_change_runtime_param
}
# PgBouncer gives one code to all of its errors. These are the server's codes for the same faults.
_POOLERS_CODE = "08P01"
_POOLERS_WORDS = {
    "authentication failed": "28",
    "no such database": "3D",
    "unsupported startup parameter": "42704",
}
_TLS_FILES = "sslrootcert", "sslcert", "sslkey", "sslcrl"


def translated(error: Exception, name: str, url: str, timeout: float) -> LimiterError:
    """What a caller is told of this error. `name` stands for the database in the message."""
    if isinstance(error, LimiterError):
        return error
    failure: LimiterError
    if remedy := _remedy_for_reply(error) or _remedy_for_tls_file(error, url):
        failure = BackendMisconfigured(f"cannot use {name}: {error}; {remedy}")
    elif isinstance(error, ValueError):  # an option of the URL, or a certificate
        failure = BackendMisconfigured(f"cannot use {name}: {error}")
    elif isinstance(error, TimeoutError):
        failure = BackendUnavailable(
            f"{name} did not answer, or a key stayed locked, for {timeout:g} s"
        )
    else:
        failure = BackendUnavailable(f"{name}: {str(error) or type(error).__name__}")
    failure.__cause__ = error
    return failure


def _remedy_for_reply(error: Exception) -> str | None:
    state = getattr(error, "sqlstate", None) or ""
    if state == _POOLERS_CODE:
        state = next((code for words, code in _POOLERS_WORDS.items() if words in str(error)), state)
    return _REMEDIES.get(state) or _REMEDIES.get(state[:2])


def _remedy_for_tls_file(error: Exception, url: str) -> str | None:
    """asyncpg reports a file that it cannot read as it does a server's missing Unix socket."""
    # OpenSSL's other errors, such as a record that was cut short, are the network's doing.
    is_unparsed = isinstance(error, ssl.SSLError) and (
        getattr(error, "library", None) in ("X509", "PEM") or "PEM lib" in str(error)
    )
    if is_unparsed or isinstance(error, FileNotFoundError | PermissionError | IsADirectoryError):
        for option, path in options_of(url).items():
            if option in _TLS_FILES and not (isfile(path) and access(path, R_OK)):
                return f"{option} must be a readable file, not {path!r}"
    return "check the files of the URL's sslrootcert, sslcert and sslkey" if is_unparsed else None
