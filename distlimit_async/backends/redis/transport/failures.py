"""Sorts what goes wrong into a redirect, a misconfiguration or an outage.

The misconfigurations are listed, and whatever else a server or the network reports is an outage:
proxies and vendors have their own words for trouble, and no list of those could be complete.
"""

import re
import ssl

from redis import exceptions

from distlimit_async.errors import BackendMisconfigured, BackendUnavailable, LimiterError

REDIRECTS = ("MOVED", "ASK", "TRYAGAIN")

# redis-py strips the code from the replies that it has a class for. Subclasses come first.
_CODES = {
    exceptions.NoScriptError: "NOSCRIPT",
    exceptions.MovedError: "MOVED",
    exceptions.AskError: "ASK",
    exceptions.TryAgainError: "TRYAGAIN",
    exceptions.ClusterCrossSlotError: "CROSSSLOT",
    exceptions.NoPermissionError: "NOPERM",
}

_CHECK_LOGIN = "check the user name and password"
_GRANT = "grant the user the commands and keys that it lacks, as `distlimit doctor` tells"
_CHECK_SERVER = "check that the URL names Redis 6.2 or later, or Valkey, with scripts allowed"
_CHECK_TLS = "check the URL's scheme and host, and its ssl_ca_certs, ssl_certfile and ssl_keyfile"
_IF_IT_LASTS = "if this lasts, check the server and the way to it with `distlimit doctor`"

# What to do about each misconfiguration, by its class or by a pattern in the server's reply.
_BY_CLASS = {
    exceptions.AuthenticationError: _CHECK_LOGIN,
    exceptions.AuthenticationWrongNumberOfArgsError: _CHECK_LOGIN,
    exceptions.AuthorizationError: _CHECK_TLS,
    exceptions.NoPermissionError: _GRANT,
    exceptions.InvalidResponse: _CHECK_SERVER,
    exceptions.DataError: "check the connection's options",
}
_BY_REPLY = {
    r"\b(NOAUTH|WRONGPASS)\b|(invalid|wrong|without any) (username|password)": _CHECK_LOGIN,
    r"authentication (required|failed)|unauthenticated|no password is set": _CHECK_LOGIN,
    r"\bNOPERM\b|ACL failure|user executing the script|no permissions": _GRANT,
    r"^DENIED\b": "give the server a password, or turn its protected mode off",
    r"DB index|SELECT is not allowed|only 0th database": "choose a database that it has, like /0",
    r"cluster support disabled": "this is no cluster, so leave +cluster out of the URL",
    r"(unknown|unsupported) (\w+ )?(sub)?command|wrong number of arg": _CHECK_SERVER,
    r"command.* not (allowed from script|supported|available)|undeclared key": _CHECK_SERVER,
    # A refusal that passes through a script, such as OOM, has its position after an "@".
    r"Error compiling script|(?<!@)user_script:\d+:": "check the Lua of any strategy of your own",
    r"^WRONGTYPE\b": "choose a prefix that nothing else uses",
}
# A server refuses these before a script starts, or at its first write.
_NOT_RUN = re.compile(r"\b(OOM|READONLY|BUSY|LOADING|MISCONF|NOREPLICAS|MASTERDOWN|CLUSTERDOWN)\b")
# OpenSSL's reasons. Its others, such as a record that was cut short, are the network's doing.
_TLS_MISTAKE = re.compile(
    r"CERTIFICATE|UNKNOWN_CA|PEM|KEY_VALUES|CIPHER|HANDSHAKE_FAILURE|VERSION|PROTOCOL", re.ASCII
)


def code_of(error: BaseException) -> str:
    """The code of an error reply, such as NOSCRIPT."""
    for kind, code in _CODES.items():
        if isinstance(error, kind):
            return code
    return str(error).partition(" ")[0]


def says_not_run(reply: BaseException) -> bool:
    """Whether an error reply proves that nothing was written. A proxy's own words do not."""
    by_class = exceptions.OutOfMemoryError, exceptions.ReadOnlyError, exceptions.ClusterDownError
    return isinstance(reply, by_class) or bool(_NOT_RUN.search(str(reply)))


def remedy_for(error: BaseException) -> str | None:
    """What to do about a misconfiguration. None for an outage."""
    if not isinstance(error, exceptions.RedisError | OSError):
        return "check the backend's options"  # neither the server nor the network raised this
    for kind, remedy in _BY_CLASS.items():
        if isinstance(error, kind):
            return remedy
    if isinstance(error, exceptions.ResponseError):
        if code_of(error) in (*REDIRECTS, "CROSSSLOT"):
            return "it is a cluster node; use a redis+cluster:// URL"
        found = (
            remedy for reply, remedy in _BY_REPLY.items() if re.search(reply, str(error), re.I)
        )
        return next(found, None)
    for cause in error, error.__cause__ or error.__context__:
        if isinstance(cause, ssl.SSLError) and not isinstance(cause, ssl.SSLEOFError):
            return _CHECK_TLS if _TLS_MISTAKE.search(str(cause)) else None
    return None


def translate(error: BaseException, node: str) -> LimiterError:
    """The error that callers see, which says what was seen and what to do."""
    if isinstance(error, LimiterError):
        return error
    seen = f"{type(error).__name__}: {error}"
    failure: LimiterError
    if remedy := remedy_for(error):
        failure = BackendMisconfigured(
            f"Redis at {node} cannot be used as it is set up ({seen}); {remedy}"
        )
    else:
        failure = BackendUnavailable(f"Redis at {node} is unavailable ({seen}); {_IF_IT_LASTS}")
    failure.__cause__ = error
    return failure


def no_answer(node: str, timeout: float) -> BackendUnavailable:
    return BackendUnavailable(
        f"Redis at {node} did not answer within {timeout:g} s; {_IF_IT_LASTS}"
    )
