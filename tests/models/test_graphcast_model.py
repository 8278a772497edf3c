import dataclasses
import json
import os
import random
import runpy
from functools import partial
from itertools import combinations, pairwise
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from shardwise.accelerator.blocks import recompute_blocks
from shardwise.errors import ShardwiseError
from shardwise.kernels import chunks, linear
from shardwise.models.graphcast import GraphCastConfig, graphcast_layers
from shardwise.models.graphcast.convert import convert_deepmind_weights, deepmind_names
from shardwise.models.graphcast.graphs import build_graphs, cached_graphs, multi_mesh
from shardwise.models.layers import LayerStack, balance

STOCK = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "stock_graphcast.py"))
LAT, LON = np.linspace(-90, 90, 7), np.arange(12) * 30.0
SMALL = GraphCastConfig(latent_size=16, gnn_msg_steps=3, mesh_size=1)
INPUTS, OUTPUTS = 5, 4
pytestmark = pytest.mark.filterwarnings("error:The Triton kernel")  # or its plain form would pass in its place


@pytest.fixture(autouse=True)
def products_as_at_full_size(monkeypatch):
    monkeypatch.setattr(linear, "SMALLEST_FAST_PRODUCT", 2000)


def small_plans(config=SMALL):
    return graphcast_layers(config, LAT, LON, INPUTS, OUTPUTS)


def small_model(config=SMALL):
    """With biases and norms moved off their initial zeros and ones, which would hide mistakes."""
    model, generator = LayerStack(small_plans(config), seed=0), torch.Generator().manual_seed(1)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.1 * torch.randn(parameter.shape, generator=generator)
    return model


def small_inputs(batch=2):
    return torch.randn(batch, len(LAT) * len(LON), INPUTS, generator=torch.Generator().manual_seed(2))


def output_and_gradients(model, inputs, autocast=None):
    inputs = inputs.clone().requires_grad_()
    model.zero_grad()
    with torch.autocast(inputs.device.type, autocast, enabled=autocast is not None):
        output = model(inputs)
    output.float().sub(1).square().mean().backward()
    return {"output": output.detach(), "inputs": inputs.grad} | {name: p.grad for name, p in model.named_parameters()}


def assert_near(actual, expected, tolerance):
    assert actual.keys() == expected.keys()
    for name, value in expected.items():
        assert (actual[name].cpu().float() - value).norm() <= tolerance * value.norm(), name


@dataclasses.dataclass
class Reference:
    folder: Path
    config: GraphCastConfig
    lat: np.ndarray
    lon: np.ndarray
    ties: dict
    graph: dict
    params: dict


@pytest.fixture(scope="module")
def reference():
    if "SHARDWISE_DATA" not in os.environ:
        pytest.skip("needs SHARDWISE_DATA")
    import xarray

    folder = Path(os.environ["SHARDWISE_DATA"]) / "graphcast_reference"
    params = dict(np.load(folder / "params.npz"))
    fields = {field.name: f"model_config:{field.name}" for field in dataclasses.fields(GraphCastConfig)}
    config = GraphCastConfig(**{name: params[key].item() for name, key in fields.items() if key in params})
    example = xarray.load_dataset(folder / "example.nc", decode_timedelta=True)
    ties = {int(k): v for k, v in json.loads((folder / "expected.json").read_text())["tied_points"].items()}
    graph = dict(np.load(folder / "graph.npz"))
    return Reference(folder, config, example.lat.values, example.lon.values, ties, graph, params)


# Graphs


def test_graphs_equal_deepminds(reference):
    graphs, expected = build_graphs(reference.config, reference.lat, reference.lon, reference.ties), reference.graph
    mesh = multi_mesh(reference.config.mesh_size)
    np.testing.assert_allclose(mesh.vertices, expected["mesh_vertices"], atol=1e-6)
    np.testing.assert_array_equal(mesh.faces[-1], expected["mesh_faces"])
    np.testing.assert_allclose(graphs.grid_features, expected["grid_node_features"], atol=2e-6)
    np.testing.assert_allclose(graphs.mesh_features, expected["mesh_node_features"], atol=2e-6)
    for name in ("grid2mesh", "mesh", "mesh2grid"):
        order = np.lexsort((expected[f"{name}_senders"], expected[f"{name}_receivers"]))
        edges = getattr(graphs, name)
        np.testing.assert_array_equal(edges.senders, expected[f"{name}_senders"][order])
        np.testing.assert_array_equal(edges.receivers, expected[f"{name}_receivers"][order])
        np.testing.assert_allclose(edges.features, expected[f"{name}_edge_features"][order], atol=1e-5)


@pytest.mark.parametrize("mesh_size", [0, 1, 3])
def test_a_point_gets_the_first_triangle_that_holds_it_whatever_the_rounding(mesh_size):
    mesh, generator = multi_mesh(mesh_size), np.random.default_rng(0)
    triangles = mesh.vertices[mesh.faces[-1]]
    points = np.concatenate([mesh.vertices, triangles[:, 0] + 2 * triangles[:, 1], generator.normal(size=(200, 3))])
    points /= np.linalg.norm(points, axis=1, keepdims=True)
    holds = (points @ np.linalg.inv(triangles) >= -1e-10).all(-1)
    rounded = points + generator.normal(scale=1e-14, size=points.shape)
    np.testing.assert_array_equal(mesh.corners_around(rounded), mesh.faces[-1][holds.argmax(0)])


def test_the_cache_tells_grids_and_settings_apart():
    for config, lat, lon in [
        (SMALL, LAT, LON),
        (SMALL, LAT[::-1], LON),
        (SMALL, LAT, LON + 1),
        (dataclasses.replace(SMALL, mesh_size=2), LAT, LON),
        (dataclasses.replace(SMALL, radius_query_fraction_edge_length=1.0), LAT, LON),
        (dataclasses.replace(SMALL, mesh2grid_edge_normalization_factor=0.5), LAT, LON),
    ]:
        graphs = cached_graphs(config, lat, lon), build_graphs(config, lat, lon)
        np.testing.assert_equal(*map(dataclasses.asdict, graphs))


def test_the_normalization_factor_divides_chords():
    config = dataclasses.replace(SMALL, mesh2grid_edge_normalization_factor=0.5)
    edges = build_graphs(config, np.array([90.0]), np.array([0.0])).mesh2grid
    chords = np.linalg.norm(multi_mesh(1).vertices[edges.senders] - [0, 0, 1], axis=1)
    np.testing.assert_allclose(edges.features[:, 0], chords / 0.5, rtol=1e-6)


def test_a_damaged_cache_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("SHARDWISE_CACHE", str(tmp_path))
    cached_graphs(SMALL, LAT, LON)
    (file,) = tmp_path.glob("graphcast/*.safetensors")
    file.write_bytes(file.read_bytes()[:100])
    with pytest.raises(ShardwiseError, match=file.name):
        cached_graphs(SMALL, LAT, LON)


@pytest.mark.parametrize(
    "field, value",
    [
        ("latent_size", 1),
        ("gnn_msg_steps", 0),
        ("mesh_size", -1),
        ("mesh_size", 9),
        ("hidden_layers", 0),
        ("radius_query_fraction_edge_length", float("nan")),
        ("mesh2grid_edge_normalization_factor", 0.0),
    ],
)
def test_bad_options_are_named(field, value):
    with pytest.raises(ShardwiseError, match=f"model.{field}"):
        GraphCastConfig(**{field: value})


def test_bad_grids_and_inputs_are_refused():
    with pytest.raises(ShardwiseError, match="from -90 to 90"):
        cached_graphs(SMALL, LON, LAT)
    with pytest.raises(ShardwiseError, match="longitudes"):
        cached_graphs(SMALL, LAT, np.array([0, np.nan]))
    with pytest.raises(ShardwiseError, match="radius_query_fraction_edge_length"):
        build_graphs(GraphCastConfig(radius_query_fraction_edge_length=1e-6), np.array([1.0]), np.array([1.0]))
    with pytest.raises(ShardwiseError, match="84 grid nodes, 5 channels"):
        small_model()(small_inputs()[..., 1:])


# DeepMind's weights


def test_first_step_equals_deepminds(reference):
    import xarray

    def load(name):
        return xarray.load_dataset(reference.folder / f"{name}.nc", decode_timedelta=True)

    prediction, latest = load("prediction").isel(time=0, batch=0), load("example").isel(time=1, batch=0)
    mean, stddev, diffs = (load(f"{name}_by_level") for name in ("mean", "stddev", "diffs_stddev"))
    inputs = {value.item() for key, value in reference.params.items() if key.startswith("task_config:input_variables")}
    columns = []
    for name in sorted(prediction.data_vars):
        origin, scale = (latest[name], diffs[name]) if name in inputs else (mean[name], stddev[name])
        field = ((prediction[name].astype(float) - origin) / scale).transpose("lat", "lon", ...)
        columns.append(field.values.reshape(len(reference.lat) * len(reference.lon), -1))
    expected = np.concatenate(columns, axis=1)

    channels = torch.tensor(reference.graph["grid_node_input"][None, :, :-3])
    grid = reference.config, reference.lat, reference.lon
    plans = graphcast_layers(*grid, channels.shape[-1], expected.shape[-1], build_graphs(*grid, reference.ties))
    model = LayerStack(plans, seed=0)
    model.load_state_dict(convert_deepmind_weights(reference.params, reference.config))
    np.testing.assert_allclose(model(channels)[0].detach(), expected, atol=1e-4, rtol=0)
    names = [name for parts in deepmind_names(reference.config).values() for name in parts]
    assert sorted(names) == sorted(model.state_dict())


def test_a_checkpoint_that_does_not_fit_is_refused(reference):
    params, config = reference.params, reference.config
    key = "params:mesh_gnn/~_networks_builder/processor_edges_1_mesh_mlp/~/linear_0:w"
    for changed, message in [
        ({name: value for name, value in params.items() if name != key}, f"lacks {key}"),
        (params | {key: params[key].T}, f"{key} has shape"),
        (params | {key: params[key] * np.nan}, f"{key} holds"),
    ]:
        with pytest.raises(ShardwiseError, match=message):
            convert_deepmind_weights(changed, config)
    with pytest.raises(ShardwiseError, match=r"_2_mesh.* is no part"):
        convert_deepmind_weights(params, dataclasses.replace(config, gnn_msg_steps=2))


# The fast form


@pytest.mark.parametrize("chunk_numbers", [chunks.CHUNK_NUMBERS, 700])
@pytest.mark.parametrize("hidden_layers, steps, batch", [(1, 3, 1), (1, 1, 3), (2, 2, 2)])
def test_fast_form_equals_plain_form(hidden_layers, steps, batch, chunk_numbers, monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_NUMBERS", chunk_numbers)
    config = dataclasses.replace(SMALL, hidden_layers=hidden_layers, gnn_msg_steps=steps)
    model, stock = (
        small_model(config),
        STOCK["StockGraphCast"](config, cached_graphs(config, LAT, LON), INPUTS, OUTPUTS),
    )
    STOCK["load_shardwise_weights"](stock, model)
    ours = output_and_gradients(model, small_inputs(batch))
    assert all(
        value.any() and value.ndim == 2 - ("_norm_" in name or "bias" in name) for name, value in list(ours.items())[2:]
    )
    converted = {"output": ours["output"], "inputs": ours["inputs"]} | STOCK["stock_layout"](stock, ours)
    assert_near(converted, output_and_gradients(stock, small_inputs(batch)), 2e-5)


@pytest.mark.parametrize("chunk_numbers", [chunks.CHUNK_NUMBERS, 700])
def test_recomputation_changes_no_bit(chunk_numbers, monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_NUMBERS", chunk_numbers)
    model = small_model()
    expected = output_and_gradients(model, small_inputs())
    for layer in model.children():
        layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)
    assert_near(output_and_gradients(model, small_inputs()), expected, 0)


def test_nothing_is_recomputed_twice(monkeypatch):
    """A forward pass is a third of the products."""

    def products(model):
        with FlopCounterMode(display=False) as counter:
            output_and_gradients(model, small_inputs())
        return counter.get_total_flops()

    model = small_model(dataclasses.replace(SMALL, gnn_msg_steps=1))
    without = products(model)
    monkeypatch.setattr(chunks, "CHUNK_NUMBERS", 700)
    recompute_blocks(model)
    assert without < products(model) <= without * 1.34


def test_fused_layers_trace_without_graph_breaks():
    model = small_model(dataclasses.replace(SMALL, gnn_msg_steps=2)).to("meta")
    for layer in model.children():
        layer.forward = torch.compile(layer.forward, backend="eager", fullgraph=True)
    model(small_inputs().to("meta")).sum().backward()
    assert all(parameter.grad.shape == parameter.shape for parameter in model.parameters())


def test_layers_compile_without_graph_breaks():
    model = small_model(dataclasses.replace(SMALL, gnn_msg_steps=2))
    expected = output_and_gradients(model, small_inputs())
    for layer in model.children():
        layer.forward = torch.compile(layer.forward, backend="aot_eager", fullgraph=True)
    assert_near(output_and_gradients(model, small_inputs()), expected, 2e-5)


@pytest.mark.parametrize("dtype, tolerance", [(torch.bfloat16, 0.1), (torch.float16, 0.02)])
@pytest.mark.parametrize("low_parameters", [False, True])
@pytest.mark.parametrize("chunk_numbers", [chunks.CHUNK_NUMBERS, 2000])
def test_low_precision_is_near_float32(dtype, tolerance, low_parameters, chunk_numbers, monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_NUMBERS", chunk_numbers)
    model, dtypes = small_model(), set()
    expected = output_and_gradients(model, small_inputs())
    model.zero_grad()
    for parameter in model.parameters() if low_parameters else ():
        parameter.data = parameter.data.to(dtype)
    for layer in model.children():
        layer.register_forward_hook(lambda _, __, tensors: dtypes.update(tensor.dtype for tensor in tensors))
    assert_near(output_and_gradients(model, small_inputs(), dtype), expected, tolerance)
    assert dtypes == {dtype}


@pytest.mark.gpu
@pytest.mark.parametrize("autocast, tolerance", [(None, 1e-4), (torch.bfloat16, 0.1)])
@pytest.mark.parametrize("chunk_numbers", [chunks.CHUNK_NUMBERS, 700])
def test_gpu_equals_cpu(autocast, tolerance, chunk_numbers, monkeypatch):
    expected = output_and_gradients(small_model(), small_inputs())
    monkeypatch.setattr(chunks, "CHUNK_NUMBERS", chunk_numbers)
    assert_near(output_and_gradients(small_model().cuda(), small_inputs().cuda(), autocast), expected, tolerance)


@pytest.mark.gpu
@pytest.mark.parametrize("chunk_numbers", [chunks.CHUNK_NUMBERS, 300])
def test_gpu_repeats_exactly_when_recomputed_and_captured(chunk_numbers, monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_NUMBERS", chunk_numbers)
    model, inputs, stream = small_model().cuda(), small_inputs().cuda(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        expected = {name: value.cpu() for name, value in output_and_gradients(model, inputs).items()}
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
        captured = output_and_gradients(model, inputs)
    graph.replay()
    assert_near(captured, expected, 0)
    recompute_blocks(model)
    assert_near(output_and_gradients(model, inputs), expected, 0)


@pytest.mark.gpu
def test_compiled_on_a_gpu_equals_cpu():
    config = dataclasses.replace(SMALL, gnn_msg_steps=2)
    plain, model = small_model(config), small_model(config).cuda()
    for layer in model.grid2mesh, model.processor_0, model.mesh2grid:
        layer.forward = torch.compile(layer.forward, fullgraph=True)
    assert_near(output_and_gradients(model, small_inputs().cuda()), output_and_gradients(plain, small_inputs()), 1e-4)


# Stages


def test_stages_chained_through_packed_tensors_equal_the_whole():
    plans = small_plans()
    whole = LayerStack(plans, seed=3)
    expected = output_and_gradients(whole, small_inputs())
    stages = [LayerStack([plan], seed=3) for plan in plans]
    tensors, passed = (small_inputs(),), []
    for stage, following in zip(stages, plans[1:], strict=False):
        tensors = stage(*tensors)
        tensors = tensors if isinstance(tensors, tuple) else (tensors,)
        assert all(tensor.requires_grad and tensor.shape[1:] == (2, SMALL.latent_size) for tensor in tensors)
        tensors = torch.cat(tensors).split(following.input_rows)
        for tensor in tensors:
            tensor.retain_grad()
        passed += tensors
    output = stages[-1](*tensors)
    output.sub(1).square().mean().backward()
    assert all(tensor.grad.any() for tensor in passed)
    gradients = {name: p.grad for stage in stages for name, p in stage.named_parameters()}
    assert_near({"output": output, "inputs": expected["inputs"]} | gradients, expected, 1e-6)
    assert list(whole.state_dict()) == list(gradients)


def test_initial_weights_depend_on_seed_and_layer_alone():
    def draws():
        return random.random(), np.random.rand(), torch.rand(1).item()

    def reseed():
        random.seed(0), np.random.seed(0), torch.manual_seed(0)

    reseed()
    expected = draws()
    reseed()
    first, second = LayerStack(small_plans(), seed=0), LayerStack(small_plans(), seed=1)
    assert draws() == expected
    weights = [layer.message_linear1_weight for layer in (first.processor_1, first.processor_2, second.processor_1)]
    assert not any(torch.equal(*pair) for pair in combinations(weights, 2))
    blocks = [module for module in first.modules() if type(module).__name__ in first._no_split_modules]
    assert blocks == list(first.children())


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.integers(0, 50), min_size=1, max_size=9), st.data())
def test_balance_is_optimal(costs, data):
    stages = data.draw(st.integers(1, len(costs)))
    groups = balance(costs, stages)
    assert len(groups) == stages and all(groups)
    assert [index for group in groups for index in group] == list(range(len(costs)))
    assert max(sum(costs[index] for index in group) for group in groups) == min(
        max(sum(costs[start:stop]) for start, stop in pairwise((0, *cuts, len(costs))))
        for cuts in combinations(range(1, len(costs)), stages - 1)
    )


@pytest.mark.parametrize("stages", [0, 4])
def test_balance_refuses_impossible_stage_counts(stages):
    with pytest.raises(ShardwiseError, match="from 1 to 3"):
        balance([1, 1, 1], stages)
