"""Weather records as GraphCast's samples: channels, forcings, splits, statistics and the loss."""

from shardwise.data.weather.config import WeatherConfig
from shardwise.data.weather.load import WeatherData, load_weather
from shardwise.data.weather.task import WeatherTask

__all__ = ["WeatherConfig", "WeatherData", "WeatherTask", "load_weather"]
