"""A throttled generator: it is charged at its first item, and holds its slots until it ends."""

import sys
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator
from contextlib import AbstractContextManager
from typing import Any

from distlimit_async._engine.blocking import BlockingPermit
from distlimit_async._engine.nesting import Form
from distlimit_async._engine.permit import Permit, holds_slots


class _Turn:
    """While the generator itself runs, its slots are those of whoever has resumed it."""

    def __init__(self, permit: Permit, async_frame: int | None = None) -> None:
        self._async_frame = async_frame
        self._holding = permit._slots.holding if holds_slots(permit) and permit._slots else None

    def __enter__(self) -> None:
        if self._holding:
            self._holding.form, self._holding.paused_frame = Form.BODY, None
            self._holding.move_here()

    def __exit__(self, *_: object) -> None:
        if self._holding:
            self._holding.form, self._holding.paused_frame = Form.GENERATOR, self._async_frame


def held(
    permit: BlockingPermit,
    generator: Generator[Any, Any, Any],
    timing: AbstractContextManager[None],
) -> Generator[Any, Any, Any]:
    """What `yield from generator` would do."""
    try:
        turn, resume, value = _Turn(permit), generator.send, None
        with timing:
            while True:
                try:
                    with turn:
                        item = resume(value)
                except StopIteration as end:
                    return end.value
                try:
                    resume, value = generator.send, (yield item)
                except GeneratorExit:
                    with turn:
                        generator.close()
                    raise
                except BaseException as error:
                    resume, value = generator.throw, error
    finally:
        permit.release()


def held_async(
    acquire: Callable[[tuple[Any, ...], dict[str, Any]], Awaitable[Permit]],
    function: Callable[..., AsyncGenerator[Any, Any]],
    timing: Callable[[], AbstractContextManager[None]],
) -> Callable[..., AsyncGenerator[Any, Any]]:
    """The same as a whole function, as an async generator cannot delegate to another."""

    async def throttled(*args: Any, **kwargs: Any) -> AsyncGenerator[Any, Any]:
        generator, permit = function(*args, **kwargs), await acquire(args, kwargs)
        try:
            turn, resume, value = _Turn(permit, id(sys._getframe())), generator.asend, None
            with timing():
                while True:
                    try:
                        with turn:
                            item = await resume(value)
                    except StopAsyncIteration:
                        return
                    try:
                        resume, value = generator.asend, (yield item)
                    except GeneratorExit:
                        with turn:
                            await generator.aclose()
                        raise
                    except BaseException as error:
                        resume, value = generator.athrow, error
        finally:
            if holds_slots(permit):
                await permit.release()

    return throttled
