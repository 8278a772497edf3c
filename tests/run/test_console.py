"""What reaches the screen and the log file."""

import subprocess
import sys

SCRIPT = """
import logging, sys, warnings
from pathlib import Path
import yaml
from shardwise.run.console import log_to_file, start_logging

start_logging(is_main=lambda: True)
mine = logging.getLogger("mine")
mine.warning("before any set-up")
warnings.warn("the script's warning")
warnings.warn_explicit("a library's warning", UserWarning, yaml.__file__, 1)
log_to_file(Path(sys.argv[1]))
logging.basicConfig(level=logging.INFO)
mine.info("after basicConfig")
logging.getLogger("shardwise.run").info("progress")
"""


def test_the_scripts_records_show_as_in_any_program_and_a_librarys_only_in_the_file(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    command = [sys.executable, tmp_path / "script.py", tmp_path / "log"]
    screen = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=True).stdout
    texts = ["before any set-up", "Warning: the script's", "Warning: a library's", "after basicConfig", "progress"]
    assert [screen.count(text) for text in texts] == [1, 1, 0, 1, 1]
    assert [(tmp_path / "log").read_text().count(text) for text in texts] == [1] * 5
