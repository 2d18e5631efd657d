"""Print a made-up day of a shop's access log, in the Combined format. It is the same every time.

    python scripts/sample_log.py > access.log

Most clients browse a few pages. A few poll an API, one scrapes the catalogue, and one guesses
passwords. The addresses are from ranges that are set aside for tests and examples.
"""

import argparse
import random
import sys
from datetime import UTC, datetime

START = datetime(2026, 3, 2, tzinfo=UTC).timestamp()
DAY = 86_400
BROWSER = "Mozilla/5.0 (X11; Linux x86_64; rv:128.0) Gecko/20100101 Firefox/128.0"


def visit(rng, start, address):
    """A person's pages, each with the files that it loads."""
    for _ in range(1 + int(rng.expovariate(1 / 3))):
        yield start, address, f"GET /products/{rng.randrange(5000)}", BROWSER
        for _ in range(rng.randrange(6)):
            file = rng.choice(["/static/app.js", "/static/app.css", "/api/cart", "/api/search?q=a"])
            yield start + rng.random(), address, f"GET {file}", BROWSER
        start += rng.expovariate(1 / 20)


def robot(rng, start, address, count, pause, request):
    for _ in range(count):
        start += rng.expovariate(1 / pause)
        yield start, address, request.format(rng.randrange(5000)), "python-requests/2.32"


def day(rng, midnight):
    """Its requests, as (time, address, request, user agent)."""
    for _ in range(3000):
        number = rng.randrange(2**16)
        address = f"198.18.{number // 256}.{number % 256}"
        if rng.random() < 0.2:
            address = f"2001:db8:{number:x}::{rng.randrange(1, 2**16):x}"
        yield from visit(rng, midnight + rng.triangular(0, DAY - 1800, 0.6 * DAY), address)
    for number in range(1, 4):
        yield from robot(rng, midnight, f"192.0.2.{number}", 1300, 60, "GET /api/orders")
    yield from robot(rng, midnight + 3 * 3600, "203.0.113.7", 6000, 0.4, "GET /products/{}")
    yield from robot(rng, midnight + 19 * 3600, "203.0.113.66", 900, 0.1, "POST /login")


def lines(days=1, seed=1):
    """In the order in which the requests end, as a server writes them."""
    rng = random.Random(seed)
    for midnight in (START + DAY * number for number in range(days)):
        requests = sorted(day(rng, midnight), key=lambda each: each[0] + rng.expovariate(3))
        for time, address, request, agent in requests:
            when = f"{datetime.fromtimestamp(time, UTC):%d/%b/%Y:%H:%M:%S %z}"
            size = rng.randrange(200, 40_000)
            yield f'{address} - - [{when}] "{request} HTTP/1.1" 200 {size} "-" "{agent}"\n'


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--days", type=int, default=1)
    sys.stdout.writelines(lines(parser.parse_args().days))
