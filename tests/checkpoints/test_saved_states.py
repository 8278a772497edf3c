"""save_state and load_state continue the unbroken script, from any backend to any other."""

import pickle
import shutil
from pathlib import Path

import accelerate
import pytest
import torch
from accelerate.utils import ProjectConfiguration
from safetensors.torch import load_file
from torch import nn
from torch.optim.swa_utils import AveragedModel

from launching import ROOT, as_a_rank, contents, launcher, succeed
from scripts import released_state, saved_states, several
from scripts.saved_states import DECAY, STOPS, Place, build, network, new_accelerator, train
from shardwise import EMA, ShardwiseError

STORED = ROOT / "tests/stored"


@pytest.fixture(autouse=True)
def own_process():
    with as_a_rank():
        yield


def warming_up(average, weight, updates):
    decay = min(DECAY, (1 + updates.item()) / (10 + updates.item()))
    return decay * average + (1 - decay) * weight


def unbroken(is_several):
    """Stock Accelerate's weights and torch's average of them, after each number of batches."""
    several.forget_accelerator()
    stock = accelerate.Accelerator(gradient_accumulation_steps=2)
    models, *rest, place = build(stock, is_several)
    averages, history = [AveragedModel(model, avg_fn=warming_up) for model in models], {}

    def record():
        for number, (model, average) in enumerate(zip(models, averages, strict=True)):
            if stock.sync_gradients:
                average.update_parameters(model)
            for kind, owner in ("weights", model), ("average", average.module):
                history[kind, place.done, number] = {name: value.clone() for name, value in owner.state_dict().items()}

    train(stock, models, *rest, place, STOPS[-1], record)
    return history


def test_a_chain_of_backends_ends_where_the_unbroken_stock_script_does(tmp_path):
    expected = {"one": unbroken(False), "several": unbroken(True)}
    (tmp_path / "one").mkdir()
    (tmp_path / "one/notes.txt").write_text("mine")
    saved_states.main(tmp_path, 0)
    for link, (backend, ranks) in enumerate([("fsdp", 2), ("zero3", 2), ("ddp", 3)], 1):
        succeed(*launcher(backend, ranks), saved_states.__file__, tmp_path, link, ACCELERATE_USE_CPU=None)

    for name, links, models in ("one", range(4), [0]), ("several", [0, 1, 3], [0, 1]):
        for link, number in ((link, number) for link in links for number in models):
            saved = {
                path.name.partition(str(link))[0]: load_file(path / "model.safetensors")
                for path in (tmp_path / name).glob(f"*{link}-{number}")
            }
            for kind in "weights", "average":
                torch.testing.assert_close(saved[kind], expected[name][kind, STOPS[link + 1], number])
            torch.testing.assert_close(saved["weights"], saved["before"], rtol=0, atol=0)
            if name == "one":
                torch.testing.assert_close(saved["weights"], saved["alone"], rtol=0, atol=0)
    assert (tmp_path / "one/notes.txt").read_text() == "mine"
    assert [path.name for path in (tmp_path / "one/shardwise_state").iterdir()] == ["save_4"]

    # The main rank alone was refused where the state is sharded. Under DDP it saved, and a model alone loads that.
    assert sorted(path.name for path in tmp_path.glob("alone*")) == ["alone0", "alone3"]
    accelerator = new_accelerator()
    model = accelerator.prepare(network())
    accelerator.register_for_checkpointing(Place())
    accelerator.load_state(tmp_path / "alone3")
    torch.testing.assert_close(model.state_dict(), expected["one"]["weights", STOPS[-1], 0])


@pytest.mark.parametrize("backend", ["single", "ddp", "fsdp", "zero2", "zero3"])
def test_states_of_the_release_load(backend):
    released_state.check_load(new_accelerator(), STORED / f"format1-state-{backend}")


class Touching:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.mark.parametrize("file", ["custom_checkpoint_0.pkl", "optimizer_0/.metadata"])
def test_a_pickle_in_a_released_state_runs_no_code(tmp_path, file):
    folder = shutil.copytree(STORED / "format1-state-fsdp", tmp_path / "state")
    (folder / file).write_bytes(pickle.dumps(Touching(tmp_path / "ran"), protocol=2))
    with pytest.raises(ShardwiseError, match="cannot be read"):
        released_state.check_load(new_accelerator(), folder)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("precision", "optimizer_of"),
    [
        ("no", lambda parameters: torch.optim.LBFGS(parameters, 0.1, max_iter=3)),
        ("no", lambda parameters: torch.optim.NAdam(parameters, torch.tensor(0.01))),
        ("fp16", lambda parameters: torch.optim.SGD(parameters, 0.1, momentum=0.9)),
    ],
)
@pytest.mark.parametrize("steps_before", [0, 2])
def test_going_back_to_a_state_repeats_every_bit(tmp_path, precision, optimizer_of, steps_before):
    accelerator = new_accelerator(mixed_precision=precision)
    model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout())
    model, optimizer = accelerator.prepare(model, optimizer_of(model.parameters()))

    def closure():
        optimizer.zero_grad()
        accelerator.backward(loss := model(torch.randn(5, 3)).square().mean())
        return loss

    def take(steps):
        for _ in range(steps):
            optimizer.step(closure) if precision == "no" else (closure(), optimizer.step())
        return {name: value.clone() for name, value in model.state_dict().items()}

    take(steps_before)
    accelerator.save_state(tmp_path)
    first = take(4)
    accelerator.load_state(tmp_path)
    torch.testing.assert_close(take(4), first, rtol=0, atol=0)


def test_automatic_names_keep_the_latest_and_go_on_after_loading(tmp_path):
    def start():
        project = ProjectConfiguration(str(tmp_path), automatic_checkpoint_naming=True, total_limit=2)
        accelerator = new_accelerator(project_config=project)
        accelerator.register_for_checkpointing(place := Place())
        return accelerator, place

    folder, (accelerator, place) = tmp_path / "checkpoints", start()
    with pytest.raises(ShardwiseError, match="holds no state"):
        accelerator.load_state()
    (folder / "plots_1").mkdir(parents=True)
    for number in range(11):
        place.done = number
        assert accelerator.save_state() == folder / f"checkpoint_{number}"
    accelerator, place = start()
    accelerator.load_state()
    accelerator.save_state()
    assert place.done == 10
    assert sorted(path.name for path in folder.iterdir()) == ["checkpoint_10", "checkpoint_11", "plots_1"]


def test_hooks_may_take_over_a_model(tmp_path):
    def save(models, weights, folder):
        torch.save(weights.pop()["0.bias"], Path(folder, "bias.pt"))

    def load(models, folder):
        models.pop()[0].bias.data.copy_(torch.load(Path(folder, "bias.pt")))

    accelerator = new_accelerator()
    model = accelerator.prepare(network())
    model[0].requires_grad_(False)
    accelerator.register_save_state_pre_hook(save)
    accelerator.save_state(tmp_path)
    saved = {name: value.clone() for name, value in model.state_dict().items()}
    for parameter in model.parameters():
        parameter.data.zero_()
    with pytest.raises(ShardwiseError, match=r"0\.weight is absent there"):
        accelerator.load_state(tmp_path)
    accelerator.register_load_state_pre_hook(load)
    accelerator.load_state(tmp_path)
    torch.testing.assert_close(dict(model.state_dict()), saved | {"0.weight": torch.zeros(7, 3)})


def test_what_does_not_fit_is_refused_and_loses_nothing(tmp_path):
    accelerator = new_accelerator()
    accelerator.prepare(network())
    for folder, message in (tmp_path / "absent", "does not exist"), (tmp_path, "nothing that save_state wrote"):
        with pytest.raises(ShardwiseError, match=message):
            accelerator.load_state(folder)
    accelerator.save_state(tmp_path)
    before = contents(tmp_path)
    accelerator.register_for_checkpointing(place := Place())
    place.done = object()
    with pytest.raises(ShardwiseError, match="cannot hold a object"):
        accelerator.save_state(tmp_path)
    assert contents(tmp_path) == before
    with pytest.raises(ShardwiseError, match="1 are registered"):
        accelerator.load_state(tmp_path)
    next(tmp_path.rglob("*.safetensors")).write_bytes(b"")
    with pytest.raises(ShardwiseError, match=r"is damaged: rank00000-0000\.safetensors"):
        accelerator.load_state(tmp_path)


@pytest.mark.parametrize("fused", [False, True])
def test_the_average_is_torchs_and_passes_over_skipped_steps(fused):
    accelerator = new_accelerator(mixed_precision="fp16")
    model = network()
    expected = AveragedModel(model, multi_avg_fn=torch.optim.swa_utils.get_ema_multi_avg_fn(0.9))
    model, optimizer = accelerator.prepare(model, torch.optim.Adam(model.parameters(), 0.1, fused=fused))
    ema = EMA(accelerator, 0.9, warmup=False)
    for factor in 1e-3, 1e-3, 1e30, 1e-3:
        accelerator.backward(model(torch.randn(4, 3)).square().mean() * factor)
        optimizer.step()
        optimizer.zero_grad()
        if factor < 1:
            expected.update_parameters(model)
    with ema.applied():
        torch.testing.assert_close(model.state_dict(), expected.module.state_dict())
        accelerator.backward(model(torch.ones(1, 3)).sum())
        with pytest.raises(ShardwiseError, match=r"inside ema\.applied"):
            optimizer.step()
