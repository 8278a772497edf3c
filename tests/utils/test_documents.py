"""YAML and JSON that is too deep, endless or blown up by aliases, wherever a user can give it."""

import json
import shutil
from pathlib import Path

import pytest
import yaml

from launching import ROOT, TFNO
from parsing import parse
from shardwise import ShardwiseError
from shardwise.compare import compare_runs
from shardwise.experiments.sweep import sweep
from shardwise.utils.documents import parse_json, parse_yaml


def chain(link, length):
    return (
        "{a0: &a0 {k: 1}, "
        + ", ".join(f"a{n + 1}: &a{n + 1} {link.replace('*', f'*a{n}')}" for n in range(length))
        + "}"
    )


HOSTILE = {
    "lists": ("[" * 600 + "]" * 600, "nested more than"),
    "beyond the C stack": ("[" * 200_000 + "]" * 200_000, "nested more than"),
    "mappings": ("{a: " * 600 + "1" + "}" * 600, "nested more than"),
    "deep by aliases": (chain("[*]", 600), "nested more than"),
    "recursive": ("&a [*a]", r"alias \*a is inside"),
    "recursive merge": ("&a {<<: *a}", r"alias \*a is inside"),
    "wide by aliases": (chain("[*, *, *, *, *, *, *, *, *]", 6), "aliases stand for more than"),
    "wide by merges": (chain("{<<: [*, *, *, *, *, *, *, *, *]}", 12), "aliases stand for more than"),
    "long text": (f"[&a {'x' * 50_000}{', *a' * 5000}]", "aliases stand for more than"),
}


@pytest.mark.parametrize("kind", HOSTILE)
def test_every_way_in_gives_one_line(kind, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text, cause = HOSTILE[kind]
    Path("bad.yaml").write_text(f"lr: {text}\n")
    for name, line in (("config", "config: bad.yaml\ngrid: {seed: [0]}"), ("backend", "grid: {backend: [bad.yaml]}")):
        Path(f"{name}.yaml").write_text(f"recipe: {TFNO[0]}\n{line}\n")
    for place, attempt in (
        ("bad.yaml", lambda: parse("--config", "bad.yaml")),
        ("bad.yaml", lambda: parse("--model", "bad.yaml")),
        ("--model.n_modes", lambda: parse("--model.n_modes", text)),
        ("--lr", lambda: parse(f"--lr={text}")),
        *(("bad.yaml", lambda n=n: sweep(Path(f"{n}.yaml"), Path("out"), [])) for n in ("bad", "config", "backend")),
    ):
        with pytest.raises(ShardwiseError, match=f"{place}.*{cause}") as refusal:
            attempt()
        assert "\n" not in str(refusal.value)
    with pytest.raises(ValueError, match=cause):
        parse_yaml(text)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("bad.json", '{"lr": ' + "[" * 200_000 + "]" * 200_000 + "}"),
        ("bad.json", '{"lr": ' + "[" * 600 + "]" * 600 + "}"),
        ("bad.yaml", "? " + "a." * 2000 + "a\n: 1"),
        ("bad.yaml", "config: bad.yaml"),
        ("bad.yaml", "lr: !!bool 3"),
        ("bad.yaml", "lr: " + "1" * 5000),
    ],
    ids=["deepest JSON", "deep JSON", "dotted", "itself", "tag", "digits"],
)
def test_other_files_that_cannot_be_walked_are_refused(name, text, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path(name).write_text(text)
    Path("sweep.yaml").write_text(f"recipe: {TFNO[0]}\nconfig: {name}\ngrid: {{seed: [0]}}")
    for attempt in (lambda: parse("--config", name), lambda: sweep(Path("sweep.yaml"), Path("out"), [])):
        with pytest.raises(ShardwiseError) as refusal:
            attempt()
        assert str(refusal.value).count("\n") < 3


@pytest.mark.parametrize(
    ("text", "place"),
    [
        ("a: 1\nb: c: d", "line 2, column 5"),
        ("a: 1\nb: [1, 2\nc: 3\n", "line 3, column 2: .* at line 2, column 4"),
        ("a:\n\tb: 1\n", "line 2, column 1"),
        ("a: 1\r\n  b: 2\r\n", "line 2, column 4"),
        ("a: 'open", "line ., column .: .* at line 1, column 4"),
        ("a: *missing", "line 1, column 4"),
        ("a: !custom 1", "line 1, column 4"),
        ("a: 1\n---\na: 2", "line 2, column 1"),
        ("# größer\nä: \x07", "line 2, column 4"),
    ],
)
def test_a_syntax_error_is_one_line_with_its_place(text, place, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("bad.yaml").write_bytes(text.encode())
    for attempt in (
        lambda: parse("--config", "bad.yaml"),
        lambda: parse("--model", "bad.yaml"),
        lambda: parse("--data=bad.yaml"),
        lambda: sweep(Path("bad.yaml"), Path("out"), []),
    ):
        with pytest.raises(ShardwiseError, match=rf"^bad\.yaml: It is not valid YAML at {place}.*\Z"):
            attempt()
    with pytest.raises(ValueError, match=rf"^It is not valid YAML at {place}.*\Z"):
        parse_yaml(text.encode())


def test_ordinary_anchors_and_merge_keys_work(tmp_path):
    text = "epochs: &n 3\nmodel:\n  <<: [&base {n_layers: *n, hidden_channels: 4}, *base]\n  hidden_channels: 5\n"
    (tmp_path / "a.yaml").write_text(text)
    config = parse("--config", tmp_path / "a.yaml")
    assert (config.epochs, config.model.n_layers, config.model.hidden_channels) == (3, 3, 5)
    assert parse_yaml(text) == yaml.safe_load(text)
    deepest = "[" * 50 + "]" * 50
    assert parse_json(deepest) == parse_yaml(deepest) == json.loads(deepest)


@pytest.mark.parametrize("name", ["config.yaml", "launch.yaml", "run.json", "summary.json"])
@pytest.mark.parametrize("kind", ["lists", "beyond the C stack", "recursive", "wide by aliases"])
def test_compare_calls_such_a_record_damaged(name, kind, tmp_path):
    stored = ROOT / "tests/stored/format1-tfno"
    shutil.copytree(stored, tmp_path / "run", ignore=shutil.ignore_patterns("checkpoints"))
    (tmp_path / "run" / name).write_text(f'{{"lr": {HOSTILE[kind][0]}}}')
    unwrapped = "".join(compare_runs([stored, tmp_path / "run"]).split())  # a long path may be cut anywhere
    assert f"{name}isdamaged" in unwrapped
