"""Area-weighted errors by variable and lead time, beside those of persistence."""

from collections.abc import Callable, Mapping, Sequence
from math import sqrt

from torch import Tensor

from shardwise.data.weather import WeatherTask


def forecast_errors(task: WeatherTask, model: Callable[[Tensor], Tensor], batch: Sequence[Tensor]) -> dict[str, Tensor]:
    """Return the batch's mean squared errors in physical units, for as many steps as it has targets."""
    inputs, later_forcings, targets = batch
    errors = {}
    for step, prediction in enumerate(task.rollout(model, inputs, later_forcings), 1):
        for prefix, forecast in (("", prediction), ("persistence_", task.persistence(inputs))):
            values = task.squared_errors(forecast, targets[:, step - 1])
            for name, value in zip(task.target_variables, values, strict=True):
                errors[metric_name(task, f"{prefix}mse", step, name)] = value
    return errors


def rmse_metrics(task: WeatherTask, means: Mapping[str, float]) -> dict[str, float]:
    """Take the roots of `forecast_errors`' means over a data set. Other keys, such as `samples`, pass through."""
    metrics = {}
    for key, value in means.items():
        if key.partition("/")[2] in task.target_variables:
            metrics[key.replace("mse", "rmse", 1)] = sqrt(value)
        else:
            metrics[key] = value
    return metrics


def metric_name(task: WeatherTask, score: str, step: int, variable: str) -> str:
    """Name a metric, as in rmse/VARIABLE for the first step and rmse_12h/VARIABLE for a later one."""
    return f"{score}/{variable}" if step == 1 else f"{score}_{step * task.step_hours}h/{variable}"
