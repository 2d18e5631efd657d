"""Real PostgreSQL and PgBouncer servers in temporary folders, for the tests and the scripts."""

import os
import shutil
import signal
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil
import trustme

from tests.support.servers import HOST, NotInstalled, free_port, wait_until

# Neither program runs as root.
AS_USER = {"user": "nobody"} if getattr(os, "geteuid", lambda: 1)() == 0 else {}


def find(program):
    """Debian keeps these programs off PATH, but for a `psql` that is a slow wrapper."""
    folders = [*map(str, sorted(Path("/usr/lib/postgresql").glob("*/bin"))[::-1]), "/usr/sbin"]
    if chosen := os.environ.get("DISTLIMIT_TEST_POSTGRES"):
        folders.insert(0, chosen)
    if found := shutil.which(program, path=os.pathsep.join([*folders, *os.get_exec_path()])):
        return found
    package = "pgbouncer" if program == "pgbouncer" else "postgresql"
    raise NotInstalled(f"needs {program}, from Debian's package {package}")


class _Daemon:
    process = None

    def __enter__(self):
        self.port = free_port()
        self.directory = Path(tempfile.mkdtemp(prefix="distlimit-"))
        try:
            if AS_USER:
                shutil.chown(self.directory, AS_USER["user"])
            self._set_up()
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exc_info):
        self.stop()
        shutil.rmtree(self.directory)

    @property
    def url(self):
        return self.url_for("postgres")

    def url_for(self, login, database="postgres", port=None):
        return f"postgresql://{login}@{HOST}:{port or self.port}/{database}"

    def start(self):
        log = self.directory / "server.log"
        with log.open("w") as output:
            self.process = subprocess.Popen(
                self._command(),
                cwd=self.directory,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                **AS_USER,
            )

        def ready():
            if self.process.poll() is not None:
                raise RuntimeError(f"{self._command()[0]} did not start:\n{log.read_text()}")
            return self._ready_line in log.read_text()

        wait_until(ready, f"{self._command()[0]} to start")

    def stop(self):
        """End it at once, as a crash would."""
        if self.process:
            self.process.send_signal(self._crash)
            self.process.wait()


class Postgres(_Daemon):
    """A server that trusts the role postgres, and asks any other for its password.

    With `tls` it speaks that too, and `ca` is the file of the authority that vouches for it.
    """

    _ready_line = "ready to accept connections"
    _crash = signal.SIGQUIT  # It then recovers from its log, as after SIGKILL, but leaves no child.

    def __init__(self, fsync=False, tls=False):
        self._fsync, self._tls = fsync, tls

    def sql(self, text, login="postgres", database="postgres"):
        """Run statements on a new connection, and return what they print."""
        quiet = "SET client_min_messages = warning"
        command = [
            find("psql"),
            "-XAtq",
            "-v",
            "ON_ERROR_STOP=1",
            "-c",
            quiet,
            "-c",
            text,
            self.url_for(login, database),
        ]
        return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout.strip()

    def pause(self):
        """Freeze its processes: their sockets stay open and nothing answers."""
        self._signal_all(signal.SIGSTOP)

    def resume(self):
        self._signal_all(signal.SIGCONT)

    def _signal_all(self, number):
        self.process.send_signal(number)
        for child in psutil.Process(self.process.pid).children():
            with suppress(psutil.NoSuchProcess):
                child.send_signal(number)

    def _set_up(self):
        options = "-U", "postgres", "-A", "trust", "-E", "UTF8", "--no-locale", "--no-sync"
        command = [find("initdb"), "-D", "data", *options]
        subprocess.run(command, cwd=self.directory, capture_output=True, check=True, **AS_USER)
        (self.directory / "data" / "pg_hba.conf").write_text(
            f"host all,replication postgres {HOST}/32 trust\nlocal all postgres trust\n"
            f"host all all {HOST}/32 scram-sha-256\n"
        )
        if self._tls:
            authority, self.ca = trustme.CA(), self.directory / "ca.pem"
            authority.cert_pem.write_to_path(self.ca)
            certificate = authority.issue_cert(HOST).private_key_and_cert_chain_pem
            certificate.write_to_path(path := self.directory / "server.pem")
            path.chmod(0o600)
            if AS_USER:
                shutil.chown(path, AS_USER["user"])

    def _command(self):
        settings = [f"listen_addresses={HOST}", f"port={self.port}", f"fsync={self._fsync}"]
        settings.append(f"unix_socket_directories={self.directory}")
        settings.append("password_encryption=scram-sha-256")  # the default from version 14 on
        if self._tls:
            settings += ["ssl=on", "ssl_cert_file=../server.pem", "ssl_key_file=../server.pem"]
        return [find("postgres"), "-D", "data", *(f"--{each}" for each in settings)]


class Standby(Postgres):
    """Follows a primary until it is promoted."""

    _ready_line = "ready to accept read"

    def __init__(self, primary):
        super().__init__()
        self._primary = primary

    def promote(self):
        assert self.sql("SELECT pg_promote()") == "t"

    def catch_up(self):
        position = self._primary.sql("SELECT pg_current_wal_lsn()")
        query = f"SELECT pg_last_wal_replay_lsn() >= '{position}'"
        wait_until(lambda: self.sql(query) == "t", "the standby to catch up")

    def _set_up(self):
        options = "-D", "data", "-d", self._primary.url, "-R", "--checkpoint=fast", "--no-sync"
        command = [find("pg_basebackup"), *options]
        subprocess.run(command, cwd=self.directory, capture_output=True, check=True, **AS_USER)


class PgBouncer(_Daemon):
    """In transaction mode. Each transaction gets the next of its connections, not the last."""

    _ready_line = "process up"
    _crash = signal.SIGKILL

    def __init__(self, server, login_retry=0.2):
        """It offers TLS if its server does."""
        self.server, self._login_retry = server, login_retry

    def _set_up(self):
        (self.directory / "users.txt").write_text('"postgres" ""\n"stranger" "pw"\n')
        tls, pem = "", self.server.directory / "server.pem"
        if pem.exists():
            tls = f"client_tls_key_file = {pem}\nclient_tls_cert_file = {pem}\n"
            tls += "client_tls_sslmode = allow\n"
        (self.directory / "pgbouncer.ini").write_text(
            f"[databases]\n* = host={HOST} port={self.server.port}\n"
            f"[pgbouncer]\nlisten_addr = {HOST}\nlisten_port = {self.port}\nunix_socket_dir =\n"
            "auth_type = trust\nauth_file = users.txt\npool_mode = transaction\n"
            "min_pool_size = 3\nserver_round_robin = 1\n"
            f"server_login_retry = {self._login_retry}\n{tls}"
        )

    def _command(self):
        return [find("pgbouncer"), "pgbouncer.ini"]
