"""Read commands out of README.md, so that the tests run what users are told to run."""

import re
import shlex
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


def blocks(language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```$", (ROOT / "README.md").read_text(encoding="utf-8"))


def command(*phrases):
    """Return the one shell command that holds all these phrases."""
    commands = "".join(block for block in blocks("sh") if not block.startswith("#!"))
    lines = re.sub(r" *\\\n *", " ", commands).splitlines()
    return _only(lines, phrases)


def with_option(command, option, value):
    """Return the command with this value for an option, whether or not it had one."""
    without = re.sub(rf" {option} ('[^']*'|\S+)", "", command)
    return f"{without} {option} {shlex.quote(value)}"


def nightly_recipe():
    return _only(blocks("sh"), ["#!/bin/sh"])


def connection_schema():
    return _only(blocks("json"), ["MASTRA_API_URL"])


def _only(texts, phrases):
    found = [text for text in texts if all(phrase in text for phrase in phrases)]
    if len(found) != 1:
        raise LookupError(f"README.md should have one example with {phrases}, but has {len(found)}")
    return found[0]
