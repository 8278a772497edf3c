"""The import directions that docs/architecture.md states, read from its table and held against the source."""

import ast
import re
from importlib.util import resolve_name
from pathlib import Path

ROOT = Path(__file__).parent.parent
LIBRARY = ROOT / "common/shardwise"
ROWS = re.findall(r"^\| `(\w+)/` \|.*\|(.*)\|$", (ROOT / "docs/architecture.md").read_text(), re.MULTILINE)
MAY_IMPORT = {package: re.findall(r"`([\w.]+)`", names) for package, names in ROWS}
PACKAGES = {path.parent.name for path in LIBRARY.glob("*/__init__.py")}
ON_TOP = ("__init__.py", "cli.py")
BACKEND_LIBRARIES = ("deepspeed", "torch.distributed.fsdp", "torch.distributed.tensor")


def imports(path, package):
    """Full dotted names, those in functions too."""
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


def within(name, prefixes):
    return any(f"{name}.".startswith(f"{prefix}.") for prefix in prefixes)


def library_imports():
    for path in [*LIBRARY.glob("*.py"), *(path for name in PACKAGES for path in (LIBRARY / name).rglob("*.py"))]:
        file = path.relative_to(LIBRARY)
        yield from ((file, name) for name in imports(path, ".".join(["shardwise", *file.parts[:-1]])))


def test_the_table_has_every_package_and_points_down():
    order = list(MAY_IMPORT)
    assert set(order) == PACKAGES
    for place, package in enumerate(order):
        assert [name for name in MAY_IMPORT[package] if not within(name, order[place + 1 :])] == [], package


def test_the_library_imports_only_what_the_table_allows():
    shared = [path.stem for path in LIBRARY.glob("*.py") if path.name not in ON_TOP]
    strays = []
    for file, name in library_imports():
        if str(file) in ON_TOP:
            continue
        home = file.parts[0]
        allowed = [f"shardwise.{part}" for part in (home, *MAY_IMPORT.get(home, ()), *shared)]
        goes_up = within(name, ["shardwise"]) and not within(name, allowed)
        if goes_up or (home != "backends" and within(name, BACKEND_LIBRARIES)):
            strays.append(f"{file} imports {name}")
    assert strays == []


def test_no_recipe_asks_which_backend_is_running():
    recipes = sorted((ROOT / "recipes").glob("*.py"))
    assert recipes
    for path in recipes:
        read = {node.attr for node in ast.walk(ast.parse(path.read_bytes())) if isinstance(node, ast.Attribute)}
        assert not read & {"backend", "distributed_type", "launcher"}, path
        assert [name for name in imports(path, "") if within(name, ["deepspeed", "torch.distributed"])] == [], path
