"""Whether a call's amounts are still those of the store's records. driver.lua has its twin."""

from collections.abc import Iterable

from distlimit_async._core.records import LIMITER, OF_THE_LIMITER, OVERRIDE, Outdated
from distlimit_async._core.rules.transaction import Table
from distlimit_async.calls import Basis, StoredKey
from distlimit_async.strategies import State
from distlimit_async.units import ENDLESS, FOREVER

_TEXT = 2  # in a record's row, after its stamp and its lapse


def text_of(records: Table, key: StoredKey, name: str) -> str:
    row = records.states.get((key, name))
    text: str = row[_TEXT] if row else ""
    return text


def record_row(text: str, now: int, lasts: int) -> State:
    return now, (ENDLESS if lasts >= FOREVER else now + lasts) if text else now, text


def check_basis(
    basis: Basis, keys: Iterable[tuple[int, StoredKey]], records: Table, now: int
) -> None:
    """Raise `Outdated` unless the basis holds. Each key comes with the index of its limit."""
    holds, record, found = now < basis.until, None, {}
    if basis.record is not None:
        record = text_of(records, LIMITER, OF_THE_LIMITER)
        if basis.offer and record == basis.record:
            record = basis.offer
            records.save((LIMITER, OF_THE_LIMITER), record_row(record, now, basis.offer_lasts))
        holds = holds and record == (basis.offer or basis.record)
    for index, key in keys:
        found[key] = text_of(records, key, OVERRIDE)
        holds = holds and found[key] == basis.overrides[index]
    if not holds:
        raise Outdated(now, record, found)
