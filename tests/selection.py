"""Which forms of a test run when. A form is one combination of a test's parameters.

    pytest                  the usual forms: see `usual_share`
    pytest --wide           all that `is_possible` allows
    pytest --wide -m wide   those that the usual run leaves out
    pytest --store NAME     every form on that store, and nothing else

But for the long simulations, a test on memory and `AsyncLimiter`, or with no `store` parameter,
runs in every form that is not marked `wide`. No test is left out unless it is marked so.
"""

import random
from collections import defaultdict

import pytest

from tests.support.hosts import HOSTS
from tests.support.servers import find_server
from tests.support.stores import SQL

# Each of these has the beginnings of paths, from this folder.
BOTH_LIMITERS = ("limiter/", "strategies/", "observing/", "billing/", "steering/")
BILLING_AND_SLOTS = (
    "billing/",
    "steering/",
    "limiter/test_slots",
    "waiting/test_slots",
    "properties/test_leases",
)
ABOUT_THE_STORE = ("backends/", "cli/")
LONG_SIMULATIONS = (
    "properties/test_queue_parity",
    "waiting/test_far_turns",
    "waiting/test_priorities",
    "waiting/test_starvation",
    "waiting/test_stateful",
    "waiting/test_tenants",
)
CORE = ("limiter/", "strategies/")


def every_form(forms):
    return forms


def each_value(forms):
    """A few forms that between them have every value of every parameter."""

    def values(form):
        return {(name, id(value)) for name, value in parameters(form).items()}

    chosen, missing = [], set().union(*map(values, forms))
    while missing:
        chosen.append(max(forms, key=lambda form: len(values(form) & missing)))
        missing -= values(chosen[-1])
    return chosen


def one_form(forms):
    return forms[:1]


def no_form(forms):
    return []


def usual_share(path, store, driver):
    """The function that picks the usual forms of a test, from those on one store and driver."""
    if store == "fakeredis" and not find_server():
        store = "redis"  # Nothing else can run the Lua.
    if driver == "blocking":  # It differs from the async limiter in how it calls, not in rules.
        if store == "memory":
            return each_value
        has_own_path = store in ("sqlite", "postgres") and path.startswith(BILLING_AND_SLOTS)
        return one_form if store in ("redis", None) or has_own_path else no_form
    if path.startswith(LONG_SIMULATIONS):
        return {None: each_value, "memory": each_value, "redis": one_form}.get(store, no_form)
    match store:
        case None | "memory":
            return every_form
        case "redis":  # The property tests compare its Lua with the Python that memory runs.
            return each_value
        case "sqlite" | "postgres" if path.startswith(ABOUT_THE_STORE):
            return each_value
        case "sqlite":
            return each_value if path.startswith(BILLING_AND_SLOTS) else one_form
        case "postgres" if path.startswith(BILLING_AND_SLOTS):  # It shares SQLite's rules.
            return one_form
        case "postgres" | "fakeredis" if path.startswith(CORE):
            return one_form
        case "pgbouncer" if path.startswith(ABOUT_THE_STORE):
            return one_form
    return no_form


def is_possible(path, store, driver):
    """Whether a form is worth its time even in the wide run."""
    match store:
        case "fakeredis":
            return driver != "blocking"
        case "pgbouncer":
            return path.startswith((*CORE, *ABOUT_THE_STORE, "steering/"))
        case "kvrocks" | "slots":
            return path.startswith((*CORE, "steering/"))
    return True


def pytest_addoption(parser):
    parser.addoption("--wide", action="store_true", help="also run the tests that are marked wide")
    parser.addoption(
        "--store",
        action="append",
        choices=[*SQL, *HOSTS],
        help="run only the behaviour suite, all of it, on this store or host of Redis",
    )


def pytest_generate_tests(metafunc):
    test = metafunc.definition
    has_both = "make" in metafunc.fixturenames and path_of(test).startswith(BOTH_LIMITERS)
    if has_both or ("connect" in metafunc.fixturenames and path_of(test).startswith("faults/")):
        async_only = test.get_closest_marker("async_only")
        metafunc.parametrize("driver", ["async"] if async_only else ["async", "blocking"])


@pytest.hookimpl(tryfirst=True)  # so that -m sees the marks that this adds
def pytest_collection_modifyitems(config, items):
    if stores := config.getoption("store"):
        items[:] = [form for form in items if parameters(form).get("store") in stores]
    else:
        items[:] = [form for form in items if is_possible(*place_of(form))]
        mark_the_unusual(items)
    if not config.getoption("wide"):
        config.hook.pytest_deselected(items=[form for form in items if is_wide(form)])
        items[:] = [form for form in items if not is_wide(form)]


def mark_the_unusual(items):
    tests = grouped((form for form in items if not is_wide(form)), by=name_of)
    for name, forms in tests.items():
        random.Random(name).shuffle(forms)  # Tests differ in their picks, but runs do not.
        places = grouped(forms, by=place_of)
        usual = [form for place, there in places.items() for form in usual_share(*place)(there)]
        for form in set(forms) - set(usual or one_form(forms)):
            form.add_marker("wide")


def grouped(forms, by):
    groups = defaultdict(list)
    for form in forms:
        groups[by(form)].append(form)
    return groups


def parameters(form):
    return form.callspec.params if hasattr(form, "callspec") else {}


def name_of(form):
    return form.nodeid.partition("[")[0]


def path_of(form):
    return form.nodeid.removeprefix("tests/")


def place_of(form):
    path = path_of(form).partition("::")[0]
    return path, parameters(form).get("store"), parameters(form).get("driver")


def is_wide(form):
    return form.get_closest_marker("wide") is not None
