"""The TFNO against the mathematics and stock neuraloperator, on every path that it can take."""

import copy
import dataclasses
import itertools
import math
from contextlib import nullcontext

import neuralop
import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from shardwise.checkpoints.formats import migrate
from shardwise.errors import ShardwiseError
from shardwise.kernels import fourier, linear, plain_kernels, pointwise
from shardwise.models.tfno import TFNO, TFNOConfig, from_neuralop, relative_h1, relative_l2, to_neuralop

CASES = {
    "1-D": ({"n_modes": [8]}, (33,)),
    "1-D coarser than the modes": ({"n_modes": [16]}, (6,)),
    "2-D with every mode": ({"n_modes": [8, 8]}, (8, 8)),
    "2-D odd": ({"n_modes": [5, 7]}, (9, 11)),
    "2-D coarser than the modes": ({"n_modes": [8, 8]}, (5, 4)),
    "2-D padded": ({"n_modes": [4, 6], "domain_padding": [0.25, 0.1]}, (8, 11)),
    "2-D linear lifting": ({"n_modes": [4, 4], "lifting_channel_ratio": 0, "channel_mlp_expansion": 1.5}, (6, 10)),
    "2-D of width 2": ({"n_modes": [2, 1], "hidden_channels": 2, "rank": 0.1}, (4, 4)),
    "3-D": ({"n_modes": [4, 7, 4]}, (7, 6, 8)),
}
both_factorizations = pytest.mark.parametrize("factorization", ["tucker", "dense"])


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def make_model(**options):
    """A model of odd width, moved off its initial values so that no gate is 1."""
    model = TFNO(TFNOConfig(**{"n_modes": [6, 6], "hidden_channels": 7, "n_layers": 2, **options}), 2, 3)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.1 * torch.randn_like(parameter))
    return model


def make_stock(**options):
    return neuralop.models.TFNO(
        **{"n_modes": (6, 6), "in_channels": 2, "out_channels": 3, "hidden_channels": 7, "n_layers": 2, **options}
    )


def run(model, x):
    """The prediction, and the gradients of the input and of the parameters."""
    x = x.clone().requires_grad_()
    model.zero_grad()
    prediction = model(x)
    prediction.float().sin().sum().backward()
    return [prediction.detach(), x.grad, *(parameter.grad for parameter in model.parameters())]


def assert_near(actual, expected, tolerance=2e-5):
    for ours, theirs in zip(actual, expected, strict=True):
        assert ours.shape == theirs.shape
        assert (ours.cpu().float() - theirs).norm() <= tolerance * theirs.norm()


def assert_matches_stock(model, x):
    stock = to_neuralop(model)
    expected = run(stock, x)[:2]
    for parameter in stock.parameters():  # so that conversion lays the gradients out as ours are
        parameter.data = parameter.grad.resolve_conj()
    assert_near(run(model, x), [*expected, *from_neuralop(stock).parameters()])


@both_factorizations
@pytest.mark.parametrize("transform", ["matrices", "fft"])
@pytest.mark.parametrize("case", CASES)
def test_values_and_gradients_match_stock(case, transform, factorization, monkeypatch):
    if transform == "fft":
        monkeypatch.setattr(fourier, "MAX_MATRIX_MODES", 0)
    options, grid = CASES[case]
    model = make_model(factorization=factorization, frequency_shift="odd_grids", **options)
    assert_matches_stock(model, torch.randn(3, 2, *grid))


def waves(frequencies, amplitudes, grid):
    """The real part of a sum of complex waves, as (*grid, batch, channels)."""
    points = torch.stack(torch.meshgrid(*[torch.arange(size).double() / size for size in grid], indexing="ij"), -1)
    phases = torch.exp(2j * math.pi * (points @ frequencies.T.double()))
    return torch.einsum("...k,kbc->...bc", phases, amplitudes.cdouble()).real.float()


@both_factorizations
@pytest.mark.parametrize("frequency_shift", [None, "always"])
@pytest.mark.parametrize("transform", ["matrices", "fft"])
@pytest.mark.parametrize("n_modes", [[8], [7], [8, 8], [7, 7], [8, 7, 6], [7, 8, 7]], ids=str)
def test_a_band_limited_field_is_convolved_alike_on_any_grid(
    n_modes, transform, frequency_shift, factorization, monkeypatch
):
    if transform == "fft":
        monkeypatch.setattr(fourier, "MAX_MATRIX_MODES", 0)
    model = make_model(n_modes=n_modes, factorization=factorization, frequency_shift=frequency_shift)
    # Each wave is multiplied by the matrix of its own frequency, read from stock's dense (in, out, *modes).
    weights = to_neuralop(model).fno_blocks.convs[0].weight.to_tensor().detach()
    frequencies = torch.tensor(list(itertools.product(*[range(-2, 3)] * (len(n_modes) - 1), (1, 2))))
    places = frequencies + torch.tensor([*(count // 2 for count in n_modes[:-1]), 0])
    amplitudes = torch.randn(len(frequencies), 2, 7, dtype=torch.cfloat)
    mixed = torch.einsum("kbi,iok->kbo", amplitudes, weights[:, :, *places.T])
    lowered = frequencies - torch.tensor([int(frequency_shift == "always")] * (len(n_modes) - 1) + [0])
    for grid in itertools.product((5, 6, 7, 8, 11) if len(n_modes) < 3 else (5, 6, 9), repeat=len(n_modes)):
        convolved = model.layers[0].spectral(waves(frequencies, amplitudes, grid))
        assert_near([convolved], [waves(lowered, mixed, grid)])


@pytest.mark.parametrize("frequency_shift", [None, "never", "always", "odd_grids"])
@pytest.mark.parametrize(("n_modes", "padding"), [([6], None), ([6, 6], None), ([7, 4], None), ([6, 4, 4], 0.2)])
def test_a_stock_model_is_exact_or_refuses_the_grid(n_modes, padding, frequency_shift):
    model = make_model(n_modes=n_modes, domain_padding=padding, frequency_shift=frequency_shift)
    stock, plain = copy.deepcopy(to_neuralop(model)), make_stock(n_modes=n_modes, domain_padding=padding, rank=0.42)
    plain.load_state_dict(stock.state_dict())
    for grid in itertools.product((3, 4, 5, 8, 9), repeat=len(n_modes)):
        x = torch.randn(1, 2, *grid)
        expected, unguarded = model(x), plain(x)
        if (unguarded - expected).norm() <= 2e-5 * expected.norm():
            assert torch.equal(stock(x=x), unguarded)
        else:
            with pytest.raises(ShardwiseError, match="shifts frequencies along odd axes"):
                stock(x=x)
    assert from_neuralop(stock).config.frequency_shift == frequency_shift


def in_format_1(model=(), data=(), **about):
    options = {**dataclasses.asdict(TFNOConfig()), **dict(model)}
    del options["frequency_shift"]
    data = {"path": None, "train_resolution": None, "generated_train_samples": 42, **dict(data)}
    return {"format": 1, "recipe": "mine", "config": {"lr": 1.0, "model": options, "data": data}, **about}


@pytest.mark.parametrize(
    ("about", "expected"),
    [
        (in_format_1(), None),
        (in_format_1(data={"train_resolution": 17}), "always"),
        (in_format_1(data={"train_resolution": 32}), None),
        (in_format_1({"n_modes": [16]}, {"train_resolution": 17}), None),
        (in_format_1(data={"train_resolution": 17}, format=2), None),
        (in_format_1(identity={"data": "generated-v1-2d-train42at85-test11at16+32-validation4"}), "always"),
        (in_format_1(data={"path": "gone"}, metrics={"val/l2_85": 1, "test/l2_128": 1}), "always"),
        (in_format_1(data={"path": "gone"}, metrics={"val/l2_16": 1, "test/l2_85": 1}), None),
        (in_format_1(data={"path": "gone"}), "odd_grids"),
        (in_format_1(data={"path": "here"}), "always"),
        ({"format": 1, "config": {"model": in_format_1()["config"]["model"]}}, "odd_grids"),
        ({"format": 1, "config": {"model": {"layers": 2}}}, None),
    ],
)
def test_format_1_keeps_the_shift_that_its_weights_learnt(about, expected, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "here").mkdir()
    for size in (85, 128):
        (tmp_path / f"here/darcy_train_{size}.pt").touch()
    before = copy.deepcopy(about)
    assert migrate(about, "run.json")["config"]["model"].get("frequency_shift") == expected
    assert about == before


@pytest.mark.parametrize("size", [4, 5, 6, 7, 8, 9])
@pytest.mark.parametrize(("n_modes", "padding"), [([8, 8], None), ([7, 8], None), ([8, 8], 0.2), ([4, 8, 4], None)])
def test_a_migrated_model_computes_what_it_did_on_its_own_grid(n_modes, padding, size):
    options = {"n_modes": n_modes, "domain_padding": padding}
    stock = make_stock(rank=0.42, **options)  # the function of format 1
    migrated = migrate(in_format_1(options, {"train_resolution": size}), "run.json")["config"]["model"]
    model = make_model(frequency_shift=migrated.get("frequency_shift"), **options)
    model.load_state_dict(from_neuralop(stock).state_dict())
    x = torch.randn(2, 2, *[size] * len(n_modes))
    assert_near([model(x)], [stock(x)])


@pytest.mark.parametrize("route", ["default", "uneven tiles", "plain", "without oneDNN"])
def test_every_route_matches_stock_at_the_default_width(route, monkeypatch):
    if route == "uneven tiles":
        monkeypatch.setattr(pointwise, "TILE_NUMBERS_PER_THREAD", 5000)
    elif route == "without oneDNN":
        monkeypatch.setattr(linear, "is_faster_and_exact", lambda: False)
    with plain_kernels() if route == "plain" else nullcontext():
        assert_matches_stock(make_model(n_modes=[16, 16], hidden_channels=32), torch.randn(7, 2, 16, 16))


@pytest.mark.parametrize("factorization", ["Tucker", None])
def test_conversion_round_trip(factorization):
    stock = make_stock(factorization=factorization, domain_padding=0.2, projection_channel_ratio=3).eval()
    generator_state = torch.get_rng_state()
    model = from_neuralop(stock)
    back = to_neuralop(model)
    assert torch.equal(torch.get_rng_state(), generator_state)
    assert isinstance(back, neuralop.models.TFNO) and not back.training
    torch.testing.assert_close(dict(back.named_parameters()), dict(stock.named_parameters()), rtol=0, atol=0)
    x = torch.randn(2, 2, 12, 9)
    assert_near([model(x)], [stock(x)])


@both_factorizations
def test_size_and_initial_distribution_match_stock(factorization):
    model = TFNO(TFNOConfig(hidden_channels=64, n_layers=1, factorization=factorization), 2, 3)
    stock = make_stock(n_modes=(16, 16), hidden_channels=64, n_layers=1, factorization=factorization, rank=0.42)
    assert sum(parameter.numel() for parameter in model.parameters()) == neuralop.utils.count_model_params(stock)
    for (name, ours), theirs in zip(model.named_parameters(), from_neuralop(stock).parameters(), strict=True):
        spread = (ours.square().mean() / theirs.square().mean()).sqrt().item()
        assert spread == pytest.approx(1, abs=4 / ours.numel() ** 0.5), name


@both_factorizations
def test_parameters_can_be_sharded(factorization):
    model = TFNO(TFNOConfig(factorization=factorization), 1, 1)
    blocks = [module for module in model.modules() if type(module).__name__ in TFNO._no_split_modules]
    assert sum(len(list(block.parameters())) for block in blocks) == len(model.state_dict())
    assert not list(model.buffers())
    for parameter in model.parameters():
        assert parameter.dtype == torch.float32 and parameter.is_contiguous() and parameter.ndim > 0
        assert parameter.numel() < 10_000 or len(parameter) > 1000


def test_the_stored_format():
    layer = TFNO(TFNOConfig(), 1, 1).layers[0]
    assert {name: tuple(tensor.shape) for name, tensor in layer.state_dict().items()} == {
        "spectral.core": (2 * 13 * 7 * 26, 26),
        "spectral.in_factor": (32, 26, 2),
        "spectral.out_factor": (32, 26, 2),
        "spectral.mode_factor_0": (16, 13, 2),
        "spectral.mode_factor_1": (9, 7, 2),
        "skip_weight": (32, 32),
        "bias": (32,),
        "gate": (32,),
        "hidden_weight": (16, 32),
        "hidden_bias": (16,),
        "output_weight": (32, 16),
        "output_bias": (32,),
    }


@both_factorizations
def test_parameters_may_lie_at_odd_offsets_of_a_flat_buffer(factorization):
    model, x = make_model(factorization=factorization), torch.randn(2, 2, 8, 8)
    expected = run(model, x)
    for parameter in model.parameters():
        parameter.data = F.pad(parameter.data.flatten(), (1, 0))[1:].view_as(parameter)
    assert_near(run(model, x), expected)


@both_factorizations
@pytest.mark.parametrize("n_modes", [[6, 6], [6, 600]])
def test_a_sample_does_not_depend_on_its_batch(n_modes, factorization):
    model, x = make_model(n_modes=n_modes, factorization=factorization), torch.randn(5, 2, 6, 2 * n_modes[1])
    assert_near([model(x[3:4])], [model(x)[3:4]])
    prediction, _, *gradients = run(model, x[:0])
    assert prediction.shape == (0, 3, *x.shape[2:])
    assert not any(gradient.any() for gradient in gradients)


@both_factorizations
@pytest.mark.parametrize("cast_parameters", [False, True])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 0.08), (torch.float16, 0.01)])
def test_low_precision(dtype, tolerance, cast_parameters, factorization):
    model, x = make_model(factorization=factorization), torch.randn(4, 2, 8, 8)
    expected = run(model, x)
    if cast_parameters:
        model.to(dtype)
    field = torch.randn(8, 8, 4, 7).to(dtype)
    spectral = model.layers[0].spectral
    exact = copy.deepcopy(spectral).float()(field.float())
    with torch.autocast("cpu", dtype):
        assert_near([spectral(field)], [exact])
        assert_near(run(model, x), expected, tolerance)


@both_factorizations
def test_activation_checkpointing(factorization):
    model, x = make_model(factorization=factorization), torch.randn(2, 2, 8, 8)
    expected = run(model, x)
    for block in (model.lifting, *model.layers, model.projection):
        block.forward = lambda field, forward=block.forward: checkpoint(forward, field, use_reentrant=False)
    assert_near(run(model, x), expected)


@both_factorizations
def test_compiles_to_one_graph(factorization):
    torch.compiler.reset()
    model, x = make_model(factorization=factorization, n_layers=1), torch.randn(2, 2, 8, 5)
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    expected = run(model, x)
    assert_near(run(compiled, x), expected)
    with torch.autocast("cpu", torch.bfloat16):
        assert_near(run(compiled, x), expected, 0.08)


def test_training_after_inference_mode():
    model, x = make_model(), torch.randn(2, 2, 19, 23)
    with torch.inference_mode():
        prediction = model(x)
    assert_near(run(model, x)[:1], [prediction])


def test_dropout_is_for_training_only():
    model, x = make_model(channel_mlp_dropout=0.5), torch.randn(2, 2, 8, 8)
    assert not torch.equal(model(x), model(x))
    assert_matches_stock(model.eval(), x)


@pytest.mark.parametrize("grid", [(9,), (8, 5), (4, 5, 6)])
def test_losses_are_means_of_neuraloperators(grid):
    prediction, target = torch.randn(3, 2, *grid, requires_grad=True), torch.randn(3, 2, *grid)
    for ours, theirs in ((relative_l2, neuralop.LpLoss), (relative_h1, neuralop.H1Loss)):
        loss, expected = ours(prediction, target), theirs(d=len(grid))(prediction, target) / 6
        torch.testing.assert_close(loss, expected)
        torch.testing.assert_close(torch.autograd.grad(loss, prediction), torch.autograd.grad(expected, prediction))
        assert ours(1000 * prediction.half(), target.half()).isfinite()
        with pytest.raises(ShardwiseError, match="shapes"):
            ours(prediction, target[:, :1])


@pytest.mark.parametrize("loss", [relative_l2, relative_h1])
@pytest.mark.parametrize("unit", [1e-30, 1e-12, 1e12, 1e30])
def test_losses_do_not_depend_on_units(loss, unit):
    prediction, target = torch.randn(3, 2, 8, 5, requires_grad=True), torch.randn(3, 2, 8, 5)
    units = torch.tensor([unit, 1 / unit]).view(2, 1, 1)
    scaled, expected = loss(prediction * units, target * units), loss(prediction, target)
    torch.testing.assert_close(scaled, expected)
    assert_near(torch.autograd.grad(scaled, prediction), torch.autograd.grad(expected, prediction))


@pytest.mark.parametrize("loss", [relative_l2, relative_h1])
@pytest.mark.parametrize("miss", [0, 1e-30, 1, 1e30])
def test_an_all_zero_target_counts_as_hit_or_missed_and_gives_no_gradient(loss, miss):
    target = torch.stack([torch.randn(1, 8), torch.zeros(1, 8)])
    prediction = torch.stack([1.5 * target[0], miss * torch.randn(1, 8)]).requires_grad_()
    (value := loss(prediction, target)).backward()
    assert value.item() == pytest.approx((0.5 + bool(miss)) / 2)
    assert prediction.grad[0].isfinite().all() and prediction.grad[0].any() and not prediction.grad[1].any()


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("n_modes", []),
        ("n_modes", [4, 4, 4, 4]),
        ("n_modes", [4, 0]),
        ("hidden_channels", 0),
        ("n_layers", 1.5),
        ("lifting_channel_ratio", -1),
        ("projection_channel_ratio", 0),
        ("channel_mlp_expansion", 0.001),
        ("channel_mlp_dropout", 1.0),
        ("factorization", "cp"),
        ("rank", 0),
        ("rank", float("nan")),
        ("domain_padding", -0.1),
        ("domain_padding", [0.1]),
        ("frequency_shift", "odd"),
    ],
)
def test_bad_options_are_named(name, value):
    with pytest.raises(ShardwiseError, match=rf"^model\.{name} must be"):
        TFNOConfig(**{name: value})


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("positional_embedding", None),
        ("non_linearity", F.relu),
        ("norm", "group_norm"),
        ("complex_data", True),
        ("use_channel_mlp", False),
        ("channel_mlp_skip", "linear"),
        ("fno_skip", "identity"),
        ("resolution_scaling_factor", 2),
        ("fno_block_precision", "mixed"),
        ("stabilizer", "tanh"),
        ("max_n_modes", (8, 8)),
        ("factorization", "cp"),
        ("rank", [3, 3, 2, 2]),
        ("fixed_rank_modes", True),
        ("separable", True),
        ("preactivation", True),
    ],
)
def test_stock_options_that_are_not_implemented_are_named(name, value):
    with pytest.raises(ShardwiseError, match=name):
        from_neuralop(make_stock(**{name: value}))


@pytest.mark.parametrize("shape", [(2, 2, 8), (2, 1, 8, 8)])
def test_input_of_the_wrong_shape_is_refused(shape):
    with pytest.raises(ShardwiseError, match="2 channels, a 2-D grid"):
        make_model()(torch.randn(shape))


@pytest.mark.gpu
@both_factorizations
@pytest.mark.parametrize("max_matrix_modes", [0, fourier.MAX_MATRIX_MODES])
def test_cuda_matches_cpu(max_matrix_modes, factorization, monkeypatch):
    monkeypatch.setattr(fourier, "MAX_MATRIX_MODES", max_matrix_modes)
    model, x = make_model(factorization=factorization), torch.randn(3, 2, 9, 6)
    assert_near(run(copy.deepcopy(model).cuda(), x.cuda()), run(model, x), 1e-4)
