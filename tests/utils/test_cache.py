"""The data cache, with real processes where the point is what they do to each other."""

import subprocess
import sys
from pathlib import Path

import pytest

from shardwise.errors import ShardwiseError
from shardwise.utils.cache import cache_folder, cached

# Stops half-way through building until it reads a line.
RANK = """
import sys
from shardwise.utils.cache import cached

def build(folder):
    folder.mkdir()
    (folder / "first").write_text("1")
    print("half-way", flush=True)
    sys.stdin.readline()
    (folder / "second").write_text("2")

print("asking", flush=True)
print(*sorted(path.name for path in cached("set/entry", build).iterdir()), flush=True)
"""


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("SHARDWISE_CACHE", str(tmp_path / "the cache"))
    return tmp_path / "the cache"


@pytest.fixture
def start_rank():
    ranks = []

    def start():
        rank = subprocess.Popen([sys.executable, "-c", RANK], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        ranks.append(rank)
        assert rank.stdout.readline() == "asking\n"
        return rank

    yield start
    for rank in ranks:
        rank.kill()
        rank.wait()


def test_one_rank_builds_and_the_others_wait(start_rank, cache):
    builder = start_rank()
    assert builder.stdout.readline() == "half-way\n"
    waiters = [start_rank(), start_rank()]
    assert not (cache / "set/entry").exists()
    for rank in [builder, *waiters]:
        assert rank.communicate("\n", timeout=60)[0] == "first second\n"


def test_a_waiter_takes_over_from_a_killed_builder(start_rank, cache):
    builder = start_rank()
    assert builder.stdout.readline() == "half-way\n"
    waiter = start_rank()
    builder.kill()
    assert waiter.stdout.readline() == "half-way\n"
    assert not (cache / "set/entry").exists()
    assert waiter.communicate("\n", timeout=60)[0] == "first second\n"
    assert list(cache.rglob("first")) == [cache / "set/entry/first"]


def test_a_file_is_built_once(cache):
    assert cached("a.txt", lambda path: path.write_text("old")) == cache / "a.txt"
    assert cached("a.txt", lambda path: path.write_text("new")).read_text() == "old"


def test_a_failed_build_leaves_nothing(cache):
    def fail(path):
        path.write_text("half")
        raise ValueError("bad record")

    with pytest.raises(ValueError, match="bad record"):
        cached("a.txt", fail)
    assert not list(cache.rglob("a.txt"))
    assert cached("a.txt", lambda path: path.write_text("whole")).read_text() == "whole"


def test_an_unusable_cache_folder_names_the_variable(cache):
    cache.write_text("a file")
    with pytest.raises(ShardwiseError, match="SHARDWISE_CACHE"):
        cached("set/a.txt", Path.touch)


def test_the_folder_is_the_users_unless_set(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setenv("SHARDWISE_CACHE", "~/elsewhere")
    assert cache_folder() == tmp_path / "elsewhere"
    monkeypatch.setenv("SHARDWISE_CACHE", "")
    assert cache_folder().is_relative_to(tmp_path)
    assert cache_folder().name == "shardwise"
