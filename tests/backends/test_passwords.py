"""A password leaves a backend only for the server, and for this program's own processes."""

import copy
import multiprocessing
import pickle
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor

import pytest

from distlimit_async import Limiter, backend_from_url
from tests.support.servers import Server

WITH_PASSWORDS = [
    "redis://:s3cret@host",
    "redis://:s3@cret@host",
    "rediss://user@host?password=s3cret",
    "unix:///run/redis.sock?password=s3cret",
    "redis+cluster://:s3cret@a,b",
    "redis+sentinel://a,b/main?sentinel_password=s3cret",
    "postgresql://app:s3cret@db/shop",
    "postgresql://db/shop?user=a@b&password=s3cret@",
    "postgresql://db/shop?sslpassword=s3cret",
]
SLIGHTLY_WRONG = [
    "host/0&password=s3cret",
    "host,password=s3cret",
    "host:6379,password=s3cret,ssl=True",
    "host;Password=s3cret",
    "host/0 password=s3cret",
    "host/0?sslrootcert=ca.pem?password=s3cret",
    "host/0?ssl_ca_certs=ca.pem;password=s3cret",
    "user:x@s3cret/y@host/0",
    "user:x@s3cret?y@host/0",
    "user:x@s3cret#y@host/0",
    "user:x/s3cret@host/0",
    "user:s3cret",
]


@pytest.mark.parametrize("url", WITH_PASSWORDS)
def test_a_limiter_shows_and_pickles_no_password_but_can_be_copied(url):
    limiter = Limiter("5/s", backend_from_url(url), name="test")
    assert "cret" not in repr(limiter)
    for thing in limiter, limiter.backend, limiter.with_amounts(9), limiter.throttle():
        with pytest.raises(TypeError, match="make the limiter in a module") as caught:
            pickle.dumps(thing)
        assert "cret" not in str(caught.value)
    for duplicate in copy.copy, copy.deepcopy:
        assert duplicate(limiter).backend is duplicate(limiter.backend) is limiter.backend


def test_multiprocessing_carries_it():
    with (
        Server("--requirepass", "s3cret") as server,
        backend_from_url(server.url, timeout=30) as backend,
    ):
        assert "s3cret" in server.url
        limiter = Limiter("5/hour", backend, name="test")
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            assert pool.submit(limiter.try_acquire).result(60).remaining == 4


@pytest.mark.parametrize("rest", SLIGHTLY_WRONG)
@pytest.mark.parametrize("scheme", ["redis", "redis+cluster", "postgresql"])
def test_a_slightly_wrong_url_is_refused_without_it(scheme, rest):
    with pytest.raises(ValueError) as caught:
        backend_from_url(f"{scheme}://{rest}")
    error = caught.value
    while error:
        assert "s3cret" not in repr(error)
        error = error.__cause__ or error.__context__


def test_a_url_in_place_of_a_rate_is_not_shown_whole():
    with pytest.raises(ValueError, match=r"redis://:\*\*\*@host"):
        Limiter("redis://:s3,cret@host")


@pytest.mark.parametrize(
    "words",
    [
        ["--limiter", "{}", "peek", "k"],
        ["reset", "k", "{}"],
        ["--rate", "{}", "--name", "n", "peek", "k"],
    ],
)
def test_nor_is_one_in_the_wrong_place_on_the_command_line(words):
    words = [word.format("redis://:s3cret@host") for word in words]
    if "--limiter" not in words:
        words = ["--url", "unix:///absent", *words]
    command = [sys.executable, "-m", "distlimit_async", *words]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert done.returncode == 2 and "***@host" in done.stderr
    assert "s3cret" not in done.stderr + done.stdout
