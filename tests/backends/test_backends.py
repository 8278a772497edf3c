"""Each backend, on real ranks, against plain PyTorch on one process. One launch a backend serves all the tests."""

import json
import math
from functools import cache

import contract
import pytest
import torch
import toy
from safetensors.torch import load_file

from launching import (
    AWKWARD_TFNO,
    BACKENDS,
    GRAPHCAST,
    LSTM,
    MNIST,
    PLAIN,
    RESNET,
    ROOT,
    TOY,
    as_json,
    assert_same_model,
    assert_same_result,
    checkpoints,
    column,
    launcher,
    losses,
    rows,
    run_here,
    steps,
    succeed,
    summary,
)
from plain_loops import train_plainly
from shardwise.checkpoints.model_file import load_model
from shardwise.checkpoints.store import Checkpoint

# Large enough for the fused output layer, with an odd width, and with last windows that are short or empty.
AWKWARD_LSTM = [
    *LSTM,
    *("--batch_size", 9, "--sorter_workers", 3, "--micro_batch_size", 3, "--model.width", 7, "--epochs", 2),
    *("--data.generated_words", 9001, "--data.generated_tokens", 1579, "--decay_epochs", 1),
]
# The last batch has one image, so BatchNorm meets a rank without any.
AWKWARD_IMAGES = ["--epochs", 2, "--batch_size", 19, "--data.generated_train_samples", 4 * 19 + 1]
RECIPES = {
    "tfno": AWKWARD_TFNO,
    "tfno-d-rr": [*AWKWARD_TFNO, "--sorter", "D-RR", "--epochs", 2],
    "lstm": AWKWARD_LSTM,
    "mnist": [*MNIST, *AWKWARD_IMAGES, "--model.channels=[32,64]"],  # wide enough for Winograd's convolution
    "resnet": [*RESNET, *AWKWARD_IMAGES],
    "graphcast": [
        *GRAPHCAST,
        *("--epochs", 1, "--batch_size", 5, "--micro_batch_size", 2, "--clip_norm", 0.05, "--test_steps", 1),
        *("--data.generated_steps", 17),
    ],
}
ROLLOUT = [
    *RECIPES["graphcast"],
    *("--rollout_steps", 3, "--activation_checkpointing=true", "--data.generated_steps", 31, "--data.workers", 1),
]
ROLLING_OUT = ["single", "ddp", "fsdp", "zero3"]
FIVE = ["tfno", "lstm", "mnist", "resnet", "graphcast"]
WITH_PLAIN_KERNELS = ["ddp", "fsdp", "zero3"]
UNSYNCHRONISED = ["ddp", "zero1", "fsdp_offload"]


@pytest.fixture(scope="module")
def launched(tmp_path_factory):
    folders, legs = {}, []

    def launch(backend):
        if backend not in folders:
            folder = tmp_path_factory.mktemp(backend)
            folders[backend] = None  # a launch that failed is not repeated for each test
            commands = [[*command, "--output", folder / name] for name, command in RECIPES.items()]
            (folder / "example.py").write_text((ROOT / "docs/your-own-model.md").read_text().split("```")[3][7:])
            commands.append([folder / "example.py", "--output", folder / "example"])
            if backend not in ("single", "ddp"):
                commands.append([*LSTM, "--sorter", "CD-GraB", "--output", folder / "refused-cd-grab"])
            if backend != "ddp":
                commands.append([*MNIST, "--compression", "fp16", "--output", folder / "refused-compression"])
            if backend in ROLLING_OUT:
                weights = (folder if backend == "single" else launch("single")) / "graphcast"
                commands.append([*ROLLOUT, "--init_from", weights, "--output", folder / "rollout"])
            if backend in WITH_PLAIN_KERNELS:
                commands += [[PLAIN, *RECIPES[name], "--output", folder / f"{name}-plain"] for name in FIVE]
            if backend in UNSYNCHRONISED:
                commands.append([*RECIPES["resnet"], "--sync_batchnorm=false", "--output", folder / "unsynchronised"])
            legs.append(backend)
            commands.append([*AWKWARD_TFNO, "--stop_at_step", 2 * len(legs), "--output", folder.parent / "relay"])
            succeed(*launcher(backend), contract.__file__, folder, as_json(commands))
            folders[backend] = folder
        assert folders[backend], "the launch failed"
        return folders[backend]

    return launch


@pytest.fixture(params=BACKENDS)
def folder(request, launched):
    return launched(request.param)


@pytest.fixture
def results(folder):
    return torch.load(folder / "results.pt")


def plain_pytorch(batches, samples=19, lr=0.05, scale=1.0, clip_norm=None, clip_call=None, **options):
    torch.manual_seed(0)
    model, data = toy.Net(), toy.Points(samples)
    optimizer = torch.optim.SGD(toy.groups(model), lr, momentum=0.9)
    rates, norms = [], []
    for step, batch in enumerate(batches):
        factor = (step + 1) / 2 if step < 2 else (1 + math.cos(math.pi * (step - 2) / (len(batches) - 2))) / 2
        rates.append(lr * factor)
        for group in optimizer.param_groups:
            group["lr"] = rates[-1]
        calls = options.get("gradient_accumulation_steps", 1)
        for x in data.x[batch].split(options.get("batch", 4) // calls):
            (scale * (model(x) - x.roll(1, 1) * x).square().mean() / calls).backward()
        norms.append(float(torch.nn.utils.clip_grad_norm_(model.parameters(), clip_norm or clip_call or math.inf)))
        optimizer.step()
        optimizer.zero_grad()
    return {"rates": rates, "norms": norms, "output": model(contract.PROBE).detach()}


@pytest.mark.parametrize("name", contract.SCENARIOS)
def test_sgd_updates_and_rates_equal_plain_pytorch(results, launched, name):
    scenario, result = contract.SCENARIOS[name], results[name]
    expected = plain_pytorch(result["batches"], **scenario)
    assert result["batches"] == torch.load(launched("single") / "results.pt")[name]["batches"]
    assert result["rates"] == pytest.approx(expected["rates"])
    for output in result["outputs"]:
        torch.testing.assert_close(output, expected["output"], rtol=1e-5, atol=2e-6)
    if name == "clip_call":
        assert result["norms"] == pytest.approx(expected["norms"], rel=1e-4)
    if name == "steep":
        assert min(expected["norms"]) > 100


@pytest.mark.parametrize("name", contract.SCENARIOS)
def test_each_index_once_an_epoch_in_a_new_order(results, name):
    scenario, batches = contract.SCENARIOS[name], results[name]["batches"]
    first, second = (sum(half, []) for half in (batches[: len(batches) // 2], batches[len(batches) // 2 :]))  # noqa: RUF017
    assert sorted(first) == sorted(second) == list(range(scenario.get("samples", 19)))
    assert first != second
    assert len(batches[0]) == scenario.get("batch", 4)


def test_torch_s_own_clipping_is_right(results):
    result = results["torch_clipping"]
    expected = plain_pytorch(result["batches"], clip_call=0.01)["output"]
    torch.testing.assert_close(result["outputs"][-1], expected, rtol=1e-5, atol=2e-6)


def test_accelerate_s_save_model_gives_the_whole_trained_model(results, folder):
    model, weights = toy.Net(), load_file(folder / "saved/model.safetensors")
    assert set(model.load_state_dict(weights, strict=False).missing_keys) <= {"head.weight"}  # tied
    torch.testing.assert_close(model(contract.PROBE), results["saved"]["outputs"][0])


def test_evaluation_counts_each_sample_once(results, folder):
    for count, (values, means) in results["gathered"].items():
        assert values.tolist() == list(range(count))
        assert means == pytest.approx([batch.mean().item() for batch in values.split(5)])
    assert summary(folder / "plain")["metrics"]["test/samples"] == 5


@pytest.mark.parametrize("backend", BACKENDS[1:])
def test_a_run_equals_one_process(launched, backend):
    folder, one = launched(backend), launched("single") / "plain"
    assert losses(folder / "plain") == pytest.approx(losses(one), rel=1e-4)
    assert column(folder / "plain", "val/mse") == pytest.approx(column(one, "val/mse"), rel=1e-4)
    assert_same_model(folder / "plain", one, tolerance=1e-4)


@pytest.fixture(scope="module")
def plain_loop(launched):
    one = launched("single")
    commands = RECIPES | {"example": [one / "example.py"], "rollout": [*ROLLOUT, "--init_from", one / "graphcast"]}
    return cache(lambda name: train_plainly(commands[name]))


@pytest.mark.parametrize("name", [*RECIPES, "example", "rollout"])
def test_a_recipe_on_one_process_equals_plain_pytorch(launched, plain_loop, name):
    plain_loop(name).assert_equals(launched("single") / name)


@pytest.mark.parametrize("backend", BACKENDS[1:])
@pytest.mark.parametrize("name", [*RECIPES, "example"])
def test_a_recipe_equals_one_process(launched, backend, name):
    run, one = launched(backend) / name, launched("single") / name
    assert_same_result(run, one)
    assert_same_model(run, one, tolerance=1e-4)


@pytest.mark.parametrize("backend", WITH_PLAIN_KERNELS)
@pytest.mark.parametrize("name", FIVE)
def test_a_recipe_with_plain_kernels_equals_plain_pytorch_and_one_process(launched, plain_loop, backend, name):
    run = launched(backend) / f"{name}-plain"
    plain_loop(name).assert_equals(run)
    assert_same_result(run, launched("single") / name)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", [*RECIPES, "example"])
def test_a_recipe_gets_the_backend_that_was_launched(launched, backend, name):
    result, ranks = summary(launched(backend) / name), 1 if backend == "single" else 2
    assert (result["backend"], result["processes"], len(result["ranks"])) == (backend, ranks, ranks)
    share = 0.5 if backend.startswith(("fsdp", "zero3")) else 1
    assert result["local_parameters"] / result["parameters"] == pytest.approx(share, abs=0.05)
    assert (result["bytes_sent_per_step"] is None) == backend.startswith("zero")


def test_one_run_through_every_backend(launched):
    """Each launch took it two steps further."""
    *_, last = map(launched, BACKENDS)
    run, one = last.parent / "relay", launched("single") / "tfno"
    assert (steps(run), summary(run)["status"]) == (list(range(1, 16)), "finished")
    assert_same_result(run, one)
    assert column(run, "val/l2_16") == pytest.approx(column(one, "val/l2_16"), rel=1e-4)


@pytest.mark.parametrize("backend", ROLLING_OUT[1:])
def test_rollout_fine_tuning_equals_one_process_and_keeps_the_statistics(launched, backend):
    run, one = launched(backend) / "rollout", launched("single") / "rollout"
    assert_same_result(run, one)
    assert load_model(run)[1]["task"] == load_model(launched("single") / "graphcast")[1]["task"]


@pytest.mark.parametrize("backend", UNSYNCHRONISED[1:])
def test_unsynchronised_batchnorm_is_evaluated_as_under_ddp(launched, backend):
    run, ddp = (launched(name) / "unsynchronised" for name in (backend, "ddp"))
    assert column(run, "val/loss") == pytest.approx(column(ddp, "val/loss"), rel=5e-6)


@pytest.mark.parametrize("backend", BACKENDS[2:])
def test_sharded_backends_refuse_what_needs_a_rank_s_own_gradient(launched, backend):
    assert f"own gradient, and {backend} " in (launched(backend) / "refused-cd-grab.txt").read_text()
    assert not (launched(backend) / "refused-cd-grab").exists()


@pytest.mark.parametrize("backend", [name for name in BACKENDS if name != "ddp"])
def test_only_ddp_compresses(launched, backend):
    assert "--compression fp16 needs DDP" in (launched(backend) / "refused-compression.txt").read_text()


def test_the_best_epoch_is_saved_and_tested_and_training_stops_early(folder):
    run = folder / "early"  # it takes the highest error for the best, so its first epoch wins
    first, second = column(run, "val/mse")
    assert first > second
    assert summary(run)["best_epoch"] == 1
    assert summary(run)["metrics"]["test/mse"] == pytest.approx(first, rel=1e-6)
    model, x = toy.Net(), toy.Points(5).x
    model.load_state_dict(load_file(run / "model.safetensors"))
    assert (model(x) - x.roll(1, 1) * x).square().mean().item() == pytest.approx(first, rel=1e-5)
    assert model.steps_seen == 6


def test_recomputing_activations_keeps_the_dropout_masks(folder):
    assert losses(folder / "recomputed") == pytest.approx(losses(folder / "no-unbroken"), rel=1e-6)
    assert losses(folder / "recomputed") != pytest.approx(losses(folder / "plain"), rel=1e-3)


def test_low_precision_is_real_and_close(folder, results):
    assert [results[name] for name in ("no", "bf16", "fp16")] == [torch.float32, torch.bfloat16, torch.float16]
    assert losses(folder / "bf16-unbroken") == pytest.approx(losses(folder / "no-unbroken"), rel=0.1)
    run = folder / "fp16-unbroken"
    loss_scale = Checkpoint.open(run / "checkpoints" / checkpoints(run)[-1]).manifest["loss_scale"]
    assert 1 < loss_scale["scale"] < 2**16  # the first scale overflows on these data, and steps are skipped
    assert column(run, "lr") == column(folder / "no-unbroken", "lr")
    assert column(run, "val/mse")[-1] < column(run, "val/mse")[0]


@pytest.mark.parametrize("precision", ["no", "bf16", "fp16"])
def test_resuming_mid_epoch_with_dropout_is_bit_exact(folder, precision):
    unbroken, resumed = folder / f"{precision}-unbroken", folder / f"{precision}-resumed"
    assert rows(resumed) == rows(unbroken)
    assert_same_model(resumed, unbroken)
    first, second = (Checkpoint.open(run / "checkpoints" / checkpoints(run)[-1]) for run in (unbroken, resumed))
    assert first.manifest["loss_scale"] == second.manifest["loss_scale"]
    assert first.manifest["states"]["seen"].keys() == second.manifest["states"]["seen"].keys()
    assert len(second.manifest["states"]["seen"]) == 3 * 21


def test_a_first_step_that_overflows_leaves_no_momentum(folder):
    checkpoint = Checkpoint.open(folder / "fp16-sgd/checkpoints/step_000000001_epoch_000000")
    assert checkpoint.manifest["loss_scale"]["scale"] < 2**16
    assert not any(checkpoint.tensors.read(key).any() for key in checkpoint.tensors.index if "momentum" in key)


def test_a_bf16_checkpoint_holds_float32_masters(folder):
    weight = Checkpoint.open(folder / "handed-over/checkpoints/step_000000009_epoch_000001").tensors.read(
        "model/embed.weight"
    )
    assert weight.dtype == torch.float32
    assert not torch.equal(weight, weight.bfloat16().float())


def test_a_bf16_run_on_zero3_goes_on_in_float32_on_a_laptop(launched, tmp_path):
    run = launched("zero3") / "handed-over"
    run_here(*([*TOY, "--optimizer", "sgd", "--output", folder] for folder in (tmp_path, run)))
    assert steps(run) == list(range(1, 19))
    assert losses(run) == pytest.approx(losses(tmp_path), rel=0.05)


@pytest.mark.parametrize("backend", ["fsdp", "zero1", "zero3"])
def test_each_rank_writes_only_its_part(launched, backend):
    manifest = json.loads(next((launched(backend) / "plain/checkpoints").glob("*/manifest.json")).read_text())
    written = {"rank00000": 0, "rank00001": 0}
    for key, entry in manifest["tensors"].items():
        for piece in entry["pieces"] if key.startswith(("model/", "optimizer/")) else ():
            written[piece["file"][:9]] += piece["length"]
    assert 0.35 < written["rank00000"] / sum(written.values()) < 0.65
