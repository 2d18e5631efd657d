"""The logs of real servers, and the ways in which people save them."""

import gzip
import json
import tracemalloc
from pathlib import Path

import pytest

from distlimit_async.cli.replay import clients, formats, reader
from distlimit_async.cli.replay.source import LONGEST_LINE

LOGS = Path(__file__).with_name("logs")
EVERY_LOG = sorted(path.name for path in LOGS.iterdir() if path.suffix != ".md")
BY_ADDRESS = {"127.0.0.2": 4, "127.0.0.3": 1, "::/64": 2}
BY_HEADER = {"203.0.113.7": 4, "203.0.113.8": 1, "2001:db8::/64": 2}
LINE = '203.0.113.7 - - [02/Mar/2026:10:00:00 +0000] "GET / HTTP/1.1" 200 5\n'
CSV = (LOGS / "export.csv").read_text()


def prefixed(prefix):
    return lambda text: "".join(prefix + line for line in text.splitlines(keepends=True))


SAVED = {
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "gzip": lambda text: gzip.compress(text.encode()),
    "empty rows": lambda text: text.replace("\n", "\n \n").rstrip(),
    "compose": prefixed("web-1  | "),
    "compose in colour": prefixed("\x1b[36mweb-1  | \x1b[0m2026-03-02T10:00:00.000000000Z "),
}


@pytest.mark.parametrize("name", EVERY_LOG)
def test_each_log_needs_no_option(replay, name):
    result = replay(LOGS / name)
    (candidate,) = result["candidates"]
    assert (result["requests"], result["clients"]) == (13, 3)
    assert (candidate["refused"], candidate["clients_refused"]) == (7, 3)
    assert {each["client"]: each["paths"] for each in candidate["top"]} == {
        "127.0.0.2": {"/api/items": 4, "/login": 2},
        "127.0.0.3": {"/café": 3},
        "::/64": {"/api/items/7": 4},
    }
    assert replay(LOGS / name, "--method", "post")["requests"] == 2


@pytest.mark.parametrize("name", ["nginx.log", "caddy.jsonl", "cloudfront.log", "export.csv"])
@pytest.mark.parametrize("how", SAVED)
def test_however_it_was_saved(replay, name, how):
    clean, saved = replay(LOGS / name), replay(SAVED[how]((LOGS / name).read_text("utf-8")))
    assert saved | {"first_skipped": None} == clean | {"first_skipped": None}


@pytest.mark.parametrize(
    "text",
    [
        *(CSV.replace(",", separator) for separator in (";", "\t", "|", ", ")),
        "sep=,\nRequests, by time\n\n" + CSV + ",,,,,\n",
        CSV.replace("\n", ",,\n"),
        CSV.replace(",ann,", ',"a ""b"",\nc",'),
        CSV.replace("Timestamp", "Date,Time").replace("02 10", "02,10"),
        CSV.replace("Client IP", " CLIENT_IP "),
        CSV + CSV.partition("\n")[0],
        CSV.replace("ann", "\xe4nn").encode("cp1252"),
    ],
    ids=range(11),
)
def test_forms_of_csv(replay, text):
    assert replay(text) == replay(CSV)


@pytest.mark.parametrize(
    "name, field",
    [
        ("nginx.log", "extra1"),
        ("nginx.jsonl", "http_x_forwarded_for"),
        ("caddy.jsonl", "request.headers.X-Forwarded-For"),
        ("traefik.jsonl", "request_X-Forwarded-For"),
        ("iis.log", "X-Forwarded-For"),
        ("cloudfront.log", "x-forwarded-for"),
    ],
)
def test_a_proxy_is_noticed_and_its_clients_are_found(replay, name, field):
    assert replay.refused(LOGS / name) == BY_ADDRESS
    assert "looks like a proxy" in replay.warnings and f"--key {field}\n" in replay.warnings
    for spelling in field, "extra1" if field == "extra1" else "X_Forwarded_for":
        assert replay.refused(LOGS / name, "--key", spelling) == BY_HEADER
        assert replay.warnings == ""


def test_a_proxy_whose_clients_are_not_logged(replay):
    replay(LOGS / "apache-common.log")
    assert "log X-Forwarded-For" in replay.warnings


def test_a_public_proxy_is_passed_over_if_it_is_trusted(replay):
    log = LINE.replace("203.0.113.7", "192.0.2.1, 203.0.113.7, 10.0.0.1") * 3
    assert replay.refused(log) == {"203.0.113.7": 1}
    assert replay.refused(log, "--trusted-proxy", "203.0.113.0/24") == {"192.0.2.1": 1}


@pytest.mark.parametrize("name", ["nginx.log", "nginx.jsonl", "gunicorn.log"])
def test_by_user(replay, name):
    assert replay.refused(LOGS / name, "--key", "user") == {"ann": 4, "bo lee": 1, "cy": 2}


def test_a_request_without_the_key_counts_by_its_address(replay):
    log = LINE * 3 + LINE.replace("- -", "- ann") * 4
    assert replay.refused(log, "--key", "user") == {"ann": 2, "203.0.113.7": 1}
    assert "no user count by their address: 3" in replay.warnings


def test_a_header_that_only_late_requests_have(replay):
    plain = {"ts": 1772445600, "ip": "192.0.2.1"}
    entries = [plain] * 1500 + [plain | {"headers": {"X-Api-Key": ["k"]}}] * 3
    log = "\n".join(map(json.dumps, entries))
    assert replay.refused(log, "--key", "x-api-key") == {"192.0.2.1": 1498, "...k": 1}


@pytest.mark.parametrize(
    "front, client",
    [
        ("192.0.2.1 identity frank", "192.0.2.1"),
        ("shop.example 192.0.2.1 - -", "192.0.2.1"),
        ("::ffff:192.0.2.1 - a@b.example", "192.0.2.1"),
        ("pc.example - -", "pc.example"),
        (" - -", "unix:"),
    ],
)
def test_what_comes_before_the_time(replay, front, client):
    assert replay.refused(LINE.replace("203.0.113.7 - -", front) * 3) == {client: 1}


@pytest.mark.parametrize(
    "args, requests",
    [
        (["--path", "/api"], 8),
        (["--path", "/api/items/*"], 4),
        (["--path", "/café", "--path", "/login"], 5),
        (["--path", "/", "--method", "get,PUT"], 11),
    ],
)
def test_choosing_requests(replay, args, requests):
    result = replay(LOGS / "nginx.log", *args)
    assert (result["requests"], result["left_out"]) == (requests, 13 - requests)


def test_other_messages_are_counted_and_the_first_is_shown(replay):
    event = '{"time": "2026-03-02T10:00:00Z", "ip": "192.0.2.1", "event": "login"}\n'
    log = LINE + "\n" + event * 5 + LINE + LINE[:50]
    assert (replay(log)["requests"], replay(log)["skipped"]) == (2, 6)
    assert "access.log, line 3, as it is not a request" in replay.text(log)
    assert replay("starting\n" * 2500 + LINE)["skipped"] == 2500


def test_the_fields_of_other_messages_and_of_extras_raise_no_doubt(replay):
    log = '{"time": 1, "timestamp": 2}\n' + LINE.replace("\n", " ts=1 client_ip=192.0.2.1\n") * 3
    assert replay.refused(log) == {"203.0.113.7": 1}
    assert replay.refused(log, "--key", "client_ip") == {"192.0.2.1": 1}


def test_an_open_quote_hides_no_rows(replay):
    result = replay(CSV.replace(",cy,", ',"cy,', 1))
    assert (result["requests"], result["skipped"], result["first_skipped"]["line"]) == (9, 4, 11)


def test_w3c_fields_may_change(replay):
    log = "#Fields: date time c-ip\n2026-03-02 10:00:00 192.0.2.1\n"
    log += "#Fields: c-ip date time\n" + "192.0.2.1 2026-03-02 10:00:01\n" * 2
    assert replay.refused(log) == {"192.0.2.1": 1}


def test_several_services_are_pointed_out_and_replicas_are_not(replay):
    replay(f"web-1 | {LINE}web-2 | {LINE}db-1 | ready\n")
    assert replay.warnings == ""
    replay(f"web-1 | {LINE}app-1 | {LINE}")
    assert "services app, web" in replay.warnings


def test_a_long_line_is_skipped_and_never_held(replay):
    replay(LINE)  # so that the imports are not traced
    log = gzip.compress(LINE.encode() + b"x" * 30_000_000 + b"\n" + LINE.encode(), 1)
    tracemalloc.start()
    try:
        result = replay(log)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert (result["requests"], result["skipped"]) == (2, 1) and peak < 5_000_000
    assert replay(LINE.rstrip().ljust(LONGEST_LINE) + "\n" + LINE)["requests"] == 2


def test_limits_of_size(replay, monkeypatch):
    monkeypatch.setattr(formats, "MOST_OTHER_LINES", 2000)
    assert "the first 2,000 lines" in replay.error("starting\n" * 2000 + LINE)
    monkeypatch.setattr(reader, "MOST_PATHS", 1)
    assert replay(CSV)["candidates"][0]["top"][0]["paths"] == {"/api/items": 4, "(other paths)": 2}
    monkeypatch.setattr(reader, "MOST_REQUESTS", 12)
    assert "12 requests at most" in replay.error(CSV)
    monkeypatch.setattr(clients, "MOST_CLIENTS", 2)
    assert "2 clients at most" in replay.error(CSV)


@pytest.mark.parametrize(
    "log, args, message",
    [
        ("", [], "the log is empty"),
        ("hello\n" * 2, [], "no format fits the first 2 lines, which begin 'hello'"),
        (gzip.compress(LINE.encode() * 9)[:-9], [], "cannot read"),
        (CSV.replace("User", "remote_addr"), [], "give --key 'Client IP' or --key 'remote_addr'"),
        (CSV.replace("User", "Client IP"), [], "give --key 'Client IP' or --key 'Client IP#'"),
        (CSV.replace("User", "time"), [], "give --time 'Timestamp' or --time 'time'"),
        (CSV.replace("Client IP", "Who"), [], "give --key one of: Method, Timestamp, Tokens"),
        (CSV.replace("Timestamp", "When"), [], "give --time one of: Client IP"),
        (CSV, ["--key", "tenant"], "no field fits --key tenant; the fields are: Client IP"),
        (CSV, ["--cost", "price"], "no field fits --cost price"),
        (CSV, ["--time", "User"], "on line 2, 'ann' is not a date with a time"),
        (CSV.replace(",200", ",1.200"), ["--cost", "tokens"], "line 3: --cost must be a whole"),
        (CSV.replace("URL", "Page"), ["--path", "/api"], "no field fits --path /api"),
        (LINE, ["--time", "when"], "no field is named like 'when'"),
        (LINE, ["--key", "user"], "--key user is empty in every request"),
        (LINE, ["--path", "/api"], "leave out every request"),
        (LINE, ["--path", "api"], "a path begins with '/'"),
        (LINE, ["--suggest", "0.1"], "like 0.1%, not '0.1'"),
        (LINE, ["--timezone", "Mars"], "like Europe/Paris"),
    ],
    ids=range(19),
)
def test_errors_name_the_cause(replay, log, args, message):
    assert message in replay.error(log, *args)


def test_a_credential_as_the_key_is_not_printed(replay):
    log = "time,ip,X-Api-Key\n" + "2026-03-02 10:00,192.0.2.1,sk-0123456789abcdef\n" * 3
    assert replay.refused(log, "--key", "x-api-key") == {"...cdef": 1}


def test_private_clients_in_the_chosen_field_are_no_proxy(replay):
    replay(LINE.replace("203.0.113.7", "10.0.0.1").rstrip() + ' "10.0.0.9"', "--key", "extra1")
    assert replay.warnings == ""
