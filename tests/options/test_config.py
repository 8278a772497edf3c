"""Flags, YAML as people save it, and sources that contradict each other."""

import json
import sys
from importlib import import_module
from pathlib import Path

import pytest
import yaml

from launching import ROOT, TFNO, TOY, fail, launcher, succeed, summary
from parsing import parse
from shardwise import ShardwiseError
from shardwise.config import parse_config
from shardwise.distributed.batching import BatchPlan
from shardwise.launch.deepspeed_config import read_deepspeed_config
from shardwise.launch.launcher import Launcher
from shardwise.launch.settings import BATCH, CLIPPING, MICRO_BATCH, PRECISION, AgreedSettings
from shardwise.utils.host import usable_cores


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_yaml_reads_as_meant(encoding, newline, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    text = "lr: 1e-3\n# größer\noutput: ~/my runs/a\ndata:\n  path: ~/my data\n"
    (tmp_path / "my config.yaml").write_text(text, encoding=encoding, newline=newline)
    config = parse("--config", "~/my config.yaml")
    assert (config.lr, config.output, config.data.path) == (0.001, tmp_path / "my runs/a", tmp_path / "my data")


def test_later_values_win_and_layers_merge(tmp_path):
    (tmp_path / "a.yaml").write_text("lr: 1\nepochs: 2\nmodel: {hidden_channels: 5, n_layers: 3}")
    (tmp_path / "b.yaml").write_text("lr: 2\nmodel: {hidden_channels: 6}")
    (tmp_path / "empty.yaml").write_text("# nothing yet\n")
    (tmp_path / "bare.yaml").write_text("model:\n  # n_layers: 9\ndata:\n")
    layers = [word for name in ("a", "b", "empty", "bare") for word in ("--config", tmp_path / f"{name}.yaml")]
    config = parse("--epochs", 9, *layers, "--model.rank", 0.1)
    assert (config.lr, config.epochs) == (2, 2)
    assert (config.model.hidden_channels, config.model.n_layers, config.model.rank) == (6, 3, 0.1)


def test_the_resolved_config_parses_to_itself(tmp_path):
    config = parse("--lr", "1e-5", "--data.path", "relative", "--time_limit", "1-02:00:30")
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(config.resolved()))
    assert parse("--config", tmp_path / "config.yaml").resolved() == config.resolved()
    assert config.resolved()["data"]["path"] == str(Path("relative").resolve())
    assert config.time_limit == 93630


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("epocs: 3", "epocs is not an option of this recipe. Is epochs meant"),
        ("model: {hiden_channels: 3}", "model.hiden_channels is not an option .* Is model.hidden_channels meant"),
        ("n_modes: [4]", "Is model.n_modes meant"),
        ("model.rank: 0.1\nmodel: {rank: 0.2}", "bad.yaml: It has model.rank a second time, on line 2"),
        ("epochs: many", "epochs"),
        ("lr: [1", "line 1"),
        ("lr:\nepochs: 2", "lr has no value"),
        ("data:\n  generated_test_samples:", "data.generated_test_samples has no value"),
        ("batch_size: 0", "batch_size must be positive"),
        ("lr: .nan", "lr must be positive"),
        ("output: ~no-such-user/a", "output ~no-such-user/a starts with an unknown home"),
        ("time_limit: soon", "time_limit"),
        ("model: {rank: 8}", "model.rank must be a fraction"),
        ("model: {n_layers: 1}\nlr: 1\nmodel: {rank: 0.1}", "model a second time, on line 3"),
    ],
)
def test_bad_yaml_is_named(text, named, tmp_path):
    (tmp_path / "bad.yaml").write_text(text)
    with pytest.raises(ShardwiseError, match=named):
        parse("--config", tmp_path / "bad.yaml")


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_a_file_in_another_encoding_is_named(encoding, tmp_path):
    (tmp_path / "bad.yaml").write_text("lr: 1  # größer\n", encoding=encoding)
    with pytest.raises(ShardwiseError, match=r"bad\.yaml: It is not UTF-8"):
        parse("--config", tmp_path / "bad.yaml")


@pytest.mark.parametrize("text", ["", "# lr: 1"])
def test_a_file_without_options_changes_nothing(text, tmp_path):
    (tmp_path / "empty.yaml").write_text(text)
    assert parse("--config", tmp_path / "empty.yaml") == parse()


def test_help_lists_the_options_of_a_section(capsys):
    with pytest.raises(SystemExit):
        parse("--help")
    assert "--model.hidden_channels HIDDEN_CHANNELS" in capsys.readouterr().out


def test_a_folder_given_to_data_is_pointed_to_data_path(tmp_path):
    with pytest.raises(ShardwiseError, match=r"Is --data\.path meant"):
        parse("--data", tmp_path)


def test_a_flag_with_hyphens_is_told_its_name():
    with pytest.raises(ShardwiseError, match=r"--batch-size is not an option of this recipe\. Is --batch_size meant"):
        parse("--batch-size", 3)


@pytest.mark.parametrize("flag", ["--epoch", "--model.hidden", "--config"])
def test_a_misspelt_flag_or_a_missing_file_is_named(flag):
    with pytest.raises(ShardwiseError, match="3.yaml" if flag == "--config" else flag):
        parse(flag, "3.yaml" if flag == "--config" else "3")


@pytest.mark.parametrize("preset", sorted(ROOT.glob("recipes/configs/*/*.yaml")), ids=lambda path: path.stem)
def test_presets_parse(preset):
    config_type = import_module(preset.parent.name).Config
    assert parse_config(config_type, ["--config", str(preset)]) != config_type()


def plan_with_json(tmp_path, settings, flags=()):
    (tmp_path / "ds.json").write_text(json.dumps({"zero_optimization": {"stage": 2}} | settings), encoding="utf-8-sig")
    settings = AgreedSettings()
    for flag in flags:
        settings.add(*flag)
    read_deepspeed_config(tmp_path / "ds.json", Launcher(), settings)
    return BatchPlan.agreed(8, 2, settings)


MICRO = (MICRO_BATCH, 4, "--micro_batch_size")


@pytest.mark.parametrize(
    ("settings", "flag"),
    [
        ({"train_batch_size": 16}, (BATCH, 8, "--batch_size")),
        ({"train_micro_batch_size_per_gpu": 2}, MICRO),
        ({"train_micro_batch_size_per_gpu": 16}, (BATCH, 8, "--batch_size")),
        ({"gradient_accumulation_steps": 4}, MICRO),
        ({"gradient_clipping": 1.0}, (CLIPPING, 0, "--clip_norm")),
        ({"bf16": {"enabled": True}}, (PRECISION, "fp16", "mixed_precision in a.yaml")),
        ({"bf16": {"enabled": False}}, (PRECISION, "bf16", "mixed_precision in a.yaml")),
    ],
)
def test_a_contradiction_names_both_sources(settings, flag, tmp_path):
    with pytest.raises(ShardwiseError) as refusal:
        plan_with_json(tmp_path, settings, [flag])
    for source in (flag[2], next(iter(settings)), "ds.json"):
        assert source in str(refusal.value)


def test_what_the_json_alone_states_is_followed(tmp_path):
    assert plan_with_json(tmp_path, {"gradient_accumulation_steps": 4, "train_batch_size": 8}).micro_batch_size == 1


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"optimizer": {"type": "Adam"}}, 'remove "optimizer"'),
        ({"zero_optimization": {"stage": 0}}, "ZeRO stage"),
        ({"zero_optimisation": {"stage": 3}}, "zero_optimisation"),
        ({"gradient_cliping": 1}, "gradient_cliping"),
        ({"gradient_accumulation_steps": 0}, "gradient_accumulation_steps"),
        ({"bf16": True}, "bf16"),
        ({"bf16": {"enabled": "true"}}, "bf16.enabled must be true"),
        ({"fp16": {"enable": True}}, "fp16.enable, where enabled"),
        ({"pipeline": {"stage": 2}}, "pipeline.stage, where stages"),
        ({"pipeline": {"stages": 0}}, "pipeline.stages must be a positive"),
        ({"zero_optimization": {"stage": 3, "ofload_param": {}}}, "ofload_param"),
        ({"zero_optimization": {"stage": 2, "offload_param": {"device": "cpu"}}}, "stage 3"),
    ],
)
def test_a_json_that_would_train_something_else_is_refused(settings, named, tmp_path):
    with pytest.raises(ShardwiseError, match=named):
        plan_with_json(tmp_path, settings)


def test_a_key_that_the_json_repeats_is_refused(tmp_path):
    (tmp_path / "ds.json").write_text('{"zero_optimization": {"stage": 3}, "zero_optimization": {"stage": 1}}')
    with pytest.raises(ShardwiseError, match=r"Duplicate keys.*zero_optimization"):
        read_deepspeed_config(tmp_path / "ds.json", Launcher(), AgreedSettings())


def edited(backend, tmp_path, **changes):
    settings = yaml.safe_load((ROOT / f"accelerate_configs/{backend}.yaml").read_text()) | changes
    (tmp_path / "launch.yaml").write_text(yaml.safe_dump(settings))
    return tmp_path / "launch.yaml"


@pytest.mark.parametrize(
    ("backend", "changes", "flags", "message"),
    [
        ("ddp", {"distributed_type": "MULTI_CPU"}, [], "asks for 2 ranks, but 1 started"),
        ("fsdp", {}, ["--cpu"], "asks for FSDP, but the launcher started one plain process"),
        ("fsdp", {"fsdp_config": {"fsdp_version": 1}}, [], "Set fsdp_version: 2"),
        ("fsdp", {"fsdp_config": {"fsdp_version": 2, "fsdp_ofload_params": True}}, [], "fsdp_ofload_params"),
        ("ddp", {}, ["--gradient_clipping", 1], "--clip_norm gives 0, but accelerate launch --gradient_clipping gives"),
    ],
)
def test_a_launch_that_would_not_get_what_it_asks_for_fails_with_one_message(
    backend, changes, flags, message, tmp_path
):
    output = fail(*launcher(edited(backend, tmp_path, **changes), 2, *flags), *TOY, "--output", tmp_path / "run")
    assert output.count(message) == 1, output
    assert "Traceback" not in output
    assert not (tmp_path / "run").exists()


def test_a_missing_path_is_one_message_on_two_ranks(tmp_path):
    output = fail(*launcher("fsdp"), *TFNO, "--data.path", tmp_path / "no such", "--output", tmp_path / "run")
    assert output.count("no such") == 1, output
    assert "Traceback" not in output
    assert not (tmp_path / "run").exists()


def test_the_yaml_sets_precision_beside_a_json_and_ranks_share_the_cores(tmp_path):
    config = edited("zero1", tmp_path, mixed_precision="bf16")
    succeed(*launcher(config, 1), *TOY, "--output", tmp_path / "run", OMP_NUM_THREADS=None)
    result = summary(tmp_path / "run")
    assert (result["backend"], result["precision"]) == ("zero1", "bf16")
    assert result["threads"] == usable_cores()


@pytest.mark.parametrize("recipe", sorted((ROOT / "recipes").glob("*.py")), ids=lambda path: path.stem)
def test_help_and_a_wrong_option_need_no_torch(recipe):
    for output in (
        start(sys.executable, "-X", "importtime", recipe, flag)
        for start, flag in ((succeed, "--help"), (fail, "--batch_size=0"))
    ):
        assert "batch_size" in output
        assert " torch\n" not in output
