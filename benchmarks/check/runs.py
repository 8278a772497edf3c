"""Runs a JSON list of recipe commands in one launch, and goes on after one that fails."""

import json
import sys
import traceback
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[2] / "tests/scripts"))

import several

from shardwise.run.console import start_logging

if __name__ == "__main__":
    start_logging(is_main=lambda: True)
    for command in json.loads(sys.argv[1]):
        try:
            several.run(*command)
        except Exception:  # its folder then shows that it did not finish
            traceback.print_exc()
    several.finish()
