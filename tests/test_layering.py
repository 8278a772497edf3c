"""Holds the source to docs/architecture.md: its table of folders, and its list of other libraries' private names."""

import ast
import inspect
import re
from collections import Counter
from graphlib import TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path
from pkgutil import resolve_name as load

import pytest

ROOT = Path(__file__).parent.parent
LIBRARY = ROOT / "common/shardwise"
PAGE = (ROOT / "docs/architecture.md").read_text()
SECTIONS = dict(re.findall(r"^## (.*?)\n(.*?)(?=^## |\Z)", PAGE, re.M | re.S))
ROWS = re.findall(r"^\| (`.*?) \|", SECTIONS["The folders"], re.M)
LEVELS = {name: level for level, row in enumerate(ROWS) for name in re.findall(r"`(\w+)", row)}
PRIVATE_NAMES = [
    (owner, name)
    for owner, names in re.findall(r"^\| `(.*?)` \| (.*) \|$", SECTIONS["Private names"], re.M)
    for name in re.findall(r"`(\w+)`", names)
]
FILES = {
    ".".join(path.relative_to(LIBRARY.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for path in LIBRARY.rglob("*.py")
}
BACKEND_LIBRARIES = ("deepspeed", "torch.distributed.fsdp", "torch.distributed.tensor")


def imports(path, package=""):
    """Full dotted names, those in functions too."""
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


def within(name, prefixes):
    return any(f"{name}.".startswith(f"{prefix}.") for prefix in prefixes)


def row_name(module):
    return f"{module}.__init__".split(".")[1]


@pytest.fixture(scope="module")
def imported():
    """What each of the library's modules imports."""
    packages = {module: ".".join(path.parent.relative_to(LIBRARY.parent).parts) for module, path in FILES.items()}
    return {module: set(imports(path, packages[module])) for module, path in FILES.items()}


@pytest.fixture(scope="module")
def graph(imported):
    """The library's modules that each of them imports."""
    return {
        module: {name if name in FILES else name.rpartition(".")[0] for name in names if within(name, ["shardwise"])}
        for module, names in imported.items()
    }


def test_the_table_has_every_folder_and_loose_file():
    assert set(LEVELS) == set(map(row_name, FILES))


def test_imports_point_down_the_table(graph):
    upward = {
        (module, other)
        for module, others in graph.items()
        for other in others
        if row_name(other) != row_name(module) and LEVELS[row_name(other)] <= LEVELS[row_name(module)]
    }
    assert sorted(upward) == []


def test_no_files_import_each_other_in_a_circle(graph):
    TopologicalSorter(graph).prepare()  # its error lists the circle


def test_no_folder_has_over_15_files():
    counts = Counter(path.parent for path in FILES.values())
    assert {folder: count for folder, count in counts.items() if count > 15} == {}


def test_only_backends_and_the_json_reader_import_deepspeed_and_fsdp(imported):
    users = {module for module, names in imported.items() for name in names if within(name, BACKEND_LIBRARIES)}
    assert {module for module in users if row_name(module) != "backends"} == {"shardwise.launch.deepspeed_config"}


def test_no_recipe_asks_which_backend_is_running():
    recipes = sorted((ROOT / "recipes").glob("*.py"))
    assert recipes
    for path in recipes:
        read = {node.attr for node in ast.walk(ast.parse(path.read_bytes())) if isinstance(node, ast.Attribute)}
        assert not read & {"backend", "distributed_type", "launcher"}, path
        assert [name for name in imports(path) if within(name, ["deepspeed", "torch.distributed"])] == [], path


def test_the_files_that_the_page_names_exist():
    named = set(re.findall(r"`([\w/]+\.py)`", PAGE))
    assert [name for name in named if not ((LIBRARY / name).exists() or (ROOT / name).exists())] == []


def test_the_private_names_of_other_libraries_exist_and_are_used(monkeypatch):
    """Some are set only on live objects, so for those the owner's source is searched."""
    monkeypatch.setenv("DS_ACCELERATOR", "cpu")
    ours = "".join(path.read_text() for path in FILES.values())
    assert PRIVATE_NAMES
    for owner, name in PRIVATE_NAMES:
        word = rf"\b{name}\b"
        assert hasattr(load(owner), name) or re.search(word, inspect.getsource(load(owner))), f"{owner} has no {name}"
        assert re.search(word, ours), f"{name} is no longer used"
