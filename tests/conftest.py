import gc
import os

import pytest
import torch

gc.set_threshold(50_000)  # a full collection walks all that torch and its like have imported
torch.set_num_threads(1)  # files run side by side, and threads that wait for a busy core are slow


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["SHARDWISE_CACHE"] = str(tmp_path_factory.mktemp("cache"))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
