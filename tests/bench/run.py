"""Print every figure of `make bench`."""

import tempfile
from pathlib import Path

import commands
import growth
import parsing

with tempfile.TemporaryDirectory() as name:
    parsing.report(Path(name))
    growth.report(Path(name))
    commands.report_files(Path(name))
    commands.report_fetch()
