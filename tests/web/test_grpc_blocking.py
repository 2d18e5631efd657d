"""A real blocking gRPC server and channel on loopback."""

import itertools
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import grpc
import pytest

from distlimit_async import AsyncLimiter, Limiter, MemoryBackend
from distlimit_async.integrations.grpc import RateLimitInterceptor, current_permit
from tests.support.servers import HOST, wait_until
from tests.web.limiters import ONE_SLOT

Code = grpc.StatusCode


def login(request, context):
    if request == b"aborted":
        context.abort(Code.UNAUTHENTICATED, "no")
    if request == b"set":
        context.set_code(Code.UNAUTHENTICATED)
    return b"%d" % current_permit().remaining


def count(request, context):
    yield from (b"%d" % number for number in itertools.islice(itertools.count(), int(request)))


@pytest.fixture
def serve():
    """Starts a server with these interceptors, and gives its unary and its streaming method."""
    methods = {
        "login": grpc.unary_unary_rpc_method_handler(login),
        "count": grpc.unary_stream_rpc_method_handler(count),
    }
    with ExitStack() as stack:

        def start(*interceptors):
            pool = stack.enter_context(ThreadPoolExecutor(4))
            handlers = [grpc.method_handlers_generic_handler("test", methods)]
            server = grpc.server(pool, handlers, interceptors)
            address = f"{HOST}:{server.add_insecure_port(f'{HOST}:0')}"
            server.start()
            stack.callback(lambda: server.stop(None).wait())
            channel = grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)])
            stack.enter_context(channel)
            return channel.unary_unary("/test/login"), channel.unary_stream("/test/count")

        yield start


def failure(call):
    with pytest.raises(grpc.RpcError) as caught:
        list(call())
    return caught.value.code(), dict(caught.value.trailing_metadata()).get("grpc-retry-pushback-ms")


def test_calls_are_charged_and_pushed_back_and_layers_add_up(serve, clock):
    quota, burst = (Limiter(r, MemoryBackend(clock=clock), name="a") for r in ("9/day", "2/minute"))
    unary, stream = serve(RateLimitInterceptor(quota), RateLimitInterceptor(burst))
    assert (unary(b"", timeout=30), list(stream(b"2", timeout=30))) == (b"1", [b"0", b"1"])
    for method in unary, stream:
        assert failure(lambda m=method: m(b"1", timeout=30)) == (Code.RESOURCE_EXHAUSTED, "60000")
    assert quota.usage(HOST)["1d"].used == 2


@pytest.mark.parametrize("how", [b"aborted", b"set"])
def test_only_failures_count(serve, how):
    limiter = Limiter("2/hour")
    unary, _ = serve(RateLimitInterceptor(limiter, charge_if=lambda code: code != Code.OK))
    assert [unary(b"", timeout=30) for _ in range(3)] == [b"1"] * 3
    codes = [failure(lambda: unary(how, timeout=30))[0] for _ in range(3)]
    assert codes == [Code.UNAUTHENTICATED, Code.UNAUTHENTICATED, Code.RESOURCE_EXHAUSTED]


def test_a_stream_holds_its_slot_until_its_client_goes_away(serve):
    limiter = Limiter(ONE_SLOT)
    unary, stream = serve(RateLimitInterceptor(limiter))
    endless = stream(b"1000000000", timeout=30)
    next(endless)
    assert failure(lambda: unary(b"", timeout=30))[0] == Code.RESOURCE_EXHAUSTED
    endless.cancel()
    wait_until(lambda: limiter.peek(HOST), "the slot to be released")
    assert [unary(b"", timeout=30) for _ in range(2)] == [b"0"] * 2


def test_an_async_limiter_is_told_of_at_the_first_call(serve):
    unary, _ = serve(RateLimitInterceptor(AsyncLimiter("5/s")))
    with pytest.raises(grpc.RpcError, match="must be a blocking Limiter here"):
        unary(b"", timeout=30)
