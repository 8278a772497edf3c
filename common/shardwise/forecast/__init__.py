"""Using a weather model: scores, pictures, forecasts to a file, and DeepMind's checkpoints."""

from shardwise.forecast.plots import plot_maps, plot_rmse
from shardwise.forecast.scores import forecast_errors, rmse_metrics

__all__ = ["forecast_errors", "plot_maps", "plot_rmse", "rmse_metrics"]
