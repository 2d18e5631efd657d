"""A verb on its way to a store in a batch, and how its outcome reaches its caller."""

from asyncio import Future
from collections.abc import Iterable, Sequence
from operator import attrgetter
from typing import Any

from distlimit_async._core.changes import Changes, undoing
from distlimit_async.calls import UNCHECKED, Answer, Basis, Call, Choice, StoredKey
from distlimit_async.errors import BackendUnavailable, LimiterError

_key_of, _index_and_key_of = attrgetter("key"), attrgetter("index", "key")


class Request:
    """A take, a peek or an adjustment. Its future is cancelled if nobody waits for it.

    A take or a peek whose caller has gone is dropped if it has not left, and is otherwise undone.
    An adjustment is always made.
    """

    future: Future[Any]  # of an answer, or of the changes' results
    call: Call  # For an adjustment it has the key of each change, and no costs.
    changes: Changes = ()
    choices: Sequence[Choice] = ()  # those of its call's that it is to try
    is_probe = False  # It passes an open circuit, and its success ends no outage.

    def is_wanted(self) -> bool:
        return not self.future.done() or bool(self.changes)

    def succeed(self, result: object) -> Changes:
        """Deliver the result. If the caller has gone, return the changes that undo it."""
        if not self.future.done():
            self.future.set_result(result)
        elif isinstance(result, Answer):
            return undoing(self.call, result)
        return ()

    def choose(self, answers: Sequence[Answer]) -> Choice:
        """Note the answers of the first choices. Become the one whose answer is the request's."""
        for choice, answer in zip(self.choices, answers, strict=False):
            choice.answer = answer
        chosen = self.choices[len(answers) - 1 if answers[-1].allowed else 0]
        self.call = chosen.call  # So it is that which is undone, if the caller has gone.
        return chosen

    def fail(self, error: Exception, may_have_run: bool = False) -> None:
        if not self.future.done():
            self.future.set_exception(own_copy(error, may_have_run))


def keys_of(changes: Changes, basis: Basis = UNCHECKED) -> Call:
    """What stands for the call in an adjustment."""
    return Call(tuple(map(_key_of, changes)), (), basis=basis)


def indexed_keys(call: Call, changes: Changes) -> Iterable[tuple[int, StoredKey]]:
    """The keys of a call or of its changes, each after the index of its limit."""
    return map(_index_and_key_of, changes) if changes else enumerate(call.keys)


def own_copy(error: Exception, may_have_run: bool) -> Exception:
    """An error for one caller. One of ours that many shared would collect all their tracebacks."""
    if isinstance(error, LimiterError):
        cause, error = error.__cause__, type(error)(*error.args)
        error.__cause__ = cause
    if isinstance(error, BackendUnavailable):
        error._may_have_run = may_have_run
    return error
