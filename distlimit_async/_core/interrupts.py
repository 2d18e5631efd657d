"""Tells an exception that a signal handler raised from one that the interrupted code did.

Its class is no guide: Celery's soft time limit is a plain `Exception`, and a handler of SIGALRM
often raises `TimeoutError`, as a socket does. But only a handler is given its caller's frame.

On Python 3.13, an interrupt at a loop's conditional jump back escapes the `try` or `with` around
it. So a loop that needs that clean-up is a `while True`, or is in a function or generator
expression of its own.
"""

import inspect
import traceback
from itertools import pairwise
from types import FrameType


def raise_if_interrupt(error: BaseException) -> None:
    """Raise the interrupt that this error is, or that a library has wrapped in it."""
    candidate: BaseException | None = error
    while candidate is not None:
        frames = [frame for frame, _ in traceback.walk_tb(candidate.__traceback__)]
        if candidate is not error and frames and _is_running(frames[0]):
            return  # The caller's own code had caught that one before this call began.
        if any(_is_handler(*pair) for pair in pairwise(frames)):
            raise candidate from None
        candidate = candidate.__cause__ or candidate.__context__


def _is_handler(caller: FrameType, frame: FrameType) -> bool:
    names, rest, _, values = inspect.getargvalues(frame)
    arguments = [*map(values.get, names), *values.get(rest or "", ())]
    return any(argument is caller for argument in arguments)


def _is_running(frame: FrameType) -> bool:
    return any(frame is each for each, _ in traceback.walk_stack(inspect.currentframe()))
