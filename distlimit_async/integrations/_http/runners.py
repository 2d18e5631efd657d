"""How the shared coroutines call limiters and users' functions, from async or blocking code."""

import inspect
from collections.abc import Callable
from typing import Any

from distlimit_async import AsyncLimiter, Limiter

AnyLimiter = AsyncLimiter | Limiter


class Runner:
    """For async code: it takes an `AsyncLimiter`, and plain or async functions."""

    limiter_types: tuple[type[AnyLimiter], ...] = (AsyncLimiter,)
    limiter_rule = "an AsyncLimiter"

    async def call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """The result of a user's function, or of a limiter's method."""
        result = function(*args, **kwargs)
        return await result if inspect.isawaitable(result) else result

    def check_function(self, what: str, function: object) -> None:
        """Refuse at start-up a function that `call` could not run."""

    def checked_limiter(self, value: object) -> AnyLimiter:
        if isinstance(value, self.limiter_types):
            return value
        if isinstance(value, AnyLimiter):
            found = "a blocking Limiter" if isinstance(value, Limiter) else "an AsyncLimiter"
            raise TypeError(
                f"limiter must be {self.limiter_rule} here, not {found}; "
                "the two share their counts when they have the same name and backend"
            )
        raise TypeError(f"limiter must be {self.limiter_rule}, not {value!r}")


class BlockingRunner(Runner):
    """For blocking code: it takes a `Limiter`, and plain functions. `call` never suspends."""

    limiter_types: tuple[type[AnyLimiter], ...] = (Limiter,)
    limiter_rule = "a blocking Limiter"

    async def call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        result = function(*args, **kwargs)
        if inspect.iscoroutine(result):
            result.close()
            raise TypeError(f"blocking code cannot await what {function!r} returned")
        return result

    def check_function(self, what: str, function: object) -> None:
        if inspect.iscoroutinefunction(function):
            raise TypeError(f"{what} must be a plain function in blocking code, not {function!r}")


class EitherLimiter(Runner):
    limiter_types = (AsyncLimiter, Limiter)
    limiter_rule = "an AsyncLimiter or a Limiter"


ASYNC = Runner()
BLOCKING = BlockingRunner()
