"""Train GraphCast, a global weather model, as a pipeline (`deepspeed recipes/graphcast.py`) or on any other backend."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal

from shardwise import RunConfig, run_recipe
from shardwise.options import GraphCastConfig, WeatherConfig


@dataclass
class Config(RunConfig):
    epochs: int = 12
    batch_size: int = 8
    lr: float = 5e-4
    clip_norm: float | None = 32.0
    """Clip the gradient's global norm to this, as DeepMind does; null or 0 clips nothing."""
    weight_decay: float = 0.05
    """AdamW's, on all but biases and norms."""
    warmup_steps: int = 10
    """Optimizer steps over which the learning rate rises, before its cosine."""
    loss: Literal["weighted", "mse"] = "weighted"
    """Squared error weighted by area, level and variable, or plain."""
    rollout_steps: int = 1
    """Train on forecasts of this many steps. More than one needs a backend other than the pipeline."""
    test_steps: int = 4
    """Test forecasts up to this many steps ahead."""
    pipeline_stages: int | None = None
    """Stages of a pipeline; the remaining ranks are replicas. Unset: as many as fit the ranks."""
    model: GraphCastConfig = field(default_factory=GraphCastConfig)
    data: WeatherConfig = field(default_factory=WeatherConfig)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_positive("rollout_steps", "test_steps", "pipeline_stages")
        self.require_positive("weight_decay", "warmup_steps", or_zero=True)


def main(config: Config) -> None:
    # Imported here, so that --help and a mistake in the options are answered at once.
    import torch
    from torch import Tensor
    from torch.utils.data import DataLoader, Dataset

    from shardwise import Accelerator, Run, warmup_cosine
    from shardwise.data.listing import report_unused
    from shardwise.data.weather import WeatherTask, load_weather
    from shardwise.forecast import forecast_errors, plot_maps, plot_rmse, rmse_metrics
    from shardwise.models.graphcast import graphcast_layers

    accelerator = Accelerator(**config.accelerator_arguments(), pipeline_stages=config.pipeline_stages or "auto")
    with Run(accelerator, config) as run:
        # Weights that the run starts or resumes from go with the variables and statistics that they were trained on.
        inherited = run.inherited().get("task")
        data = load_weather(config.data, WeatherTask.from_dict(inherited) if inherited else None)
        task = data.task
        if config.loss == "mse" and config.data.variable_weights:
            report_unused(["data.variable_weights"], "--loss mse has no weights")

        def loader(samples: Dataset, shuffle: bool = False) -> DataLoader:
            workers = config.data.workers
            return DataLoader(samples, config.batch_size, shuffle, num_workers=workers, persistent_workers=workers > 0)

        def loss_of(model: Callable[[Tensor], Tensor], batch: Sequence[Tensor]) -> Tensor:
            inputs, later_forcings, targets = batch
            forecast = zip(task.rollout(model, inputs, later_forcings), targets.unbind(1), strict=True)
            return torch.stack([task.loss(prediction, target, config.loss) for prediction, target in forecast]).mean()

        sizes = (task.lat, task.lon, task.in_channels, task.out_channels)
        layers = graphcast_layers(config.model, *sizes, micro_batch_size=config.micro_batch_size or 1)
        model = accelerator.build(layers, calls_per_step=config.rollout_steps)
        groups = [
            {"params": [p for p in model.parameters() if p.ndim > 1], "weight_decay": config.weight_decay},
            {"params": [p for p in model.parameters() if p.ndim == 1], "weight_decay": 0.0},
        ]
        optimizer = torch.optim.AdamW(groups, config.lr, betas=(0.9, 0.95), fused=True)
        train = loader(data.samples("train", config.rollout_steps), shuffle=True)
        validation = loader(data.samples("validation", config.rollout_steps))
        scheduler = warmup_cosine(optimizer, config.total_steps(train), config.warmup_steps)
        model, optimizer, scheduler, train, validation = accelerator.prepare(
            model, optimizer, scheduler, train, validation
        )

        run.start(data=data.description, identity={"data": data.fingerprint}, export={"task": task.to_dict()})
        for _ in run.epochs():
            for batch in run.batches(train):
                accelerator.train_step(batch, loss_of)
                scheduler.step()
            run.validate(run.evaluate(validation, lambda batch: {"loss": loss_of(model, batch)}), score="loss")

        run.load_best()
        metrics: dict[str, float] = {}
        # One step comes last, so that its errors and the count are over every test time.
        for steps in sorted({data.longest_forecast("test", config.test_steps), 1}, reverse=True):
            test = accelerator.prepare(loader(data.samples("test", steps)))
            errors = rmse_metrics(task, run.evaluate(test, lambda batch: forecast_errors(task, model, batch)))
            run.report_test(errors, show=steps == 1)
            metrics |= errors
        example = [tensor[None].to(accelerator.device) for tensor in data.samples("test")[0]]
        with torch.no_grad():  # on every rank, since a sharded model needs them all
            prediction = model(example[0])
        if accelerator.is_main_process:
            plot_rmse(run.folder / "rmse.png", task, metrics)
            plot_maps(run.folder / "forecast.png", task, example, prediction)


if __name__ == "__main__":
    run_recipe(main, Config)
