"""Read commands out of README.md, so that the tests run what users are told to run."""

import re
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


def blocks(language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```$", (ROOT / "README.md").read_text(encoding="utf-8"))


def command(*phrases):
    """Return the one shell command that holds all these phrases."""
    lines = re.sub(r" *\\\n *", " ", "".join(blocks("sh"))).splitlines()
    return _only(lines, phrases)


def connection_schema():
    return _only(blocks("json"), ["MASTRA_API_URL"])


def _only(texts, phrases):
    found = [text for text in texts if all(phrase in text for phrase in phrases)]
    if len(found) != 1:
        raise LookupError(f"README.md should have one example with {phrases}, but has {len(found)}")
    return found[0]
