import asyncio
import functools
import inspect

import pytest

from distlimit_async import AsyncLimiter, RateLimitExceeded
from tests.support.timeline import allowed, expect, remaining


async def test_a_block_of_code_gets_the_permit(make):
    async with make("10/hour").throttle("k", cost=4) as permit:
        expect(permit, allowed(remaining=6, waited=0))


async def test_the_limiter_itself_uses_the_default_key_and_cost(make):
    limiter = make("10/hour")

    @limiter
    async def double(number):
        return 2 * number

    async with limiter as permit:
        assert permit.remaining == 9
    assert await double(21) == 42
    assert await remaining(limiter, "") == {"1h": 8}


async def test_an_error_passes_through_and_is_not_refunded(make):
    limiter = make("10/hour")
    with pytest.raises(ZeroDivisionError):
        async with limiter.throttle("k"):
            raise ZeroDivisionError
    assert await remaining(limiter) == {"1h": 9}


async def test_one_throttle_is_shared_and_nested(make):
    throttle = make("10/hour").throttle("k")

    async def use():
        async with throttle as outer, throttle as inner:
            await asyncio.sleep(0)
            return outer.remaining, inner.remaining

    pairs = await asyncio.gather(*(use() for _ in range(5)))
    assert sorted(left for pair in pairs for left in pair) == list(range(10))


async def test_key_and_cost_may_be_functions_of_the_arguments(make):
    limiter = make("10/hour")

    @limiter.throttle(key=lambda user, text: user, cost=lambda user, text: len(text))
    async def post(user, text):
        return text.upper()

    assert await post("ann", "hey") == "HEY"
    assert await post(text="hello", user="bob") == "HELLO"
    assert await remaining(limiter, "ann") == {"1h": 7}
    assert await remaining(limiter, "bob") == {"1h": 5}


async def test_a_denied_function_does_not_run(make):
    sent = []

    @make("1/hour").throttle(key=lambda phone: phone, max_wait=0)
    async def send_code(phone):
        sent.append(phone)

    await send_code("1")
    with pytest.raises(RateLimitExceeded):
        await send_code("1")
    await send_code("2")
    assert sent == ["1", "2"]


async def test_max_wait_defaults_to_the_limiters(make):
    limiter = make("1/hour", max_wait=0)
    await limiter.acquire()
    for manager in (limiter, limiter.throttle(), limiter.throttle(max_wait=3599)):
        with pytest.raises(RateLimitExceeded):
            async with manager:
                pass


async def test_methods_and_partials_can_be_decorated():
    limiter = AsyncLimiter("10/day")

    class Account:
        owner = "ann"

        @limiter.throttle(key=lambda self, amount: self.owner)
        async def pay(self, amount):
            return amount

    assert await Account().pay(5) == 5
    assert await limiter(functools.partial(Account().pay, 7))() == 7
    assert await remaining(limiter, "ann") == {"1d": 8}


def test_a_decorated_function_looks_like_itself():
    async def fetch(url: str, *, retries: int = 3) -> bytes:
        """Fetch a page."""

    decorated = AsyncLimiter("1/s").throttle()(fetch)
    assert inspect.iscoroutinefunction(decorated)
    assert inspect.signature(decorated) == inspect.signature(fetch)
    assert (decorated.__name__, decorated.__doc__) == ("fetch", "Fetch a page.")


def stream():
    yield


@pytest.mark.parametrize("target", [lambda: None, stream, dict, "key"])
def test_only_a_coroutine_function_can_be_decorated(target):
    limiter = AsyncLimiter("1/s")
    for decorator in (limiter, limiter.throttle()):
        with pytest.raises(TypeError, match=r"coroutine function|async def"):
            decorator(target)


async def test_a_block_of_code_has_no_arguments_for_a_key_function():
    with pytest.raises(TypeError):
        async with AsyncLimiter("1/s").throttle(key=lambda: "k"):
            pass


async def test_a_key_function_must_return_a_string():
    @AsyncLimiter("1/s").throttle(key=lambda user_id: user_id)
    async def load(user_id):
        pytest.fail("ran without a permit")

    with pytest.raises(TypeError, match="42"):
        await load(42)
