"""A real grpc.aio server and channel on loopback."""

import asyncio
import gc
import json
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager

import grpc
import pytest

from distlimit_async import AdaptiveCost, AsyncLimiter, Limiter
from distlimit_async._core.stepping import run_blocking
from distlimit_async.integrations.grpc import RateLimitInterceptor, current_permit
from tests.support.servers import HOST
from tests.web.limiters import ONE_SLOT, queued, released, slots_in_use

EXHAUSTED = grpc.StatusCode.RESOURCE_EXHAUSTED
READER = "stream_unary.coroutine"  # the one method that reads its stream of requests


def handlers(work):
    """Every form of method. Each calls `work`, and answers with what is left of its permit."""

    def answer():
        work()
        return b"%d" % permit.remaining if (permit := current_permit()) else b"free"

    async def coroutine(request, context):
        return answer()

    async def async_generator(request, context):
        yield b"first"
        yield answer()

    async def writer(request, context):
        await context.write(b"first")
        await context.write(answer())

    def generator(request, context):
        yield b"first"
        yield answer()

    def function(request, context):
        return answer()

    async def reader(requests, context):
        assert [each async for each in requests] == [b"a", b"b"]
        return answer()

    return {
        "unary_unary.coroutine": coroutine,
        "unary_unary.function": function,
        "unary_stream.async_generator": async_generator,
        "unary_stream.writer": writer,
        "unary_stream.generator": generator,
        READER: reader,
        "stream_unary.function": function,
        "stream_stream.async_generator": async_generator,
        "stream_stream.writer": writer,
        "stream_stream.generator": generator,
    }


FORMS = list(handlers(None))


@asynccontextmanager
async def serving(
    limiter, work=lambda: None, *, address=None, channel_options=(), outer=(), **options
):
    """Yields a function that calls a method, and returns the messages that it sent."""
    methods = {
        name: getattr(grpc, f"{name.partition('.')[0]}_rpc_method_handler")(method)
        for name, method in handlers(work).items()
    }
    with ThreadPoolExecutor(4) as pool:
        server = grpc.aio.server(
            pool,
            handlers=[grpc.method_handlers_generic_handler("test", methods)],
            interceptors=[*outer, RateLimitInterceptor(limiter, **options)],
        )
        port = server.add_insecure_port(address or f"{HOST}:0")
        await server.start()
        settings = [("grpc.enable_http_proxy", 0), *channel_options]
        async with grpc.aio.insecure_channel(address or f"{HOST}:{port}", settings) as channel:

            async def call(name=FORMS[0], request=b"a", received=None, silent=False, **options):
                kind, received = name.partition(".")[0], [] if received is None else received
                if kind.startswith("stream"):
                    is_read = name == READER and not silent
                    request = iter([b"a", b"b"]) if is_read else silence()
                rpc = getattr(channel, kind)(f"/test/{name}")(request, timeout=30, **options)
                if kind.endswith("unary"):
                    return [await rpc]
                async for message in rpc:
                    received.append(message)
                return received

            try:
                yield call
            finally:
                await server.stop(None)
                await asyncio.to_thread(pool.shutdown)  # Its threads may still need the loop.


async def silence():
    """Sends nothing, as grpc's client reports a write that crosses a call's end as INTERNAL."""
    await asyncio.Event().wait()
    yield


async def failure(call):
    """The status and the pushback of a call that fails."""
    with pytest.raises(grpc.aio.AioRpcError) as caught:
        await call
    return caught.value.code(), caught.value.trailing_metadata().get("grpc-retry-pushback-ms")


@pytest.mark.parametrize("form", FORMS)
async def test_a_call_that_an_inner_interceptor_refuses_costs_nothing_outside(limited, form):
    quota, flood = limited("99/day"), limited("99/day")
    outer = [RateLimitInterceptor(flood, key="k", charge_if=lambda code: True)]
    outer.append(RateLimitInterceptor(quota, key="k"))
    async with serving(limited("1/minute"), outer=outer) as call:
        await call(form)
        for _ in range(2):
            assert (await failure(call(form, silent=True)))[0] == EXHAUSTED
    assert [(await each.usage("k"))["1d"].used for each in (quota, flood)] == [1, 3]


@pytest.mark.parametrize("form", FORMS)
async def test_a_call_that_succeeds_can_be_free(limited, form):
    limiter = limited("1/hour")
    async with serving(limiter, key="k", charge_if=lambda code: code != grpc.StatusCode.OK) as call:
        assert [(await call(form))[-1] for _ in range(2)] == [b"0"] * 2
    assert await limiter.peek("k")


async def test_only_the_methods_named_are_charged(limited):
    async with serving(limited("1/hour"), methods=f"/test/{FORMS[1]}") as call:
        assert [await call(form) for form in FORMS[:2]] == [[b"free"], [b"0"]]
    with pytest.raises(ValueError, match=r"methods takes full names.*POST"):
        RateLimitInterceptor(None, methods=["POST"])
    with pytest.raises(TypeError, match="no option 'headers'"):
        RateLimitInterceptor(None, headers=False)


async def test_a_blocking_limiter_is_told_of_at_the_first_call():
    async with serving(Limiter("1/s")) as call:
        with pytest.raises(grpc.aio.AioRpcError, match="must be an AsyncLimiter here"):
            await call()


@pytest.mark.parametrize("form", FORMS)
async def test_a_call_is_charged_once_and_then_pushed_back(limited, clock, form):
    served = []
    async with serving(limited("2/minute"), lambda: served.append(1)) as call:
        assert [(await call(form))[-1] for _ in range(2)] == [b"1", b"0"]
        clock.advance(0.2504)
        assert await failure(call(form, silent=True)) == (EXHAUSTED, "59750")
    assert len(served) == 2


@pytest.mark.parametrize("form", FORMS)
async def test_a_refusal_from_the_method_gets_the_same_status(form):
    inner, received = Limiter("1/hour"), []
    inner.acquire()
    async with serving(None, lambda: inner.acquire(max_wait=0)) as call:
        code, pushback = await failure(call(form, received=received))
    assert code == EXHAUSTED
    assert 3_000_000 < int(pushback) <= 3_600_000
    assert received == ([b"first"] if "_stream" in form else [])


async def test_a_cost_that_the_method_itself_cannot_fit_is_its_own_error():
    async with serving(None, lambda: Limiter("1/hour").acquire(cost=2)) as call:
        assert await failure(call()) == (grpc.StatusCode.UNKNOWN, None)


@pytest.mark.parametrize("form", [form for form in FORMS if form.startswith("unary")])
async def test_a_client_with_a_retry_policy_comes_back_after_the_pushback(limited, form):
    policy = {
        "maxAttempts": 5,
        "initialBackoff": "100s",  # Beyond the deadline, so only the pushback can bring it back.
        "maxBackoff": "100s",
        "backoffMultiplier": 1,
        "retryableStatusCodes": ["RESOURCE_EXHAUSTED"],
    }
    config = json.dumps({"methodConfig": [{"name": [{}], "retryPolicy": policy}]})
    attempts, limiter = [], limited("1/second")
    await limiter.block("1", 0.05)

    async def key(rpc):
        attempts.append(rpc)
        return len(attempts)

    async with serving(limiter, key=key, channel_options=[("grpc.service_config", config)]) as call:
        assert (await call(form))[-1] == b"0"
    assert len(attempts) == 2


async def test_functions_are_given_the_method_metadata_and_message(limited):
    limiter = limited("5/minute")

    async def tier(rpc):
        return None if rpc.method.endswith("function") else limiter

    options = {"key": lambda rpc: rpc.metadata["user"], "cost": lambda rpc: len(rpc.request or "s")}
    async with serving(tier, **options) as call:
        ann = {"metadata": [("user", "ann")]}
        assert await call(request=b"abc", **ann) == [b"2"]
        assert await call(READER, **ann) == [b"1"]
        assert await call("unary_unary.function") == [b"free"]
        assert await failure(call(request=b"too long", **ann)) == (EXHAUSTED, "-1")
    assert (await limiter.peek("ann")).remaining == 1


async def test_exempt_and_unknown_methods_are_free(limited):
    async with serving(limited("1/minute"), exempt=f"/test/{FORMS[1]}") as call:
        assert await call(FORMS[1]) == [b"free"]
        assert await failure(call("unary_unary.missing")) == (grpc.StatusCode.UNIMPLEMENTED, None)
        assert await call() == [b"0"]


@pytest.mark.parametrize(("trusted", "key"), [((), HOST), (HOST, "192.0.2.7")])
async def test_the_key_is_the_clients_address(limited, trusted, key):
    limiter = limited("1/minute")
    async with serving(limiter, trusted_proxies=trusted) as call:
        await call(metadata=[("x-forwarded-for", "198.51.100.9"), ("x-forwarded-for", "192.0.2.7")])
    assert not await limiter.peek(key)


async def test_the_peer_of_a_unix_socket(limited):
    limiter = limited("1/minute")
    with tempfile.TemporaryDirectory() as folder:  # pytest's own is too long for a socket's name.
        async with serving(limiter, address=f"unix:{folder}/rpc") as call:
            await call()
    assert not await limiter.peek("unix")


@pytest.mark.parametrize("form", FORMS[:2])
async def test_it_waits_when_told_to(limited, clock, form):
    limiter = limited("1/second")
    async with serving(limiter, max_wait=2) as call:
        await call(form)
        waiting = await queued(limiter, call(form))
        clock.advance(1)
        assert await waiting == [b"0"]


async def test_a_client_that_gives_up_leaves_the_queue(limited):
    limiter = limited("1/second")
    async with serving(limiter, max_wait=2) as call, asyncio.timeout(30):
        await call()
        (await queued(limiter, call())).cancel()
        while limiter.waiters:
            await asyncio.sleep(0.001)
    assert limiter.waiters == 0


async def test_a_pushback_fits_in_32_bits(limited):
    limiter = limited("1/second")
    await limiter.block(HOST, 365 * 86400)
    async with serving(limiter) as call:
        assert await failure(call()) == (EXHAUSTED, str(2**31 - 1))


async def test_a_suspended_plan_is_told_not_to_retry(limited):
    async with serving(limited("1/second").with_amounts(0)) as call:
        assert await failure(call()) == (EXHAUSTED, "-1")


async def test_an_outage_is_unavailable(dead_backend):
    async with serving(AsyncLimiter("1/s", dead_backend, name="rpc")) as call:
        assert await failure(call()) == (grpc.StatusCode.UNAVAILABLE, "1000")


async def test_an_adaptive_cost_times_unary_calls_only(limited, clock):
    cost = AdaptiveCost(unit=1, clock=clock)
    async with serving(limited("100/hour"), lambda: clock.advance(4), cost=cost) as call:
        assert [await call(), await call()] == [[b"99"], [b"95"]]
        await call("unary_stream.writer")
    assert cost.averages == {f"RPC /test/{FORMS[0]}": 4}


@pytest.mark.parametrize("form", FORMS)
async def test_a_slot_is_held_while_the_method_runs_and_released_after_an_error(limited, form):
    limiter, seen = limited(ONE_SLOT), []

    def work():
        seen.append(run_blocking(slots_in_use(limiter, "k")))
        assert len(seen) == 1

    async with serving(limiter, work, key="k") as call:
        await call(form)
        await released(limiter, "k")
        with pytest.raises(grpc.aio.AioRpcError):
            await call(form)
        await released(limiter, "k")
    assert seen == [1, 1]


@pytest.mark.parametrize("waits", [True, False], ids=["in the method", "on a write"])
async def test_a_slot_is_released_when_the_client_of_a_stream_goes_away(limited, waits):
    async def endless(request, context):
        while True:
            yield bytes(10**6)
            if waits:
                await asyncio.Event().wait()

    limiter, methods = limited(ONE_SLOT), {"endless": grpc.unary_stream_rpc_method_handler(endless)}
    server = grpc.aio.server(
        handlers=[grpc.method_handlers_generic_handler("test", methods)],
        interceptors=[RateLimitInterceptor(limiter, key="k")],
    )
    address = f"{HOST}:{server.add_insecure_port(f'{HOST}:0')}"
    await server.start()
    try:
        async with grpc.aio.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
            rpc = channel.unary_stream("/test/endless")(b"")
            await rpc.read()
            assert await slots_in_use(limiter, "k") == 1
            rpc.cancel()
            await released(limiter, "k")
    finally:
        await server.stop(None)


# It has a process of its own, because grpc never frees the thread of such a stream.
ABANDONED_PLAIN_STREAM = f"""
import asyncio, itertools, os
from concurrent.futures import ThreadPoolExecutor
import grpc
from distlimit_async import AsyncLimiter, Concurrency
from distlimit_async.integrations.grpc import RateLimitInterceptor

def endless(request, context):
    yield from itertools.repeat(b"more")

async def main():
    limiter = AsyncLimiter(Concurrency(1))
    methods = dict(endless=grpc.unary_stream_rpc_method_handler(endless))
    server = grpc.aio.server(
        ThreadPoolExecutor(),
        handlers=[grpc.method_handlers_generic_handler("test", methods)],
        interceptors=[RateLimitInterceptor(limiter, key="k")],
    )
    port = server.add_insecure_port("{HOST}:0")
    await server.start()
    channel = grpc.aio.insecure_channel(f"{HOST}:{{port}}", [("grpc.enable_http_proxy", 0)])
    rpc = channel.unary_stream("/test/endless")(b"")
    await rpc.read()
    print((await limiter.peek("k")).remaining, flush=True)
    rpc.cancel()
    try:
        print(bool(await limiter.acquire("k", max_wait=15)), flush=True)
    finally:
        os._exit(0)

asyncio.run(main())
"""


def test_a_slot_is_released_when_the_client_of_a_plain_stream_goes_away():
    command = [sys.executable, "-c", ABANDONED_PLAIN_STREAM]
    done = subprocess.run(command, capture_output=True, text=True, timeout=50)
    assert done.stdout.split() == ["0", "True"], done.stderr


@pytest.mark.parametrize("form", [form for form in FORMS if form.startswith("unary")])
async def test_a_call_whose_client_goes_away_stops_waiting(limited, clock, caplog, form):
    limiter, served = limited("1/minute"), []
    async with serving(limiter, lambda: served.append(1), key="k", max_wait=90) as call:
        await call(form)
        (await queued(limiter, call(form))).cancel()
        try:
            async with asyncio.timeout(30):
                while limiter.waiters:
                    await asyncio.sleep(0.001)
        finally:
            clock.advance(60)
    gc.collect()
    assert (served, (await limiter.peek("k")).remaining, caplog.text) == ([1], 1, "")
