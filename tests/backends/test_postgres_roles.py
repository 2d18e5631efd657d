"""Several roles and schemas in one database: who may use the table, and which table that is."""

import itertools

import pytest

from distlimit_async import BackendMisconfigured, PostgresBackend
from distlimit_async.backends.sql.postgres.statements import Statements
from tests.cli.process import Cli
from tests.support.postgres import Postgres
from tests.support.timeline import admitted

_serials = itertools.count()


class Database:
    """A new one, in which `ann` and `bob` may log in, and `anon` may not."""

    def __init__(self, server):
        self._server, self._name = server, f"db{next(_serials)}"
        server.sql(f"CREATE DATABASE {self._name}")
        self.sql("GRANT ALL ON SCHEMA public TO ann, bob")

    def sql(self, text, role="postgres"):
        return self._server.sql(text, f"{role}:pw", self._name)

    def url(self, role, query=""):
        return self._server.url_for(f"{role}:pw", self._name) + query

    def make_table_as_1_1_0_did(self, role, schema="public"):
        table, index, *_ = Statements(schema, "distlimit").create()
        self.sql(f"{table.text}; {index.text}", role)

    def may_use_table(self, role):
        privileges = "'SELECT, INSERT, UPDATE, DELETE, TRUNCATE'"
        return self.sql(f"SELECT has_table_privilege('{role}', 'distlimit', {privileges})") == "t"

    def doctor(self, role, check):
        return next(f for f in Cli(self.url(role)).json("doctor") if f["check"] == check)


@pytest.fixture(scope="module")
def running():
    with Postgres() as server:
        server.sql("CREATE ROLE ann LOGIN PASSWORD 'pw'; CREATE ROLE bob LOGIN PASSWORD 'pw'")
        # This is how Supabase's API takes on its roles.
        server.sql("CREATE ROLE anon; CREATE ROLE authenticator LOGIN NOINHERIT IN ROLE anon")
        yield server


@pytest.fixture
def database(running):
    return Database(running)


@pytest.fixture
def with_own_schemas(database):
    database.sql("CREATE SCHEMA AUTHORIZATION ann; CREATE SCHEMA AUTHORIZATION bob")
    return database


async def test_default_privileges_do_not_open_a_new_table(database, limiter_on):
    database.sql("ALTER DEFAULT PRIVILEGES GRANT ALL ON TABLES TO anon, bob, PUBLIC", "ann")
    assert await admitted(limiter_on(database.url("ann")), 2) == 2
    assert not any(map(database.may_use_table, ["anon", "bob"]))

    limiter = limiter_on(database.url("bob"))
    with pytest.raises(BackendMisconfigured, match="may not use the table") as error:
        await limiter.try_acquire("k")
    database.sql(str(error.value).split("\n", 1)[1])
    assert await admitted(limiter, 5) == 3


@pytest.mark.parametrize(
    ("change", "remedy"),
    [
        ("ALTER TABLE distlimit ENABLE ROW LEVEL SECURITY", "DISABLE ROW LEVEL SECURITY"),
        ("REVOKE UPDATE ON distlimit FROM bob", "GRANT SELECT, INSERT, UPDATE, DELETE"),
    ],
)
async def test_what_else_keeps_a_role_out_is_named(database, limiter_on, change, remedy):
    await limiter_on(database.url("ann")).try_acquire("k")
    database.sql(f"GRANT ALL ON distlimit TO bob; {change}")
    with pytest.raises(BackendMisconfigured, match=remedy):
        await limiter_on(database.url("bob")).try_acquire("k")


async def test_nor_one_that_is_made_by_hand_as_the_error_says(database, limiter_on):
    database.sql("REVOKE CREATE ON SCHEMA public FROM PUBLIC, bob")
    database.sql("ALTER DEFAULT PRIVILEGES IN SCHEMA public GRANT ALL ON TABLES TO anon")
    limiter = limiter_on(database.url("bob"))
    with pytest.raises(BackendMisconfigured, match="may not create a table") as error:
        await limiter.try_acquire("k")
    database.sql(str(error.value).split("\n", 1)[1])
    assert await admitted(limiter, 6) == 5
    assert not database.may_use_table("anon")


async def test_an_older_table_is_closed_once_to_roles_that_run_no_limiter(database, limiter_on):
    database.sql("ALTER DEFAULT PRIVILEGES GRANT ALL ON TABLES TO anon, bob", "ann")
    database.make_table_as_1_1_0_did("ann")
    assert await limiter_on(database.url("ann")).try_acquire("k")
    assert (database.may_use_table("anon"), database.may_use_table("bob")) == (False, True)

    database.sql("GRANT ALL ON distlimit TO anon", "ann")
    assert await limiter_on(database.url("ann")).try_acquire("k")
    assert database.may_use_table("anon")


async def test_a_grant_that_was_made_on_purpose_stays(database, limiter_on):
    database.sql("ALTER DEFAULT PRIVILEGES GRANT SELECT ON TABLES TO anon", "ann")
    database.make_table_as_1_1_0_did("ann")
    database.sql("GRANT UPDATE ON distlimit TO anon", "ann")
    assert await limiter_on(database.url("ann")).try_acquire("k")
    assert database.may_use_table("anon")


def test_doctor_gives_the_statement_that_closes_it_to_the_others(database):
    database.sql("ALTER DEFAULT PRIVILEGES GRANT ALL ON TABLES TO bob, PUBLIC", "ann")
    database.make_table_as_1_1_0_did("ann")
    finding = database.doctor("ann", "access")
    assert finding["status"] == "warning"
    database.sql(finding["mend"].partition("run: ")[2], "ann")
    assert not any(map(database.may_use_table, ["anon", "bob"]))
    assert database.doctor("ann", "access")["status"] == "ok"


async def test_a_roles_own_schema_does_not_split_the_count(with_own_schemas, limiter_on):
    database = with_own_schemas
    assert await admitted(limiter_on(database.url("ann"), "3/hour"), 2) == 2
    with pytest.raises(
        BackendMisconfigured, match=r'"ann"."distlimit".*"bob"."distlimit".*schema='
    ):
        await limiter_on(database.url("bob"), "3/hour").try_acquire("k")

    sharing = limiter_on(database.url("bob", "?schema=ann"), "3/hour")
    with pytest.raises(BackendMisconfigured, match="may not use the table") as error:
        await sharing.try_acquire("k")
    database.sql(str(error.value).split("\n", 1)[1], "ann")
    assert await admitted(sharing, 3) == 1


@pytest.mark.parametrize(("query", "schema"), [("?search_path=bob", None), ("?schema=ann", "bob")])
async def test_counts_can_be_parted_on_purpose(with_own_schemas, limiter_on, query, schema):
    assert await admitted(limiter_on(with_own_schemas.url("ann")), 6) == 5
    assert await admitted(limiter_on(with_own_schemas.url("bob", query), schema=schema), 6) == 5


async def test_a_table_that_exists_stays_in_use(database, limiter_on):
    assert await admitted(limiter_on(database.url("ann")), 2) == 2
    database.sql("CREATE SCHEMA AUTHORIZATION ann")
    assert await admitted(limiter_on(database.url("ann")), 5) == 3


def test_doctor_names_two_tables_that_exist(with_own_schemas):
    for role in "ann", "bob":
        with_own_schemas.make_table_as_1_1_0_did(role, schema=role)
    finding = with_own_schemas.doctor("bob", "table")
    assert finding["status"] == "warning"
    assert '"ann"."distlimit"' in finding["found"] and '"bob"."distlimit"' in finding["found"]


@pytest.mark.parametrize("schema", ["", "x" * 64, "a\n", 5])
def test_a_bad_schema_name(schema):
    with pytest.raises((ValueError, TypeError), match="schema must be 1 to 63 bytes"):
        PostgresBackend("postgresql://", schema=schema)
