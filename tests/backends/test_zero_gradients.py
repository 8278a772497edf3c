"""Under ZeRO, gradients are kept, cleared, read and clipped as under stock Accelerate on one process."""

import json
from functools import cache

import accelerate
import gradient_idioms
import pytest

from launching import as_a_rank, launcher, succeed

OFFLOAD = {"offload_optimizer": {"device": "cpu"}}
CONFIGS = {
    "zero1": {"stage": 1},
    "zero2": {"stage": 2},
    "zero2_offload": {"stage": 2, **OFFLOAD},
    "zero3": {"stage": 3},
    "zero3_offload": {"stage": 3, "stage3_param_persistence_threshold": 0, "sub_group_size": 60, **OFFLOAD},
}
REFUSED_ON_STAGE_3 = {
    "used_on_some_ranks": "The ranks have called different modules",
    "two_passes_through_one_graph": "retain_graph=True",
}


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("zero")
    for name, config in CONFIGS.items():
        (folder / f"{name}.json").write_text(json.dumps({"zero_optimization": config | {"reduce_bucket_size": 60}}))
    succeed(*launcher("torchrun"), gradient_idioms.__file__, folder, *sorted(folder.glob("*.json")))
    return {name: json.loads((folder / f"{name}.out").read_text()) for name in CONFIGS}


@cache
def stock(idiom):
    with as_a_rank():
        return gradient_idioms.run(idiom, accelerate.Accelerator)


@pytest.mark.parametrize("config", CONFIGS)
@pytest.mark.parametrize("idiom", gradient_idioms.IDIOMS)
def test_an_idiom_gives_stock_s_result(results, config, idiom):
    if idiom in REFUSED_ON_STAGE_3 and config.startswith("zero3"):
        assert REFUSED_ON_STAGE_3[idiom] in results[config][idiom]
    else:
        assert results[config][idiom] == pytest.approx(stock(idiom), rel=1e-4, abs=1e-5)
