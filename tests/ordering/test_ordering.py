"""The samplers, against the algorithm written out for one process, and on real ranks."""

import math

import plain_sorting
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from plain_sorting import CASES, EPOCHS, loss_of, problem, train
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, WeightedRandomSampler

from launching import (
    LSTM,
    MNIST,
    RESNET,
    TFNO,
    as_a_rank,
    as_json,
    checkpoints,
    column,
    launcher,
    losses,
    run_here,
    steps,
    succeed,
    summary,
)
from shardwise import Accelerator, ShardwiseError
from shardwise.checkpoints.registered import StoredState
from shardwise.checkpoints.store import Checkpoint
from shardwise.ordering import DRR, CDGraB

GRAB = [*LSTM, "--sorter", "CD-GraB", "--sorter_workers", 4]
RECIPES = {
    "lstm": GRAB,
    "mnist": [*MNIST, "--sorter", "CD-GraB", "--epochs", 2, "--data.generated_train_samples", 210],
    # Fewer workers than ranks; and a last stage of one pixel, so that BatchNorm meets a single value.
    "resnet": [
        *(*RESNET, "--sorter", "CD-GraB", "--sorter_workers", 2, "--epochs", 2),
        *("--model.stem", "standard", "--data.generated_train_samples", 65),
    ],
    "tfno": [*TFNO, "--sorter", "CD-GraB", "--epochs", 2, "--micro_batch_size", 1],
    "tfno-examples": [*TFNO, "--sorter", "CD-GraB", "--epochs", 2, "--sorter_unit", "example"],
}
STOP_BY_RANKS = {4: 7, 3: 9, 2: 15}  # all in the middle of a pair, with six steps an epoch


def sequential(samples, batch_size, **options):
    """CD-GraB as the paper states it. Only the first epoch's units come from the library."""
    model, optimizer, data = problem(samples)
    start = DRR(samples, batch_size, **options)
    first_epoch = [start.plan(0, number).by_worker for number in range(start.units.steps)]
    orders = [[unit for step in first_epoch for unit in step[worker]] for worker in range(start.workers)]
    history = []
    for _ in range(EPOCHS):
        s, seen = 0, [[] for _ in orders]
        fronts, backs = [[] for _ in orders], [[] for _ in orders]
        for step in first_epoch:
            batch = []
            for worker, order in enumerate(orders):
                for unit in order[len(seen[worker]) :][: len(step[worker])]:
                    gradients = torch.autograd.grad(loss_of(model, *data[unit]) * len(unit), model.parameters())
                    seen[worker].append((unit, torch.cat([gradient.flatten() for gradient in gradients]).double()))
                    batch += unit
            new_pairs = [(j, w) for w in range(len(orders)) for j in range(len(seen[w]) // 2 - len(fronts[w]))]
            for _, worker in sorted(new_pairs):
                (first, g1), (second, g2) = seen[worker][2 * len(fronts[worker]) :][:2]
                if (s * (g1 - g2)).sum() <= 0:
                    s = s + (g1 - g2)
                else:
                    s, first, second = s - (g1 - g2), second, first
                fronts[worker].append(first)
                backs[worker].insert(0, second)
            loss_of(model, *data[batch]).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
            optimizer.zero_grad()
        orders = [f + order[2 * len(f) :] + b for order, f, b in zip(orders, fronts, backs, strict=True)]
        history.append(orders)
    return history, model.state_dict()


@pytest.mark.parametrize("name", CASES)
def test_cd_grab_is_the_sequential_algorithm(name):
    result, (orders, weights) = train(**CASES[name]), sequential(**CASES[name])
    units = DRR(**CASES[name]).units
    for numbers, expected in zip(result["orders"], orders, strict=True):
        in_steps = [units.of_step(numbers, step) for step in range(units.steps)]
        assert [[unit for step in in_steps for unit in step[w]] for w in range(len(expected))] == expected
    torch.testing.assert_close(result["weights"], weights, rtol=1e-5, atol=1e-5)


def feed(sampler, model, gradient_of):
    """One epoch, with every gradient handed over in the same buffer."""
    buffer, seen = torch.empty_like(model.weight), []
    for unit in sampler:
        model.weight.grad = buffer.copy_(gradient_of(unit))
        sampler.step()
        seen += unit
    return seen


def test_two_gradient_streams_in_a_reused_buffer_give_different_orders():
    orders = []
    for seed in (0, 1, 0):
        model, table = nn.Linear(9, 1, bias=False), torch.randn(64, 9, generator=torch.Generator().manual_seed(seed))
        sampler = CDGraB(64, 4, model, workers=4)
        feed(sampler, model, table.__getitem__)
        orders.append(sampler.orders(1))
    assert orders[0] == orders[2] != orders[1]


def test_balancing_shrinks_the_herding_bound():
    model, table = nn.Linear(8, 1, bias=False), torch.randn(2000, 8, generator=torch.Generator().manual_seed(0))
    sampler, centred = CDGraB(2000, 4, model, workers=4), table - table.mean(0)
    bounds = [centred[feed(sampler, model, table.__getitem__)].cumsum(0).abs().max() for _ in range(7)]
    assert bounds[-1] < bounds[0] / 4


def test_an_overflow_spoils_only_its_own_pair():
    model, table = nn.Linear(9, 1, bias=False), torch.randn(64, 9, generator=torch.Generator().manual_seed(0))
    results = []
    for is_infinite in (True, False):
        sampler, gradients = CDGraB(64, 4, model, workers=4), table.clone()
        first, second = (sampler.plan(0, number).batch[1] for number in (2, 3))
        gradients[first] = math.inf if is_infinite else gradients[second]
        feed(sampler, model, gradients.__getitem__)
        results.append(sampler.orders(1))
    assert results[0] == results[1]


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.integers(1, 60), st.integers(1, 12), st.integers(1, 12), st.sampled_from([DRR, CDGraB]), st.booleans())
def test_every_sample_comes_once_an_epoch_and_stays_with_its_worker(samples, batch_size, workers, kind, examples):
    model, workers = nn.Linear(3, 1), min(workers, batch_size)
    sampler = kind(samples, batch_size, model, workers=workers, unit="example" if examples else "batch")
    x, kept = torch.randn(samples, 3, generator=torch.Generator().manual_seed(0)), []
    for epoch in range(2):
        plans = [sampler.plan(epoch, number) for number in range(math.ceil(samples / batch_size))]
        assert all(1 <= len(plan.batch) <= batch_size for plan in plans)
        kept.append([sorted(unit for plan in plans for unit in plan.by_worker[w]) for w in range(workers)])
        passes = list(sampler)
        assert len(passes) == len(sampler)
        assert sorted(sample for unit in passes for sample in unit) == list(range(samples))
        for unit in passes:
            if examples:
                sampler.step_examples(lambda model, x: model(x).square().mean(), x[unit])
            else:
                model(x[unit]).square().mean().backward()
                sampler.step()
    assert kept[0] == kept[1]


def test_batchnorm_s_statistics_move_once_a_step_by_the_mean_over_units():
    model, x = nn.BatchNorm1d(3, momentum=0.5), torch.randn(8, 3)
    sampler = CDGraB(8, 8, model, workers=4)
    for unit in sampler:
        model(x[unit]).square().mean().backward()
        sampler.step()
    torch.testing.assert_close(model.running_mean, x.mean(0) / 2)
    assert model.num_batches_tracked == 1


def prepare(loader_options, **options):
    data = TensorDataset(torch.zeros(10, 3))
    with as_a_rank():
        Accelerator(sorter="D-RR", **options).prepare(DataLoader(data, 4, **loader_options))


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda: CDGraB(10, 2, workers=4), "batch of 2 cannot be shared by 4"),
        (lambda: CDGraB(10, 4, nn.BatchNorm1d(3), unit="example"), "BatchNorm1d"),
        (lambda: CDGraB(10, 4, nn.SyncBatchNorm(3)), "SyncBatchNorm"),
        (lambda: DRR(10, 4).load_state_dict(DRR(10, 4, workers=2).state_dict()), "'workers': 2"),
        (lambda: prepare({"drop_last": True}), "drop the last batch"),
        (lambda: prepare({"sampler": WeightedRandomSampler([1.0] * 10, 10)}), "at random"),
    ],
)
def test_refusals(action, message):
    with pytest.raises(ShardwiseError, match=message):
        action()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """One LSTM run is handed from 4 ranks to 3, 2 and 1. Each launch also has runs of its own."""
    folder = tmp_path_factory.mktemp("ordering")
    for ranks in (4, 3, 2, 1):
        commands = [[*command, "--output", folder / f"{name}{ranks}"] for name, command in RECIPES.items()]
        commands.append([*GRAB, "--stop_at_step", STOP_BY_RANKS.get(ranks, 99), "--output", folder / "handed-on"])
        commands.append([*LSTM, "--output", folder / f"d-rr{ranks}"])
        commands.append([*GRAB, "--sorter_workers", ranks, "--output", folder / f"one-each{ranks}"])
        for name, stop in (("unbroken", 99), ("resumed", 9), ("resumed", 99)) if ranks == 2 else ():
            commands.append([*GRAB, "--model.dropout", 0.2, "--stop_at_step", stop, "--output", folder / name])
        if ranks == 1:
            run_here(*commands)
        else:
            succeed(*launcher("torchrun", ranks), plain_sorting.__file__, folder, as_json(commands))
    return folder


def last_orders(run):
    checkpoint = Checkpoint.open(run / "checkpoints" / checkpoints(run)[-1])
    state = StoredState(checkpoint.manifest["states"]["shardwise.sorter"], checkpoint.tensors)
    return [order.tolist() for order in state["orders"]]


@pytest.mark.parametrize("ranks", [2, 3, 4])
def test_a_ddp_script_gets_one_process_s_orders_and_weights(folder, ranks):
    results, ragged = torch.load(folder / f"plain{ranks}.pt"), CASES["ragged"]
    for name, case in (CASES | {"D-RR": ragged | {"kind": DRR}, "bare": ragged, "compiled": ragged}).items():
        expected = train(**case)
        outcomes = [results[name]]
        if name in results["stopped"]:
            outcomes.append(train(**case, state=results["stopped"][name]))
        for outcome in outcomes:
            assert outcome["orders"] == expected["orders"][-len(outcome["orders"]) :]
            tolerance = 1e-6 if name == "examples" else 0  # torch.func batches a rank's examples together
            torch.testing.assert_close(outcome["weights"], expected["weights"], rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("ranks", [2, 3, 4])
def test_gloo_and_shared_memory_deliver_every_size(folder, ranks):
    assert torch.load(folder / f"plain{ranks}.pt")["collectives"] == 36


@pytest.mark.parametrize("ranks", [2, 3, 4])
def test_cd_grab_sends_what_an_all_reduce_does(folder, ranks):
    sent, all_reduce = torch.load(folder / f"plain{ranks}.pt")["bytes"], 2 * (ranks - 1) / ranks * 4 * 200_400
    assert sent["counted"] == pytest.approx(all_reduce, rel=1e-3)
    assert sent["written"] == pytest.approx(all_reduce, rel=1e-2)
    grab, drr = (summary(folder / f"{name}{ranks}") for name in ("one-each", "d-rr"))
    assert drr["bytes_sent_per_step"] == pytest.approx(2 * (ranks - 1) / ranks * 4 * drr["parameters"], rel=0.01)
    assert grab["bytes_sent_per_step"] == pytest.approx(drr["bytes_sent_per_step"], rel=0.02)
    assert min(grab["seconds"]["sorter"], grab["seconds"]["communication"], drr["seconds"]["communication"]) > 0


@pytest.mark.parametrize("ranks", [2, 3, 4])
@pytest.mark.parametrize("name", RECIPES)
def test_recipes_get_the_same_orders_and_losses_on_any_number_of_ranks(folder, name, ranks):
    run, alone = folder / f"{name}{ranks}", folder / f"{name}1"
    assert last_orders(run) == last_orders(alone)
    assert losses(run) == pytest.approx(losses(alone), rel=1e-6)
    assert summary(run)["metrics"] == pytest.approx(summary(alone)["metrics"], rel=1e-5)


def test_cd_grab_starts_as_d_rr_and_then_parts_from_it(folder):
    grab, drr = losses(folder / "lstm2"), losses(folder / "d-rr3")
    assert grab[:6] == pytest.approx(drr[:6], rel=1e-5)
    assert grab[6:] != pytest.approx(drr[6:], rel=1e-3)


def test_a_run_stopped_in_mid_pair_goes_on_with_other_ranks(folder):
    run, alone = folder / "handed-on", folder / "lstm1"
    assert steps(run) == list(range(1, 19))
    assert last_orders(run) == last_orders(alone)
    assert losses(run) == pytest.approx(losses(alone), rel=1e-6)
    assert column(run, "val/perplexity") == pytest.approx(column(alone, "val/perplexity"), rel=1e-5)


def test_resuming_with_dropout_is_bit_exact(folder):
    assert losses(folder / "resumed") == losses(folder / "unbroken") != losses(folder / "lstm2")
    assert last_orders(folder / "resumed") == last_orders(folder / "unbroken")


@pytest.mark.gpu
def test_cd_grab_on_gpus_follows_the_cpu(folder, tmp_path):
    for stop in (9, 99):
        succeed(
            *launcher("ddp", torch.cuda.device_count()), *GRAB, "--stop_at_step", stop, "--output", tmp_path, gpu=True
        )
    assert losses(tmp_path) == pytest.approx(losses(folder / "lstm1"), rel=1e-3)
