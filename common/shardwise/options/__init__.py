"""The `--model.*` and `--data.*` options. They import nothing heavy, so that a recipe can parse its flags at once."""

from shardwise.options.darcy import DarcyConfig
from shardwise.options.graphcast import GraphCastConfig
from shardwise.options.images import ImageConfig
from shardwise.options.lstm import LSTMConfig
from shardwise.options.mnist import MNISTConfig
from shardwise.options.resnet import ResNetConfig
from shardwise.options.text import TextConfig
from shardwise.options.tfno import TFNOConfig
from shardwise.options.weather import WeatherConfig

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
