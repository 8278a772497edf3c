"""The `--model.*` and `--data.*` options. They import nothing heavy, so that a recipe can parse its flags at once."""

from shardwise.options.data import DarcyConfig, ImageConfig, TextConfig, WeatherConfig
from shardwise.options.models import GraphCastConfig, LSTMConfig, MNISTConfig, ResNetConfig, TFNOConfig

__all__ = [
    "DarcyConfig",
    "GraphCastConfig",
    "ImageConfig",
    "LSTMConfig",
    "MNISTConfig",
    "ResNetConfig",
    "TFNOConfig",
    "TextConfig",
    "WeatherConfig",
]
