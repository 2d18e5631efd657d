"""Tells PostgreSQL's outages from the faults that will not pass by themselves."""

import re

from distlimit_async.backends.sql.postgres.session import Silence
from distlimit_async.backends.sql.postgres.url import Target
from distlimit_async.errors import BackendMisconfigured, BackendUnavailable, LimiterError

_BAD_OPTION = "remove or correct that option of the URL"
_BAD_LOGIN = "check the URL's user and password"
_NO_DATABASE = "create the database, or correct its name in the URL"
_NO_RIGHT = (
    "the role needs the right to connect, and GRANT SELECT, INSERT, UPDATE, DELETE on the table"
)

# By SQLSTATE, or by its first two characters.
_REMEDIES = {
    "28": _BAD_LOGIN,
    "3D": _NO_DATABASE,
    "3F": "create the schema, or choose another with schema=",
    "42": "the table must be this library's own, and the role needs the right to read and write it",
    "42501": _NO_RIGHT,
}
# libpq gives no code for what happens before the login ends, and PgBouncer one code for everything.
_WITHOUT_A_CODE = None, "08P01"
_WILL_PASS = re.compile(
    "too many|connection slots|no more connections|max client|starting up|shutting down|recovery"
    "|not (yet |currently )?accepting|read-only|standby|time(d )?out|closed the connection",
    re.IGNORECASE,
)
_REMEDIES_BY_WORDS = {
    "database .*does not exist|no such database": _NO_DATABASE,
    "permission denied for database": _NO_RIGHT,
    "channel binding": "channel_binding=require needs TLS, and a login by SCRAM",
    "authentication (method|requirement)": "check the URL's require_auth",
    "does not support SSL": "turn TLS on in the server, or correct the URL's sslmode",
    "only supports protocol": "remove the URL's min_protocol_version",
    "GSSAPI encryption": "check the URL's gssencmode",
    # After a refusal with TLS, libpq tries without, and adds that attempt's error.
    "(password|SASL) authentication failed": _BAD_LOGIN,
    "certificate|private key": "check the URL's sslmode, sslrootcert, sslcert and sslkey",
    "pg_hba.conf|insecure|SSL (connection is )?required": "check sslmode, and who may connect",
    "authentication failed|password|no such user|user not found|role .*(not exist|not permitted)": (
        _BAD_LOGIN
    ),
    "parameter|invalid .*(value|option|argument)|service|could not match|unknown address": (
        _BAD_OPTION
    ),
}
_POOLERS_HINT = "; behind a pooler, choose a schema with schema="


def translated(error: Exception, name: str, target: Target) -> LimiterError:
    """What a caller is told of this error. `name` stands for the database in the message."""
    if isinstance(error, LimiterError):
        return error
    failure: LimiterError
    lines = dict.fromkeys(str(error).splitlines())  # Two attempts may have met the same refusal.
    said = " ".join(" ".join(lines).split()) or type(error).__name__
    if remedy := _remedy_for(getattr(error, "sqlstate", None), said, target):
        failure = BackendMisconfigured(f"cannot use {name}: {said}; {remedy}")
    elif isinstance(error, Silence):
        waited = f"{error.seconds:g} s"
        failure = BackendUnavailable(f"{name} did not answer, or a key stayed locked, for {waited}")
    else:
        failure = BackendUnavailable(f"{name}: {said}")
    failure.__cause__ = error
    return failure


def _remedy_for(code: str | None, said: str, target: Target) -> str | None:
    if code is not None and code not in _WITHOUT_A_CODE:
        return _REMEDIES.get(code) or _REMEDIES.get(code[:2])
    if "unsupported startup parameter" in said:  # PgBouncer names only libpq's option.
        hint = _POOLERS_HINT if target.has_search_path else ""
        return f"{_BAD_OPTION} ({target.options.get('options', '')}){hint}"
    if target.options.get("sslnegotiation") == "direct" and "SSL" in said:
        return "sslnegotiation=direct needs PostgreSQL 17, or a proxy that offers it"
    # What is in quotes, or comes before "failed:", is a name of the user's.
    reason = re.sub(r"connection to server .*? failed: ?", "", said)
    words = re.sub('"[^"]*"', '""', reason)
    if _WILL_PASS.search(words):
        return None
    for pattern, remedy in _REMEDIES_BY_WORDS.items():
        if re.search(pattern, words, re.IGNORECASE):
            return remedy
    # A server that speaks another language still quotes the name that it objects to.
    names = filter(None, map(target.options.get, ("user", "dbname")))
    if any(re.search(rf'["«»„“] ?{re.escape(name)} ?["«»“”]', reason) for name in names):
        return "check the URL's user, password and database"
    return None
