"""Calls a second in process, beside two small libraries that do nothing else."""

from collections.abc import Iterator

from . import load
from .contenders import ALGORITHMS, OURS, Calls, Contender, Rule, blocking_calls
from .race import Options, race, roomy
from .report import table
from .speed import rate_and_ratio


async def token_bucket(rule: Rule, url: None) -> Calls:
    from token_bucket import Limiter, MemoryStorage

    return blocking_calls(Limiter(rule.limit / rule.period, rule.capacity, MemoryStorage()).consume)


async def rust(rule: Rule, url: None) -> Calls:
    from rust_py_rate_limit import RateLimiter

    algorithm = {"fixed": "fixed", "counter": "sliding"}[rule.algorithm]
    return blocking_calls(RateLimiter(rule.limit, rule.period, algorithm).allow)


RUST = Contender("rust-py-rate-limit", rust)
PEERS = {"token": Contender("token-bucket", token_bucket), "fixed": RUST, "counter": RUST}


def small(url: str, options: Options) -> Iterator[str]:
    rows = []
    for algorithm in (each for each in options.algorithms if each in PEERS):
        results = race(
            [OURS.using(sync=True), PEERS[algorithm]],
            roomy(algorithm, options),
            options,
            count=load.count_in_threads,
        )
        rows.append([ALGORITHMS[algorithm], PEERS[algorithm].name, rate_and_ratio(results)])
    yield table(["Algorithm", "Beside", "In process, blocking"], rows)
