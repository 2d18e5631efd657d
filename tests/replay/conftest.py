import json
from pathlib import Path

import click
import pytest

from distlimit_async.cli.app import distlimit


class Replay:
    """Runs the command in this process. A log is a `Path`, or the text or bytes of a file."""

    def __init__(self, folder, capsys):
        self._folder, self._capsys = folder, capsys

    def text(self, log, *args):
        if not isinstance(log, Path):
            data, log = log.encode() if isinstance(log, str) else log, self._folder / "access.log"
            log.write_bytes(data)
        if not {"--rate", "--limiter", "--suggest"} & {*args}:
            args += "--rate", "2/hour"
        distlimit.main(["replay", str(log), *map(str, args)], standalone_mode=False)
        printed, self.warnings = self._capsys.readouterr()
        return printed

    def __call__(self, log, *args):
        return json.loads(self.text(log, *args, "--json"))

    def refused(self, log, *args):
        """How many of each client's requests the first candidate refuses."""
        top = self(log, *args, "--top", 10_000)["candidates"][0]["top"]
        return {each["client"]: each["refused"] for each in top}

    def error(self, log, *args):
        with pytest.raises(click.UsageError) as caught:
            self.text(log, *args)
        return caught.value.format_message()


@pytest.fixture
def replay(tmp_path, capsys):
    return Replay(tmp_path, capsys)
