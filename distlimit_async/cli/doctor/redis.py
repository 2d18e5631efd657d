"""What `doctor` asks of each Redis server."""

import asyncio
import hashlib
import secrets
from collections.abc import AsyncIterator, Sequence
from typing import Any, NamedTuple

from redis.exceptions import AuthenticationError, ResponseError

from distlimit_async import BackendMisconfigured, LimiterError, RedisBackend, Strategy
from distlimit_async.backends.redis import inspection, layout
from distlimit_async.backends.redis.inspection import Node, pattern
from distlimit_async.backends.redis.survey import Kind
from distlimit_async.backends.redis.transport.failures import remedy_for
from distlimit_async.cli.doctor.findings import Findings, Result, decision, round_trip
from distlimit_async.units import DAY

_OLDEST = (6, 2)
_MOST_TRIES = 2000  # to find a key in one of a cluster node's slots
_PLAIN_TRIES = 16  # to find one that is not in them
_NOTHING = "return 1"

# Each command that the limiter's script uses, but for TIME. The list commands meet a string, so
# WRONGTYPE means that they are allowed, and no key is ever without a TTL.
_TRY_COMMANDS = """
local refused = {}
local function try(name, ...)
  local reply = redis.pcall(name, KEYS[1], ...)
  local err = type(reply) == 'table' and reply.err
  if err and not (err:find('WRONGTYPE') or err:find('no such key')) then
    table.insert(refused, {name, err})
    return false
  end
  return true
end
if try('SET', '', 'PX', '1000') then try('RPUSH', '') end
try('MGET') try('EXISTS') try('LINDEX', '0') try('LSET', '0', '') try('LTRIM', '0', '0')
try('PEXPIRE', '1000') try('DEL')
return refused
"""
_NO_WRITES = {
    "READONLY": "connect to the primary, or through Sentinel with a redis+sentinel URL",
    "OOM": "raise maxmemory, or free some memory",
    "MISCONF": "the server cannot save to disk; see its log",
    "NOREPLICAS": "bring back its replicas, or lower min-replicas-to-write",
}


async def examine(
    backend: RedisBackend, namespace: str, limits: Sequence[Strategy] = ()
) -> Findings:
    """Check every primary, and then, if they pass, make real calls and count them."""
    whole = inspection.address(backend)
    try:
        nodes = await inspection.primaries(backend)
    except LimiterError as error:
        return {whole: [_unreachable(error)]}

    async def results_for(node: Node) -> list[Result]:
        results = []
        try:
            async for result in _checks(backend, namespace, node, limits):
                results.append(result)
        except LimiterError as error:
            results.append(_unreachable(error))
        return results

    each = await asyncio.gather(*map(results_for, nodes))
    findings = {node.address: results for node, results in zip(nodes, each, strict=True)}
    if all(result.status != "failed" for results in each for result in results):
        mend = "the server must run Lua as Redis 6.2 does; behind a proxy, leave sharded out"
        findings.setdefault(whole, []).append(await decision(backend, namespace, mend))
    return findings


async def _checks(
    backend: RedisBackend, namespace: str, node: Node, limits: Sequence[Strategy]
) -> AsyncIterator[Result]:
    info = await _info(node)
    yield Result("reach", "ok", "connected")
    yield _version(info)
    yield (endpoint := await _endpoint(backend, namespace, node, info))
    if endpoint.status == "failed":
        return
    script = await _script_runner(backend, namespace, node)
    if script is None:
        mend = "use redis+cluster://HOSTS, and check that the node has slots"
        yield Result("scripts", "failed", "the node redirects to others", mend)
        return
    yield (scripts := await _scripts(backend, script))
    if scripts.status != "failed":
        yield await _time(backend, script)
        yield await _permissions(backend, script)
        yield await _scanning(script)
    yield _eviction(info)
    yield await _persistence(node, info, limits)
    yield await round_trip(lambda: script.run(_NOTHING))  # A proxy would answer a PING itself.


def _unreachable(error: LimiterError) -> Result:
    mend = "check the URL's host, port and scheme (rediss for TLS), and that the server runs"
    if isinstance(error.__cause__, AuthenticationError):
        mend = "put the right user and password in the URL, with any / ? # % percent-encoded"
    elif isinstance(error.__cause__, ResponseError):
        mend = "check the URL's scheme and database; a user may need +select or +cluster|slots"
    return Result("reach", "failed", str(error), mend)


async def _info(node: Node) -> dict[str, str]:
    """Empty where INFO is refused."""
    if isinstance(reply := await node.attempt_optional("INFO"), ResponseError):
        return {}
    return dict(line.partition(":")[::2] for line in reply.decode(errors="replace").splitlines())


def _version(info: dict[str, str]) -> Result:
    """Only the calls can fail a server, as one that is not Redis may give any version."""
    for server in "valkey", "kvrocks", "dragonfly":
        if version := info.get(f"{server}_version"):
            return Result("version", "ok", f"{server.title()} {version}")
    if not (version := info.get("redis_version")):
        return Result("version", "unknown", "INFO does not tell; Redis 6.2 or later is needed")
    if tuple(int(part) for part in version.split(".")[:2] if part.isdigit()) < _OLDEST:
        mend = "if it really is Redis, upgrade to 6.2 or later, or to Valkey"
        return Result("version", "warning", f"Redis {version}", mend)
    return Result("version", "ok", f"Redis {version}")


async def _endpoint(
    backend: RedisBackend, namespace: str, node: Node, info: dict[str, str]
) -> Result:
    if inspection.is_cluster(backend):
        return Result("topology", "ok", "a primary of a cluster")
    if not inspection.is_plain(backend):
        return Result("topology", "ok", "the primary that the sentinels name")
    if "sentinel" in (info.get("redis_mode"), info.get("server_mode")):
        return Result(
            "topology", "failed", "this is a sentinel", "use redis+sentinel://HOSTS/SERVICE"
        )
    try:
        kind = await node.survey(layout.head(backend.prefix, namespace))
    except BackendMisconfigured as error:
        found, _, mend = str(error).rpartition("; ")
        return Result("topology", "failed", found, mend)
    setting = inspection.sharded_setting(backend)
    if kind is Kind.UNKNOWN:
        return Result("topology", "unknown", kind.value)
    if kind is not Kind.WHOLE and setting is False:
        return Result(
            "topology", "warning", f"{kind.value}, but sharded=False", "leave sharded out"
        )
    how = "calls share scripts" if kind is Kind.WHOLE and not setting else "a script for each key"
    return Result("topology", "ok", f"{kind.value}: {how}")


class _ScriptRunner(NamedTuple):
    """Runs scripts on one node. They all name a key, as some hosts refuse those that do not."""

    node: Node
    key: str

    async def run(self, script: str, command: str = "EVAL") -> Any:
        return await self.node.attempt(command, script, 1, self.key)


async def _script_runner(backend: RedisBackend, namespace: str, node: Node) -> _ScriptRunner | None:
    """One with a key that is this node's. None if a plain URL's keys are not all its own."""
    is_cluster = inspection.is_cluster(backend)
    for _ in range(_MOST_TRIES if is_cluster else _PLAIN_TRIES):
        key = inspection.scratch_name(backend, namespace, secrets.token_hex(8))
        runner = _ScriptRunner(node, key)
        is_own = not inspection.is_redirect(await runner.run(_NOTHING))
        if is_own == is_cluster:
            break
    return runner if is_own else None


async def _scripts(backend: RedisBackend, script: _ScriptRunner) -> Result:
    sha = hashlib.sha1(_NOTHING.encode(), usedforsecurity=False).hexdigest()
    for command, text in ("EVAL", _NOTHING), ("EVALSHA", sha):
        if isinstance(reply := await script.run(text, command), ResponseError):
            found, said = f"{command}: {reply}", str(reply).lower()
            if said.startswith("busy"):
                mend = "another script is running; wait for it, or SCRIPT KILL"
            elif "cluster" in said or "slot" in said:
                mend = "bring back the cluster's missing nodes; see CLUSTER INFO"
            elif "permissions to access" in said:
                mend = f"let the user reach the keys: ACL SETUSER <user> ~{pattern(backend)}"
                return Result("permissions", "failed", found, mend)
            elif remedy_for(reply):
                mend = "ACL SETUSER <user> +eval +evalsha, or use a server that allows Lua"
            else:
                mend = "check the server, and if it is a proxy the servers behind it"
            return Result("scripts", "failed", found, mend)
    return Result("scripts", "ok", "EVAL and EVALSHA run")


async def _time(backend: RedisBackend, script: _ScriptRunner) -> Result:
    if not inspection.uses_server_time(backend):
        return Result("time", "ok", "not needed, as the backend has a clock of its own")
    if isinstance(reply := await script.run("return redis.call('TIME')"), ResponseError):
        mend = "ACL SETUSER <user> +time, or else use RedisBackend(..., clock=time.time)"
        return Result("time", "failed", f"scripts may not call TIME: {reply}", mend)
    return Result("time", "ok", "scripts can read the server's clock")


async def _permissions(backend: RedisBackend, script: _ScriptRunner) -> Result:
    node = script.node
    if isinstance(reply := await script.run(_TRY_COMMANDS), ResponseError):
        return Result(
            "permissions", "failed", str(reply), "the server must run Lua as Redis 6.2 does"
        )
    refused = {name.decode(): why.decode(errors="replace") for name, why in reply}
    for code, mend in _NO_WRITES.items():
        if code in refused.get("SET", ""):
            return Result("permissions", "failed", f"writes are refused: {refused['SET']}", mend)
    if inspection.is_cluster(backend) and isinstance(await node.attempt("ASKING"), ResponseError):
        refused["ASKING"] = ""
    if refused:
        # RPUSH is tried only after SET.
        needed = [*refused, *(["RPUSH"] if "SET" in refused else [])]
        mend = "ACL SETUSER <user> " + " ".join(f"+{name.lower()}" for name in needed)
        return Result("permissions", "failed", f"refused: {', '.join(refused)}", mend)
    return Result("permissions", "ok", "every command that the limiter uses is allowed")


async def _scanning(script: _ScriptRunner) -> Result:
    for command, rest in ("SCAN", ", '0', 'COUNT', '1'"), ("DBSIZE", ""):
        if isinstance(await script.run(f"redis.call('{command}'{rest})"), ResponseError):
            found = f"scripts may not call {command}, which scan, overrides, forget and top need"
            return Result("scan", "warning", found, "ACL SETUSER <user> +scan +dbsize")
    return Result("scan", "ok", "the keys can be listed")


def _eviction(info: dict[str, str]) -> Result:
    if not (policy := info.get("maxmemory_policy")):
        return Result("eviction", "unknown", "INFO does not tell; the policy should be noeviction")
    if policy == "noeviction":
        return Result("eviction", "ok", policy)
    if info.get("maxmemory") == "0":
        return Result("eviction", "ok", f"{policy}, but with no maxmemory nothing is evicted")
    found = f"{policy}: a full server drops counts and blocks, which silently resets limits"
    mend = "CONFIG SET maxmemory-policy noeviction, or keep limits apart from the cache"
    return Result("eviction", "warning", found, mend)


async def _persistence(node: Node, info: dict[str, str], limits: Sequence[Strategy]) -> Result:
    if info.get("aof_enabled") == "1" or "kvrocks_version" in info:
        return Result("persistence", "ok", "each write is logged to disk")
    reply = await node.attempt_optional("CONFIG", "GET", "save")
    if isinstance(reply, ResponseError) or not reply:
        return Result("persistence", "unknown", "CONFIG does not tell whether counts are saved")
    if reply[1]:
        found = "snapshots only, so a crash forgets the calls since the last"
        return Result("persistence", "ok", found)
    found = "nothing is saved, so a restart forgets the counts"
    if quotas := [each for each in limits if each.span >= DAY and not each.is_leased]:
        mend = "CONFIG SET appendonly yes, or keep long quotas in PostgreSQL"
        return Result("persistence", "warning", f"{found}, all of {quotas[0]!r} among them", mend)
    return Result("persistence", "ok", found)
