"""Each idiom gives, on each backend, stock Accelerate's result on one process, or what docs/idioms.md says instead."""

import re
from functools import cache

import pytest

import idioms
from idioms.table import RANKS, difference, launch, outcome
from launching import ROOT

IDIOMS = idioms.load()
SECTIONS = dict(re.findall(r"^## (.*?)\n(.*?)(?=^## |\Z)", (ROOT / "docs/idioms.md").read_text(), re.M | re.S))
COLUMNS = {"DDP": ["ddp"], "FSDP": ["fsdp"], "ZeRO-2": ["zero2"], "ZeRO-3": ["zero3"], "ZeRO": ["zero2", "zero3"]}
COLUMNS["all"] = ["ddp", "fsdp", "zero2", "zero3"]  # the page has no way to say that one process refuses


def names_in(text):
    return re.findall(r"`(\w+)`", text)


def rows(section):
    return [line.strip("| ").split(" | ") for line in SECTIONS[section].splitlines() if line.startswith("|")][2:]


def cells(names, columns):
    return [(backend, name) for name in names_in(names) for each in columns.split(", ") for backend in COLUMNS[each]]


EXCEPTIONS = {cell: ("refused", row[2].strip('"')) for row in rows("Refused") for cell in cells(*row[:2])}


@pytest.fixture(scope="module")
def launched(tmp_path_factory):
    folder = tmp_path_factory.mktemp("idioms")

    start = cache(lambda backend: launch(backend, folder))
    status = cache(lambda job: job.wait(timeout=1200))

    def results_of(*backends):
        for job in list(map(start, backends)):
            assert status(job) == 0, job.output
        return folder

    return results_of


@pytest.mark.parametrize("name", IDIOMS)
@pytest.mark.parametrize("backend", RANKS)
def test_an_idiom_has_the_documented_outcome(backend, name, launched):
    folder = launched(IDIOMS[name].reference, backend)
    kind, details = outcome(folder, backend, name)
    expected, message = EXCEPTIONS.get((backend, name), ("same", ""))
    assert kind == expected, f"{details}\nSee {folder / backend / name}"
    assert message in details


def test_the_page_lists_each_idiom_once():
    excepted = {name for _, name in EXCEPTIONS}
    listed = [(name, re.search(r"(\w+)\.py", group)[1]) for group, names in rows("Works") for name in names_in(names)]
    files = {name: function.__module__.removeprefix("idioms.") for name, function in IDIOMS.items()}
    assert excepted <= IDIOMS.keys()
    assert sorted(listed) == sorted(item for item in files.items() if item[0] not in excepted)


@pytest.mark.parametrize("value", [[1.001, "a"], [float("nan"), "a"], [1.0, "b"], [1.0], [[1.0], "a"], None])
def test_the_comparison_sees_a_difference(value):
    assert difference({"key": value}, {"key": [1.0, "a"]}, 1e-4)
