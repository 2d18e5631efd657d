"""A throttled generator. Each test of the async kind has a twin for the blocking one."""

import asyncio
import inspect
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from distlimit_async import AsyncLimiter, Concurrency, Deadlock, Limiter, RateLimitExceeded

LIMITS = {"rate": "100/hour", "running": Concurrency(1)}


@pytest.fixture
def limiter(backend):
    return AsyncLimiter(LIMITS, backend, name="test")


@pytest.fixture
def blocking(backend):
    return Limiter(LIMITS, backend, name="test")


@pytest.fixture
def used(blocking):
    return lambda: tuple(usage.used for usage in blocking.usage("ann").values())


async def test_an_async_one_holds_its_slot_from_its_first_item_to_its_end(limiter, used):
    @limiter.throttle(lambda user: user)
    async def words(user):
        try:
            yield (yield "hello")
        except KeyError:
            yield "caught"
        finally:
            closed.append(user)

    closed, unstarted = [], words("ann")
    assert inspect.isasyncgenfunction(words) and used() == (0, 0)
    await unstarted.aclose()
    assert [each async for each in words("ann")] == ["hello", None] and used() == (1, 0)
    stream = words("ann")
    assert (await anext(stream), used()) == ("hello", (2, 1))
    assert await stream.asend("echo") == "echo"
    assert await stream.athrow(KeyError()) == "caught"
    await stream.aclose()
    assert used() == (2, 0)
    await anext(stream := words("ann"))
    with pytest.raises(OSError):
        await stream.athrow(OSError())
    assert used() == (3, 0) and len(closed) == 3


async def test_so_does_a_blocking_one_and_it_returns_its_value(blocking, used):
    @blocking.throttle(lambda user: user)
    def words(user):
        try:
            yield (yield "hello")
        except KeyError:
            yield "caught"
        return "bye"

    def all_of(stream):
        yield (yield from stream)

    words("ann").close()
    assert inspect.isgeneratorfunction(words) and used() == (0, 0)
    assert list(all_of(words("ann"))) == ["hello", None, "bye"] and used() == (1, 0)
    stream = words("ann")
    assert (next(stream), used()) == ("hello", (2, 1))
    assert (stream.send("echo"), stream.throw(KeyError())) == ("echo", "caught")
    stream.close()
    for _ in words("ann"):
        break
    assert used() == (3, 0)


async def test_one_that_is_left_with_break_or_cancelled_frees_its_slot():
    limiter = AsyncLimiter(Concurrency(1))

    @limiter
    async def numbers():
        yield 1
        await asyncio.Event().wait()

    async for _ in numbers():
        break
    with pytest.raises(TimeoutError):
        async with asyncio.timeout(0.05):
            async for _ in numbers():
                started = True
    assert started and await limiter.peek()


def test_a_refusal_comes_at_the_first_item_and_runs_nothing():
    limiter = Limiter("1/hour", max_wait=0)

    @limiter
    def numbers():
        yield from range(3)

    assert list(numbers()) == [0, 1, 2]
    with pytest.raises(RateLimitExceeded):
        next(numbers())


def test_its_body_and_its_consumer_may_call_helpers_under_the_same_slot():
    limiter = Limiter(Concurrency(1))
    double = limiter(lambda n: 2 * n)

    @limiter
    def inner():
        yield double(1)

    @limiter
    def outer():
        yield from inner()
        yield from inner()

    assert [double(n) for n in outer()] == [4, 4]
    assert limiter.peek()


@pytest.mark.parametrize("inside_a_throttle", [False, True])
def test_two_side_by_side_take_a_slot_each(inside_a_throttle):
    limiter = Limiter(Concurrency(2))

    @limiter
    def numbers():
        yield limiter.peek().remaining

    def three():
        first, second = numbers(), numbers()
        assert (next(first), next(second)) == (1, 0)
        with pytest.raises(Deadlock):
            next(numbers())
        first.close(), second.close()

    (limiter(three) if inside_a_throttle else three)()
    assert limiter.peek().remaining == 2


def test_one_that_outlives_the_throttle_that_it_began_in_keeps_the_slot():
    limiter = Limiter(Concurrency(1))

    @limiter
    def numbers():
        yield 1
        with limiter:
            yield 2

    with limiter:
        next(stream := numbers())
    assert not limiter.peek()
    with ThreadPoolExecutor(1) as another_thread:
        assert another_thread.submit(list, stream).result(30) == [2]
    assert limiter.peek()


async def test_a_stream_that_its_task_still_has_is_not_waited_for():
    limiter = AsyncLimiter(Concurrency(1))

    @limiter
    async def numbers():
        yield 1
        yield 2

    async with asyncio.timeout(5):
        first = numbers()
        assert await anext(first) == 1
        with pytest.raises(Deadlock):
            await anext(numbers())
        await first.aclose()
        assert [number async for number in numbers()] == [1, 2]


async def test_one_that_another_task_has_too_is_waited_for():
    limiter = AsyncLimiter(Concurrency(1))

    @limiter
    async def numbers():
        yield 1
        yield 2

    async def read(stream):
        return [number async for number in stream]

    first = numbers()
    assert await anext(first) == 1
    rest = asyncio.create_task(read(first))
    assert await read(numbers()) == [1, 2] and await rest == [2]


def test_generators_with_a_statement_in_their_bodies_take_a_slot_each():
    limiter = Limiter(Concurrency(2))

    def numbers():
        with limiter:
            yield limiter.peek().remaining

    first, second = numbers(), numbers()
    assert (next(first), next(second)) == (1, 0)
    with pytest.raises(Deadlock):
        next(numbers())
    first.close(), second.close()
    assert limiter.peek().remaining == 2


async def test_so_do_async_ones_and_one_that_was_left_is_waited_for():
    limiter = AsyncLimiter(Concurrency(2))

    async def numbers():
        async with limiter.throttle():
            yield (await limiter.peek()).remaining

    first, second = numbers(), numbers()
    assert (await anext(first), await anext(second)) == (1, 0)
    del second
    async with asyncio.timeout(5):
        assert [number async for number in numbers()] == [0]
    await first.aclose()


def test_such_a_generator_shares_with_one_that_it_runs_and_a_context_manager_is_no_stream():
    limiter = Limiter(Concurrency(1))

    @contextmanager
    def session():
        with limiter:
            yield

    def numbers(depth):
        with limiter:
            yield from numbers(depth - 1) if depth else [limiter.peek().remaining]

    with session(), session():
        assert list(numbers(2)) == [0]
    assert limiter.peek().remaining == 1
