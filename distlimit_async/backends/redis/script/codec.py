"""How calls are written for the script. replies.py reads what it answers.

KEYS     First those that are read at once: for each call and limit its count, the key's block and,
         if the limits are named, its own block; and then for each of its limits the key's override.
         Then each call's other keys: for each limit its queue and any list, and after those, if the
         call has a tenant, each limit's share. Then any limiters' records, and any probe's key.
ARGV[1]  Empty, unless the batch is a lone TAKE. Then it is that call for the straight script, a
         JSON array: the time or -1, the basis, and each limit's cost and its twin's arguments.
ARGV[2]  The batch, a flat JSON array: a seed, the time or -1 for the server's, whether to probe,
         whether anything is adjusted, how many keys to read, and then entries:
           LIMITS, its amounts, and for each limit: how many arguments its twin has, those arguments
           BASIS, that of the calls that follow, and how many records come after its own in KEYS
           TAKE, ELSE, JUDGE or PEEK, how many calls, the other keys of each, which terms, the costs
           ADJUST, how many changes, its other keys, its keys to read, and for each change:
             the verb, which limit, the amount, how much is held, the receipt
             For "total" the receipt is the ticket's expiry and debits, and its record is the
             last of the change's other keys.
             For "lower" the tolerance stands in place of how much is held.
             For "refuse" it is the time to wait that stands there.
             For "put" the amount is how long the record lasts, and the receipt has the texts.
             For "run" the receipt is a command's words.
             If it has a basis, it reads each change's override after its other keys to read.
ARGV[3]  The channel for wake-ups and the sender's name.
ARGV[4]  and on: terms as JSON objects, which are decoded only if a call is judged.
"""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import chain, groupby, takewhile
from operator import attrgetter, itemgetter
from typing import Any, NamedTuple

from distlimit_async._core.changes import (
    Block,
    Change,
    Changes,
    Charge,
    Fetch,
    GiveBack,
    Lower,
    Put,
    Read,
    Refund,
    Refuse,
    Renew,
    Reset,
    SettleTicket,
    TopUp,
    Unblock,
    Withdraw,
)
from distlimit_async._core.records import LIMITER, OF_THE_LIMITER, OVERRIDE
from distlimit_async.backends.redis import layout
from distlimit_async.backends.redis.script.assembly import Entry, script_for
from distlimit_async.backends.request import Request
from distlimit_async.calls import (
    NO_WAIT,
    UNCHECKED,
    Call,
    Keys,
    Limit,
    Receipt,
    StoredKey,
    Terms,
)
from distlimit_async.strategies.base import GENERATION, LAPSE, STAMP

# As plain numbers, which are quicker to compare and to format.
LIMITS, TAKE, JUDGE, PEEK, ADJUST, BASIS, ELSE = map(int, Entry)
CHOOSE = 0  # the verb of a request that becomes a TAKE, and an ELSE for each further choice

_keys_of, _verb_of = attrgetter("call.keys"), attrgetter("verb")
_costs_of = attrgetter("call.costs")
_kind_of = attrgetter("codec", "verb", "call.terms", "call.basis.as_json")
_OVERRIDE = layout.record(OVERRIDE)


Texts = Sequence[StoredKey]  # a call's keys, as they stand in names


@dataclass(slots=True)
class Run(Change[Any]):
    """Run a command on the key's shard. The result is whether it ran, and its reply or error."""

    words: Sequence[str]


class _Names:
    """Some of the names of a call's keys in Redis."""

    def __init__(self, head: str, tails: Sequence[tuple[int, str]]) -> None:
        """`tails` has the end of each name, with the index of the limit whose key goes in it."""
        lines = ("%s".join(part.replace("%", "%%") for part in (head, tail)) for _, tail in tails)
        self._fill, self._pick = "\n".join(lines).__mod__, itemgetter(*(i for i, _ in tails))

    def of(self, calls: Iterable[Texts]) -> Iterator[str]:
        """For each call, a text with a line for each name."""
        return map(self._fill, map(self._pick, calls))

    def of_one(self, texts: Texts) -> str:
        return self._fill(self._pick(texts))


class _Arguments(NamedTuple):
    """Those of the limits' twins, and the texts that have them."""

    numbers: list[list[int]]
    entry: str  # LIMITS
    lone_call: str  # to be filled with the time, the basis and the costs
    lone_batch: str  # and with the seed, the time, the basis, which terms and the costs


class Codec:
    """All that the script must be told of one set of limits, worked out once."""

    def __init__(self, prefix: str, limits: Sequence[Limit]) -> None:
        self.limits, self.script = limits, script_for(limits)
        self.head = layout.head(prefix, limits[0].namespace)
        self._tag_start = self.head.partition("{")[2]
        self.names = [layout.tails(limit) for limit in limits]
        named = any(limit.named for limit in limits)
        read: list[tuple[int, str]] = []
        others: list[tuple[int, str]] = []
        for index, names in enumerate(self.names):
            tails = names.state, layout.KEY_BLOCK, *([names.block] if named else [])
            read += [(index, tail) for tail in tails]
            others += [(index, tail) for tail in names.others]
        read += [(index, _OVERRIDE) for index in range(len(limits))]
        self.record_name = self.head + layout.key_text(LIMITER) + layout.record(OF_THE_LIMITER)
        self.read_names, self.other_names = _Names(self.head, read), _Names(self.head, others)
        self.other_keys = len(others)
        self.call_entry = ",".join(["%d"] * (4 + len(limits)))
        self._receipt_sizes = [limit.strategy.state_size for limit in limits]
        self._lone_names = _Names(self.head, read + others)
        self._to_read = len(read)
        self._is_dated = any(limit.strategy.dated for limit in limits)
        numbers = [] if self._is_dated else [limit.strategy.arguments(0) for limit in limits]
        self._arguments = self._written(numbers)
        self._last_terms = NO_WAIT, ""

    def arguments(self, heading: "Heading") -> _Arguments:
        """Unless a strategy is dated, they are always the same."""
        if self._is_dated:
            now = heading.estimate()
            own = [limit.strategy.arguments(now) for limit in self.limits]
            if own != self._arguments.numbers:
                self._arguments = self._written(own)
        return self._arguments

    def encode_lone(self, call: Call, heading: "Heading") -> list[Any]:
        """What `encode` gives for one TAKE with no tenant, and the straight script's argument."""
        texts, terms, arguments = call.keys, call.terms, self.arguments(heading)
        if not layout.are_plain(texts):
            texts = tuple(map(layout.key_text, texts))
        names = self._lone_names.of_one(texts).split("\n")
        time = -1 if heading.is_server_time else heading.estimate()
        has_terms, basis = terms is not NO_WAIT, call.basis.as_json
        if call.basis.record is not None:
            names.append(self.record_name)
        seed = heading.random_bits(48)
        batch = arguments.lone_batch % (seed, time, basis, has_terms, *call.costs)
        words = [
            str(len(names)),
            *names,
            arguments.lone_call % (time, basis, *call.costs),
            batch,
            heading.sender,
        ]
        if has_terms:
            words.append(self.terms_text(terms))
        return words

    def _written(self, numbers: list[list[int]]) -> _Arguments:
        strategies = [limit.strategy for limit in self.limits]
        amounts = [n for each in strategies for n in (each.capacity, each.limit, each.span)]
        counted = [_commas([len(own), *own]) for own in numbers]
        entry = f'{LIMITS},"[{_commas(amounts)}]",{",".join(counted)}'
        take = f"{TAKE},1,{self.other_keys},%d{',%d' * len(numbers)}"
        return _Arguments(
            numbers,
            entry,
            lone_call=f"[%d,%s,%d,{',%d,'.join(counted)}]",
            lone_batch=f"[%d,%d,0,0,{self._to_read},{entry},{BASIS},%s,0,{take}]",
        )

    def hash_tag(self, key: StoredKey) -> str:
        """What stands in braces in the name of all that belongs to this key."""
        return self._tag_start + layout.key_text(key)

    def receipt_text(self, index: int, receipt: Receipt | None) -> str:
        """As the script wrote it, with the time to its lapse; or 0 if there is none."""
        if receipt is None:
            return "0"
        size, stamp = self._receipt_sizes[index], receipt[STAMP]
        return _array_of(size) % (stamp, receipt[LAPSE] - stamp, *receipt[GENERATION:size])

    def terms_text(self, terms: Terms) -> str:
        last, text = self._last_terms
        if terms is not last:
            self._last_terms = terms, (text := _terms_as_json(terms))
        return text


class RedisRequest(Request):
    """A request to the script. `verb` is an `Entry`."""

    shard = 0  # only requests of one shard can share a run of the script
    was_out_of_date = False

    def __init__(self, codec: Codec, verb: int, call: Call, changes: Changes = ()) -> None:
        self.codec = codec
        self.verb = verb
        self.call = call
        self.changes = changes

    @property
    def keys(self) -> Keys:
        """All those whose names it has."""
        keys = self.call.keys
        if self.verb == CHOOSE:
            keys = tuple(key for each in self.call.choices for key in each.call.keys)
        return keys if self.call.basis.record is None else (*keys, LIMITER)

    def each_choice(self) -> Iterator["RedisRequest"]:
        """The calls that it stands for. Only choices that have one script can share a step."""
        if self.verb != CHOOSE:
            yield self
            return
        script, choices = self.codec.script, self.call.choices
        self.choices = [
            *takewhile(lambda c: getattr(c.counts.plan, "script", 0) is script, choices)
        ]
        for index, choice in enumerate(self.choices):
            yield RedisRequest(choice.counts.plan, ELSE if index else TAKE, choice.call)


class Heading(NamedTuple):
    """What a link's batches say before their calls."""

    random_bits: Callable[[int], int]  # for fresh states' marks and new claims' ids
    is_server_time: bool
    estimate: Callable[[], int]  # of the time that the script will go by
    sender: str  # the channel for wake-ups, a space, and the sender's name


def encode(requests: Sequence[RedisRequest], heading: Heading, probe: bool) -> list[Any]:
    """The words that follow the script in EVAL, for requests that have the same script."""
    # Names are gathered as lines, which is quicker than one by one. No name has a line break.
    read: list[str] = []
    others: list[str] = []
    entries: list[str] = []
    all_terms: dict[str, int] = {}
    records: dict[str, int] = {}
    last_codec, last_basis, adjusting = None, UNCHECKED.as_json, 0
    if CHOOSE in map(_verb_of, requests):
        requests = [each for request in requests for each in request.each_choice()]
    are_plain = layout.are_plain(chain.from_iterable(map(_keys_of, requests)))
    for (codec, verb, terms, basis), group in groupby(requests, _kind_of):
        calls = list(group)
        has_record = calls[0].call.basis.record is not None
        if has_record or basis != last_basis:
            place = records.setdefault(codec.record_name, len(records)) if has_record else 0
            entries.append(f"{BASIS},{(last_basis := basis)},{place}")
        if codec is not last_codec:
            last_codec = codec
            entries.append(codec.arguments(heading).entry)
        if verb == ADJUST:
            adjusting = 1
            for request in calls:
                entries.append(_adjustment(request, are_plain, read, others))
            continue
        texts = list(map(_keys_of, calls))
        if not are_plain:
            texts = [list(map(layout.key_text, keys)) for keys in texts]
        number, other_keys = 0, codec.other_keys
        if terms is not NO_WAIT:
            number = all_terms.setdefault(codec.terms_text(terms), len(all_terms) + 1)
        read += codec.read_names.of(texts)
        if terms.tenant is None:
            others += codec.other_names.of(texts)
        else:
            others += _names_with_shares(codec, terms, texts)
            other_keys += len(codec.limits)
        if verb == ELSE:
            entries += (
                codec.call_entry % (ELSE, 1, other_keys, number, *c.call.costs) for c in calls
            )
            continue
        for costs, in_a_row in groupby(calls, _costs_of):  # These share an entry.
            how_many = len(list(in_a_row))
            entries.append(codec.call_entry % (verb, how_many, other_keys, number, *costs))

    names = "\n".join(read).encode().split(b"\n")
    to_read = len(names)
    if others := [*others, *reversed(records)]:
        names += "\n".join(others).encode().split(b"\n")
    if probe:
        names.append(names[0] + b":probe")
    seed, time = heading.random_bits(48), -1 if heading.is_server_time else heading.estimate()
    batch = f"[{seed},{time},{1 if probe else 0},{adjusting},{to_read},{','.join(entries)}]"
    return [str(len(names)), *names, "", batch, heading.sender, *all_terms]


def _names_with_shares(codec: Codec, terms: Terms, calls: Sequence[Texts]) -> Iterator[str]:
    assert terms.tenant is not None
    share = layout.share(terms.priority, terms.tenant)
    for texts, others in zip(calls, codec.other_names.of(calls), strict=True):
        yield others
        for text, names in zip(texts, codec.names, strict=True):
            yield f"{codec.head}{text!s}{names.state}{share}"


def _adjustment(request: RedisRequest, are_plain: bool, read: list[str], others: list[str]) -> str:
    """The ADJUST entry. Its keys are added to `read` and `others`."""
    codec, read_before, others_before, fields = request.codec, len(read), len(others), ""
    overrides = []
    for change in request.changes:
        names = codec.names[change.index]
        stem = f"{codec.head}{change.key if are_plain else layout.key_text(change.key)!s}"
        overrides.append(stem + _OVERRIDE)
        if type(change) is Fetch or type(change) is Put:
            read.append(stem + layout.record(change.name))
        elif type(change) is Run:
            read.append(stem + _OVERRIDE)
        else:
            read.append(stem + names.state)
            for tail in names.others:
                others.append(stem + tail)
        verb, amount, held, receipt = _fields_of(change, codec)
        if type(change) is Read:
            read += stem + layout.KEY_BLOCK, stem + names.block
        elif type(change) is Block or type(change) is Unblock:
            read.append(stem + (layout.KEY_BLOCK if change.whole_key else names.block))
        elif type(change) is SettleTicket:
            others.append(stem + names.state + layout.ticket(change.ticket_id))
        fields += f',"{verb}",{change.index + 1},{amount},{held},{receipt}'
    if request.call.basis is not UNCHECKED:
        read += overrides
    other_keys, read_keys = len(others) - others_before, len(read) - read_before
    return f"{ADJUST},{len(request.changes)},{other_keys},{read_keys}{fields}"


def _fields_of(change: Change[object], codec: Codec) -> tuple[str, int, int, str]:
    """The change's verb, amount, how much is held, and receipt."""
    index = change.index
    match change:
        case GiveBack():
            return "settle", change.cost, change.held, codec.receipt_text(index, change.receipt)
        case Charge():
            return "charge", change.cost, 0, "0"
        case TopUp():
            return "top_up", change.cost, change.held, codec.receipt_text(index, change.receipt)
        case Refund():
            return "refund", change.cost, 0, "0"
        case Renew():
            return "renew", change.slots, change.held, codec.receipt_text(index, change.receipt)
        case SettleTicket():
            return "total", change.total, 0, f"[{_commas([change.expires_at, *change.debits])}]"
        case Lower():
            return "lower", change.used, change.tolerance, codec.receipt_text(index, change.receipt)
        case Read():
            return "read", 0, 0, "0"
        case Withdraw():
            return "withdraw", change.claim, 0, "0"
        case Reset():
            return "reset", 0, 0, "0"
        case Block():
            return "block_key" if change.whole_key else "block", change.duration, 0, "0"
        case Unblock():
            return "unblock_key" if change.whole_key else "unblock", 0, 0, "0"
        case Refuse():
            return (
                "refuse",
                change.cost,
                change.retry_after,
                codec.receipt_text(index, change.receipt),
            )
        case Fetch():
            return "fetch", 0, 0, "0"
        case Put():
            texts = [change.text, False if change.in_place_of is None else change.in_place_of]
            return "put", change.lasts, 0, json.dumps(texts)
        case Run():
            return "run", 0, 0, json.dumps(change.words, ensure_ascii=False)
    raise TypeError(f"the script has no verb for {change!r}")


@cache
def _array_of(size: int) -> str:
    return f"[{','.join(['%d'] * size)}]"


def _commas(numbers: Sequence[int]) -> str:
    return ",".join(map(str, numbers))


def _terms_as_json(terms: Terms) -> str:
    """What is None or empty is left out, or is false in a list, because Lua takes null for true."""
    fields = _without_none(terms._asdict())
    if terms.tenant is not None:
        fields["tenant"] = True  # its name is in the keys
    if terms.rank is not None:
        fields["rank"] = terms.rank._asdict()
    places = [_without_none(place._asdict()) if place else False for place in terms.places]
    fields["places"], fields["ahead"] = places or False, terms.ahead or False
    return json.dumps(fields, separators=(",", ":"))


def _without_none(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}
