"""DeepSpeed's JSON as fine-tuning projects write it: it trains as one process does, or its fault is named."""

import json

import pytest

from launching import SEVERAL, TOY, as_json, assert_same_model, launcher, losses, run_here, succeed, summary
from shardwise import ShardwiseError
from shardwise.launch.deepspeed_config import read_deepspeed_config
from shardwise.launch.launcher import Launcher
from shardwise.launch.settings import PRECISION, AgreedSettings

BATCHES = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping")
SCALING = {"loss_scale": 0, "initial_scale_power": 32, "loss_scale_window": 1000, "hysteresis": 2, "min_loss_scale": 1}
AROUND = dict.fromkeys(BATCHES, "auto") | {
    "fp16": {"enabled": "auto", "auto_cast": False, **SCALING},
    "bfloat16": {"enabled": "auto"},
    "zero_allow_untested_optimizer": True,
    "zero_force_ds_cpu_optimizer": False,
    "steps_per_print": 2000,
    "wall_clock_breakdown": True,
    "monitor_config": {"enabled": True},
}
CPU = {"device": "cpu", "pin_memory": True}
SIZES = ("prefetch_bucket_size", "param_persistence_threshold", "max_live_parameters", "max_reuse_distance")
AUTO = dict.fromkeys(["reduce_bucket_size", "sub_group_size", *(f"stage3_{size}" for size in SIZES)], "auto")
ZEROS = dict.fromkeys(["reduce_bucket_size", "allgather_bucket_size", "sub_group_size", *SIZES], 0)
SWITCHES = ("contiguous_gradients", "reduce_scatter", "allgather_partitions", "use_multi_rank_bucket_allreduce")
OFF = dict.fromkeys([*SWITCHES, "overlap_comm", "memory_efficient_linear"], False)
ON = dict.fromkeys([*SWITCHES, "overlap_comm", "round_robin_gradients"], True)
SMALL = {"reduce_bucket_size": 2e1, "allgather_bucket_size": 1e1}
# Each is named after the backend that it gives.
SECTIONS = {
    "zero1-switch": True,
    "zero1-auto": {"stage": "auto", "overlap_comm": "auto", "offload_param": "auto", "offload_optimizer": None},
    "zero1-off": {"stage": 1, **OFF, **SMALL},
    "zero2-on": {"stage": 2, **ON, **SMALL, "offload_param": {"device": "none"}},
    "zero2-off": {"stage": 2, **OFF, **ZEROS, "cpu_offload": False},
    "zero2_offload-on": {"stage": 2, **ON, "allgather_bucket_size": "auto", "offload_optimizer": CPU},
    "zero2_offload-older": {"stage": 2, **OFF, "cpu_offload": True, "cpu_offload_use_pin_memory": True},
    "zero3-auto": {"stage": 3, **ON, **AUTO, "stage3_gather_fp16_weights_on_model_save": True},
    "zero3-off": {"stage": 3, **OFF, **ZEROS, "stage3_gather_16bit_weights_on_model_save": False},
    "zero3-fetch": {"stage": 3, **ZEROS, "stage3_use_all_reduce_for_fetch_params": True},
    "zero3-sequential": {"stage": 3, **SMALL, "allgather_sequential": True, "model_persistence_threshold": 30},
    "zero3_offload-zeros": {
        **{"stage": 3, **ON, **ZEROS, "gather_16bit_weights_on_model_save": True},
        **{"offload_optimizer": CPU, "offload_param": CPU},
    },
    "zero3_offload-older": {"stage": 3, **AUTO, "cpu_offload": True, "cpu_offload_param": True},
}


def test_every_spelling_trains_and_resumes_as_one_process_does(tmp_path):
    toy = [*TOY, "--epochs", 2, "--micro_batch_size", 1, "--clip_norm", 0.5]
    commands = []
    for name, section in SECTIONS.items():
        (file := tmp_path / f"{name}.json").write_text(json.dumps(AROUND | {"zero_optimization": section}))
        command = [*toy, "--deepspeed_config", file, "--output", tmp_path / name]
        commands += [[*command, "--stop_at_step", 4], command]
    output = succeed(*launcher("torchrun"), SEVERAL, as_json(commands))
    run_here([*toy, "--output", tmp_path / "single"])
    assert "left out: steps_per_print, wall_clock_breakdown, monitor_config." in output
    expected = pytest.approx(losses(tmp_path / "single"), rel=1e-4)
    assert [name for name in SECTIONS if losses(tmp_path / name) != expected] == []
    for name in SECTIONS:
        assert summary(tmp_path / name)["backend"] == name.split("-")[0]
        assert_same_model(tmp_path / name, tmp_path / "single", 1e-4)


def read(tmp_path, settings, zero, precision=None):
    (tmp_path / "ds.json").write_text(json.dumps({"zero_optimization": {"stage": 3} | zero} | settings))
    settings = AgreedSettings()
    settings.add(PRECISION, precision, "--mixed_precision")
    return read_deepspeed_config(tmp_path / "ds.json", Launcher(), settings), settings


@pytest.mark.parametrize(
    ("settings", "zero", "named"),
    [
        ({"optimizer": {"type": "AdamW", "params": {"lr": "auto"}}}, {}, 'remove "optimizer"'),
        ({"scheduler": {"type": "WarmupLR", "params": {"warmup_max_lr": "auto"}}}, {}, 'remove "scheduler"'),
        ({"communication_data_type": "fp16"}, {}, 'remove "communication_data_type"'),
        ({"comunication_data_type": "fp16"}, {}, "communication_data_type must be meant"),
        ({"gradient_predivide_factor": 2}, {}, 'remove "gradient_predivide_factor"'),
        ({"data_types": {"grad_accum_dtype": "bf16"}}, {}, 'remove "data_types"'),
        ({"offload_optimizer": CPU}, {}, "offload_optimizer belongs inside zero_optimization"),
        ({"bf16": {"enabled": False}, "bfloat16": {"enabled": True}}, {}, "bf16 in two spellings"),
        ({}, {"zero_quantized_weights": True}, 'remove "zero_optimization.zero_quantized_weights"'),
        ({}, {"zero_quantized_gradients": True}, 'remove "zero_optimization.zero_quantized_gradients"'),
        ({}, {"zenflow": {}}, 'remove "zero_optimization.zenflow"'),
        ({}, {"max_live_parameters": 1, "stage3_max_live_parameters": 2}, "max_live_parameters in two spellings"),
        ({}, {"cpu_offload": True, "offload_optimizer": {"device": "none"}}, "cpu_offload contradicts"),
        ({}, {"offload_optimizer": {"devise": "cpu"}}, "offload_optimizer.devise, where device"),
        ({}, {"offload_optimizer": "cpu"}, "offload_optimizer must be a JSON object"),
        ({}, {"offload_optimizer": {"device": "nvme"}}, "cpu only, not to nvme"),
        ({}, {"reduce_bucket_size": -1}, "reduce_bucket_size is -1"),
        ({}, {"sub_group_size": "large"}, "sub_group_size is 'large'"),
        ({}, {"stage": 4}, "stage is 4"),
        ({"notes": json.loads("[" * 300 + "]" * 300)}, {}, "nested more than 50 levels"),
    ],
)
def test_what_would_change_the_result_is_refused_in_one_line(settings, zero, named, tmp_path):
    with pytest.raises(ShardwiseError, match=named) as refusal:
        read(tmp_path, settings, zero)
    assert "\n" not in str(refusal.value)


def test_what_is_not_followed_is_named_unless_it_is_off(tmp_path, monkeypatch):
    said = []
    monkeypatch.setattr("shardwise.launch.deepspeed_config.logger.warning", lambda *words: said.append(words[-1]))
    off = {"gradient_predivide_factor": 1.0, "prescale_gradients": False, "amp": {"enabled": False}, "fp16": SCALING}
    read(tmp_path, off, {"zero_quantized_weights": False, "zero_hpz_partition_size": 1})
    assert said == []
    config, _ = read(tmp_path, {"fp16": SCALING, "mine": 1}, {"zero_hpz_partition_size": 2}, "fp16")
    assert said == [
        "zero_optimization.zero_hpz_partition_size, "
        "fp16.initial_scale_power, fp16.loss_scale_window, fp16.hysteresis, mine"
    ]
    assert config == {"zero_optimization": {"stage": 3}, "fp16": {}}


def test_the_older_name_of_bf16_sets_the_precision(tmp_path):
    assert read(tmp_path, {"bfloat16": {"enabled": True}}, {})[1].value(PRECISION) == "bf16"
