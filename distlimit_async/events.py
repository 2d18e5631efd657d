"""What a limiter tells its observers.

Each `try_acquire` and `acquire` that reaches a verdict brings exactly one `Decided` event. One
that has to wait also brings a `Queued` and, however the wait ends, a `Waited`.

Example:
    def log_denials(event: Event) -> None:
        if isinstance(event, Denied):
            print(event.limiter, event.key, event.decision.retry_after)

    limiter = AsyncLimiter("100/minute", observers=[log_denials])
"""

import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from datetime import datetime

from distlimit_async.calls import Key
from distlimit_async.decision import Decision

__all__ = [
    "Allowed",
    "Decided",
    "Degraded",
    "Denied",
    "Event",
    "KeyForgotten",
    "LeaseLost",
    "Observer",
    "OutageEnded",
    "OutageStarted",
    "OverrideRemoved",
    "OverrideSet",
    "Queued",
    "Scaled",
    "Shadowed",
    "SlotEvent",
    "SlotsReleased",
    "SlotsTaken",
    "ThresholdCrossed",
    "Waited",
]


@dataclass(frozen=True, slots=True)
class Event:
    """Something that happened to a limiter. Observers are called with its subclasses.

    Attributes:
        limiter: The limiter's name.
    """

    limiter: str


@dataclass(frozen=True, slots=True)
class Decided(Event):
    """A call was decided. Each is an `Allowed`, `Denied`, `Shadowed` or `Degraded`.

    Attributes:
        key: The call's key, as it was given.
        decision: The answer, with the status of each limit.
        backend_seconds: How long the backend took over the call's first answer. None if the call
            joined a queue without asking.
    """

    key: Key
    decision: Decision
    backend_seconds: float | None


@dataclass(frozen=True, slots=True)
class Allowed(Decided):
    """The call fitted. It has the fields of `Decided`."""


@dataclass(frozen=True, slots=True)
class Denied(Decided):
    """The call did not fit, or its key is blocked. It has the fields of `Decided`."""


@dataclass(frozen=True, slots=True)
class Shadowed(Decided):
    """The call went ahead only because of `shadow`. It has the fields of `Decided`."""


@dataclass(frozen=True, slots=True)
class Degraded(Decided):
    """`on_outage` decided the call, one way or the other. It has the fields of `Decided`."""


@dataclass(frozen=True, slots=True)
class Queued(Event):
    """A call has begun to wait.

    Attributes:
        key, priority, tenant: As they were given to `acquire`.
    """

    key: Key
    priority: int = 0
    tenant: str | None = None


@dataclass(frozen=True, slots=True)
class Waited(Event):
    """A call has stopped waiting.

    Attributes:
        key, priority, tenant: As they were given to `acquire`.
        seconds: How long it waited.
        admitted: False if it gave up or was cancelled.
    """

    key: Key
    seconds: float
    admitted: bool
    priority: int = 0
    tenant: str | None = None


@dataclass(frozen=True, slots=True)
class SlotEvent(Event):
    """Something happened to the slots that a call has under a `Concurrency` limit.

    Attributes:
        key: The call's key, as it was given.
        limit_name: The name of that limit.
        slots: How many the call has there.
    """

    key: Key
    limit_name: str
    slots: int


@dataclass(frozen=True, slots=True)
class SlotsTaken(SlotEvent):
    """A `SlotEvent`: the call got its slots. Exactly one `SlotsReleased` or `LeaseLost` follows."""


@dataclass(frozen=True, slots=True)
class SlotsReleased(SlotEvent):
    """A `SlotEvent`: the call's permit was released."""


@dataclass(frozen=True, slots=True)
class LeaseLost(SlotEvent):
    """A `SlotEvent`: the lease was not renewed in time, the key reset, or the permit dropped."""


@dataclass(frozen=True, slots=True)
class ThresholdCrossed(Event):
    """A call, charge or settlement took usage from below `warn_at` to at or above it.

    Attributes:
        key: The one that this limit counts by.
        limit_name: The limit's name.
        used: The usage that the charge left.
        capacity: The limit's capacity, of which `warn_at` is a share.
    """

    key: str
    limit_name: str
    used: int
    capacity: int


@dataclass(frozen=True, slots=True)
class OverrideSet(Event):
    """`override` has stored amounts for a key. Only the process that called it hears of that.

    Attributes:
        key: As it was given.
        amounts: By limit name.
        expires_at: When they end, in UTC; None if they hold for good.
    """

    key: Key
    amounts: Mapping[str, float]
    expires_at: datetime | None


@dataclass(frozen=True, slots=True)
class OverrideRemoved(Event):
    """`remove_override` has ended a key's override.

    Attributes:
        key: As it was given.
    """

    key: Key


@dataclass(frozen=True, slots=True)
class Scaled(Event):
    """`scale` has stored a factor, or with 1 has ended one.

    Attributes:
        factor: By which the amounts are multiplied.
        limits: The names of the limits; None if it named none.
        expires_at: When it ends, in UTC; None if it holds for good.
    """

    factor: float
    limits: tuple[str, ...] | None
    expires_at: datetime | None


@dataclass(frozen=True, slots=True)
class KeyForgotten(Event):
    """`forget` has removed all that was stored for a key.

    Attributes:
        key: As it was given.
    """

    key: str


@dataclass(frozen=True, slots=True)
class OutageStarted(Event):
    """The backend, or on a cluster one of its nodes, has stopped answering.

    Attributes:
        reason: What went wrong, in words for a log.
    """

    reason: str


@dataclass(frozen=True, slots=True)
class OutageEnded(Event):
    """All of the backend answers again.

    Attributes:
        seconds: How long the outage lasted.
    """

    seconds: float


Observer = Callable[[Event], object]


def checked_observers(observers: Iterable[Observer]) -> tuple[Observer, ...]:
    """Return `observers` if each can be called with an event."""
    if not isinstance(observers, Iterable):
        raise TypeError(f"observers must be a list of functions, not {observers!r}")
    found = tuple(observers)
    for observer in found:
        if not callable(observer) or inspect.iscoroutinefunction(observer):
            raise TypeError(f"observers must be plain (not async) functions, not {observer!r}")
    return found
