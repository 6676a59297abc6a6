"""Read commands out of README.md, so that the tests run what users are told to run."""

import re
import shlex
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


def blocks(language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```$", (ROOT / "README.md").read_text(encoding="utf-8"))


def block(language, *phrases):
    """Return the one block of code that holds all these phrases."""
    return _only(blocks(language), phrases)


def command(*phrases):
    """Return the one shell command that holds all these phrases. A loop is one command."""
    script = re.sub(r" *\\\n *", " ", "".join(blocks("sh")))
    return _only(re.split(r"\n(?! |done)", script), phrases)


def with_option(command, option, value):
    """Return the command with this value for an option, whether or not it had one."""
    without = re.sub(rf" {option} ('[^']*'|\S+)", "", command)
    return f"{without} {option} {shlex.quote(value)}"


def cron_line():
    """Return the command of the crontab's line, without its five time fields."""
    return block("crontab").split(maxsplit=5)[5].strip()


def connection_schema():
    return block("json", "MASTRA_API_URL")


def _only(texts, phrases):
    found = [text for text in texts if all(phrase in text for phrase in phrases)]
    if len(found) != 1:
        raise LookupError(f"README.md should have one example with {phrases}, but has {len(found)}")
    return found[0]
