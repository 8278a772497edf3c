"""Training with dropout through real launches, held against one process."""

import pytest
import torch

from launching import LSTM, MNIST, ROOT, SEVERAL, TFNO, as_a_rank, as_json, launcher, losses, run_here, succeed

DROPPED = ROOT / "tests/scripts/dropped.py"
RECIPES = {
    "mnist": [*MNIST, "--model.conv_dropout", 0.25, "--model.linear_dropout", 0.5],
    "tfno": [*TFNO, "--model.channel_mlp_dropout", 0.3],
    "lstm": [*LSTM, "--model.dropout", 0.3],
    "sorted": [*LSTM, "--model.dropout", 0.3, "--sorter", "CD-GraB"],
}
WITHOUT_BATCHNORM = ["tfno", "lstm", "sorted"]


def commands(folder, steps, *flags, names=RECIPES):
    return [[*RECIPES[name], *flags, "--stop_at_step", steps, "--output", folder / name] for name in names]


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    folder = tmp_path_factory.mktemp("alone")
    run_here(*commands(folder, 7))
    return folder


def test_recipes_that_move_to_three_ranks_in_mid_epoch_go_on_alike(alone, tmp_path):
    run_here(*commands(tmp_path, 2))
    succeed(*launcher("torchrun", 3), SEVERAL, as_json(commands(tmp_path, 7)))
    for name in RECIPES:
        assert len(losses(alone / name)) == 7
        assert losses(tmp_path / name) == pytest.approx(losses(alone / name), rel=1e-5), name


def test_micro_batches_and_recomputation_change_nothing(alone, tmp_path):
    run_here(
        *commands(tmp_path, 7, "--micro_batch_size", 3, "--activation_checkpointing", True, names=WITHOUT_BATCHNORM)
    )
    for name in WITHOUT_BATCHNORM:
        assert losses(tmp_path / name) == pytest.approx(losses(alone / name), rel=1e-5), name


def test_transformers_models_agree_on_sharded_ranks_with_micro_batches(tmp_path):
    import dropped

    succeed(*launcher("fsdp", 3), DROPPED, tmp_path / "outputs.pt", 2)
    for family, actual in torch.load(tmp_path / "outputs.pt").items():
        with as_a_rank():
            expected, _ = dropped.train(family, None)
        torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
