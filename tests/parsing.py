"""Parses a command line as the TFNO recipe does."""

from tfno import Config

from shardwise.config import parse_config


def parse(*arguments):
    return parse_config(Config, list(map(str, arguments)))
