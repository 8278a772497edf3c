"""Weather records as GraphCast's samples: channels, forcings, splits, statistics and the loss."""

from shardwise.data.weather.load import WeatherData, load_weather
from shardwise.data.weather.task import WeatherTask
from shardwise.options.data import WeatherConfig

__all__ = ["WeatherConfig", "WeatherData", "WeatherTask", "load_weather"]
