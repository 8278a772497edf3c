"""Parses a command line as the TFNO recipe does."""

import sys

from launching import ROOT
from shardwise.config import parse_config

sys.path.append(str(ROOT / "recipes"))
from tfno import Config


def parse(*arguments):
    return parse_config(Config, list(map(str, arguments)))
