"""`with` statements: each remembers its permit, so that leaving it releases the right slots."""

from _thread import RLock
from collections.abc import Awaitable, Callable
from functools import partial
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar
from weakref import ref

from distlimit_async._api.adaptive import AdaptiveCost
from distlimit_async._core.runners import current_runner
from distlimit_async._core.threads import runner_id, unpatched
from distlimit_async._engine.blocking import BlockingPermit
from distlimit_async._engine.permit import Permit, holds_slots

AnyPermit = TypeVar("AnyPermit", bound=Permit)


class _Body(NamedTuple, Generic[AnyPermit]):
    """The body of a `with` statement, while it runs."""

    permit: AnyPermit
    began: float | None  # if it is being timed


class _OpenBodies(Generic[AnyPermit]):
    """Those of one context manager, by the task or thread that entered them."""

    def __init__(self) -> None:
        self._by_runner: dict[int, list[_Body[AnyPermit]]] = {}
        self._lock = RLock()

    def __contains__(self, runner: int) -> bool:
        return runner in self._by_runner

    def entered(self, runner: int, body: _Body[AnyPermit]) -> None:
        with self._lock:
            self._by_runner.setdefault(runner, []).append(body)

    def left(self, runner: int) -> _Body[AnyPermit] | None:
        """The runner's innermost body.

        A generator or an exit stack may be closed by another runner than the one that entered it.
        That one gets the oldest permit, which is for the same key and cost, and no time.
        """
        with self._lock:
            if not self._by_runner:
                return None
            owner = runner if runner in self._by_runner else next(iter(self._by_runner))
            body = self._by_runner[owner].pop()
            if not self._by_runner[owner]:
                del self._by_runner[owner]
            return body if owner == runner else _Body(body.permit, None)


class _Context(Generic[AnyPermit]):
    """Until a body has slots or is timed, leaving has nothing to do, so bodies are only counted."""

    _adaptive: AdaptiveCost | None = None  # which is told the time of each body that succeeds
    _bodies: _OpenBodies[AnyPermit] | None = None
    _unrecorded = 0

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_bodies": None, "_unrecorded": 0}  # A copy has no body open.

    def _record(self, runner: int, permit: AnyPermit) -> None:
        if self._bodies is None:
            with _creating:
                self._bodies = self._bodies or _OpenBodies()
        self._bodies.entered(runner, self._body(permit))

    def _body(self, permit: AnyPermit) -> _Body[AnyPermit]:
        return _Body(permit, None if self._adaptive is None else self._adaptive.clock())

    def _time(self, body: _Body[AnyPermit], has_succeeded: bool) -> None:
        if has_succeeded and body.began is not None and self._adaptive is not None:
            self._adaptive.record_since(self._adaptive.endpoint or "", body.began)

    def _leave(
        self, bodies: _OpenBodies[AnyPermit], runner: int, has_succeeded: bool
    ) -> AnyPermit | None:
        """Return the body's permit, if it was recorded."""
        if self._unrecorded > 0 and runner not in bodies:
            self._unrecorded -= 1
            return None
        if (body := bodies.left(runner)) is None:
            return None
        self._time(body, has_succeeded)
        return body.permit


_creating = RLock()


class AsyncContext(_Context[Permit]):
    """An async context manager that acquires on entry, and releases any slots on exit."""

    def _acquire_on_entry(self) -> Awaitable[Permit]:
        raise NotImplementedError

    async def __aenter__(self) -> Permit:
        permit = await self._acquire_on_entry()
        if self._bodies or self._adaptive or holds_slots(permit):
            self._record(id(current_runner()), permit)
        else:
            self._unrecorded += 1
        return permit

    async def __aexit__(self, kind: object, error: object, traceback: object) -> None:
        if self._bodies is None:
            self._unrecorded -= 1
        elif permit := self._leave(self._bodies, id(current_runner()), kind is None):
            await permit.release()


class _ExitOfOneStatement:
    """Gives each `with` statement an `__exit__` of its own, which `__enter__` can find.

    An interrupt can come as `__exit__` begins, before any `try`. All that then tells of it is that
    the statement lets go of that `__exit__`, which it looks up just before it calls `__enter__`.
    """

    def __init__(self, method: Callable[..., None]) -> None:
        self._method = method

    def __get__(self, context: object, owner: object = None) -> Callable[..., None]:
        if context is None:
            return self._method
        leave = partial(self._method, context)
        _this_thread.last_exit = ref(leave)
        return leave


_this_thread = unpatched("_thread", "_local")()
_watches: dict[BlockingPermit, object] = {}  # on the `__exit__` that is to release each


def _release(permit: BlockingPermit, *_: object) -> None:
    permit.release()
    _watches.pop(permit, None)


class BlockingContext(_Context[BlockingPermit]):
    """The same for blocking code."""

    def _acquire_on_entry(self) -> BlockingPermit:
        raise NotImplementedError

    def __enter__(self) -> BlockingPermit:
        last_exit, _this_thread.last_exit = getattr(_this_thread, "last_exit", None), None
        permit = self._acquire_on_entry()
        try:
            if not (self._bodies or self._adaptive or holds_slots(permit)):
                self._unrecorded += 1
            elif (leave := last_exit and last_exit()) and leave.args[0] is self:
                leave.keywords["body"] = self._body(permit)
                _watches[permit] = ref(leave, partial(_release, permit))
            else:  # It was entered by other means, such as an `ExitStack`.
                self._record(runner_id(), permit)
        except BaseException:
            _watches.pop(permit, None)
            permit._take_back()
            raise
        return permit

    def __exit__(
        self,
        kind: object,
        error: object,
        traceback: object,
        body: _Body[BlockingPermit] | None = None,
    ) -> None:
        if body is not None:
            self._time(body, has_succeeded=kind is None)
            _release(body.permit)
        elif self._bodies is None:
            self._unrecorded -= 1
        elif permit := self._leave(self._bodies, runner_id(), kind is None):
            permit.release()

    if not TYPE_CHECKING:
        __exit__ = _ExitOfOneStatement(__exit__)
