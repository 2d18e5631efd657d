"""Imports point down, and never go round. A module may import its own layer and those below."""

import ast
import graphlib
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "distlimit_async"
LAYERS = [  # from the bottom up
    {"units", "_lua"},
    {"strategies"},
    {"calls", "decision", "errors"},
    {"_core"},
    {"backends", "events"},
    {"_engine"},
    {"_api"},
    {"__init__", "testing"},
    {"integrations", "cli"},
    {"__main__"},
]
LEVEL = {name: level for level, names in enumerate(LAYERS) for name in names}


def imported_names(source):
    """The dotted names that this code imports, also inside functions and only for type checking."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "imports are absolute"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def imported_parts(source):
    """The top-level parts of the package that this code imports."""
    for name in imported_names(source):
        package, part, *_ = *name.split("."), "__init__"
        if package == PACKAGE.name:
            yield part if part in LEVEL else "__init__"


def check_for_circles(sources):
    """`sources` has each module's text, by its name."""

    def module_of(name):
        return name if name in sources else name.rpartition(".")[0]

    graph = {module: set(map(module_of, imported_names(text))) for module, text in sources.items()}
    graphlib.TopologicalSorter(graph).prepare()


def upward(part, source):
    return {other for other in imported_parts(source) if LEVEL[other] > LEVEL[part]}


def test_no_import_points_upward():
    found = {}
    for path in PACKAGE.rglob("*.py"):
        part = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        if others := upward(part, path.read_text("utf-8")):
            found[str(path.relative_to(PACKAGE))] = others
    assert found == {}


def test_an_upward_import_is_noticed():
    assert upward("_core", "from distlimit_async._engine.engine import Engine") == {"_engine"}
    assert upward("_engine", "from distlimit_async import AsyncLimiter") == {"__init__"}
    assert upward("backends", "def f():\n import distlimit_async._api.limiter") == {"_api"}


def test_no_imports_go_round_in_a_circle():
    sources = {}
    for path in PACKAGE.rglob("*.py"):
        name = ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts)
        sources[name.removesuffix(".__init__")] = path.read_text("utf-8")
    check_for_circles(sources)


@pytest.mark.parametrize(
    "back",
    ["import p.a", "if TYPE_CHECKING:\n from p.a import A", "def f():\n from p import a"],
)
def test_a_circle_is_noticed(back):
    with pytest.raises(graphlib.CycleError):
        check_for_circles({"p.a": "from p.b import B", "p.b": "from p import c", "p.c": back})
