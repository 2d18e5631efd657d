"""What a backend's callers have in common, whether they are tasks or block."""

from collections.abc import Sequence
from typing import NamedTuple

from distlimit_async.backends.breaker import Breaker
from distlimit_async.backends.claimants import Claimants
from distlimit_async.backends.probes import Prober
from distlimit_async.backends.request import Request
from distlimit_async.backends.sql.batch import Batch
from distlimit_async.backends.sql.database import Database
from distlimit_async.errors import BackendUnavailable, LimiterError


class Shared(NamedTuple):
    database: Database
    breaker: Breaker
    prober: Prober
    claimants: Claimants

    def admit(self) -> None:
        """Raise if the circuit is open."""
        self.breaker.admit(self.database.name)

    def succeeded(self, batch: Batch) -> None:
        if not all(request.is_probe for request in batch.requests):
            self.breaker.recovered(self.database.name)

    def fail(self, batch: Batch, waiting: Sequence[Request], error: BaseException | None) -> None:
        """The calls that wait fail too, or each batch of them would wait for its own timeout."""
        name = self.database.name
        if not isinstance(error, LimiterError):
            cause, error = error, BackendUnavailable(f"{name}: {error!r}")
            error.__cause__ = cause
        for request in batch.requests:
            request.fail(error, may_have_run=batch.is_in_doubt)
        for each in waiting:
            each.fail(error)
        if isinstance(error, BackendUnavailable):
            self.breaker.failed(name, str(error))
            self.prober.watch(name, batch.requests[0])
        else:
            self.breaker.recovered(name)  # or the open circuit would hide the fault
