"""docs/api.md lists every public name and its examples run; the import paths of earlier releases still resolve."""

import ast
import inspect
import re
import runpy
import sys
from importlib import import_module
from pkgutil import resolve_name

import accelerate
import pytest

import shardwise
from launching import ROOT, as_a_rank

LIBRARY = ROOT / "common/shardwise"
SECTIONS = dict(re.findall(r"^## (.*?)\n(.*?)(?=^## |\Z)", (ROOT / "docs/api.md").read_text(), re.M | re.S))
# Accelerate's own members, and those through which a Run reads the Accelerator.
NOT_OUR_API = {
    *dir(accelerate.Accelerator),
    *("models", "trained_models", "optimizers", "schedulers", "loaders", "finish_preparing", "is_latest"),
    *("micro_batch", "loss_share", "metric_weight"),
}
# What the recipes and docs of 0.1.0 import or name. Users have copies of them: add to this, and never take away.
RELEASED = {
    "shardwise": "Accelerator Run RunConfig ShardwiseError one_cycle run_recipe step_decay warmup_cosine",
    "shardwise.backends.loader": "ShardedLoader",
    "shardwise.carried_state": "CarriedState",
    "shardwise.checkpoints.model_file": "load_model",
    "shardwise.classification": "Scorer",
    "shardwise.compare": "compare_runs",
    "shardwise.data.darcy": "Normalizer load_darcy",
    "shardwise.data.images": "ImageFormat Transform load_images",
    "shardwise.data.text": "load_text",
    "shardwise.data.weather": "WeatherTask load_weather",
    "shardwise.field_plot": "plot_fields",
    "shardwise.forecast": "forecast_errors plot_maps plot_rmse rmse_metrics",
    "shardwise.models.graphcast": "graphcast_layers",
    "shardwise.models.layers": "LayerPlan",
    "shardwise.models.lstm": "LanguageModel",
    "shardwise.models.mnist": "MNISTNet",
    "shardwise.models.resnet": "build_classifier",
    "shardwise.models.tfno": "TFNO TFNOConfig from_neuralop relative_h1 relative_l2 to_neuralop",
    "shardwise.options": "DarcyConfig GraphCastConfig ImageConfig LSTMConfig MNISTConfig ResNetConfig TFNOConfig "
    "TextConfig WeatherConfig",
    "shardwise.ordering": "CDGraB DRR",
}


def paths(table):
    return [f"{home}.{name}" for home, names in table.items() for name in names.split()]


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page, re.M | re.S)


def entries(section):
    """The dotted path of each name in a section's tables, with its parameters if it shows them."""
    for home, text in re.findall(r"^### `(.*?)`\n(.*?)(?=^### |\Z)", section, re.M | re.S):
        for cell in re.findall(r"^\| (`.*?) \|", text, re.M):
            for name, parameters in re.findall(r"`(\w+)(\(.*?\))?`", cell):
                yield f"{home}.{name}", parameters


def public_paths():
    for file in LIBRARY.rglob("*.py"):
        if b"__all__" in file.read_bytes():
            module = ".".join(file.relative_to(LIBRARY.parent).with_suffix("").parts).removesuffix(".__init__")
            yield from (f"{module}.{name}" for name in import_module(module).__all__)
    for name in ("Accelerator", "Run", "RunConfig"):
        ours = [base for base in getattr(shardwise, name).__mro__ if base.__module__.startswith("shardwise")]
        for member, value in (item for base in ours for item in vars(base).items()):
            is_internal = member.startswith("_") or (name == "Accelerator" and member in NOT_OUR_API)
            if not is_internal and (inspect.isroutine(value) or isinstance(value, property)):
                yield f"shardwise.{name}.{member}"
    pages = [path.read_text() for path in [ROOT / "README.md", *ROOT.glob("docs/*.md")]]
    recipes = [path.read_text() for path in ROOT.glob("recipes/*.py")]
    for source in [*recipes, *(example for page in pages for example in examples(page))]:
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("shardwise"):
                yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("path", paths(RELEASED))
def test_a_released_import_path_resolves(path):
    assert callable(resolve_name(path))


def test_the_reference_lists_every_public_name():
    listed = [resolve_name(path) for section in SECTIONS.values() for path, _ in entries(section)]
    public = {*public_paths(), *paths(RELEASED)}
    assert sorted(path for path in public if resolve_name(path) not in listed) == []


@pytest.mark.parametrize("title", SECTIONS)
def test_each_name_has_its_real_parameters_and_an_example(title):
    nodes = [node for example in examples(SECTIONS[title]) for node in ast.walk(ast.parse(example))]
    used = {getattr(node, "id", None) or getattr(node, "attr", None) for node in nodes}
    for path, parameters in entries(SECTIONS[title]):
        assert path.rpartition(".")[2] in used, f"no example uses {path}"
        if parameters:
            real = [name for name in inspect.signature(resolve_name(path)).parameters if name != "self"]
            assert re.findall(r"\w+", parameters) == real, path


@pytest.mark.parametrize("title", SECTIONS)
def test_the_examples_run(title, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["example.py"])
    # run_recipe would take over this process's logging, and end it on a failure.
    monkeypatch.setattr("shardwise.run.entry.start_logging", lambda **_: None)
    monkeypatch.setattr("os._exit", sys.exit)
    for example in examples(SECTIONS[title]):
        (tmp_path / "example.py").write_text(example)
        try:
            with as_a_rank():
                runpy.run_path("example.py", run_name="__main__")
        except SystemExit as end:
            assert end.code == 0
