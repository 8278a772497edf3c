"""Train a Tucker-factorised Fourier neural operator on Darcy flow, and test it zero-shot on finer grids."""

from collections.abc import Callable
from dataclasses import dataclass, field

from shardwise import RunConfig, run_recipe
from shardwise.options import DarcyConfig, TFNOConfig


@dataclass
class Config(RunConfig):
    epochs: int = 60
    batch_size: int = 32
    lr: float = 8e-3
    weight_decay: float = 1e-4
    """Adam's L2 penalty."""
    warmup_steps: int = 0
    """Optimizer steps over which the learning rate rises, before its cosine."""
    model: TFNOConfig = field(default_factory=TFNOConfig)
    data: DarcyConfig = field(default_factory=DarcyConfig)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_positive("weight_decay", "warmup_steps", or_zero=True)


def main(config: Config) -> None:
    # Imported here, so that --help and a mistake in the options are answered at once.
    import torch
    from torch import Tensor
    from torch.utils.data import DataLoader

    from shardwise import Accelerator, Run, warmup_cosine
    from shardwise.data.darcy import load_darcy
    from shardwise.field_plot import plot_fields
    from shardwise.models.tfno import TFNO, relative_h1, relative_l2

    accelerator = Accelerator(**config.accelerator_arguments())
    with Run(accelerator, config) as run:
        data = load_darcy(config.data, dimensions=len(config.model.n_modes))
        normalizer = data.normalizer
        train = DataLoader(data.train, config.batch_size, shuffle=True)
        validation = DataLoader(data.validation, config.batch_size)
        model = TFNO(config.model, data.in_channels, data.out_channels)
        optimizer = torch.optim.Adam(model.parameters(), config.lr, weight_decay=config.weight_decay, fused=True)
        scheduler = warmup_cosine(optimizer, config.total_steps(train), config.warmup_steps)
        model, optimizer, scheduler, train, validation = accelerator.prepare(
            model, optimizer, scheduler, train, validation
        )

        def predict(x: Tensor) -> Tensor:
            return normalizer.decode_target(model(normalizer.encode_input(x)))

        def loss_of(model: Callable[[Tensor], Tensor], batch: list[Tensor]) -> Tensor:
            x, y = batch
            return relative_h1(model(normalizer.encode_input(x)), normalizer.encode_target(y))

        def errors(batch: list[Tensor]) -> dict[str, Tensor]:
            """Relative errors in physical units, named by the grid's resolution."""
            x, y = batch
            prediction, size = predict(x), y.shape[-1]
            return {f"l2_{size}": relative_l2(prediction, y), f"h1_{size}": relative_h1(prediction, y)}

        channels = {"in_channels": data.in_channels, "out_channels": data.out_channels}
        run.start(
            data=data.description,
            identity={"data": data.fingerprint},
            export={**channels, "normalizer": normalizer.to_dict()},
        )
        for _ in run.epochs():
            for batch in run.batches(train):
                accelerator.train_step(batch, loss_of)
                scheduler.step()
            run.validate(run.evaluate(validation, errors), score=f"l2_{data.resolution}")

        run.load_best()
        model.eval()  # for the pictures
        for size, test in data.test.items():
            run.report_test(run.evaluate(accelerator.prepare(DataLoader(test, config.batch_size)), errors))
            x, y = test[: min(3, train.plan.micro_batch_limit)]
            with torch.no_grad():  # on every rank, since a sharded model needs them all
                prediction = predict(x.to(accelerator.device)).cpu()
            if accelerator.is_main_process:
                title = f"Test samples at resolution {size}, trained at {data.resolution}"
                plot_fields(run.folder / f"predictions_{size}.png", x, y, prediction, title)


if __name__ == "__main__":
    run_recipe(main, Config)
