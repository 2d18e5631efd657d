"""Lists and erases rows. Those of one limiter, and of one key, lie together in order of id."""

from dataclasses import dataclass, field

from distlimit_async._core.changes import Change
from distlimit_async._core.records import LIMITER
from distlimit_async.backends.listing import Entry, Kind, Page, Scope
from distlimit_async.backends.sql.schema import id_part, text_in
from distlimit_async.calls import Limit, StoredKey

PAGE_ROWS = 1000
_LAST = "\x7f"  # It sorts after every character of an id.


@dataclass(slots=True)
class Span(Change[Page]):
    """The rows whose ids lie between two texts. The database deals with it before the rules run."""

    after: str
    before: str
    erases: bool = False
    found: list[tuple[str, int]] = field(default_factory=list)  # the first ids, with their expiries

    def page(self, now: int) -> Page:
        entries = [_entry(row_id) for row_id, expires_at in self.found if expires_at > now]
        is_full = len(self.found) == PAGE_ROWS
        return Page([*filter(None, entries)], self.found[-1][0] if is_full else None)


def span_of(namespace: str, scope: Scope, cursor: object = None, erases: bool = False) -> Span:
    parts: list[StoredKey] = [namespace] if scope.key is None else [namespace, scope.key]
    start = "" if scope.every_limiter else "".join(f"{id_part(part)}|" for part in parts)
    return Span(0, LIMITER, cursor if isinstance(cursor, str) else start, start + _LAST, erases)


def kind_of(limit: Limit) -> Kind:
    return Kind(_shown(id_part(limit.name)), _shown(id_part(limit.strategy.shape)))


def _entry(row_id: str) -> Entry | None:
    """None for a page, a share and a ticket's record, and for whatever no limiter wrote."""
    try:
        match row_id.split("|"):
            case [namespace, key, "count", limit, shape]:
                return Entry(_shown(namespace), text_in(key), Kind(_shown(limit), _shown(shape)))
            case [namespace, key, "block"] | [namespace, key, "block", _]:
                return Entry(_shown(namespace), text_in(key))
            case [namespace, key, record]:
                return Entry(_shown(namespace), text_in(key), record=record)
    except ValueError:
        pass
    return None


def _shown(part: str) -> str:
    return text if isinstance(text := text_in(part), str) else part
