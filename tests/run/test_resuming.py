"""What the same --output again does. One process is enough for these, so they run inside the test."""

import json
import shutil

import pytest
import torch
from contract import toy_run
from safetensors.torch import load_file, save_file

from launching import (
    RESNET,
    TFNO,
    as_a_rank,
    assert_same_model,
    checkpoints,
    column,
    contents,
    losses,
    rows,
    run_here,
    steps,
    summary,
)
from shardwise import ShardwiseError
from shardwise.checkpoints.model_file import load_model
from shardwise.checkpoints.store import Checkpoint


@pytest.fixture(autouse=True)
def in_this_process():
    with as_a_rank():
        yield


@pytest.fixture
def run(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def unbroken(tmp_path):
    toy_run(tmp_path / "unbroken")
    return tmp_path / "unbroken"


def test_resuming_again_and_again_repeats_no_step_and_remembers_the_best(run, tmp_path):
    toy_run(tmp_path / "unbroken", score_sign=-1)
    for stop in (5, 6, 6, 7, 12, 14, None):
        toy_run(run, score_sign=-1, stop_at_step=stop, checkpoint_every=2, keep_checkpoints=2)
    assert rows(run) == rows(tmp_path / "unbroken")
    assert summary(run)["best_epoch"] == 1
    assert checkpoints(run) == [f"step_{s:09}_epoch_{e:06}" for s, e in ((6, 1), (16, 2), (18, 3))]
    assert_same_model(run, tmp_path / "unbroken")


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"width": 9}, "width was 7 and is now 9"),
        ({"variables": ["v", "u", "w"]}, "variables was ['u', 'v', 'w'] and is now ['v', 'u', 'w']"),
        ({"lr": 0.5, "seed": 1}, "seed was 0 and is now 1; lr was 0.02 and is now 0.5"),
        ({"batch_size": 8}, "batch_size"),
        ({"init_from": "other"}, "init_from was None"),
        ({"epochs": 2}, "epochs was 3 and is now 2"),
        ({}, "vocabulary was abcdefghij and is now abc"),
    ],
)
def test_another_experiment_is_refused_by_name(change, named, run, monkeypatch):
    toy_run(run, stop_at_step=8)
    before = contents(run)
    monkeypatch.setenv("VOCABULARY", "abc")
    with pytest.raises(ShardwiseError) as refusal:
        toy_run(run, **change)
    assert named in str(refusal.value)
    assert contents(run) == before


def test_a_signal_between_validation_and_the_epoch_s_checkpoint_loses_nothing(run, unbroken, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("FAULT", "signal_after_validation 12")
        toy_run(run, keep_checkpoints=1)
    assert checkpoints(run) == ["step_000000006_epoch_000001", "step_000000012_epoch_000001"]
    toy_run(run)
    assert rows(run) == rows(unbroken)
    assert_same_model(run, unbroken)


def test_checkpoints_are_as_readable_as_the_rest_of_the_run(unbroken):
    assert len({path.stat().st_mode for path in contents(unbroken)}) == 1


def test_a_finished_run_is_left_alone(unbroken):
    before = contents(unbroken)
    toy_run(unbroken)
    assert contents(unbroken) == before


def test_more_epochs_carry_a_run_on_under_the_longer_schedule(unbroken, tmp_path):
    toy_run(tmp_path / "long", epochs=5)
    toy_run(unbroken, epochs=5)
    assert steps(unbroken) == list(range(1, 31))
    assert column(unbroken, "lr")[18:] == column(tmp_path / "long", "lr")[18:]
    assert summary(unbroken)["status"] == "finished"


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[-2] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize(
    ("file", "damage"),
    [
        ("rank00000-0000.safetensors", flip_a_bit),
        ("rank00000-0000.safetensors", lambda path: path.unlink()),
        ("manifest.json", lambda path: path.write_bytes(path.read_bytes()[:100])),
        ("checksums.json", lambda path: path.write_bytes(b"")),
    ],
)
def test_a_damaged_checkpoint_is_named_and_the_one_before_is_used(file, damage, run, unbroken, caplog):
    toy_run(run, stop_at_step=12)
    damage(run / "checkpoints/step_000000012_epoch_000002" / file)
    toy_run(run)
    assert f"step_000000012_epoch_000002 is damaged: {file}" in caplog.text
    assert (run / "checkpoints/damaged_1_step_000000012_epoch_000002").is_dir()
    assert rows(run) == rows(unbroken)
    assert_same_model(run, unbroken)


def test_a_run_without_a_usable_checkpoint_is_never_restarted_over_its_results(run):
    toy_run(run, stop_at_step=6)
    flip_a_bit(run / "checkpoints/step_000000006_epoch_000001/manifest.json")
    before = contents(run)
    with pytest.raises(ShardwiseError, match="No checkpoint can be used"):
        toy_run(run)
    assert contents(run) == before
    shutil.rmtree(run / "checkpoints")
    with pytest.raises(ShardwiseError, match="a trained model but no checkpoint"):
        toy_run(run)


def test_a_model_file_lost_before_its_export_is_written_again(run, tmp_path):
    toy_run(tmp_path / "unbroken", score_sign=-1)
    toy_run(run, score_sign=-1, stop_at_step=8)
    (run / "model.safetensors").unlink()
    toy_run(run, score_sign=-1)
    assert_same_model(run, tmp_path / "unbroken")


def test_someone_else_s_folder_is_not_overwritten(run):
    run.mkdir()
    (run / "config.yaml").write_text("mine: true")
    with pytest.raises(ShardwiseError, match=r"config\.yaml would be overwritten"):
        toy_run(run)
    assert contents(run) == {run / "config.yaml": b"mine: true"}


@pytest.mark.parametrize("part", ["", "model.safetensors", "checkpoints/step_000000018_epoch_000003"])
def test_init_from_takes_the_weights_and_nothing_else(part, unbroken, run):
    toy_run(run, init_from=unbroken / part, seed=5, lr=1e-12, stop_at_step=1)
    saved = Checkpoint.open(run / "checkpoints/step_000000001_epoch_000000")
    for name in ("embed.weight", "frozen", "blocks.1.outer.bias"):
        torch.testing.assert_close(saved.tensors.read(f"model/{name}"), load_file(unbroken / "model.safetensors")[name])
    assert saved.manifest["optimizer"]["counters"]["gain"] == {"step": 1}


def test_init_from_names_what_does_not_fit(unbroken, run, tmp_path):
    with pytest.raises(ShardwiseError, match=r"embed.weight is \(7, 3\) there and \(9, 3\) here"):
        toy_run(run, init_from=unbroken, width=9)
    with pytest.raises(ShardwiseError, match="does not exist"):
        toy_run(run, init_from=tmp_path / "nowhere")
    torch.save({}, tmp_path / "pickled.pt")
    with pytest.raises(ShardwiseError, match="not a whole safetensors file"):
        toy_run(run, init_from=tmp_path / "pickled.pt")


def test_a_newer_format_is_refused(run):
    toy_run(run, stop_at_step=2)
    (run / "run.json").write_text(json.dumps({"format": 99}))
    with pytest.raises(ShardwiseError, match="needs a newer Shardwise"):
        toy_run(run)


def test_a_newer_model_file_is_refused(unbroken, tmp_path):
    save_file(load_file(unbroken / "model.safetensors"), tmp_path / "model.safetensors", {"shardwise": '{"format": 3}'})
    with pytest.raises(ShardwiseError, match="needs a newer Shardwise"):
        load_model(tmp_path)


def test_log_every_thins_the_rows(run, unbroken):
    toy_run(run, log_every=4)
    assert steps(run) == [4, 8, 12, 16]
    assert losses(run) == losses(unbroken)[3::4]


@pytest.mark.parametrize(("stop", "trial"), [(None, 20), (None, 99), (8, 13)])
def test_a_trial_changes_nothing_in_a_run(stop, trial, run, unbroken, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    toy_run(run, stop_at_step=stop)
    before = contents(run)
    toy_run(run, epochs=5, trial_steps=trial, checkpoint_every=1)
    assert contents(run) == before
    (elsewhere,) = (tmp_path / "runs").iterdir()
    assert steps(elsewhere) == list(range((stop or 18) + 1, min(trial, 30) + 1))
    toy_run(run)
    assert summary(run)["metrics"] == summary(unbroken)["metrics"]


def test_an_extension_that_saved_nothing_leaves_the_run_its_own_command(unbroken, monkeypatch):
    metrics = summary(unbroken)["metrics"]
    monkeypatch.setenv("FAULT", "raise 20 0")
    with pytest.raises(KeyError):
        toy_run(unbroken, epochs=5)
    toy_run(unbroken)
    assert (summary(unbroken)["status"], summary(unbroken)["metrics"]) == ("finished", metrics)


@pytest.mark.parametrize("stop", [8, None])
@pytest.mark.parametrize(
    ("file", "damage"),
    [
        ("summary.json", lambda path: path.write_bytes(b"")),
        ("summary.json", lambda path: path.write_text('{"status": "finished"}')),
        ("run.json", lambda path: path.write_bytes(b"")),
        ("run.json", lambda path: path.unlink()),
        ("model.safetensors", lambda path: path.unlink()),
        ("model.safetensors", lambda path: path.write_bytes(path.read_bytes()[:-9])),
        ("model.safetensors", flip_a_bit),
    ],
)
def test_a_lost_record_is_rebuilt_from_the_checkpoints(file, damage, stop, run, tmp_path):
    toy_run(tmp_path / "unbroken", score_sign=-1)
    toy_run(run, score_sign=-1, stop_at_step=stop)
    damage(run / file)
    toy_run(run, score_sign=-1)
    assert summary(run)["metrics"] == summary(tmp_path / "unbroken")["metrics"]
    assert_same_model(run, tmp_path / "unbroken")


def test_no_flipped_bit_of_a_model_file_loads_as_another_model(unbroken):
    weights, about = load_model(unbroken)
    path, whole = unbroken / "model.safetensors", (unbroken / "model.safetensors").read_bytes()
    refused = 0
    for place in range(0, len(whole), 13):
        path.write_bytes(whole[:place] + bytes([whole[place] ^ (1 << place % 8)]) + whole[place + 1 :])
        try:
            loaded, described = load_model(unbroken)
        except ShardwiseError:
            refused += 1
            continue
        torch.testing.assert_close(loaded, weights, rtol=0, atol=0)
        assert described == about
    assert refused > 0.9 * len(whole) / 13


def test_a_damaged_model_without_a_checkpoint_is_refused(unbroken, run):
    flip_a_bit(unbroken / "model.safetensors")
    shutil.rmtree(unbroken / "checkpoints")
    for attempt in (lambda: toy_run(unbroken), lambda: toy_run(run, init_from=unbroken)):
        with pytest.raises(ShardwiseError, match="has changed since it was written"):
            attempt()


def test_initial_weights_count_by_their_contents(unbroken, run, tmp_path):
    given, weights = tmp_path / "given.safetensors", load_file(unbroken / "model.safetensors")
    save_file(weights, given)
    toy_run(run, init_from=given, stop_at_step=2)
    toy_run(run, init_from=shutil.copyfile(given, tmp_path / "moved.safetensors"), stop_at_step=3)
    save_file(weights | {"gain": weights["gain"] + 1}, given)
    with pytest.raises(ShardwiseError, match="holds other weights than the run started from"):
        toy_run(run, init_from=given)
    (tmp_path / "moved.safetensors").unlink()
    toy_run(run, init_from=tmp_path / "moved.safetensors", stop_at_step=4)
    assert steps(run) == [1, 2, 3, 4]


def test_the_run_that_gave_the_initial_weights_may_train_on(unbroken, run):
    toy_run(run, init_from=unbroken, stop_at_step=2)
    toy_run(unbroken, epochs=5)
    toy_run(run, init_from=unbroken, stop_at_step=3)
    shutil.rmtree(unbroken)
    toy_run(unbroken, seed=1)
    with pytest.raises(ShardwiseError, match="holds other weights"):
        toy_run(run, init_from=unbroken)


def test_other_pretrained_weights_of_the_same_name_are_refused(tmp_path):
    run_here([*RESNET, "--epochs", 1, "--output", tmp_path / "first"])
    weights, file = load_file(tmp_path / "first/model.safetensors"), tmp_path / "weights.pt"
    command = [*RESNET, "--model.stem", "small", "--model.weights", file, "--output", tmp_path / "run"]
    torch.save(weights, file)
    run_here([*command, "--stop_at_step", 1])
    torch.save(weights | {"fc.bias": weights["fc.bias"] + 1}, file)
    with pytest.raises(ShardwiseError, match=r"model\.weights .* holds other weights"):
        run_here(command)


@pytest.mark.parametrize(
    ("option", "value"), [("warmup_steps", 3), ("model.domain_padding", 0.25), ("data.validation_fraction", 0.11)]
)
def test_an_option_that_a_run_predates_must_have_its_default(option, value, run):
    run_here([*TFNO, "--stop_at_step", 1, "--output", run])
    record = json.loads((run / "run.json").read_text())
    *section, name = option.split(".")
    del (record["config"][section[0]] if section else record["config"])[name]
    (run / "run.json").write_text(json.dumps(record))
    with pytest.raises(ShardwiseError, match=f"{option} was .* and is now {value}"):
        run_here([*TFNO, f"--{option}", value, "--output", run])
    run_here([*TFNO, "--stop_at_step", 2, "--output", run])
    assert steps(run) == [1, 2]
