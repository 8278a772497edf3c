import json
import logging
import math
import os
import sys
from collections import Counter
from dataclasses import asdict
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace

import pyarrow as pa
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from pyarrow.parquet import write_table
from safetensors.torch import save_file
from torch.nn import functional as F
from torch.utils.data import TensorDataset

from shardwise.data.text import TextConfig, load_text
from shardwise.data.text.windows import PADDING, Windows
from shardwise.errors import ShardwiseError
from shardwise.models.lstm import LanguageModel, LSTMConfig
from shardwise.tasks.text import predict

TEXTS = {"train": "the cat sat\n\n the café sat on the mat \n", "valid": "the dog sat\n", "test": "cat on\nmat\n"}
VOCABULARY = ["<eos>", "the", "sat", "café", "cat", "mat", "on", "<unk>"]


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("SHARDWISE_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def write_folder(folder, names=("train.txt", "valid.txt", "test.txt"), encode=str.encode):
    folder.mkdir()
    for name, text in zip(names, TEXTS.values(), strict=True):
        (folder / name).write_bytes(encode(text))
    return folder


@pytest.fixture
def folder(tmp_path):
    return write_folder(tmp_path / "text")


def load(path, **options):
    return load_text(TextConfig(path, **options))


def spell(text, tokens):
    return " ".join(text.vocabulary[token] for token in tokens)


def hub_rows(text):
    return [line if line.strip() else "" for line in text.splitlines(keepends=True)]


def test_words_are_ranked_by_the_training_text_alone(folder):
    text = load(folder, generated_tokens=5)
    assert text.vocabulary == VOCABULARY
    assert spell(text, text.train) == "the cat sat <eos> <eos> the café sat on the mat <eos>"
    assert spell(text, text.validation) == "the <unk> sat <eos>"
    assert spell(text, text.test) == "cat on <eos> mat <eos>"


def test_max_words_counts_the_two_marks(folder):
    whole, text = load(folder), load(folder, max_words=4)
    assert text.vocabulary == ["<unk>", "<eos>", "the", "sat"]
    assert spell(text, text.test) == "<unk> <unk> <eos> <unk> <eos>"
    assert text.fingerprint != whole.fingerprint == load(folder, max_words=100).fingerprint


@pytest.mark.parametrize("block", [1, 2, 5, 1000])
@pytest.mark.parametrize(
    "encode",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.removesuffix("\n").encode(),
        lambda text: text.replace(" ", " \t").encode(),
    ],
    ids=["bom", "crlf", "no final newline", "tabs"],
)
def test_files_as_people_save_them(folder, tmp_path, monkeypatch, encode, block):
    clean = load(folder)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr("shardwise.data.text.corpus.BLOCK_CHARACTERS", block)
    write_folder(tmp_path / "my text", encode=encode)
    assert load("~/my text").fingerprint == clean.fingerprint


@pytest.mark.parametrize(
    "names",
    [
        "wiki.train.tokens wiki.valid.tokens wiki.test.tokens",
        "ptb.train.txt ptb.valid.txt ptb.test.txt",
        "Train.TXT VAL.txt Test.txt",
        "train dev test",
        "TrainSet.txt eval.txt holdout.txt",
        "train2.txt valset.txt Testing.txt",
        "news_train.txt news.validation test-set.txt",
    ],
)
def test_usual_names(folder, tmp_path, names):
    other = write_folder(tmp_path / "other", names.split())
    for stray in ("._train.txt", "README.txt", "train.py", "train.txt.bak", "contest.txt"):
        (other / stray).write_bytes(b"\0")
    assert load(other).fingerprint == load(folder).fingerprint


def test_the_hubs_parquet_files(folder, tmp_path):
    train, validation, test = map(hub_rows, TEXTS.values())
    for name, rows in [
        ("train-00000-of-00002", train[:2]),
        ("train-00001-of-00002", train[2:]),
        ("validation-00000-of-00001", validation),
        ("test-00000-of-00001", test),
    ]:
        write_table(pa.table({"text": rows}), tmp_path / f"{name}.parquet")
    assert load(tmp_path).fingerprint == load(folder).fingerprint

    write_table(pa.table({"label": [1]}), tmp_path / "test-00000-of-00001.parquet")
    with pytest.raises(ShardwiseError, match=r"its columns are \['label'\]"):
        load(tmp_path)
    (tmp_path / "test-00000-of-00001.parquet").write_text("<html>Not found</html>")
    with pytest.raises(ShardwiseError, match="not a Parquet file"):
        load(tmp_path)
    (tmp_path / "train-00000-of-00002.parquet").unlink()
    with pytest.raises(ShardwiseError, match="1 of the 2 train"):
        load(tmp_path)


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (b"", "is empty"),
        (b"\xef\xbb\xbf \r\n\n", "is empty"),
        *[("café\n".encode(encoding), "is not UTF-8") for encoding in ("cp1252", "utf-16")],
        ("cat\n".encode("utf-16-le"), "is not UTF-8"),
    ],
)
def test_a_bad_file_is_named(folder, contents, message):
    (folder / "valid.txt").write_bytes(contents)
    with pytest.raises(ShardwiseError, match=rf"valid\.txt {message}"):
        load(folder)


@pytest.mark.parametrize("bad", [b"\xe9", b"\0"])
def test_a_bad_byte_is_placed(folder, bad):
    before = b"\xef\xbb\xbf" + "café au lait\r\n".encode() * 100_000 + b"caf"
    (folder / "train.txt").write_bytes(before + bad + b" noir\n")
    with pytest.raises(ShardwiseError, match=f"line 100001 has the byte 0x{bad.hex()}, at offset {len(before)} "):
        load(folder)


def test_a_bad_byte_in_a_table_is_placed(folder):
    (folder / "test.txt").unlink()
    write_table(pa.table({"text": pa.array([b"tea", b"caf\xe9"]).view(pa.string())}), folder / "test.parquet")
    with pytest.raises(ShardwiseError, match=r"test\.parquet#1 .*0xe9 at offset 3"):
        load(folder)


def test_files_that_are_not_used_are_named(folder, caplog):
    first = load(folder)
    assert "Not using" not in caplog.text
    for name in ("train2.txt", "extra.txt", "test.txt.gz"):
        (folder / name).write_text("more words")
    assert load(folder).fingerprint == first.fingerprint
    assert all(name in caplog.text for name in ("train2.txt", "extra.txt", "test.txt.gz"))


def test_untouched_files_are_not_hashed_again_and_stored_runs_keep_their_fingerprint(folder, monkeypatch):
    assert load(folder).fingerprint == "xxh3-b698860ffd8c7804800ceb58ec010f07"
    monkeypatch.setattr("shardwise.data.text.files.file_contents", None)
    assert load(folder).vocabulary == VOCABULARY


def test_a_bad_folder_is_refused(folder):
    with pytest.raises(ShardwiseError, match="does not exist"):
        load(folder / "absent")
    with pytest.raises(ShardwiseError, match="is not a folder"):
        load(folder / "train.txt")
    os.truncate(folder / "train.txt", 2**30 + 1)
    with pytest.raises(ShardwiseError, match="more than 1 GiB"):
        load(folder)
    (folder / "dev.txt").write_text("cat")
    with pytest.raises(ShardwiseError, match=r"several validation texts \(dev.txt, valid.txt\)"):
        load(folder)
    (folder / "test.txt").unlink()
    with pytest.raises(ShardwiseError, match=r"has no test\.txt"):
        load(folder)


@pytest.mark.parametrize(
    ("field", "value"),
    [("window", 0), ("max_words", 2), ("generated_words", 2), ("generated_tokens", 0), ("generated_tokens", 10**12)],
)
def test_a_bad_option_is_named(field, value):
    with pytest.raises(ShardwiseError, match=f"data.{field} must be"):
        TextConfig(**{field: value})


def test_the_cache_follows_contents_and_not_paths(folder, cache):
    first = load(folder)
    moved = folder.rename(folder.with_name("moved"))
    assert load(moved).fingerprint == first.fingerprint
    assert len(list(cache.glob("text/*.safetensors"))) == 1
    (moved / "test.txt").write_text("mat on\ncat\n")
    assert load(moved).fingerprint != first.fingerprint


def test_too_many_words_are_refused_unless_they_are_capped(folder, monkeypatch):
    monkeypatch.setattr("shardwise.data.text.corpus.MAX_WORDS", 4)
    for max_words in (None, 5):
        with pytest.raises(ShardwiseError, match=r"more than 4 different words.*data\.max_words"):
            load_text(TextConfig(folder, max_words=max_words))
    assert len(load_text(TextConfig(folder, max_words=4)).vocabulary) == 4


def test_download_is_the_same_text_and_happens_once(folder, monkeypatch):
    def load_dataset(*names):
        assert names == ("Salesforce/wikitext", "wikitext-2-v1")
        tables = [datasets.Dataset.from_dict({"text": hub_rows(text)}) for text in TEXTS.values()]
        return dict(zip(["train", "validation", "test"], tables, strict=True))

    import datasets

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    assert load(None).fingerprint == load(folder).fingerprint
    monkeypatch.setitem(sys.modules, "datasets", None)
    assert load(None).vocabulary == VOCABULARY


def test_a_failed_download_says_what_to_do_and_nothing_else(monkeypatch, capsys, caplog):
    def load_dataset(*names):
        logging.getLogger("huggingface_hub.utils._http").warning("Retrying in 1s")
        print("Downloading: 0%", file=sys.stderr)
        raise FileNotFoundError("No local folder") from ConnectionError("Couldn't reach the Hub")

    monkeypatch.setitem(sys.modules, "datasets", SimpleNamespace(load_dataset=load_dataset))
    advice = r"reach the Hub.*Salesforce/wikitext.*--data\.path.*--data\.generated_tokens.*tiny\.yaml"
    with pytest.raises(ShardwiseError, match=advice):
        load(None)
    assert not capsys.readouterr().err
    assert "Retrying" not in caplog.text


def test_generated_text_has_structure_to_learn():
    text = load(None, generated_tokens=50_000)
    assert "generated" in text.description
    assert (len(text.train), len(text.validation), len(text.test)) == (50_000, 5_000, 5_000)
    assert text.fingerprint == load(None, generated_tokens=50_000).fingerprint
    train, test = text.train.tolist(), list(pairwise(text.test.tolist()))
    words, pairs = Counter(train), Counter(pairwise(train))
    unigram = -sum(math.log((words[b] + 1) / (len(train) + 200)) for _, b in test) / len(test)
    bigram = -sum(math.log((pairs[a, b] + 0.1) / (words[a] + 20)) for a, b in test) / len(test)
    assert bigram < unigram - 1


def test_generated_vocabulary_has_the_size_asked_for():
    assert len(set(load(None, generated_tokens=100, generated_words=33_278).vocabulary)) == 33_278
    assert len(load(None, generated_tokens=100, max_words=10).vocabulary) == 10


@pytest.mark.skipif("SHARDWISE_DATA" not in os.environ, reason="needs SHARDWISE_DATA")
def test_wikitext_2_has_its_published_size():
    text = load(Path(os.environ["SHARDWISE_DATA"], "wikitext-2"))
    assert (len(text.train), len(text.validation), len(text.test)) == (2_088_628, 217_646, 245_569)
    assert len(text.vocabulary) == 33_278


@settings(derandomize=True, deadline=None, database=None)
@given(st.integers(1, 120), st.integers(1, 12), st.integers(1, 12))
def test_every_token_is_a_target_once_after_the_token_before_it(count, streams, window):
    windows = Windows(torch.arange(count) + 2, streams, window, start_token=1)
    numbers, inputs, targets = windows.tensors
    real = targets != PADDING
    assert {tensor.dtype for tensor in (*windows.tensors, windows.targets_per_sample)} == {torch.int64}
    assert numbers.tolist() == list(range(streams)) * (len(windows) // streams)
    assert torch.equal(inputs, torch.where(real, targets - 1, 0))
    assert torch.equal(windows.targets_per_sample, real.sum(1))
    assert windows.targets_per_sample.view(-1, streams).sum(1).all()

    rows = [targets[stream::streams].flatten().tolist() for stream in range(streams)]
    texts = [row[: len(row) - row.count(PADDING)] for row in rows]
    assert [token for text in texts for token in text] == list(range(2, count + 2))
    assert max(map(len, texts)) - min(map(len, texts)) <= 1


def test_a_texts_windows_start_from_eos_and_index_like_tensors(folder):
    text = load(folder, window=3)
    _, inputs, targets = text.windows("validation", streams=1)[0]
    assert (spell(text, inputs), spell(text, targets)) == ("<eos> the <unk>", "the <unk> sat")
    assert Windows.__getitem__ is TensorDataset.__getitem__


@pytest.fixture
def model():
    torch.manual_seed(0)
    model = LanguageModel(LSTMConfig(width=8, dropout=0.5), len(VOCABULARY)).eval().requires_grad_(False)
    for parameter in model.parameters():
        parameter.normal_()  # large enough for the state to matter
    return model


@pytest.fixture
def run(tmp_path, model):
    about = {"vocabulary": VOCABULARY, "config": {"model": asdict(model.config)}}
    (tmp_path / "run").mkdir()
    save_file(model.state_dict(), tmp_path / "run/model.safetensors", {"shardwise": json.dumps(about)})
    return tmp_path / "run"


def report(run, text, **options):
    source, output = run.with_name("input.txt"), run / "new folder/report.json"
    source.write_text(text)
    predict(run, str(source), output, **options)
    return json.loads(output.read_text())


@pytest.mark.parametrize(("block", "chunk"), [(1000, 1000), (1000, 3), (4, 2)])
def test_predict_scores_every_token_and_finishes_the_last_line(run, model, monkeypatch, block, chunk):
    monkeypatch.setattr("shardwise.data.text.corpus.BLOCK_CHARACTERS", block)
    monkeypatch.setattr("shardwise.tasks.text.CHUNK", chunk)
    result = report(run, "the dog sat\n\n<unk> on the\n", steps=6, temperature=0)

    words = ["<eos>", "the", "<unk>", "sat", "<eos>", "<eos>", "<unk>", "on", "the"]
    tokens = [VOCABULARY.index(word) for word in words]
    loss = F.cross_entropy(model(torch.tensor([tokens]), None)[0][0], torch.tensor([*tokens[1:], 0])).item()
    for _ in range(6):
        tokens.append(int(model(torch.tensor([tokens]), None)[0][0, -1].argmax()))
    assert result == {
        "tokens": 9,
        "unknown_words": 1,
        "loss": pytest.approx(loss, rel=1e-3),
        "perplexity": pytest.approx(math.exp(loss), rel=1e-2),
        "continuation": " ".join(VOCABULARY[token] for token in tokens[-6:]),
    }


def test_predict_draws_by_seed_and_temperature(run):
    first, again, other = (report(run, "cat", seed=seed, temperature=2)["continuation"] for seed in (0, 0, 1))
    assert first == again != other
    assert len(first.split()) == 50
    assert report(run, "cat", temperature=1e-300) == report(run, "cat", temperature=0)


def test_plain_text_has_the_same_facts(run):
    facts = report(run, "the dog", steps=0)
    printed = predict(run, str(run.with_name("input.txt")), run / "report.txt", steps=0)
    assert f"perplexity {facts['perplexity']:.2f} over 3 tokens" in printed
    assert (run / "report.txt").read_text() == (
        f"tokens: 3\nunknown words: 1\nloss: {facts['loss']}\nperplexity: {facts['perplexity']}\ncontinuation:\n"
    )


@pytest.mark.parametrize(
    ("source", "output", "options", "message"),
    [
        ("absent.txt", "out/x.txt", {}, "does not exist"),
        ("empty.txt", "out/x.txt", {}, "is empty"),
        ("text", "out/x.txt", {}, "cannot be read"),
        ("text/test.txt", "run/../text/test.txt", {}, "replace or join the input"),
        ("text/test.txt", "run/model.safetensors", {}, "the run's own model"),
        ("text/test.txt", "run/summary.json", {}, "the run's own summary"),
        ("text/test.txt", "run/checkpoints/x.txt", {}, "the run's own checkpoints"),
        ("text/test.txt", "run", {}, "is a folder"),
        ("text/test.txt", "empty.txt/x.txt", {}, "is not a folder"),
        ("text/test.txt", "out/x.txt", {"steps": -1}, "--steps"),
        ("text/test.txt", "out/x.txt", {"temperature": math.nan}, "--temperature"),
    ],
)
def test_predict_refuses_and_writes_nothing(run, folder, tmp_path, source, output, options, message):
    def contents():
        return {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}

    (tmp_path / "empty.txt").touch()
    before = contents()
    with pytest.raises(ShardwiseError, match=message):
        predict(run, str(tmp_path / source), tmp_path / output, **options)
    assert contents() == before


def test_an_accent_saved_as_two_characters_is_the_same_word(tmp_path):
    folder = write_folder(tmp_path / "text", encode=lambda text: text.replace("é", "e\u0301").encode())
    assert load_text(TextConfig(path=folder)).vocabulary == VOCABULARY
