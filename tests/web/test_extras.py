"""Importing an integration without its library says what to install."""

import importlib
import re
import sys
import tomllib
from pathlib import Path

import pytest

PROJECT = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text("utf-8"))
LIBRARIES = {  # where they are not just the extra's own name
    "drf": {"rest_framework"},
    "httpx": {"httpx", "httpx2"},
    "otel": {"opentelemetry"},
    "prometheus": {"prometheus_client"},
}


@pytest.mark.parametrize(
    "name",
    sorted(PROJECT["project"]["optional-dependencies"].keys() - {"cli", "httpx2", "postgres"}),
)
def test_the_error_names_the_extra(monkeypatch, name):
    libraries = LIBRARIES.get(name, {name})
    for module in [*libraries, *sys.modules]:
        if module.partition(".")[0] in libraries:
            monkeypatch.setitem(sys.modules, module, None)  # Importing it then fails.
    monkeypatch.delitem(sys.modules, f"distlimit_async.integrations.{name}", raising=False)
    with pytest.raises(ModuleNotFoundError, match=re.escape(f'pip install ".[{name}]"')):
        importlib.import_module(f"distlimit_async.integrations.{name}")
