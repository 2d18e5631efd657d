"""What can be proved about a task or thread: what it awaits, and what it alone refers to."""

import asyncio
import inspect
import sys
import traceback
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from types import AsyncGeneratorType, FrameType
from typing import Any

from distlimit_async._core.threads import runner_id

_ENTERS = "__enter__", "__aenter__"
_GENERATORS = inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR


def current_runner() -> object:
    """The task if there is one, as a `Limiter` may be used in one too; or else the thread."""
    if asyncio._get_running_loop():
        return asyncio.current_task() or runner_id()
    if trio := sys.modules.get("trio"):
        with suppress(RuntimeError):
            return trio.lowlevel.current_task()
    return runner_id()


def awaits_us(runner: object) -> bool:
    """Whether that task is waiting for the running one: directly, or by `gather` or a group."""
    awaited: Any = getattr(runner, "_fut_waiter", None)
    if awaited is None or not asyncio._get_running_loop() or not (task := asyncio.current_task()):
        return False
    groups = [
        getattr(each, "__self__", None) for each, _ in getattr(task, "_callbacks", None) or ()
    ]
    by_group = [getattr(group, "_on_completed_fut", None) for group in groups]
    return awaited in (task, *by_group) or task in getattr(awaited, "_children", ())


def generator_of_statement() -> FrameType | None:
    """The generator's frame, if the `with` that is being entered is in one that yields items."""
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_code.co_name not in _ENTERS:
        frame = frame.f_back
    if not (frame and (frame := frame.f_back) and frame.f_code.co_flags & _GENERATORS):
        return None
    is_context_manager = frame.f_back and frame.f_back.f_code.co_name in _ENTERS
    return None if is_context_manager else frame


def is_running(frame_id: int) -> bool:
    """Whether that frame is one of those that have led here."""
    return frame_id in map(id, _frames(current_runner()))


def is_kept_by(runner: object, target: Callable[[], object]) -> bool:
    """Whether only the runner's variables refer to the target of this weak reference."""
    references = sys.getrefcount(target()) - 1
    return references == sum(value is target() for value in _variables(runner))


def kept_async_generators() -> list[int]:
    """The ids of the frames of those that only the running task's variables refer to."""
    found = Counter(v for v in _variables(current_runner()) if isinstance(v, AsyncGeneratorType))
    # Before Python 3.13, reading a frame's variables leaves a copy of each in the frame.
    per_variable = 1 if sys.version_info >= (3, 13) else 2
    ours = 3  # `found`, the loop's variable and the argument
    return [
        id(generator.ag_frame)
        for generator in found
        if sys.getrefcount(generator) == ours + per_variable * found[generator]
    ]


def _variables(runner: object) -> Iterator[object]:
    """The values of its plain local variables. Those of a closure may be another's too."""
    for frame in _frames(runner):
        code, values = frame.f_code, frame.f_locals
        yield from map(values.get, set(code.co_varnames) - set(code.co_cellvars))


def _frames(runner: object) -> list[FrameType]:
    """Those of a suspended task, or else of the functions that are running here."""
    if runner == current_runner() or not isinstance(runner, asyncio.Task):
        stack = traceback.walk_stack(sys._getframe(1))
        return [frame for frame, _ in stack if frame.f_globals is not globals()]
    frames = []
    coroutine: object = runner.get_coro()
    while inspect.iscoroutine(coroutine) and coroutine.cr_frame:
        frames.append(coroutine.cr_frame)
        coroutine = coroutine.cr_await
    return frames
