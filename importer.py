# /// script
# requires-python = ">=3.11"
# dependencies = []
# ///
# SPDX-License-Identifier: Apache-2.0
"""Import Mastra agent traces as Kitaru sessions.

`parse(payload, params)` turns `getTrace` responses into sessions and failures, and never touches the network.
`fetch(query)` pulls such responses from a Mastra server, and `importer` holds both. `evaluate(view)` reports a
session's Mastra scores to Kitaru. `main` is the command line, whose `sync` writes to Kitaru without a worker. Kitaru
never updates an imported session, so a trace is checked in full before any part of it is yielded, and a bad trace
costs that trace alone.

Kitaru loads this file by itself, under a module name of its own: it needs no sibling file and only the standard
library. Each section calls only those above it, returns its result, and edits no earlier result. `_convert_trace`
shows the whole path of one trace.

     1. Limits and params   params -> checked params; the error types
     2. Load                bytes -> raw traces, in order, each once
     3. Credentials         a raw trace -> one without secrets
     4. Clean               raw copies of a trace -> one that is safe to store
     5. Spans and rows      a clean trace -> checked spans, metrics, scores and feedback
     6. Tree                spans -> one tree for each invocation
     7. Status              a tree -> each span's status and error
     8. Usage               a tree and metrics -> each span's own tokens and cost, and which inferences are calls
     9. Loss markers        a value -> whether it was cut or redacted
    10. Nodes               a tree with its statuses and usage -> nodes
    11. Replay              a tree -> the reasons against a replay, and the envelope
    12. Sessions            all the above -> sessions and failures
    13. Kitaru              `parse` and `evaluate`, in Kitaru's classes or ours
    14. HTTP                a path -> JSON, through outages
    15. Mastra's routes     a window -> trace ids; a trace id -> its spans and rows
    16. Selection           a query -> the roots in its window
    17. Shared rows         trace ids -> their metrics, scores and feedback, in few requests
    18. Fetch               a query -> each trace, or why it is not delivered
    19. Folders of parts    traces -> files that Kitaru can take
    20. Kitaru's routes     sessions, nodes and evaluations <-> a Kitaru server
    21. Comparison          roots and rows -> how Kitaru stands with each trace
    22. Sync                a selection or files -> what Kitaru lacks of them, written
    23. The table           sessions -> the lines that `show` prints
    24. Command line        arguments -> output and an exit status

Glossary:

    trace        All spans under one trace id. Normally one invocation, and so one session.
    run          One call of an agent or a workflow.
    segment      One `agent_run` or `workflow_run` span. A run gains one each time it is resumed or recovered.
    generation   A segment's whole loop of model calls and tools. Its usage is the total of its steps.
    step         One turn of that loop: an inference, and the tools that it asked for.
    call         An inference that was a request to a provider, unlike a cache hit or the second record of a request.
    top          A span whose parent is not in the trace. It is a root, or else a stray, which is adopted by a host.
    orphan       A stray that names a parent, and so shows that a span was lost.
    row          A metric, score or piece of feedback, which Mastra keeps beside the spans.
    wanted       A trace to ask for, with what a listing showed of its root.
    standing     Which of a trace's roots have a session in Kitaru, and which have none.
    held         In Kitaru or in a folder already.
    verdict      A score, a piece of feedback or a column, which becomes one Kitaru evaluation.
    part         A file of traces that is small enough for one Kitaru task.
"""

from __future__ import annotations

import sys

# An older Python must get this far, so the file keeps to the syntax of 3.9: it has no `match` statement.
if sys.version_info < (3, 11):  # noqa: UP036
    print("The Mastra importer needs Python 3.11 or later; run it with a newer interpreter.", file=sys.stderr)
    sys.exit(2)

import codecs
import gc
import heapq
import io
import json
import math
import os
import re
import reprlib
import shutil
import signal
import textwrap
import threading
import time
import unicodedata
from argparse import ArgumentParser, Namespace
from bisect import bisect_left
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Container, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from datetime import UTC, datetime, timedelta
from decimal import MAX_PREC, Context, Decimal, InvalidOperation
from functools import cache, cached_property, lru_cache, reduce
from itertools import accumulate, chain, cycle, groupby, islice, pairwise, repeat
from operator import attrgetter
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, Final, NamedTuple, TextIO, TypeVar
from urllib.parse import quote, unquote, urlencode, urlsplit

if TYPE_CHECKING:
    from concurrent.futures import Future, ThreadPoolExecutor
    from urllib.request import OpenerDirector

__all__ = ["InvalidImport", "evaluate", "fetch", "importer", "main", "parse"]
__version__ = "0.3.0"

_Json = dict[str, Any]
_T = TypeVar("_T")
_R = TypeVar("_R")

# ---- 1. Limits and params --------------------------------------------------------------------------------------------

_MIB = 2**20
_MAX_PAYLOAD_BYTES = 512 * _MIB
_MAX_UNREADABLE_ITEMS = 10_000
_MAX_NESTING = 200  # Kitaru stops at 254 levels, and our envelopes add a few.

# What Kitaru's columns and indexes can hold.
_MAX_ID_BYTES = 2600
_SURELY_SHORT_ID = _MAX_ID_BYTES // 4  # In characters, of up to four bytes each.
_MAX_SUBAGENT_ID_CHARS = 255
_MAX_TOKENS = 2**63 - 1
_MAX_COST_DIGITS = 16_383  # On each side of the decimal point.
_FIRST_INSTANT = datetime.min.replace(tzinfo=UTC)
_LAST_INSTANT = datetime.max.replace(tzinfo=UTC)

_LOADED_AT = time.monotonic()
_TIME_LIMIT_VARIABLE = "MASTRA_IMPORT_SECONDS"
_DEFAULT_TIME_LIMIT = "540"  # Kitaru kills a task at 600 s, which can leave a session without its nodes for good.
_OUT_OF_TIME = f"the import stopped at its time limit ({_TIME_LIMIT_VARIABLE}), before Kitaru could kill it"

_PARAM_CHOICES = {"replay_context": "history-only", "missing_parents": "reattach"}
_UNSTORABLE = re.compile("[\0\ud800-\udfff]")
_EXPORT_AGAIN = "export the trace again, without editing it"
_GET_FULL_TRACE = (
    "save full traces with `importer.py fetch`, `mastra api trace get ID --verbose` or GET /api/observability/traces/ID"
)


class InvalidImport(ValueError):
    """The parameters, the query, the connection or the payload as a whole cannot be used."""


class _Fault(Exception):
    """One trace cannot be imported. The text gives the cause, then the remedy."""

    def about(self, trace_id: str) -> str:
        return f"trace {_quote(trace_id)}: {self}"


class _SpanFault(_Fault):
    """The cause lies in one field of one span."""

    def __init__(self, span_id: object, field: str, problem: str, remedy: str = _EXPORT_AGAIN) -> None:
        super().__init__(f"span {_quote(span_id)}, {field}: {problem}; {remedy}")

    def about(self, trace_id: str) -> str:
        return f"trace {_quote(trace_id)}, {self}"


class _Failure(NamedTuple):
    """What is left of a fault, under the names of Kitaru's `ImportFailure`."""

    line: int  # The item's position in its payload, from 1.
    external_id: str | None
    error: str


class _Params(NamedTuple):
    namespace: str | None
    history_only: bool
    reattach: bool


def _quote(value: object) -> str:
    """Show a user's value in a message: short, and with anything unprintable escaped."""
    shortener = reprlib.Repr()
    shortener.maxlevel, shortener.maxstring = 1, 120
    return shortener.repr(value)


def _counted(number: int, noun: str) -> str:
    return f"{number} {noun}" if number == 1 else f"{number} {noun}s"


def _at(value: Any, *path: str) -> Any:
    """Follow keys into data that may have any shape."""
    for key in path:
        value = value.get(key) if type(value) is dict else None
    return value


def _list_at(value: Any, *path: str) -> list[Any]:
    found = _at(value, *path)
    return found if type(found) is list else []


def _text_or_none(value: object) -> str | None:
    return value if type(value) is str and value else None


def _json_or_none(text: str | bytes) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None


def _own_time() -> datetime:
    """Return the time by this machine's clock."""
    return datetime.fromtimestamp(time.time(), UTC)


def _zoned_time(text: Any) -> datetime | None:
    try:
        instant = datetime.fromisoformat(text)
        return instant.astimezone(UTC) if instant.tzinfo else None
    except (TypeError, ValueError, OverflowError):
        return None


def _error_message(error: Any) -> str:
    if type(error) is dict:
        error = error.get("message") or error.get("name")
    if type(error) is str and error.strip():
        return error.strip()
    return "Mastra recorded an error without a message"


def _storable_text(text: str) -> str:
    return _UNSTORABLE.sub("\ufffd", text)


def _is_name(value: Any) -> bool:
    return type(value) is str and bool(value.strip()) and not _UNSTORABLE.search(value)


def _id_problem(value: Any) -> str | None:
    if type(value) is not str or not value:
        return f"{_quote(value)} is not an id"
    if len(value.encode(errors="surrogatepass")) > _MAX_ID_BYTES:
        return f"Kitaru cannot store an id of more than {_MAX_ID_BYTES} bytes"
    return None


def _refuse_unknown(given: Iterable[str], known: list[str], what: str) -> None:
    for name in given:
        if name not in known:
            raise InvalidImport(f"unknown {what} {_quote(name)}; use only {', '.join(known)}")


def _check_params(params: Mapping[str, Any]) -> _Params:
    if "join_on" in params:
        raise InvalidImport(
            "join_on cannot be used: turns are never joined, as each is costed and replayed on its own; "
            "leave out --join-on, and group sessions by metadata.mastra.conversation_id"
        )
    _refuse_unknown(params, ["source_namespace", *_PARAM_CHOICES], "parameter")
    for name, choice in _PARAM_CHOICES.items():
        if params.get(name) not in (None, choice):
            raise InvalidImport(f"{name} cannot be {_quote(params[name])}; set it to {choice!r} or leave it out")
    namespace = params.get("source_namespace")
    if namespace is not None and not _is_name(namespace):
        raise InvalidImport(f"source_namespace cannot be {_quote(namespace)}; use a name such as 'production'")
    return _Params(namespace, bool(params.get("replay_context")), bool(params.get("missing_parents")))


def _in_worker() -> bool:
    return bool(os.environ.get("KITARU_TASK_ID"))


def _task_deadline() -> float:
    """Return the `time.monotonic()` at which an import must stop. Outside a Kitaru worker there is none."""
    if not _in_worker():
        return math.inf
    seconds = os.environ.get(_TIME_LIMIT_VARIABLE, "").strip() or _DEFAULT_TIME_LIMIT
    if not re.fullmatch(r"\d+(\.\d+)?", seconds):
        raise InvalidImport(f"{_TIME_LIMIT_VARIABLE} cannot be {_quote(seconds)}; give a number of seconds")
    return _LOADED_AT + float(seconds)


# ---- 2. Load ---------------------------------------------------------------------------------------------------------
# Sessions come out in order of time, yet only one trace is held decoded at once. So a first pass decodes each item
# just to learn its end, its id and its start time, and `_Payload.decode` reads it again when its turn comes.
# No pattern in this file repeats a group possessively, as Python 3.11.0 to 3.11.4 mis-match `(?:...)*+`.

_NEXT_IN_ARRAY = re.compile(rb"[^ \t\r\n,]")
# Between top-level items, pass over the BOMs of joined files, empty arrays, and what is left of a broken array.
_NEXT_AT_TOP = re.compile(rb"[^ \t\r\n,\[\]\xef\xbb\xbf]|\[(?!\s*\])")
# A line that is not indented, or that begins a trace near the margin: where reading goes on after broken JSON.
_LINE_OF_NEW_ITEM = re.compile(
    rb'\n(?=[^\s,\]}]|[ \t]+\{"(?:traceId|data|trace)"|[ \t]{1,4}\{\s+"traceId": "[^"]*",\s+"spans"|\Z)'
)
_BRACKET_QUOTE_OR_ESCAPE = re.compile(rb'[][{}"]|\\.')
_NAMED_TRACE = re.compile(rb'"traceId"\s*:\s*"([\w.:/-]{1,200})"(\s*,\s*"spans")?')  # Only for what fails.
_UNSTORABLE_ESCAPE = re.compile(  # NUL, or half of a surrogate pair. A false alarm only costs time.
    r"\\u(?:0000|[dD][89abAB]..(?!\\u[dD][c-fC-F])|(?<![^\\]\\u[dD][89abAB]..\\u)[dD][c-fC-F])"
)
_FIRST_WINDOW, _SMALLEST_WINDOW, _WINDOW_GROWTH = _MIB, _MIB // 16, 32
_MOST_LONG_SEARCHES = 5  # After so many broken items, none is sought past its own lines: the time stays linear.
_BRACKET_FLOOD = 10**6  # The depth at which the search for an item's end gives up.
_LINE_COUNT_BLOCK = 2**16
_FETCH_ERROR_KEY = "fetchError"  # A fetcher cannot yield a failure, so it yields an object with this key instead.

_WRONG_FILE_STARTS = {b"<": "an HTML page", b"\x1f\x8b": "a gzip archive", b"PK\x03\x04": "a zip archive"}
_WRONG_FILE_KEYS = {  # A key that gives away an object which is not a trace. The first match wins.
    "resourceSpans": "an OpenTelemetry (OTLP) payload",
    "exportedSpan": "a raw exporter event",
    "events": "a TestExporter file",
    "metrics": "a list of metrics",
    "logs": "a list of logs",
    "scores": "a list of scores",
    "feedback": "a list of feedback",
    "branches": "a list of branches",
    **dict.fromkeys(("pagination", "delta", "page", "traces"), "a trace list, which holds only root spans"),
    **dict.fromkeys(("span", "spanId"), "a single span, not its whole trace"),
}


class _NoTrace(_Fault):
    """An item of the payload is something other than a full trace."""


class _FetchError(_Fault):
    """An item holds what `fetch` had to say, which already names any trace."""


class _Item(NamedTuple):
    """Where one top-level value of a payload lies."""

    position: int  # From 1.
    start: int
    end: int
    whole: bool  # False if its end could not be found, so that it runs up to the next line that starts an item.


class _Decoded(NamedTuple):
    value: Any
    needs_repair: bool  # It may hold something that Kitaru cannot store. Its text shows that faster than a search.


class _Index(NamedTuple):
    """What the first pass learns of a payload."""

    copies: dict[str, list[_Item]]  # By trace id.
    earliest: dict[str, datetime]  # By trace id: no span of that trace starts before this.
    failures: list[_Failure]
    sole_item: _Decoded | None  # The value of a payload of one item, which need not be decoded again.


def _check_size(size: int, limit: float = _MAX_PAYLOAD_BYTES) -> None:
    if size > limit:
        raise InvalidImport(f"the input is over {_MAX_PAYLOAD_BYTES // _MIB} MiB; divide it with `importer.py split`")


def _finite(literal: str) -> float:
    number = float(literal)
    if not math.isfinite(number):
        raise OverflowError(literal)
    return number


_FINITE_DECODER = json.JSONDecoder(parse_float=_finite, parse_constant=_finite)


def _decoded(value: Any, text: str) -> _Decoded:
    return _Decoded(value, needs_repair="\\" in text and bool(_UNSTORABLE_ESCAPE.search(text)))


def _breaks_off(error: json.JSONDecodeError) -> bool:
    """Tell whether the text merely ends too soon."""
    longest_cut_token = len(r"\ud83d\ude00")
    has_begun = error.pos > 0 or not error.doc
    is_near_end = error.pos >= len(error.doc) - longest_cut_token
    return (has_begun and is_near_end) or error.msg.startswith("Unterminated string")


class _Scanner:
    """Finds the members of an array, values in a row, or any mix of the two."""

    def __init__(self, data: bytes) -> None:
        self._data = data
        self._window = _FIRST_WINDOW
        self._lines_end = 0
        self._broken_items = 0

    def items(self) -> Iterator[tuple[_Item, str, Any]]:
        """Yield each item with its text and its value, unless it cannot be decoded."""
        offset, position, in_array = 0, 0, False
        while token := (_NEXT_IN_ARRAY if in_array else _NEXT_AT_TOP).search(self._data, offset):
            if token[0] == (b"]" if in_array else b"["):
                offset, in_array = token.end(), not in_array
                continue
            start, position = token.start(), position + 1
            end, text, value = None, "", None
            if in_array or token[0] == b"{":
                end, text, value = self._read(start)
            if end is None:
                self._broken_items, in_array = self._broken_items + 1, False
            offset = end or self._end_of_lines(start)
            yield _Item(position, start, offset, whole=end is not None), text, value
        if in_array:
            yield _Item(position + 1, len(self._data), len(self._data), whole=False), "", None

    def _read(self, start: int) -> tuple[int | None, str, Any]:
        stop = self._end_of_lines(start) if self._broken_items >= _MOST_LONG_SEARCHES else len(self._data)
        try:
            text, value = self._decode_in_window(start, stop)
            return start + (len(text) if text.isascii() else len(text.encode())), text, value
        except json.JSONDecodeError:
            return self._end_of_brackets(start, self._end_of_lines(start)), "", None
        except (ValueError, OverflowError, RecursionError):  # Sound JSON, but for a byte, a number or its depth.
            return self._end_of_brackets(start, stop), "", None

    def _decode_in_window(self, start: int, stop: int) -> tuple[str, Any]:
        """Decode from a window that grows until it holds the value."""
        while True:
            window_end = min(start + self._window, stop)
            window = str(memoryview(self._data)[start:window_end], "utf-8", "surrogateescape")
            try:
                value, length = _FINITE_DECODER.raw_decode(window)
            except json.JSONDecodeError as error:
                if window_end == stop or not _breaks_off(error):
                    self._window = _SMALLEST_WINDOW
                    raise
                self._window *= _WINDOW_GROWTH
            else:
                self._window = max(4 * length, _SMALLEST_WINDOW)
                return window[:length], value

    def _end_of_brackets(self, start: int, stop: int) -> int | None:
        """Find the end of an item that cannot be decoded, so that its neighbours can still be read."""
        if self._data[start] not in b"[{":
            return None
        opened: list[bytes] = []
        in_string = False
        for token in _BRACKET_QUOTE_OR_ESCAPE.finditer(self._data, start, stop):
            mark = token[0]
            if mark == b'"':
                in_string = not in_string
            elif in_string or mark.startswith(b"\\"):
                continue
            elif mark in b"[{":
                opened.append(mark)
            elif opened.pop() + mark not in (b"[]", b"{}"):
                break
            if not opened:
                return token.end()
            if len(opened) > _BRACKET_FLOOD:
                break
        return None

    def _end_of_lines(self, start: int) -> int:
        """Return the end of the line that `start` is on, together with the indented lines that follow it."""
        if start >= self._lines_end:
            line_break = _LINE_OF_NEW_ITEM.search(self._data, start)
            self._lines_end = line_break.start() if line_break else len(self._data)
            if self._data.endswith(b"\r", start, self._lines_end):
                self._lines_end -= 1
        return self._lines_end


class _Payload:
    """A payload as UTF-8 bytes."""

    def __init__(self, payload: bytes) -> None:
        self.data = payload
        encoding = json.detect_encoding(payload)
        if not encoding.startswith("utf-8"):
            try:  # The incremental decoder lets a file end in the middle of a character.
                text = codecs.getincrementaldecoder(encoding)("surrogatepass").decode(payload)
            except UnicodeError:
                raise InvalidImport(f"the file is not valid {encoding} text; save it as UTF-8") from None
            self.data = text.encode(errors="backslashreplace")

    def decode(self, item: _Item) -> _Decoded:
        try:
            text = self.data[item.start : item.end].decode()
            try:
                return _decoded(_FINITE_DECODER.decode(text), text)
            except OverflowError:
                return _Decoded(json.loads(text), needs_repair=True)
        except (ValueError, RecursionError) as error:
            raise self._explain(item, error) from None

    def named_trace(self, item: _Item, must_open_it: bool) -> str | None:
        """Return the first trace id in the text of an item that could not be read as a trace."""
        named = _NAMED_TRACE.search(self.data, item.start, item.end)
        if not named or (must_open_it and not (named[2] and self._opens(item, named.start()))):
            return None
        return named[1].decode()

    def _explain(self, item: _Item, error: ValueError | RecursionError) -> _Fault:
        for start, kind in _WRONG_FILE_STARTS.items():
            if self.data.startswith(start, item.start):
                return _NoTrace(f"this is {kind}, not a JSON trace{self._lost_traces(item)}; {_GET_FULL_TRACE}")
        offset, remedy = 0, "remove that value from the trace"
        if isinstance(error, RecursionError):
            problem = f"a value is nested more than {_MAX_NESTING} deep in the item"
        elif isinstance(error, UnicodeDecodeError):
            offset, remedy = error.start, "export it again and save it as UTF-8"
            problem = "the text is cut or is not UTF-8"
        elif not isinstance(error, json.JSONDecodeError):
            problem = "a number has more than 4300 digits in the item"
        elif not item.whole and _breaks_off(error):
            offset, remedy = item.end - item.start, "download or export it again"
            problem = "the JSON breaks off"
        else:
            offset, remedy = len(error.doc[: error.pos].encode()), "download or export it again"
            problem = f"the JSON is not valid ({error.msg.removesuffix(' at')})"
        message = f"{problem} at {self._locate(item.start + offset)}{self._lost_traces(item)}; {remedy}"
        was_trace = self.data.find(b'"traceId"', item.start, item.end) >= 0
        return _Fault(message) if was_trace else _NoTrace(message)

    def _lost_traces(self, item: _Item) -> str:
        """Say so if a broken item runs into traces that began after it, and name the first few."""
        if item.whole:
            return ""
        named = _NAMED_TRACE.finditer(self.data, item.start, item.end)
        openings = (each for each in named if each[2])  # The id is followed by "spans".
        later = (each[1].decode() for each in openings if not self._opens(item, each.start()))
        names = ", ".join(map(_quote, islice(later, 3)))
        if not names and self.data.count(b'"spans"', item.start, item.end) < 2:
            return ""
        lost = f", and the traces after it, up to {self._locate(item.end)}, are lost too"
        return f"{lost} (first {names})" if names else lost

    def _opens(self, item: _Item, offset: int) -> bool:
        """Tell whether the key at `offset` is the item's first, inside any wrapper."""
        opening = re.compile(rb'\{\s*(?:"(?:data|trace)"\s*:\s*\{\s*)?')
        return bool(opening.fullmatch(self.data, item.start, offset))

    @cached_property
    def _lines_before_block(self) -> list[int]:
        blocks = range(0, len(self.data), _LINE_COUNT_BLOCK)
        return [0, *accumulate(self.data.count(b"\n", at, at + _LINE_COUNT_BLOCK) for at in blocks)]

    def _locate(self, offset: int) -> str:
        """Name a place by its line and byte column, without counting from the top for every fault."""
        block, within = divmod(offset, _LINE_COUNT_BLOCK)
        breaks_before = self._lines_before_block[block] + self.data.count(b"\n", offset - within, offset)
        block_after_last_break = bisect_left(self._lines_before_block, breaks_before)
        last_break = self.data.rfind(b"\n", 0, min(offset, block_after_last_break * _LINE_COUNT_BLOCK))
        return f"line {breaks_before + 1}, column {offset - last_break}"


def _index(payload: _Payload) -> _Index:
    """Group the copies of each trace, and report the items that cannot be told to be one."""
    copies: dict[str, list[_Item]] = {}
    earliest: dict[str, datetime] = {}
    failures: list[_Failure] = []
    has_bad_trace, sole_item = False, None
    for item, text, value in _Scanner(payload.data).items():
        sole_item = _decoded(value, text) if item.position == 1 and text else None
        try:
            trace = _unwrap(value if text else payload.decode(item).value)  # That mends it, or says what is wrong.
            trace_id = _trace_id(trace)
        except _Fault as fault:
            has_bad_trace = has_bad_trace or not isinstance(fault, _NoTrace)
            failures.append(_item_failure(payload, item, fault))
        else:
            copies.setdefault(trace_id, []).append(item)
            earliest[trace_id] = _earliest_start(trace)
        if len(failures) > _MAX_UNREADABLE_ITEMS:
            raise InvalidImport(f"over {_MAX_UNREADABLE_ITEMS} items are unreadable, starting with {failures[0].error}")
    if not copies and not has_bad_trace:
        raise InvalidImport(failures[0].error if failures else f"the file holds no trace; {_GET_FULL_TRACE}")
    return _Index(copies, earliest, failures, sole_item)


def _item_failure(payload: _Payload, item: _Item, fault: _Fault) -> _Failure:
    trace_id = payload.named_trace(item, must_open_it=isinstance(fault, _NoTrace))
    if isinstance(fault, _FetchError):
        return _Failure(item.position, trace_id, str(fault))
    return _Failure(item.position, trace_id, fault.about(trace_id) if trace_id else f"item {item.position}: {fault}")


def _unwrap(value: Any) -> _Json:
    """Return the trace that an item holds, or say what the item is instead."""
    if type(value) is not dict:
        raise _NoTrace(f"this is {_quote(value)}, not a trace; {_GET_FULL_TRACE}")
    for wrapper in ("data", "trace"):
        if "spans" not in value and type(value.get(wrapper)) is dict:
            value = value[wrapper]
    trace: _Json = value
    if "spans" not in trace and type(trace.get(_FETCH_ERROR_KEY)) is str:
        raise _FetchError(_storable_text(trace[_FETCH_ERROR_KEY][:1500]))
    if _holds_full_traces(trace.get("traces")):
        raise _NoTrace('these are full traces under a key "traces"; save that array alone, as with `jq .traces FILE`')
    if kind := _wrong_file_kind(trace):
        raise _NoTrace(f"this is {kind}; {_GET_FULL_TRACE}")
    return trace


def _holds_full_traces(value: Any) -> bool:
    return type(value) is list and any(_at(member, "spans") and not _wrong_file_kind(member) for member in value)


def _wrong_file_kind(value: _Json) -> str | None:
    spans = value.get("spans")
    if spans is None and "spanId" not in value and (value.get("error") or "message" in value):
        return f"an error from Mastra's API or CLI ({_quote(_error_message(value.get('error') or value))})"
    if spans is None or "traceId" not in value:
        for key, kind in _WRONG_FILE_KEYS.items():
            if key in value:
                return kind
    if spans is None and "traceId" not in value:
        return f"not a trace but an object with the keys {_quote(list(value))}"
    # Hidden inputs leave `attributes` in place, so only that key tells a light trace from a full one.
    if spans and type(spans) is list and all(type(span) is dict and "attributes" not in span for span in spans):
        return "a light trace, which has no inputs, outputs or token counts"
    return None


def _trace_id(trace: _Json) -> str:
    trace_id = trace.get("traceId")
    if type(trace_id) is str:
        trace_id = _storable_text(trace_id)
    if problem := _id_problem(trace_id):
        raise _Fault(f"traceId: {problem}; {_EXPORT_AGAIN}")
    return str(trace_id)


def _earliest_start(trace: _Json) -> datetime:
    try:
        earliest = min([datetime.fromisoformat(span["startedAt"]) for span in trace["spans"]])
        return max(earliest, _FIRST_INSTANT)
    except (KeyError, TypeError, ValueError):  # The trace will fail, and failures come first.
        return _FIRST_INSTANT


# ---- 3. Credentials --------------------------------------------------------------------------------------------------
# Mastra copies a call's context and settings onto its spans, secrets included. A stored secret and destroyed business
# data are both for good, so a value is judged by its name and its form together: the more surely the name means a
# credential, the less the value has to look like one.

_MASK = "[REDACTED]"
_MASKED_FIELDS = "maskedFields"  # A field that we add to a span whose input or output we masked. It survives `fetch`.

# What a name says of its value, and what is then masked.
_HARMLESS = 0  # Only what its form gives away, as under any name.
_POSSIBLE = 1  # Text that looks generated.
_LIKELY = 2  # Any text but a word, a number or prose.
_CERTAIN = 3  # Any text.
_PASSWORD = 4  # Numbers too.

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+")
# These patterns are searched for in a name's lower-case words. English puts the subject last, so that "api key name" is
# a name and "smtp password" a password, once any qualifier is taken off.
_NAME_QUALIFIER = (
    r" (by|for) .*"
    r"|( (\d+|v|prod|production|dev|test|staging|live|old|new|ro|rw|plain|value|string|header|hash|confirm\w*))+$"
)
_ABOUT_A_CREDENTIAL = (
    r"\b(ids?|sub|name|user|username|email|role|scopes?|type|method|provider|status"
    r"|url|address|symbol|host|region|arn|at)$"
)
_OPENS_NOTHING = (
    r"\b(idempotency|dedupe?|cache|public|publishable|foreign|partition|sort|routing|object|s 3|file|row|record|order"
    r"|project|message|page|continuation|cursor|sync|skip|next|delta|stop|design"
    r"|(?<!azure )storage|(?<!cosmos )primary)"
    r" ?(keys?|tokens?|sid)$"
    r"|(thought|thinking|reasoning) signature$"
)
_NAME_PATTERNS = (  # The first match wins.
    (_ABOUT_A_CREDENTIAL, _HARMLESS),
    (_OPENS_NOTHING, _HARMLESS),
    (r"^(is|has|use|requires?|forgot|max|min|total|map) |rate ?limit", _POSSIBLE),  # Mostly a flag or a count.
    (r"(pass ?(word|wd|phrase|code)s?|pwd|\b(pw|pin|pin code|otp))$", _PASSWORD),
    (r"(secrets?|jwt|bearer)$", _CERTAIN),
    (r"(api|access|private|secret|signing|encryption) ?keys?$", _CERTAIN),
    (r"(access|refresh|auth|session|api|bearer|\bid) ?token$", _CERTAIN),
    (r"(^|set |session |auth )cookies?$", _CERTAIN),
    (r"(^|proxy |x |http )authori[sz]ation$", _CERTAIN),
    (r"(^|smtp|imap|mail|db|sql|redis|ftp|admin|user|proxy) ?pass$", _CERTAIN),
    (r"(tokens?|credentials?|creds|auth)$", _LIKELY),
)
_MENTIONS_A_CREDENTIAL = (  # Anywhere in the name.
    r"token|secret|cookie|credential|authori[sz]ation|authentication|sess(ion)?id|^conn"
    r"|(keys?|auth|pass|password)\b|\b(pat|sid|sig|signature|dsn)\b"
)
_VENDOR_PREFIXES = (
    r"sk-|[sr]k_(?:live|test)_|sk_|whsec_|gh[pousr]_|github_pat_|glpat-|xox[a-z]-|xapp-|AIza|ya29\.|GOCSPX-|hf_|gsk_"
    r"|xai-|pplx-|r8_|npm_|SG\.|shp(?:at|ss|ca|pa)_|pcsk_|tvly-|lsv2_|sb_secret_|sbp_|dop_v1_|nvapi-|vck_|lin_api_|ntn_"
    r"|dapi|pat-(?:na|eu)\d-|fc-(?=[\da-f]{32})|glsa_|glc_|xkeysib-|dp\.(?:st|pt|sa)\.(?:\w{1,35}\.)?|sq0(?:atp|csp)-"
    r"|sl\.(?:u\.)?(?=[\w-]{60})|phx_|sntry[su]_|ATATT|figd_|pypi-(?=AgE)|hvs\.|tskey-|PMAK-|NRAK-|dckr_pat_"
)
_VENDOR_KEY = rf"(?:(?<![\w-])|(?<=\\n))((?:{_VENDOR_PREFIXES})[\w-]{{12,}}(?:\.[\w-]{{16,}}){{0,4}})"
_ENTRY_NAME = (
    r"""(?<![\w.-])(?P<name>[\w.-]{1,64})\\{0,7}(?P<quote>["']?) {0,4}(?P<sign>[:=])(?:\s{0,16}(?=")| {0,4})"""
)
# No pattern repeats a group without bound, as each repeat would take memory.
_QUOTED = r"""(?P<quote>\\{0,7}["'])(?P<quoted>(?s:.*?))(?:(?<!\\)(?P=quote)|\Z)"""
_ENTRY_VALUE = rf"""{_QUOTED}|(?P<array>\[[^][]*\])|(?P<bare>[^\s&;"'\\{{\[=][^\s&;"'\\]*)"""
_NO_VALUE = r"(null|undefined|None|true|false)\W*"
_QUERY_ENTRY = r"(?:[?&]|&amp;|\\u0026)([\w.\[\]-]{1,64})=([\w.~%+/=-]*[\w=])"
_ID_IN_QUERY = rf"(?<!app)ids?$|cursor$|{_OPENS_NOTHING}"  # Some APIs call their key `appid`.
_HEADER_NAME = r"(?i)x-[\w-]+|[\w-]*(api|subscription)-key|private-token|(proxy-)?authorization|(set-)?cookie"
_SPELT_LIKE_A_HEADER = r"[A-Z]?[a-z]*(-[A-Z]?[a-z]+){0,8}"
_WORD_OR_NUMBER = r"\W{0,4}([^\W\d_]{0,12}|[\d.]{1,12}|0x[\da-fA-F]{40})\W{0,4}"  # The last is a coin's address.
_UUID = r"[\da-fA-F]{8}(-[\da-fA-F]{4}){3}-[\da-fA-F]{12}"
_PLAIN = re.compile(rf"[\w.-]{{0,14}}|{_UUID}")  # Most texts are too short or too plain for any telling form.

_COPIED_KEYS = frozenset(  # Under these, Mastra passes along what it also puts on spans, and a provider's answer.
    "requestContext requestContextEntries providerOptions modelSettings tracingOptions targetMetadata "
    "error response set-cookie".split()
)
_OWN_FIELDS = ("metadata", "requestContext", "error")
_VALUE_KEYS = ("value", "Value")
_NESTED = (dict, list)
_PREVIEWS = {"input": "inputPreview", "output": "outputPreview", "error": "errorPreview"}  # Core 1.85 on LibSQL.
_SHORTEST_ECHO, _MOST_ECHOES = 8, 100
_ORDINARY_TEXT = rf"{_WORD_OR_NUMBER}|[A-Z]?[a-z_./-]+|{_UUID}|\S+ .*"


class _Secret(NamedTuple):
    """Where a text holds a credential."""

    start: int
    end: int
    is_proven: bool  # Otherwise it only may be one.


class _Place(NamedTuple):
    """Where a value lies, which decides how much of it is masked."""

    in_error: bool = False  # An error is prose, and the URLs that it quotes are those of APIs.
    may_be_data: bool = False  # Here an unproven secret is masked only if the trace holds it in a surer place too.
    from_model: bool = False  # Here it stays, as it is rather the model's signature.


_IN_CONTEXT, _IN_ERROR = _Place(), _Place(in_error=True)
_AMONG_DATA, _FROM_MODEL = _Place(may_be_data=True), _Place(from_model=True)
_HOLDERS_OF_COPIES = {  # By the start of a span's type. The surer place comes first.
    _IN_CONTEXT: ("processor_run", "memory_operation", "scorer_"),
    _AMONG_DATA: ("workflow_", "mcp_server_request"),  # These may hold Mastra's own objects or the user's.
}


# Judging names and texts.


def _words(name: str) -> str:
    return " ".join(_WORD.findall(name[-100:])).lower()


@lru_cache(maxsize=2**12)
def _suspicion(name: str, inherited: int = _HARMLESS) -> int:
    """Say how surely a name means a credential, inside an object that hands down `inherited`."""
    words = _words(name)
    subject = re.sub(_NAME_QUALIFIER, "", words)  # Of secretsByName or OPENAI_KEY_PROD.
    for pattern, level in _NAME_PATTERNS:
        if re.search(pattern, subject):
            if level == _HARMLESS:  # An id in `secrets`, or a session's in `cookies`, may still be one.
                may_be_one = inherited >= _CERTAIN or (inherited and "session" in words)
                return _POSSIBLE if may_be_one else _HARMLESS
            return max(level, inherited)
    if re.search(_MENTIONS_A_CREDENTIAL, words):
        return max(_POSSIBLE, inherited)
    return inherited


@lru_cache(maxsize=2**12)
def _handed_down(name: str, inherited: int) -> int:
    """`secrets` holds nothing else, while `cookies` also holds preferences, and `auth` mostly says who the user is."""
    suspicion = _suspicion(name, inherited)
    if suspicion and re.search(r"(?i)auth(?!or\b)|pin$", name):
        return _POSSIBLE
    if suspicion and "cookie" in name.lower():
        return min(suspicion, _LIKELY)
    return min(suspicion, _CERTAIN)


def _is_secret(text: str, suspicion: int) -> bool:
    if suspicion == _HARMLESS or text in ("", "true", "false", _MASK):
        return False
    if suspicion >= _CERTAIN:
        is_count = len(text) < 4 and text.isdigit()  # As in "pass=41 fail=2".
        return suspicion == _PASSWORD or not is_count
    if " " in text:
        return False
    if suspicion == _LIKELY:
        return not re.fullmatch(_WORD_OR_NUMBER, text)
    return _looks_generated(text)


def _looks_generated(text: str) -> bool:
    """Tell whether a stretch of the text is too long for a word, or changes between cases and digits too often."""
    if re.search(r"\.[a-z]{2,4}$", text):  # A file's name.
        return False
    for stretch in (match[0] for match in re.finditer(r"[A-Za-z\d]{12,200}", text)):
        words = _WORD.findall(stretch)
        is_jumbled = len(words) >= 5 and len(stretch) / len(words) < 3.5
        is_long = len(stretch) >= 18 and len(stretch) / len(words) >= 9 and not stretch.isdigit()
        if is_jumbled or is_long or re.fullmatch(r"[\da-f]{24,}", stretch):
            return True
    return bool(re.fullmatch(_UUID, text))


def _is_vendors_key(token: str) -> bool:
    """Neither sk-learn-for-beginners nor the article sk-2210-RED-M-2027 is one."""
    in_words = sum(len(piece) for piece in token[:200].split("-") if re.fullmatch("[a-z]{3,12}", piece))
    return (len(token) >= 20 and in_words <= len(token) / 2) or _looks_generated(token)


def _is_password(text: str) -> bool:
    return _is_secret(text, _CERTAIN)


def _is_token(text: str) -> bool:
    return _is_secret(text, _LIKELY)


class _Form(NamedTuple):
    """A form that gives a secret away, under any name."""

    clue: str  # Only a text that holds this, in any case, is worth the search.
    pattern: str
    is_secret: Callable[[str], bool] = bool  # Of the pattern's group.
    is_proof: bool = True


_TELLING_FORMS = (
    _Form("", _VENDOR_KEY, _is_vendors_key),
    _Form("ia", r"\b(A[KS]IA[A-Z\d]{16})\b"),
    _Form("eyj", r"(?<![\w-])(eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]*)"),
    _Form("private key", r"(?s)(-----BEGIN [A-Z ]{0,20}PRIVATE KEY.*?(?:-----END [A-Z ]{0,40}-----|\Z))"),
    _Form("hooks", r"(?:hooks\.slack\.com/services|discord\.com/api/webhooks)/([\w/-]+)"),
    _Form("@", r"(?<!http)(?<!https)://[^/:\s\"]*:([^/\s\"]+)@", _is_password),
    _Form("@", r"https?://[^/:\s\"]*:(?!\d*[?#,])([^/\s\"]+)@", _is_password),  # Unless that is a port before a query.
    _Form("@", r"://([^/:@\s]+)@", _looks_generated),
    _Form("bearer", r"(?:Bearer|BEARER) +(?!auth[eo]|tokens?\b)([\w.~+/-]*\w={0,2})(?![\w=])", _is_token),
    _Form("bearer", r"bearer +([\w.~+/=-]*[\w=])", _looks_generated),
    _Form("api", r"(?i:api[ _-]?key)(?: [a-z]+){0,4}:? +[^\w\s]{0,2}([\w+/=-]+)", _looks_generated),
    _Form("authorization", r"(?i:authorization)\W{1,4}[A-Za-z-]{1,20} +([\w.~+/=-]*[\w=])", _looks_generated),
    _Form("cookie:", r"(?i:cookie): +([\w.-]{1,64}=[^\s;\"'\\]*(?:; ?[\w.-]{1,64}=[^\s;\"'\\]*){0,30})"),
    _Form(":aa", r"\d{8}:(AA[\w-]{30,})"),  # A Telegram bot's.
    _Form("basic", r"Basic +([\w+/=-]+)", _looks_generated, is_proof=False),
    _Form("token", r"Token +([\w+/=-]+)", _looks_generated, is_proof=False),
)


def _find_secrets(text: str, suspicion: int, in_error: bool) -> Iterator[_Secret]:
    """Find the credentials in a text, whose own name says `suspicion` of it. They may overlap."""
    if _is_secret(text, suspicion):
        yield _Secret(0, len(text), is_proven=suspicion >= _CERTAIN)
    lower_case = text.lower()
    for clue, pattern, is_secret, is_proof in _TELLING_FORMS:
        if clue in lower_case:
            yield from (_Secret(*each.span(1), is_proof) for each in re.finditer(pattern, text) if is_secret(each[1]))
    if "=" in text or ":" in text:
        yield from _find_secret_entries(text, _POSSIBLE, in_error)
        yield from _find_secret_entries(text, _CERTAIN, in_error)  # Also in a value that the first search passed over.
    if in_error:
        yield from _find_keys_in_queries(text)


def _find_secret_entries(text: str, least_suspicion: int, in_error: bool) -> Iterator[_Secret]:
    """Find credentials by their names in a query, a connection string, a header or JSON text."""
    names, values, strings = map(re.compile, (_ENTRY_NAME, _ENTRY_VALUE, _QUOTED))
    offset = 0
    while name := names.search(text, offset):
        offset = name.end()
        value = values.match(text, offset) if _suspicion(name["name"]) >= least_suspicion else None
        if not value:
            continue
        offset = value.end()
        suspicion, is_proof = _judge_entry(name, value, in_error)
        for candidate in strings.finditer(text, *value.span()) if value["array"] else [value]:
            group = "bare" if value["bare"] else "quoted"
            if _is_secret(candidate[group], suspicion):
                yield _Secret(*candidate.span(group), is_proof)


def _judge_entry(name: re.Match[str], value: re.Match[str], in_error: bool) -> tuple[int, bool]:
    """Return what an entry's name says of its value, and whether that proves a secret."""
    suspicion, bare = _suspicion(name["name"]), value["bare"] or ""
    is_sure = suspicion >= _CERTAIN
    if re.fullmatch(_NO_VALUE, bare):
        return _HARMLESS, False
    if in_error and value["array"]:  # As in {"password": ["is too short"]}.
        return min(suspicion, _LIKELY), is_sure
    if name["sign"] == "=" or name["quote"] or not (bare or (in_error and not _is_objects_member(name))):
        return suspicion, is_sure
    # What is left may be prose.
    if _is_header_in_text(name):
        return min(suspicion, _LIKELY), is_sure
    if in_error or not is_sure:  # As in "Could not reset password: kim@shop.test is unknown".
        return _POSSIBLE, False
    is_pin = suspicion == _PASSWORD and bare[:4].isdigit()
    return _PASSWORD if is_pin else _LIKELY, False  # Not "password: required".


def _text_before(name: re.Match[str]) -> str:
    return name.string[max(name.start() - 20, 0) : name.start()].rstrip()


def _is_objects_member(name: re.Match[str]) -> bool:
    """Node prints an object as { user: 'kim', password: 'two words' }."""
    return _text_before(name).endswith(("{", ","))


def _is_header_in_text(name: re.Match[str]) -> bool:
    is_in_sentence = name["name"] in ("authorization", "cookie") and _text_before(name)[-1:].isalpha()
    return bool(re.fullmatch(_HEADER_NAME, name["name"])) and not is_in_sentence


def _find_keys_in_queries(text: str) -> Iterator[_Secret]:
    """Every API has its own name for its key."""
    for entry in re.finditer(_QUERY_ENTRY, text):
        if _looks_generated(entry[2]) and not re.search(_ID_IN_QUERY, _words(entry[1])):
            yield _Secret(*entry.span(2), is_proven=False)


def _without(text: str, secrets: Iterable[_Secret]) -> str:
    pieces, offset = [], 0
    for start, end, _ in sorted(secrets):
        if start >= offset:
            pieces += [text[offset:start], _MASK]
        offset = max(offset, end)
    return "".join(pieces) + text[offset:]


def _mask_text(text: str, in_error: bool = False) -> str:
    return _without(text, _find_secrets(text, _HARMLESS, in_error))


# Masking a trace.


class _Masker:
    """Copies the values of one trace without their credentials, and keeps account of those."""

    def __init__(self) -> None:
        self.secrets: Final[set[str]] = set()
        self.echoes: Final[dict[str, str]] = {}  # What errors held that must go wherever it is repeated, and its mask.
        self._masked: dict[tuple[str, str, _Place], Any] = {}

    def mask_whole(self, value: Any, place: _Place, name: str = "") -> Any:
        """Mask a context, a setting or an error. Mastra repeats the same few on every span, so each is read once."""
        key = repr(value), name, place
        if key not in self._masked:
            self._masked[key] = self.mask(value, place, name)
        return self._masked[key]

    def mask(self, value: Any, place: _Place, name: str = "", inherited: int = _HARMLESS) -> Any:
        """Mask the value that goes by `name`."""
        if type(value) is str:
            suspicion = _suspicion(name, inherited)
            return self._mask_and_note(value, suspicion, place) if suspicion or not _PLAIN.fullmatch(value) else value
        if type(value) is dict:
            handed_down = _handed_down(name, inherited)
            if name == "providerMetadata":
                place = _FROM_MODEL
            return {
                key: self.mask(member, place, _entry_name(value, name) if key in _VALUE_KEYS else key, handed_down)
                for key, member in value.items()
            }
        if type(value) is list:
            return [self._mask_member(value, index, place, name, inherited) for index in range(len(value))]
        if type(value) in (int, float) and _suspicion(name, inherited) == _PASSWORD:
            return _MASK
        return value

    def mask_copies(self, value: Any, place: _Place) -> Any:
        """Mask the copies of a call's options, of errors and of whole spans in an input or output, and nothing else."""
        if type(value) is list:
            return [self.mask_copies(member, place) if type(member) in _NESTED else member for member in value]
        masked = value.copy()
        is_span = "traceId" in value or "isEvent" in value  # A whole span, or the context of its logs and metrics.
        for key, member in value.items():
            if is_span and key in _OWN_FIELDS:
                continue
            if key in _COPIED_KEYS:
                masked[key] = self._mask_copy(value, key, place)
            elif type(member) in _NESTED:
                masked[key] = self.mask_copies(member, place)
        if is_span:
            masked |= self.masked_own_fields(masked, place)
        return masked

    def masked_own_fields(self, span: _Json, place: _Place) -> _Json:
        """Return the masked form of each field, other than input and output, that holds a credential."""
        changes = {}
        for field in _OWN_FIELDS:
            if value := span.get(field):
                masked = self.mask_whole(value, place._replace(in_error=True) if field == "error" else place)
                if masked != value:
                    changes[field] = masked
        attributes = span.get("attributes")
        if type(attributes) is dict:
            for key in ("parameters", "providerOptions"):
                if key in attributes and (masked := self._mask_settings(attributes[key], place)) != attributes[key]:
                    attributes = changes["attributes"] = attributes | {key: masked}
        return changes

    def _mask_and_note(self, text: str, suspicion: int, place: _Place) -> str:
        found = {secret: text[secret.start : secret.end] for secret in _find_secrets(text, suspicion, place.in_error)}
        if place.may_be_data or place.from_model:
            known = self.secrets if place.may_be_data else ()
            found = {secret: piece for secret, piece in found.items() if secret.is_proven or piece in known}
        if not found:
            return text
        masked = _without(text, found)
        if place == _IN_CONTEXT:
            self.secrets.update(found.values())
        elif place.in_error:
            self._note_echoes(text, masked, found)
        return masked

    def _note_echoes(self, error: str, masked: str, found: dict[_Secret, str]) -> None:
        if masked != _MASK:
            self.echoes[error] = masked
        for secret, piece in found.items():
            # One that is also a word, a path or an id would take every other use of it along.
            if secret.is_proven and len(piece) >= _SHORTEST_ECHO and not re.fullmatch(_ORDINARY_TEXT, piece):
                self.echoes[piece] = _MASK

    def _mask_member(self, members: list[Any], index: int, place: _Place, name: str, inherited: int) -> Any:
        member = members[index]
        # Headers come as [name, value], and Mastra writes a Map's entries as [type, name, value].
        if type(member) is list and len(member) in (2, 3) and _is_label(member[-2]):
            *label, value = member
            return [*self.mask(label, place), self.mask(value, place, label[-1], _suspicion(name, inherited))]
        if index and _is_name_and_secret(members[index - 1], member):
            return self.mask(member, place, members[index - 1], _suspicion(name, inherited))
        return self.mask(member, place, name, inherited)

    def _mask_settings(self, settings: Any, place: _Place) -> Any:
        """Mask a model's settings, in which every header counts as a secret."""
        masked = self.mask_whole(settings, place)
        if type(masked) is not dict or not masked.get("headers"):
            return masked
        headers = settings["headers"]
        if type(headers) is not dict:
            return masked if place.may_be_data else masked | {"headers": _MASK}
        if place == _IN_CONTEXT:
            self.secrets.update(map(str, headers.values()))
        return masked | {"headers": dict.fromkeys(headers, _MASK)}

    def _mask_copy(self, holder: _Json, key: str, place: _Place) -> Any:
        member = holder[key]
        if key == "modelSettings":
            return self._mask_settings(member, place)
        if key == "error" and (type(member) is str or _at(member, "message")):
            return self.mask_whole(member, place._replace(in_error=True))
        if key == "response" and _at(member, "headers"):  # A provider's, which may set a cookie.
            return self.mask_copies(member, place) | {"headers": self.mask(member["headers"], place)}
        if key in ("error", "response"):
            return self.mask_copies(member, place) if type(member) in _NESTED else member
        if key == "providerOptions" and "type" in holder:  # A part of a message.
            return self.mask_whole(member, _FROM_MODEL)
        return self.mask_whole(member, place, key)


def _entry_name(entry: _Json, own_name: str) -> str:
    """An object with a value is one entry of a list of settings, or else it wraps that value."""
    return next(filter(_is_label, map(entry.get, ("name", "key", "Name", "Key"))), None) or own_name


def _is_label(value: Any) -> bool:
    """Tell whether a value could name a setting, as "API Key" could and "Rolling Pin" could not."""
    return type(value) is str and (" " not in value or _suspicion(value) == _CERTAIN)


def _is_name_and_secret(name: Any, value: Any) -> bool:
    """Tell whether two neighbours in a flat list are a credential's header and its value, rather than two names."""
    if type(value) is not str or not (_is_label(name) and _suspicion(name)):
        return False
    if re.fullmatch(_HEADER_NAME, name):
        return not re.fullmatch(_SPELT_LIKE_A_HEADER, value)
    return _looks_generated(value)


def _mask_spans(spans: list[_Json]) -> list[_Json]:
    """What is found in the surer places decides what is masked in the others, so each place has a pass of its own."""
    masker = _Masker()
    changes = [masker.masked_own_fields(span, _IN_CONTEXT) for span in spans]
    kinds = [str(span.get("spanType")) for span in spans]
    for place, holders in _HOLDERS_OF_COPIES.items():
        for span, kind, changed in zip(spans, kinds, changes, strict=True):
            if kind.startswith(holders):
                changed |= _masked_copies(span, masker, place)
    for error in _other_errors(spans):
        masker.mask_whole(error, _IN_ERROR)  # Its echoes cover the error itself.
    masked = [_with_masked(span, changed) if changed else span for span, changed in zip(spans, changes, strict=True)]
    if not masker.echoes:
        return masked
    mask_echoes = _echo_masker(masker.echoes)
    return [_mask_all_text(span, mask_echoes) for span in masked]


def _masked_copies(span: _Json, masker: _Masker, place: _Place) -> _Json:
    changes = {}
    for field in ("input", "output"):
        value = span.get(field)
        if value and type(value) in _NESTED and (masked := masker.mask_copies(value, place)) != value:
            changes[field] = masked
    return changes


def _other_errors(spans: list[_Json]) -> Iterator[Any]:
    """Yield tripwires, the messages of tool calls that Mastra rejected, and the errors that a history recalls."""
    for span in spans:
        attributes, output = span.get("attributes"), span.get("output")
        if type(attributes) is not dict:
            continue
        if "tripwireAbort" in attributes:
            yield attributes["tripwireAbort"]
        if type(output) is dict and "tripwire" in output:
            yield output["tripwire"]
        if type(output) is dict and "message" in output and _is_rejection(attributes, output):
            yield output["message"]
        if span.get("spanType") == "model_generation":
            yield from _recalled_errors(_list_at(span, "input", "messages"))


def _recalled_errors(messages: list[Any]) -> Iterator[Any]:
    """Core 1.68 and later mark the result of a tool that threw."""
    for message in messages:
        if type(message) is dict and message.get("role") == "tool":
            outputs = [_at(part, "output") for part in _list_at(message, "content")]
            yield from (each.get("value") for each in outputs if _at(each, "type") in ("error-text", "error-json"))


def _is_rejection(attributes: _Json, output: Any) -> bool:
    """Tell whether Mastra rejected a tool's arguments or result. DuckDB loses `success` if that took no time.

    The message is then an error, both to the masks and as the call's status.
    """
    if "success" in attributes:
        return attributes["success"] is False
    return _at(output, "error") is True and "validationErrors" in output


def _echo_masker(echoes: dict[str, str]) -> Callable[[str], str]:
    """Seek each echo, also inside JSON text. To seek more than a few takes quadratic time, so the rest go by form."""
    sought = sorted(sorted(echoes), key=len)[:_MOST_ECHOES]
    forms = {}
    for echo in reversed(sought):  # An error's text before any secret in it.
        forms[echo] = echoes[echo]
        forms[json.dumps(echo, ensure_ascii=False)[1:-1]] = json.dumps(echoes[echo], ensure_ascii=False)[1:-1]

    def mask(text: str) -> str:
        text = echoes.get(text, text)
        for echo, masked in forms.items():
            text = text.replace(echo, masked)
        if len(sought) == len(echoes):
            return text
        found = _find_secrets(text, _HARMLESS, in_error=False)
        return _without(text, (secret for secret in found if text[secret.start : secret.end] in echoes))

    return mask


def _mask_all_text(span: _Json, mask: Callable[[str], str]) -> _Json:
    changes = {}
    for field, value in span.items():
        if not field.endswith("Id") and (masked := _map_texts(value, mask)) != value:
            changes[field] = masked
    return _with_masked(span | changes, changes)


def _map_texts(value: Any, change: Callable[[str], str]) -> Any:
    if type(value) is str:
        return change(value)
    if type(value) is list:
        return [_map_texts(member, change) for member in value]
    if type(value) is dict:
        return {key: _map_texts(member, change) for key, member in value.items()}
    return value


def _with_masked(span: _Json, changes: _Json) -> _Json:
    """Copy a span with some fields in their masked form, and note that on it."""
    masked = span | changes
    for field, preview in _PREVIEWS.items():
        if field in changes and type(span.get(preview)) is str:  # It may end inside an error, so no echo finds it.
            masked[preview] = _mask_text(span[preview], in_error=True)
    noted = span[_MASKED_FIELDS] if type(span.get(_MASKED_FIELDS)) is list else []
    if fields := [field for field in ("input", "output") if field in changes or field in noted]:
        masked[_MASKED_FIELDS] = fields
    return masked


# ---- 4. Clean --------------------------------------------------------------------------------------------------------

_REPAIRED = "NUL or a lone surrogate became U+FFFD, or a non-finite number became null"
_ROW_KINDS = ("metrics", "scores", "feedback")


class _CleanTrace(NamedTuple):
    """A trace that is safe to recurse into and to store. Its spans and rows are still unchecked."""

    id: str
    spans: list[_Json]
    repaired: list[tuple[str, ...]]  # For each span, the fields that needed repair.
    rows: dict[str, list[Any]]  # By kind, from all copies.
    warnings: list[str]


def _clean(trace_id: str, copies: Iterable[tuple[_Item, _Decoded]]) -> _CleanTrace:
    """Make one trace of all its copies, whose spans must agree."""
    spans: list[_Json] = []
    rows: dict[str, list[Any]] = {kind: [] for kind in _ROW_KINDS}
    for item, (value, needs_repair) in copies:
        trace = _unwrap(value)
        masked = _mask_spans(_raw_spans(trace))
        if not spans:
            first, spans, is_storable = item, masked, not needs_repair
        elif _comparable(masked) != _comparable(spans):
            places = f"items {first.position} and {item.position}"
            raise _Fault(f"{places} are copies of this trace that differ; keep only the newest")
        for kind in _ROW_KINDS:
            if given := trace.get(kind):
                rows[kind] += given if type(given) is list else [None]
    warnings = []
    if trace["traceId"] != trace_id:
        warnings.append("traceId: NUL or a lone surrogate in the trace's id became U+FFFD")
    if is_storable:
        return _CleanTrace(trace_id, spans, [()] * len(spans), rows, warnings)
    storable = _storable(spans)
    return _CleanTrace(trace_id, storable, list(map(_changed_fields, spans, storable)), rows, warnings)


def _raw_spans(trace: _Json) -> list[_Json]:
    """Return a trace's spans once they are known to be objects that are safe to recurse into."""
    spans = trace.get("spans")
    if type(spans) is not list or not spans:
        raise _Fault(f"spans: {_quote(spans)} holds no root span; {_GET_FULL_TRACE}")
    for span in spans:
        if type(span) is not dict:
            raise _Fault(f"spans: {_quote(span)} is not a span; {_EXPORT_AGAIN}")
    if _too_deep(gc.get_referents(*spans)):
        span, field = next((span, field) for span in spans for field in span if _too_deep([span[field]]))
        problem = f"Kitaru cannot store a value nested more than {_MAX_NESTING} deep"
        raise _SpanFault(span.get("spanId"), _quote(field), problem, "remove that value from the trace")
    return spans


def _too_deep(values: list[Any]) -> bool:
    for _ in range(_MAX_NESTING):
        values = gc.get_referents(*values)
        if not values:
            return False
    return any(type(value) in _NESTED for value in values)


def _comparable(spans: list[_Json]) -> list[str]:
    return sorted(json.dumps(span, sort_keys=True) for span in spans)


def _storable(value: Any) -> Any:
    """Copy a value, without what Kitaru would reject."""
    if type(value) is str:
        return _storable_text(value)
    if type(value) is float:
        return value if math.isfinite(value) else None
    if type(value) is list:
        return [_storable(member) for member in value]
    if type(value) is not dict:
        return value
    copy = {key: _storable(member) for key, member in value.items()}
    for number, key in enumerate(sorted(filter(_UNSTORABLE.search, value)), 1):
        new_key = _storable_text(key)
        while new_key in copy:
            new_key += f"#{number}"
        copy[new_key] = copy.pop(key)
    return copy


def _changed_fields(before: _Json, after: _Json) -> tuple[str, ...]:
    return tuple(sorted(field for field in after if field not in before or after[field] != before[field]))


# ---- 5. Spans and rows -----------------------------------------------------------------------------------------------

_AGENT, _WORKFLOW = "agent_run", "workflow_run"
_GENERATION, _STEP, _INFERENCE = "model_generation", "model_step", "model_inference"
_TOOL, _PROCESSOR = "tool_call", "processor_run"
_CHUNK, _CLIENT_TOOL, _SERVED_REQUEST = "model_chunk", "client_tool_call", "mcp_server_request"
_RUNS = (_AGENT, _WORKFLOW)
_MODEL_SPANS = (_GENERATION, _STEP, _INFERENCE)
_OUTSIDE_TOOLS = (_CLIENT_TOOL, "provider_tool_call")  # Mastra does not run these itself.
_ROLES = {  # The span types that rules speak of. Rules look straight through a span of any other type.
    **{kind: kind for kind in (_AGENT, _PROCESSOR, *_MODEL_SPANS)},
    **dict.fromkeys((_TOOL, "mcp_tool_call", *_OUTSIDE_TOOLS), _TOOL),
}
_PROCESSOR_ENTITIES = (
    *("input_processor", "input_step_processor", "output_processor", "output_step_processor"),
    "tool_result_processor",
)

_TOTAL_METRICS = ("mastra_model_total_input_tokens", "mastra_model_total_output_tokens")  # Others repeat their cost.
_SCALAR, _TEXT, _NUMBER = (str, bool, int, float), (str,), (int, float)
_REQUIRED_ROW_FIELDS: dict[str, dict[str, tuple[type, ...]]] = {
    "metrics": {"name": _TEXT, "spanId": _TEXT},
    "scores": {"scorerId": _TEXT, "score": _NUMBER},
    "feedback": {"feedbackType": _TEXT, "value": _SCALAR},
}
_ROW_FIELDS = {  # All that we read of a row. The first two may hold its id.
    "metrics": ("metricId", "id", "spanId", "name", "estimatedCost", "costUnit", "costMetadata"),
    "scores": ("scoreId", "id", "spanId", "scorerId", "score", "reason"),
    "feedback": ("feedbackId", "id", "spanId", "feedbackType", "value", "comment", "feedbackSource", "source"),
}


class _Span:
    """A checked span, which nothing changes later."""

    __slots__ = (
        *("id", "parent_id", "type", "role", "name", "started", "ended", "is_open", "error"),
        *("input", "output", "attributes", "metadata", "fields", "repaired"),
    )

    def __init__(self, raw: _Json, repaired: tuple[str, ...]) -> None:
        fields: Any = {name: value for name, value in raw.items() if value is not None}
        self.id: Final[str] = fields.get("spanId")
        self.parent_id: Final[str] = fields.get("parentSpanId", "")  # As exported. The tree has the real links.
        self.type: Final[str] = fields.get("spanType")
        self.name: Final[str] = fields.get("name", self.type)
        self.input: Final[Any] = fields.pop("input", None)
        self.output: Final[Any] = fields.pop("output", None)
        self.attributes: Final[_Json] = fields.pop("attributes", {})
        self.metadata: Final[_Json] = fields.get("metadata", {})
        self.started: Final = _instant(self.id, "startedAt", fields.pop("startedAt", None))
        self.ended: Final = _instant(self.id, "endedAt", fields.pop("endedAt")) if "endedAt" in fields else None
        self.is_open: Final = not self.ended and not fields.get("isEvent")
        self.error: Final = _error_message(fields["error"]) if "error" in fields else None
        self.fields: Final[_Json] = fields  # All other fields that are not null, `metadata` and `error` among them.
        self.repaired: Final = repaired
        _check_fields(self)
        # From core 1.68 the message history's processor is a `memory_operation`.
        is_memory_processor = self.type == "memory_operation" and fields.get("entityType") in _PROCESSOR_ENTITIES
        self.role: Final = _PROCESSOR if is_memory_processor else _ROLES.get(self.type)

    @property
    def run_id(self) -> str | None:
        run_id = self.fields.get("runId") or self.metadata.get("runId")
        return run_id if type(run_id) is str else None

    @property
    def finish_reason(self) -> str | None:
        return _text_or_none(self.attributes.get("finishReason"))

    @property
    def reports_usage(self) -> bool:
        """Usage that was redacted has still been reported."""
        usage = self.attributes.get("usage")
        if type(usage) is not dict:
            return usage is not None
        return usage.get("inputTokens") is not None or usage.get("outputTokens") is not None


def _kind_fault(span: _Span, field: str, value: object, expected: str) -> _Fault:
    return _SpanFault(span.id, field, f"{_quote(value)} is not {expected}")


def _check_fields(span: _Span) -> None:
    is_plain_id = type(span.id) is str and 0 < len(span.id) <= _SURELY_SHORT_ID  # Saves encoding each id.
    if not is_plain_id and (problem := _id_problem(span.id)):
        raise _SpanFault(span.name, "spanId", problem)
    if type(span.type) is not str:
        raise _kind_fault(span, "spanType", span.type, "text")
    if type(span.name) is not str:
        raise _kind_fault(span, "name", span.name, "text")
    if type(span.parent_id) is not str:
        raise _kind_fault(span, "parentSpanId", span.parent_id, "an id")
    if type(span.attributes) is not dict:
        raise _kind_fault(span, "attributes", span.attributes, "an object")
    if type(span.metadata) is not dict:
        raise _kind_fault(span, "metadata", span.metadata, "an object")
    if span.fields.get("isEvent", False) not in (False, True):  # Core 1.10 writes 0 and 1, which are equal to these.
        raise _kind_fault(span, "isEvent", span.fields["isEvent"], "true or false")
    if span.ended and span.ended < span.started:
        raise _SpanFault(span.id, "endedAt", "the span ends before it starts", "correct its times")


def _instant(span_id: str, field: str, text: Any) -> datetime:
    try:
        instant = datetime.fromisoformat(text)
        if instant.tzinfo is not UTC and instant.tzinfo:
            instant = instant.astimezone(UTC)
        if _FIRST_INSTANT < instant < _LAST_INSTANT:  # A time without a zone cannot be compared.
            return instant
    except (TypeError, ValueError, OverflowError):
        pass
    problem = f"{_quote(text)} is not a time with a zone, within the years 1 to 9999"
    raise _SpanFault(span_id, field, problem, "write it like 2026-01-31T09:30:00.000Z")


def _read_spans(trace: _CleanTrace) -> dict[str, _Span]:
    spans: dict[str, _Span] = {}
    for span in map(_Span, trace.spans, trace.repaired):
        if span.fields.get("traceId", trace.id) != trace.id:
            raise _kind_fault(span, "traceId", span.fields["traceId"], "this trace's id")
        if span.id in spans:
            raise _SpanFault(span.id, "spanId", "two spans have this id", "keep only the later of the two rows")
        spans[span.id] = span
    return spans


def _about_span(span: _Span, text: str) -> str:
    return f"span {_quote(span.id)}, {text}"


class _Rows(NamedTuple):
    """A trace's usable rows, each once."""

    metrics: dict[str, list[_Json]]  # By span id.
    scores: list[_Json]
    feedback: list[_Json]
    warnings: list[str]


def _read_rows(trace: _CleanTrace, spans: Container[str]) -> _Rows:
    usable: dict[str, dict[str, _Json]] = {kind: {} for kind in _ROW_KINDS}
    warnings = []
    for kind, raw_rows in trace.rows.items():
        for raw in raw_rows:
            if problem := _row_problem(kind, raw, trace.id):
                warnings.append(f"{kind}: a row was dropped, as {problem}")
                continue
            row = _cut_row(kind, raw)
            storable = _storable(row)
            if storable != row:
                warnings.append(f"{kind}: {_REPAIRED}")
            usable[kind].setdefault(_row_identity(kind, row), storable)
    metrics = defaultdict(list)
    for row in usable["metrics"].values():
        if row["name"] in _TOTAL_METRICS and row["spanId"] in spans:
            metrics[row["spanId"]].append(row)
        elif row["name"] in _TOTAL_METRICS:
            warnings.append(f"metrics: a row was dropped, as its span {_quote(row['spanId'])} is not in the trace")
    scores, feedback = (sorted(usable[kind].values(), key=_row_order) for kind in ("scores", "feedback"))
    return _Rows(dict(metrics), scores, feedback, list(dict.fromkeys(warnings)))


def _row_problem(kind: str, row: Any, trace_id: str) -> str | None:
    if type(row) is not dict:
        return "it is not an object in a list"
    if row.get("traceId") not in (None, trace_id):
        return "it belongs to another trace"
    for field, types in _REQUIRED_ROW_FIELDS[kind].items():
        value: Any = row.get(field)
        is_unbounded = type(value) in _NUMBER and not abs(value) <= sys.float_info.max
        if type(value) not in types or is_unbounded:
            return f"its {field} is {_quote(value)}"
    return None


def _cut_row(kind: str, row: _Json) -> _Json:
    """Keep only what we read. Mastra's rows also repeat the trace's metadata, and some its request context."""
    cut = {field: row[field] for field in (*_ROW_FIELDS[kind], "timestamp") if type(row.get(field)) in _SCALAR}
    if kind == "metrics" and (error := _at(row, "costMetadata", "error")):
        cut["costMetadata"] = {"error": _mask_text(_error_message(error), in_error=True)}
    return cut | {
        field: _mask_text(cut[field]) for field in ("reason", "comment", "value") if type(cut.get(field)) is str
    }


def _row_order(row: _Json) -> tuple[datetime, str]:
    """Go by time, and give a tie the same order whichever way it was listed. Rows without a time stay as they are."""
    written = _zoned_time(row.get("timestamp"))
    return (written, str(row)) if written else (_FIRST_INSTANT, "")


def _row_identity(kind: str, row: _Json) -> str:
    own_id, other_id, *_ = _ROW_FIELDS[kind]
    return str(row.get(own_id) or row.get(other_id) or row)


# ---- 6. Tree ---------------------------------------------------------------------------------------------------------

_Parents = dict[_Span, _Span]
_Children = dict[_Span, list[_Span]]
_REATTACH = "set missing_parents to 'reattach' (--missing-parents reattach)"


class _NoRoot(_SpanFault):
    """The spans are a fragment of a run whose own span is not in the trace, or not yet."""


class _Tree:
    """One invocation, which becomes one session."""

    def __init__(self, root: _Span, links: _Links, trace_id: str) -> None:
        self.root: Final = root
        self.spans: Final = _depth_first(root, links.children)
        self.parents: Final = links.parents
        self.children: Final = links.children
        self.marked_resumed: Final = links.marked_resumed
        self.trace_roots: Final = links.roots  # Its own among them.
        self.reattached: Final = [span for span in self.spans if span in links.reattached] if links.reattached else []
        # A scorer that judges this very trace is no part of the run's work, so all that follows leaves it out.
        scoring = _scorer_spans(self.spans, links.parents, trace_id)
        self.work: Final = [span for span in self.spans if span not in scoring] if scoring else self.spans
        self.runs: Final = _runs_among(self.work, links.first_segments)  # The segments of each run.
        self.segments: Final = next((segments for segments in self.runs if segments[0] is root), [root])
        self.by_role: Final[dict[str, list[_Span]]] = defaultdict(list)
        self.owners: Final[_Parents] = {}  # A span's nearest ancestor that has a role.
        self._members: Final[dict[tuple[_Span | None, str], list[_Span]]] = defaultdict(list)
        for span in self.work:
            parent = links.parents.get(span)
            owner = parent if not parent or parent.role else self.owners.get(parent)
            if owner:
                self.owners[span] = owner
            if span.role:
                self.by_role[span.role].append(span)
                self._members[owner, span.role].append(span)

    def members(self, owner: _Span, role: str) -> list[_Span]:
        """List the descendants that have this role, with no other role in between."""
        return self._members.get((owner, role), [])

    def owner(self, span: _Span, role: str) -> _Span | None:
        owner = self.owners.get(span)
        return owner if owner and owner.role == role else None

    def turns(self, owner: _Span) -> list[_Span]:
        """List the steps, or the inferences where steps are not exported."""
        return self.members(owner, _STEP) or self.members(owner, _INFERENCE)

    def main_generation(self, run: _Span) -> _Span | None:
        """Return the generation that runs an agent's loop. A later one only writes the thread's title."""
        if run.type == _GENERATION:  # It takes the place of a run whose own span was lost.
            return run
        return min(self.members(run, _GENERATION), key=attrgetter("started"), default=None)

    @cached_property
    def with_chunks(self) -> set[_Span]:
        """The steps and inferences in which the model began to answer. Core 1.85 puts a chunk after its inference."""
        found: set[_Span] = set()
        for parent in {self.parents[span] for span in self.work[1:] if span.type == _CHUNK}:
            latest = parent
            for child in self.children[parent]:
                if child.type == _INFERENCE:
                    latest = child
                elif child.type == _CHUNK:
                    found.update((parent, latest, self.owners.get(latest, parent)))
        return found


class _Links(NamedTuple):
    """How the spans of a whole trace hang together."""

    roots: list[_Span]
    parents: _Parents
    children: _Children
    reattached: set[_Span]  # Orphans, which we gave a parent.
    first_segments: _Parents  # For each segment of each run, the run's first. In order of time.
    marked_resumed: set[_Span]


def _build_trees(spans: dict[str, _Span], trace_id: str, reattach: bool) -> list[_Tree]:
    ordered = sorted(spans.values(), key=_sibling_order)
    links = _link(ordered, spans, trace_id, reattach)
    trees = [_Tree(root, links, trace_id) for root in links.roots]
    if sum(len(tree.spans) for tree in trees) < len(spans):
        reached = {span for tree in trees for span in tree.spans}
        raise _cycle_fault(next(span for span in ordered if span not in reached))
    return trees


def _link(ordered: list[_Span], spans: dict[str, _Span], trace_id: str, reattach: bool) -> _Links:
    """A span's parent is the exported one, else the first segment of the run that it resumes, else a host."""
    exported = {span: spans[span.parent_id] for span in ordered if span.parent_id in spans}
    run_spans = [span for span in ordered if span.type in _RUNS]
    substitutes = _substitutes(ordered, exported, run_spans) if reattach else []
    segments = run_spans + substitutes
    marked = {span for span in segments if _is_marked_resumed(span, exported.get(span))}
    first_segments = _find_first_segments(segments, marked)
    # On core 1.51 a resumed agent names a parent that is not exported.
    resumed = {segment: first for segment, first in first_segments.items() if segment is not first}
    parents = resumed | exported

    roots, strays = _roots_and_strays(ordered, parents, run_spans, trace_id, reattach)
    orphans = _orphans(strays, trace_id, reattach)
    if strays:
        parents = parents | _adopt(roots, strays, _children(ordered, parents))
    reattached = {*orphans, *(resumed.keys() & substitutes)}
    return _Links(roots, parents, _children(ordered, parents), reattached, first_segments, marked)


def _roots_and_strays(
    ordered: list[_Span], parents: _Parents, run_spans: list[_Span], trace_id: str, reattach: bool
) -> tuple[list[_Span], list[_Span]]:
    tops = [span for span in ordered if span not in parents]
    if not tops:
        raise _cycle_fault(ordered[0])
    candidates = [top for top in tops if not _scores_own_trace(top, trace_id)] or tops
    roots = _choose_roots(candidates, run_spans, reattach)
    is_root = set(roots)
    return roots, [top for top in tops if top not in is_root]


def _orphans(strays: list[_Span], trace_id: str, are_allowed: bool) -> list[_Span]:
    orphans = [stray for stray in strays if stray.parent_id and not _scores_own_trace(stray, trace_id)]
    if orphans and not are_allowed:
        problem = f"{_quote(orphans[0].parent_id)} is absent"
        raise _SpanFault(orphans[0].id, "parentSpanId", problem, f"if a span filter dropped it, {_REATTACH}")
    return orphans


def _substitutes(ordered: list[_Span], parents: _Parents, segments: list[_Span]) -> list[_Span]:
    """List the generations that take the place of a segment whose own span was lost."""
    first_children: dict[str, _Span] = {}
    for span in ordered:
        if span.type == _GENERATION and span.parent_id and span not in parents:
            first_children.setdefault(span.parent_id, span)
    begun = {_run_identity(segment) for segment in segments if not _is_marked_resumed(segment, parents.get(segment))}
    return [
        span for span in first_children.values() if _is_marked_resumed(span, None) or _run_identity(span) not in begun
    ]


def _run_identity(segment: _Span) -> tuple[bool, str, str | None]:
    return segment.type == _WORKFLOW, str(segment.fields.get("entityId")), segment.run_id


def _sibling_order(span: _Span) -> tuple[datetime, int, str]:
    number = span.attributes.get("stepIndex") or span.attributes.get("sequenceNumber")
    return span.started, number if type(number) is int else 0, span.id


def _children(ordered: list[_Span], parents: _Parents) -> _Children:
    children = defaultdict(list)
    for span in ordered:
        if span in parents:
            children[parents[span]].append(span)
    return dict(children)


def _depth_first(top: _Span, children: _Children) -> list[_Span]:
    spans, stack = [], [top]
    while stack:
        span = stack.pop()
        spans.append(span)
        if span in children:
            stack += children[span][::-1]
    return spans


def _cycle_fault(span: _Span) -> _Fault:
    return _SpanFault(span.id, "parentSpanId", f"{_quote(span.parent_id)} leads into a cycle, never to a root")


def _scores_own_trace(span: _Span, trace_id: str) -> bool:
    """Under the OpenTelemetry bridge, a live scorer writes into the trace that it judges."""
    return span.metadata.get("targetTraceId") == trace_id


def _scorer_spans(depth_first: list[_Span], parents: _Parents, trace_id: str) -> set[_Span]:
    scoring: set[_Span] = set()
    for span in depth_first:
        if _scores_own_trace(span, trace_id) or (scoring and parents[span] in scoring):
            scoring.add(span)
    return scoring


def _is_marked_resumed(run: _Span, parent: _Span | None) -> bool:
    if run.name.endswith((" (resumed)", " (recovered)")):
        return True
    if run.metadata.get("resumed") is not True and run.metadata.get("recovered") is not True:
        return False
    if not parent or parent.type in _RUNS:
        return True
    # Metadata is inherited, so a new run inside a resumed step has the step's marks without resuming anything.
    return any(
        parent.metadata.get(key) != run.metadata.get(key) for key in ("resumed", "recovered", "resumedFromSpanId")
    )


def _find_first_segments(segments: list[_Span], marked: set[_Span]) -> _Parents:
    first_segments: _Parents = {}
    latest: dict[object, _Span] = {}
    for segment in sorted(segments, key=lambda segment: (segment.started, segment in marked)):
        identity = _run_identity(segment)
        previous = latest.get(identity)
        if previous and (segment in marked or _resumes_unmarked(segment, previous)):
            first_segments[segment] = first_segments[previous]
        else:
            first_segments[segment] = segment
        latest[identity] = segment
    return first_segments


def _resumes_unmarked(segment: _Span, previous: _Span) -> bool:
    """Core 1.10 and 1.30 leave a suspended agent open, and resume it under the same run id with no input."""
    return segment.type == _AGENT and not previous.ended and not segment.input and bool(segment.run_id)


def _runs_among(spans: list[_Span], first_segments: _Parents) -> list[list[_Span]]:
    runs = defaultdict(list)
    for span in spans:
        if span in first_segments:
            runs[first_segments[span]].append(span)
    for first, segments in runs.items():
        if len(segments) > 1:
            segments.sort(key=lambda segment: (segment is not first, segment.started))
    return list(runs.values())


def _choose_roots(tops: list[_Span], segments: list[_Span], reattach: bool) -> list[_Span]:
    """Choose among the spans whose parent is not in the trace."""
    runs = [span for span in tops if span.type in _RUNS]
    if parentless_runs := [run for run in runs if not run.parent_id]:
        return parentless_runs
    if runs:
        return _roots_under_outside_parents(runs, segments)
    parentless = [span for span in tops if not span.parent_id]
    requests = [span for span in tops if span.type == _SERVED_REQUEST]
    if requests and all(span.type == _SERVED_REQUEST for span in parentless):
        return requests
    if len(parentless) == 1:
        return parentless
    generations = [span for span in tops if span.type == _GENERATION and span.parent_id]
    if generations and reattach:
        return generations[:1]
    top = (generations or tops)[0]
    problem = f"the trace has no root, as no run stands above this {_quote(top.type)} span"
    remedy = "export the whole trace once it has finished"
    if generations:
        remedy += f", or if the run's own span was lost, {_REATTACH}"
    raise _NoRoot(top.id, "parentSpanId", problem, remedy)


def _roots_under_outside_parents(runs: list[_Span], segments: list[_Span]) -> list[_Span]:
    """A missing parent belongs to an outside tracer, unless the run names another run as its root."""

    def entity(span: _Span, prefix: str) -> tuple[str | None, str | None]:
        return _text_or_none(span.fields.get(f"{prefix}Type")), _text_or_none(span.fields.get(f"{prefix}Id"))

    present = {entity(segment, "entity") for segment in segments}
    roots = []
    for run in runs:
        named = entity(run, "rootEntity")  # Only some stores keep it.
        if None in named or named == entity(run, "entity"):
            roots.append(run)
        elif named not in present:
            problem = f"the trace has no root, as this is a fragment of {_quote(named[1])}, whose run is not stored yet"
            raise _NoRoot(run.id, "rootEntityId", problem, "export the trace again once that run has finished")
    return roots or runs


class _Hosts:
    """Spans that may take in a stray. Offers and searches must come in order of time."""

    def __init__(self) -> None:
        self._by_run: dict[str | None, list[_Span]] = {None: []}  # None holds those for a stray of any run.

    def offer(self, span: _Span, to_other_runs: bool) -> None:
        self._by_run.setdefault(span.run_id, []).append(span)
        if to_other_runs and span.run_id is not None:
            self._by_run[None].append(span)

    def find(self, stray: _Span) -> _Span | None:
        """Return the latest host that was open as the stray began, from the stray's own run if that has any."""
        stack = self._by_run.get(stray.run_id, self._by_run[None])
        while len(stack) > 1 and (stack[-1].ended or _LAST_INSTANT) < stray.started:
            stack.pop()
        return stack[-1] if stack else None


def _adopt(roots: list[_Span], strays: list[_Span], children: _Children) -> _Parents:
    """Find a root for a parentless span, a run for an orphaned generation, and a run or generation for any other."""
    is_root = set(roots)
    among_roots, among_runs, among_all = _Hosts(), _Hosts(), _Hosts()
    adopted = {}
    for span, top in _in_order_of_adoption(roots, strays, children):
        if span in is_root:
            among_roots.offer(span, to_other_runs=True)
        elif span is top and not span.parent_id:
            adopted[span] = among_roots.find(span) or roots[0]
        elif span is top and span.type == _GENERATION:
            adopted[span] = among_runs.find(span) or roots[0]
        elif span is top:
            adopted[span] = among_all.find(span) or roots[0]
        # Of two stranded sub-agents that overlap in time, neither called the other.
        to_other_runs = top in is_root
        if span.type in _RUNS:
            among_runs.offer(span, to_other_runs)
        if span.type in _RUNS or span.type == _GENERATION:
            among_all.offer(span, to_other_runs)
    return adopted


def _in_order_of_adoption(roots: list[_Span], strays: list[_Span], children: _Children) -> list[tuple[_Span, _Span]]:
    """Pair each span with the top of its subtree, in order of time, but never before that top: so no cycle can form."""
    hosts_first = sorted(strays, key=lambda stray: (stray.type not in _RUNS, stray.type != _GENERATION))
    pairs = [(span, top) for top in (*roots, *hosts_first) for span in _depth_first(top, children)]
    return sorted(pairs, key=lambda pair: max(pair[0].started, pair[1].started))


# ---- 7. Status -------------------------------------------------------------------------------------------------------
# Most bad endings leave no `error` on the run, and each Mastra version marks them in another place. Only LibSQL keeps
# the `outcome` of core 1.85, so it is read last.

_COMPLETED, _FAILED, _IN_PROGRESS = "completed", "failed", "in_progress"
_ABORTED, _TRIPPED, _MODEL_FAILED = "The run was aborted", "A tripwire stopped the run", "The model call failed"
_BROKE_OFF = "The model's stream broke off before it had finished"
_BROKEN_STREAM_REASONS = ("interrupted", "other", None)  # By the provider's SDK, if the usage is empty too.
_BAD_FINISH_REASONS = {  # By a generation's `attributes.finishReason`.
    "error": _MODEL_FAILED,
    "aborted": _ABORTED,
    "abort": _ABORTED,  # A durable agent's spelling.
    "tripwire": "An abort or a tripwire stopped the run",
    "content-filter": "The provider's content filter stopped the answer",
}
_BAD_AGENT_STATES = {  # By an agent run's `output.status`.
    "aborted": _ABORTED,
    "interrupted": "The run was interrupted",
}
_BAD_WORKFLOW_STATES = {  # By a workflow run's `attributes.status`.
    "failed": "The workflow failed",
    "canceled": "The workflow was canceled",
    "tripwire": _TRIPPED,
}
_BAD_OUTCOMES = {  # By any run's `outcome`.
    "error": "The run failed",
    "abort": _ABORTED,
    "interrupted": _ABORTED,
    "blocked": _TRIPPED,
}
_WAITING_STATES = ("suspended", "suspend", "paused", "waiting")  # In any of those four fields.


class _Statuses(NamedTuple):
    errors: dict[_Span, str]  # Of the failed spans.
    suspended: set[_Span]  # Runs that wait to be resumed.
    invented: set[_Span]  # Calls of tools that do not exist.

    def of(self, span: _Span) -> str:
        if span in self.errors:
            return _FAILED
        return _IN_PROGRESS if span.is_open or span in self.suspended else _COMPLETED


def _find_statuses(tree: _Tree) -> _Statuses:
    errors = {span: span.error for span in tree.spans if span.error}
    for segment in chain.from_iterable(tree.runs):
        if segment not in errors and (error := _run_failure(tree, segment)):
            errors[segment] = error
    for role in _MODEL_SPANS:  # From the top down, as a span may take its error from the one above it.
        for span in tree.by_role[role]:
            if span not in errors and (error := _call_failure(tree, span, errors)):
                errors[span] = error
    invented = _invented_tools(tree)
    for tool in invented:
        errors.setdefault(tool, f"The model called {_quote(tool.fields.get('entityId'))}, which is none of its tools")
    for tool in tree.by_role[_TOOL]:
        if tool not in errors and (error := _tool_failure(tree, tool, errors)):
            errors[tool] = error
    suspended = {segments[-1] for segments in tree.runs if _is_suspended(tree, segments[-1])}
    return _Statuses(errors, suspended, invented)


def _call_failure(tree: _Tree, span: _Span, errors: dict[_Span, str]) -> str | None:
    """Judge a generation, a step or an inference."""
    reason = span.finish_reason
    if reason == "error":  # Before core 1.85 only the run has the provider's error.
        return errors.get(tree.owners.get(span, span), _MODEL_FAILED)
    if reason == "retry" and not span.reports_usage and span not in tree.with_chunks:
        return f"{_MODEL_FAILED}, and Mastra tried again"
    return _stream_failure(tree, span, reason)


def _stream_failure(tree: _Tree, span: _Span, finish_reason: str | None) -> str | None:
    return _BROKE_OFF if finish_reason in _BROKEN_STREAM_REASONS and _broke_off(tree, span) else None


def _broke_off(tree: _Tree, span: _Span) -> bool:
    """A generation or run is judged by its last turn, since earlier ones gave it usage."""
    last = span if span.type == _STEP else next(reversed(tree.turns(span)), span)
    usage = last.attributes.get("usage")
    if last.finish_reason is None:  # It closed before the first word. A call that was cut off has no `usage` at all.
        is_call_without_usage = usage == {} and last.type != _GENERATION
        return is_call_without_usage and last not in tree.with_chunks and not _at(last.output, "text")
    is_zero = (_at(usage, "inputTokens"), _at(usage, "outputTokens")) == (0, 0)  # A durable agent's word for none.
    is_empty = not last.reports_usage or is_zero or last.attributes.get("usageIncomplete") is True
    return last.finish_reason in _BROKEN_STREAM_REASONS and is_empty


def _invented_tools(tree: _Tree) -> set[_Span]:
    """Mastra takes any tool that it does not know for a client's, but the model is offered a real one."""
    client_tools = [tool for tool in tree.by_role[_TOOL] if tool.type == _CLIENT_TOOL]
    if not client_tools:
        return set()
    offers: dict[_Span | None, list[str]] = defaultdict(list)  # By run.
    for call in tree.by_role[_INFERENCE]:
        if type(names := call.attributes.get("availableTools")) is list:
            offers[_run_around(tree, call)] += map(str, names)
    uncut = {run: set(names) for run, names in offers.items() if not any(name.startswith("[…") for name in names)}
    invented = set()
    for tool in client_tools:
        offered, name = uncut.get(_run_around(tree, tool)), _text_or_none(tool.fields.get("entityId"))
        if offered is not None and name and name not in offered:
            invented.add(tool)
    return invented


def _run_around(tree: _Tree, span: _Span) -> _Span | None:
    for role in (_STEP, _GENERATION):
        span = tree.owner(span, role) or span
    return tree.owners.get(span)


def _state(run: _Span) -> str | None:
    """Return the run's own word for how it ended. A workflow's output is the user's data, never a marker."""
    return _text_or_none(run.attributes.get("status") if run.type == _WORKFLOW else _at(run.output, "status"))


def _finish_reason(tree: _Tree, run: _Span) -> str | None:
    last = tree.main_generation(run)
    if not last and (turns := tree.turns(run)):  # Generations are not exported.
        last = turns[-1]
    return last.finish_reason if last else None


def _is_suspended(tree: _Tree, run: _Span) -> bool:
    marks = (_state(run), _finish_reason(tree, run), run.fields.get("outcome"))
    return any(mark in _WAITING_STATES for mark in marks)


def _run_failure(tree: _Tree, run: _Span) -> str | None:
    failure = _workflow_failure(tree, run) if run.type == _WORKFLOW else _agent_failure(tree, run)
    return failure or _BAD_OUTCOMES.get(str(run.fields.get("outcome")))


def _workflow_failure(tree: _Tree, run: _Span) -> str | None:
    headline = _BAD_WORKFLOW_STATES.get(_state(run) or "")
    if not headline:
        return None
    causes = [step.error for step in tree.children.get(run, ()) if step.error]
    return f"{headline}: {causes[0]}" if causes else headline


def _agent_failure(tree: _Tree, run: _Span) -> str | None:
    generation, finish_reason = tree.main_generation(run), _finish_reason(tree, run)
    return (
        _processor_failure(run, _deciding_processors(tree, run, generation, finish_reason))
        or _model_failure(tree, run, generation, finish_reason)
        or _BAD_AGENT_STATES.get(_state(run) or "")
        or _BAD_FINISH_REASONS.get(finish_reason or "")
    )


def _processor_failure(run: _Span, processors: list[_Span]) -> str | None:
    if tripwire := _tripwire(run):
        return tripwire
    for processor in processors:
        if tripwire := _tripwire(processor):
            return tripwire
        if processor.error and _error_ends_run(processor, run):
            return f"The processor {_quote(processor.fields.get('entityId'))} failed: {processor.error}"
    return None


def _model_failure(tree: _Tree, run: _Span, generation: _Span | None, finish_reason: str | None) -> str | None:
    """Core 1.10 leaves the run open after a model's error, and a durable agent ends it as if all was well."""
    if generation and generation.error and (finish_reason == "error" or not run.ended):
        return generation.error
    turns = tree.turns(generation or run)
    if turns and turns[-1].error and (finish_reason == "error" or not generation):
        return turns[-1].error
    return _stream_failure(tree, generation or run, finish_reason)


def _tripwire(span: _Span) -> str | None:
    """Core 1.10 to 1.51 mark a tripwire in the output, and 1.68 and later in the attributes and the error."""
    mark = span.attributes.get("tripwireAbort") or _at(span.output, "tripwire")
    if not mark and not (span.error and _at(span.fields["error"], "name") == "TripWire"):
        return None
    reason = _at(mark, "reason") or mark or span.error
    return f"{_TRIPPED}: {reason.strip()}" if type(reason) is str else _TRIPPED


def _error_ends_run(processor: _Span, run: _Span) -> bool:
    """Core 1.10 to 1.76 end a run as usual after the processor of its result threw, and then raise the error.

    A run that has ended outlived the error of any other processor. So did a durable agent.
    """
    if not run.ended:
        return True
    return _is_result_processor(processor) and "outcome" not in run.fields and not _is_durable(run)


# Mastra has no field for the next two kinds on all versions, so each is told by a trait that it happens to have.


def _is_result_processor(processor: _Span) -> bool:
    """The processor of a run's result shares its entity type with that of its stream."""
    return processor.name.startswith("output processor:")


def _is_durable(run: _Span) -> bool:
    """Every other agent lists `files` in its output."""
    return type(run.output) is dict and "files" not in run.output


def _has_finished_well(finish_reason: str | None) -> bool:
    return finish_reason is not None and finish_reason not in _BAD_FINISH_REASONS


def _deciding_processors(tree: _Tree, run: _Span, generation: _Span | None, finish_reason: str | None) -> list[_Span]:
    """List the processors whose tripwire or error would have ended the run, as no retry followed."""
    if generation and _has_finished_well(finish_reason):  # So nothing inside its loop stopped it.
        if _is_durable(run) and generation.input is None:
            return []  # Core 1.51 to 1.68 ignore a tripwire on its result. Later ones mark the generation too.
        owners = [run]
    else:
        loop = generation or run
        steps = [step for step in tree.members(loop, _STEP) if step.finish_reason != "retry"]
        owners = [*dict.fromkeys([run, loop]), *steps]
    processors = [processor for owner in owners for processor in tree.members(owner, _PROCESSOR)]
    # Where steps are not exported, a retry shows only in that the same processor judged a later step.
    last_verdicts = {each.name: each for each in processors if each.fields.get("entityType") == "output_step_processor"}
    return [each for each in processors if each.name not in last_verdicts or last_verdicts[each.name] is each]


def _tool_failure(tree: _Tree, tool: _Span, errors: Container[_Span]) -> str | None:
    if _is_rejection(tool.attributes, tool.output):
        message = _at(tool.output, "message")
        return message.strip() if _is_name(message) else "The tool call failed"
    has_result = "success" in tool.attributes or tool.output is not None or tool.type in _OUTSIDE_TOOLS
    was_cut_off = not has_result and _ended_badly(tree, tree.owners.get(tool), errors)
    if was_cut_off or tool.fields.get("outcome") in ("interrupted", "abort"):
        return "The tool was cut off before it returned"
    return None


def _ended_badly(tree: _Tree, span: _Span | None, errors: Container[_Span]) -> bool:
    """Tell whether a step failed, or never came to finish inside a generation or run that failed."""
    for role in (_STEP, _GENERATION):
        if span and span not in errors and span.role == role:
            if _has_finished_well(span.finish_reason):
                return False
            span = tree.owners.get(span)
    return span in errors


# ---- 8. Usage --------------------------------------------------------------------------------------------------------
# Mastra reports the same usage on an inference, its step and their generation, while Kitaru adds up all nodes. So the
# reports are read as they stand, then freed of what was never used, and only then shared out among the spans.

_Counts = dict[str, int]
_COUNTERS = (  # Kitaru's name, and the group and key under which Mastra keeps it in `usage`.
    ("input_tokens", None, "inputTokens"),
    ("output_tokens", None, "outputTokens"),
    ("cached_input_tokens", "inputDetails", "cacheRead"),
    ("reasoning_tokens", "outputDetails", "reasoning"),
)
_CLASSIFIER = "classifier_evaluation"
_REDACTION_WORD = "(?i:redacted|hidden|masked|removed|filtered)"
_PARTLY_REDACTED = "(?s:.{3}….{3})"
_REDACTION_TEXT = (  # What people choose as the redaction filter's text, or its partial and indexed styles.
    rf"(?s)\[.*\]|<.*>|[\W_xX]{{3,}}|[A-Z_ ]{{5,}}|{_PARTLY_REDACTED}|[\W_]*+{_REDACTION_WORD}[\W_]*"
)
_EXACT = Context(prec=MAX_PREC)
_METRIC_PRECISION = Decimal("1e-12")  # Mastra's estimates carry the noise of floats.


class _Report(NamedTuple):
    """What one span says was used."""

    span: _Span
    tokens: _Counts
    cost: Decimal | None
    included: list[_Report]  # The reports of the steps or inferences that these figures cover.


class _Prices(NamedTuple):
    """What Mastra's metrics say of the spans that have no cost of their own."""

    costs: dict[_Span, Decimal]
    gaps: dict[_Span, str]  # Why a span that has rows has no cost.


class _Usage(NamedTuple):
    """Each token and each dollar, on exactly one span."""

    tokens: dict[_Span, _Counts]
    costs: dict[_Span, Decimal]
    calls: set[_Span]
    moved_costs: dict[_Span, Decimal]  # Of the generations whose cost stands on another span.
    cost_source: str | None
    cost_complete: bool
    tokens_complete: bool
    cost_gaps: dict[_Span, str]


def _count_usage(tree: _Tree, metrics: dict[str, list[_Json]]) -> _Usage:
    prices = _read_prices(tree, metrics)
    reported, billed_tries = _set_apart_billed_tries(_read_model_reports(tree, prices))
    hits = _cache_hits(tree)
    uncached = [_without_cache_hits(report, hits) for report in _each_call_once(tree, reported, hits)]
    model_reports = [corrected for report in uncached for corrected in _correct_broken_off(report)]
    hidden_reports = _read_hidden_reports(tree, prices)
    reports = model_reports + billed_tries + hidden_reports

    tokens = _place_tokens(tree.root, reports)
    tokens_complete = not any(_lacks_usage(tree, report) for report in model_reports)
    priced = [each for report in reports for each in _priced_reports(report)]
    costs = _place_costs(tree.root, model_reports, billed_tries, hidden_reports) if priced else {}
    return _Usage(
        tokens=tokens,
        costs=costs,
        calls={call.span for report in model_reports + billed_tries for call in _calls(report)},
        moved_costs=_moved_costs(model_reports, costs),
        cost_source=_cost_source(priced, prices),
        cost_complete=tokens_complete and all(_is_fully_priced(report, tokens) for report in reports),
        tokens_complete=tokens_complete,
        cost_gaps=prices.gaps,
    )


def _add_counts(addends: Sequence[_Counts]) -> _Counts:
    if len(addends) == 1:
        return addends[0]
    total: _Counts = {}
    for counts in addends:
        for name, number in counts.items():
            total[name] = total.get(name, 0) + number
    return total


def _add_costs(costs: Iterable[Decimal | None]) -> Decimal | None:
    known = [cost for cost in costs if cost is not None]
    return reduce(_EXACT.add, known) if known else None


def _total(reports: list[_Report]) -> _Counts:
    """Add up reports. Where one lacks a counter, that counter alone falls back to the reports that it includes."""
    return _add_counts([_total(each.included) | each.tokens if each.included else each.tokens for each in reports])


def _calls(report: _Report) -> list[_Report]:
    if report.span.type == _INFERENCE:
        return [report]
    return [call for each in report.included for call in _calls(each)]


# Reading the reports.


def _read_counts(span: _Span, field: str) -> _Counts:
    usage = span.attributes.get(field)
    if type(usage) is not dict:
        if usage is None or type(usage) is str:  # Absent or redacted.
            return {}
        raise _kind_fault(span, f"attributes.{field}", usage, "an object")
    counts = {}
    for name, group, key in _COUNTERS:
        holder = usage.get(group) if group else usage
        number = holder.get(key) if type(holder) is dict else None
        if number is None:
            continue
        if type(number) in _NUMBER and number >= 0 and number % 1 == 0:
            counts[name] = int(number)
        elif type(number) is not str or not (number.isalpha() or re.fullmatch(_REDACTION_TEXT, number)):
            path = ".".join(filter(None, ("attributes", field, group, key)))
            raise _SpanFault(span.id, path, f"{_quote(number)} is not a whole number of tokens", "correct or remove it")
    return counts


def _as_cost(amount: object) -> Decimal | None:
    with suppress(InvalidOperation, ValueError):
        cost = Decimal(str(amount))
        if cost >= 0 and cost.adjusted() < _MAX_COST_DIGITS and int(cost.as_tuple().exponent) >= -_MAX_COST_DIGITS:
            return cost
    return None


def _stated_cost(span: _Span) -> Any:
    context = span.attributes.get("costContext")
    return context.get("estimatedCost") if type(context) is dict else None


def _read_cost(span: _Span, prices: _Prices) -> Decimal | None:
    amount = _stated_cost(span)
    if amount is None:
        return prices.costs.get(span)
    if type(amount) is str and re.fullmatch(_REDACTION_TEXT, amount):
        return None
    cost = _as_cost(amount)
    if cost is None:
        problem = f"{_quote(amount)} is negative, not a number or too long to store"
        raise _SpanFault(span.id, "attributes.costContext.estimatedCost", problem, "correct or remove it")
    return cost if span.attributes["costContext"].get("costUnit") == "USD" else None


def _read_prices(tree: _Tree, metrics: dict[str, list[_Json]]) -> _Prices:
    costs, gaps = {}, {}
    for span in tree.work if metrics else ():
        if span.id not in metrics or _stated_cost(span) is not None:
            continue
        rows = metrics[span.id]
        total = _add_costs(_as_cost(row.get("estimatedCost")) for row in rows)
        if gap := _pricing_gap(rows):
            gaps[span] = gap
        elif total is not None:
            costs[span] = total.quantize(_METRIC_PRECISION, context=_EXACT).normalize(_EXACT)
    return _Prices(costs, gaps)


def _pricing_gap(rows: list[_Json]) -> str | None:
    for row in rows:
        if error := _at(row, "costMetadata", "error"):
            return f"Mastra could not price all its tokens ({_quote(error)})"
        if _as_cost(row.get("estimatedCost")) is None:
            return "a row of Mastra's metrics holds no cost"
        if row.get("costUnit") != "USD":
            return "Mastra's metrics are not in USD"
    if len({row["name"] for row in rows}) < len(_TOTAL_METRICS):
        return "Mastra's metrics price only its input or only its output"
    return None


def _read_model_reports(tree: _Tree, prices: _Prices) -> dict[_Span, _Report]:
    """Return the reports that no other includes. Normally those are the generations'."""
    reports: dict[_Span, _Report] = {}

    def take(owner: _Span, candidates: list[_Span]) -> list[_Report]:
        """Span filters can leave another run's calls right under a span, whose total does not cover them."""
        run_id = owner.run_id
        return [reports.pop(span) for span in candidates if not run_id or span.run_id in (run_id, None)]

    def report(span: _Span, included: list[_Report]) -> _Report:
        is_price_of_hidden_calls = span.type != _GENERATION and "internalUsage" in span.attributes
        cost = None if is_price_of_hidden_calls else _read_cost(span, prices)
        return _Report(span, _read_counts(span, "usage"), cost, included)

    for inference in tree.by_role[_INFERENCE]:
        reports[inference] = report(inference, [])
    for step in tree.by_role[_STEP]:
        reports[step] = report(step, take(step, tree.members(step, _INFERENCE)))
    for generation in tree.by_role[_GENERATION]:
        below = tree.members(generation, _STEP) + tree.members(generation, _INFERENCE)
        reports[generation] = report(generation, take(generation, below))
    for agent in tree.by_role[_AGENT]:  # It gathers its steps where generations are not exported.
        if turns := tree.turns(agent):
            loop = tree.main_generation(agent)
            own = [step for step in take(agent, turns) if not (loop and _is_scorers_step(step, loop, agent))]
            reports[agent] = _Report(agent, {}, None, own)
    return reports


def _is_scorers_step(step: _Report, generation: _Span, agent: _Span) -> bool:
    """On core 1.10, a live scorer's judge leaves a bare step under the agent, after the generation has ended."""
    is_bare = step.span.type == _STEP and not step.included and step.span.parent_id == agent.id
    return is_bare and generation.ended is not None and step.span.started >= generation.ended


def _read_hidden_reports(tree: _Tree, prices: _Prices) -> list[_Report]:
    """Read the usage of models that have no spans, such as a guardrail's or a classifier's. No generation covers it."""
    reports = []
    for span in tree.work:
        if "internalUsage" in span.attributes:
            if span.type == _GENERATION and span in prices.costs:  # The generation's rows price these calls too.
                cost: Decimal | None = Decimal(0)
            else:
                cost = prices.costs.get(span)
            reports.append(_Report(span, _read_counts(span, "internalUsage"), cost, []))
        elif span.type == _CLASSIFIER:
            reports.append(_Report(span, _read_counts(span, "usage"), _read_cost(span, prices), []))
        elif span in prices.costs and span.role not in _MODEL_SPANS:
            reports.append(_Report(span, {}, prices.costs[span], []))
    return reports


# Adding what Mastra's totals leave out, and taking out what was never used.


def _set_apart_billed_tries(reports: dict[_Span, _Report]) -> tuple[dict[_Span, _Report], list[_Report]]:
    """A billed try that another followed in its step is in no total, and Mastra has not priced it."""
    remaining, all_tries = {}, []
    for span, report in reports.items():
        if tries := _uncounted_tries(report):
            report = _excluding(report, {each.span for each in tries})
            all_tries += tries
        remaining[span] = report
    return remaining, all_tries


def _uncounted_tries(report: _Report) -> list[_Report]:
    calls = _calls(report)
    if len(calls) < 2 or _same_totals(report.tokens, _total(calls)):
        return []
    # A durable agent gives each try a step of its own, and counts none that failed.
    failed = {call.span: call for call in calls if call.tokens and call.span.finish_reason == "error"}
    if failed and report.tokens and _same_totals(report.tokens, _total([c for c in calls if c.span not in failed])):
        return list(failed.values())
    return list(_followed_tries(report))


def _followed_tries(report: _Report) -> Iterator[_Report]:
    for step in report.included:
        if len(step.included) > 1 and not _same_totals(step.tokens, _total(step.included)):
            yield from (each for each in step.included[:-1] if each.tokens)
    for one, following in pairwise(report.included):  # Where steps are not exported, tries share a step's number.
        is_billed_call = one.span.type == _INFERENCE and one.tokens
        if is_billed_call and one.span.attributes.get("stepIndex", -1) == following.span.attributes.get("stepIndex"):
            yield one


def _excluding(report: _Report, spans: set[_Span]) -> _Report:
    return report._replace(included=[_excluding(each, spans) for each in report.included if each.span not in spans])


def _cache_hits(tree: _Tree) -> set[_Span]:
    """Find the steps and inferences that a request processor answered."""
    hits = set()
    hit_numbers = defaultdict(set)  # By generation or run.
    for processor in tree.by_role[_PROCESSOR]:
        is_hit = type(processor.output) is dict and processor.output.get("shortCircuited") is True
        owner = tree.owners.get(processor) if is_hit else None
        if owner and owner.type == _STEP:
            hits.add(owner)
        elif owner:  # It lies beside the steps of a durable agent, and beside inferences whose steps are not exported.
            hit_numbers[owner].add(str(_at(processor.input, "stepNumber")))
    for owner, numbers in hit_numbers.items():
        hits.update(turn for turn in tree.turns(owner) if str(turn.attributes.get("stepIndex")) in numbers)
    # Before core 1.68 such a processor has no span, and `hideOutput` erases its mark. But the request is left empty.
    for inference in tree.by_role[_INFERENCE]:
        if inference.input == {} and "parameters" not in inference.attributes:
            hits.add(tree.owner(inference, _STEP) or inference)
    return hits


def _without_cache_hits(report: _Report, hits: set[_Span]) -> _Report:
    """A hit repeats the figures of the call that was cached."""
    cached = [each for each in report.included if each.span in hits]
    if not cached:
        return report
    unused = _total(cached)
    tokens = {name: number - unused.get(name, 0) for name, number in report.tokens.items()}
    tokens = {name: number for name, number in tokens.items() if number > 0}
    return _Report(report.span, tokens, None, [each for each in report.included if each.span not in hits])


def _each_call_once(tree: _Tree, reports: dict[_Span, _Report], hits: set[_Span]) -> list[_Report]:
    """Stop a resumed agent from counting again what its earlier segments used."""
    unchanged, corrected = dict(reports), []
    for segments in tree.runs:
        first = segments[0]
        if first.type == _WORKFLOW or (len(segments) == 1 and not _is_continuation(tree, first)):
            continue
        reporters = {segment: tree.main_generation(segment) or segment for segment in segments}
        own = {segment: unchanged.pop(span) for segment, span in reporters.items() if span in unchanged}
        joined = _merge_carried_over(_move_repeats(tree, list(own.values()), hits))
        if _began_in_another_trace(tree, first, own):
            joined = [_without_other_trace(report) for report in joined]
        corrected += joined
    return [*unchanged.values(), *corrected]


def _is_continuation(tree: _Tree, segment: _Span) -> bool:
    """Core 1.10 and 1.30 mark none. There it has the input [], and its approved tool lies beside its steps."""
    if segment in tree.marked_resumed or segment.input == []:
        return True
    generation = tree.main_generation(segment) if segment.input is None else None  # Inputs are hidden.
    return bool(generation and tree.members(generation, _TOOL) and tree.members(generation, _STEP))


def _began_in_another_trace(tree: _Tree, first: _Span, reports: dict[_Span, _Report]) -> bool:
    """A durable agent that is resumed by another process writes an empty segment before its resumption."""
    if first.input and first not in tree.marked_resumed:
        return False
    with_steps = [segment for segment, report in reports.items() if report.included]
    return bool(with_steps) and _is_continuation(tree, with_steps[0])


def _move_repeats(tree: _Tree, reports: list[_Report], hits: set[_Span]) -> list[_Report]:
    """After an approval, a segment's first step records the suspended call a second time.

    That record has the answer, and before core 1.85 it alone has the tokens. So it takes the place of the first.
    """
    steps_of = [list(report.included) for report in reports]
    earlier_steps: list[_Report] = []  # Of the last segment that has any.
    for steps in steps_of:
        if earlier_steps and steps and _repeats(tree, steps[0], earlier_steps[-1]):
            suspended, record = earlier_steps.pop(), steps.pop(0)
            if suspended.span in hits:  # Only the first record shows that.
                record = suspended._replace(tokens=_total([record]))
            earlier_steps.append(record)
        earlier_steps = steps or earlier_steps
    return [report._replace(included=steps) for report, steps in zip(reports, steps_of, strict=True)]


def _merge_carried_over(reports: list[_Report]) -> list[_Report]:
    """Core 1.10 to 1.76, and durable agents, leave a suspended generation without usage and add it to the next."""
    merged: list[_Report] = []
    for report in reports:
        if merged and not merged[-1].tokens and merged[-1].cost is None:
            report = report._replace(included=merged.pop().included + report.included)
        merged.append(report)
    return merged


def _repeats(tree: _Tree, step: _Report, suspended: _Report) -> bool:
    span = step.span
    if not _may_be_repeat(span):
        return False
    if used := _total([suspended]):
        return used == _total([step])
    if span.type == _STEP and (_total([step]) or span.finish_reason == "tool-calls"):
        return True
    # Neither steps nor figures tell. But only an approved call is repeated, and its tool runs before the repeat.
    return any(tool.started <= span.started for tool in tree.members(tree.owners[span], _TOOL))


def _may_be_repeat(turn: _Span) -> bool:
    """A step that asks a provider gets a `messageId`, and from core 1.85 its inference gets an input."""
    if turn.attributes.get("stepIndex"):  # A durable agent goes on counting, and repeats nothing.
        return False
    return "messageId" not in turn.attributes if turn.type == _STEP else turn.input is None


def _without_other_trace(report: _Report) -> _Report:
    """Count only the steps of this trace, so that the sessions of the run add up."""
    steps = report.included
    if not _total(steps) or not report.tokens or _same_totals(report.tokens, _total(steps)):
        return report
    if _may_be_repeat(steps[0].span) and _same_totals(report.tokens, _total(steps[1:])):
        return report._replace(included=steps[1:])  # Core 1.85 has already counted the suspended call.
    return report._replace(tokens={}, cost=None)


def _same_totals(one: _Counts, other: _Counts) -> bool:
    return all(one.get(name, 0) == other.get(name, 0) for name in ("input_tokens", "output_tokens"))


def _correct_broken_off(report: _Report) -> list[_Report]:
    """Core 1.82 and later get a generation wrong in three ways when it ends in the middle of a step."""
    span, steps = report.span, report.included
    if len(steps) > 1 and _is_reopened(steps[-1], steps[-2]):  # A stream processor's tripwire opens it again.
        return [report._replace(included=steps[:-1])]
    has_broken_off = span.error or span.finish_reason in _BAD_FINISH_REASONS
    if not has_broken_off or span.type != _GENERATION:
        return [report]
    used = [step for step in steps if _total([step])]
    if used and _same_totals(report.tokens, _total([*used, used[-1]])):
        # The step failed before its call, and the last call counts twice.
        return [_Report(span, {}, None, steps)]
    if len(used) > 1 and _same_totals(report.tokens, _total(used[:-1])):
        # It was aborted in a tool, and the call that asked for the tool is left out.
        return [report._replace(included=[step for step in steps if step is not used[-1]]), used[-1]]
    return [report]


def _is_reopened(step: _Report, previous: _Report) -> bool:
    span = step.span
    is_empty = span.is_open and span.input is None and "messageId" not in span.attributes and not _total([step])
    return (
        is_empty
        and span.type == _STEP
        and span.attributes.get("stepIndex", -1) == previous.span.attributes.get("stepIndex")
    )


# Sharing out what is left.


def _place_tokens(root: _Span, reports: list[_Report]) -> dict[_Span, _Counts]:
    tokens: dict[_Span, _Counts] = {}
    totals = []
    for report in reports:
        total, shares = _share_tokens(report)
        totals.append(total)
        for span, counts in shares:
            tokens[span] = _add_counts([tokens[span], counts]) if span in tokens else counts
    if max(_add_counts(totals).values(), default=0) > _MAX_TOKENS:
        raise _SpanFault(root.id, "usage", "the run has more tokens than Kitaru can store")
    return tokens


def _share_tokens(report: _Report) -> tuple[_Counts, list[tuple[_Span, _Counts]]]:
    """Return a report's total, and each span's share: a span keeps only what those below it do not cover."""
    if not report.included:
        return report.tokens, [(report.span, report.tokens)]
    totals, shares = [], []
    for each in report.included:
        total, own_shares = _share_tokens(each)
        totals.append(total)
        shares += own_shares
    covered = _add_counts(totals)
    if covered == report.tokens:
        return covered, shares
    own = report.tokens
    if "input_tokens" in own and _same_totals(own, covered):  # Its other counts may be those of the last step alone.
        own = own | covered
    kept = {}
    for name, number in own.items():
        if name not in covered or number > covered[name]:
            kept[name] = number - covered.get(name, 0)
        elif number < covered[name]:  # Those below exceed the total, and the total wins.
            kept[name] = number
            shares = [(span, {key: counts[key] for key in counts if key != name}) for span, counts in shares]
    return covered | own, [(report.span, kept), *shares]


def _lacks_usage(tree: _Tree, report: _Report) -> bool:
    """Tell whether a model answered and did not say what that took. A request that was refused took nothing."""
    span = report.span
    if span.attributes.get("usageIncomplete") and not tree.by_role[_INFERENCE]:
        return True
    if span.type == _GENERATION and any(report.tokens.values()) and not _total(report.included):
        return False  # It has the tokens that its steps lack.
    covers_its_only_call = span.type == _STEP and span.reports_usage and len(report.included) == 1
    if report.included and not covers_its_only_call:
        return any(_lacks_usage(tree, each) for each in report.included)
    return span.role in _MODEL_SPANS and not span.reports_usage and _was_answered(tree, span)


def _was_answered(tree: _Tree, span: _Span) -> bool:
    has_finished = span.finish_reason not in (None, "retry", "suspended", *_BAD_FINISH_REASONS)
    return has_finished or span in tree.with_chunks or _broke_off(tree, span)


def _priced_reports(report: _Report) -> list[_Report]:
    """A span's cost wins over the costs of those that it includes."""
    if report.cost is not None:
        return [report]
    return [priced for each in report.included for priced in _priced_reports(each)]


def _cost_of(report: _Report) -> Decimal | None:
    return _add_costs(priced.cost for priced in _priced_reports(report))


def _place_costs(
    root: _Span, model_reports: list[_Report], billed_tries: list[_Report], hidden_reports: list[_Report]
) -> dict[_Span, Decimal]:
    """Put cost where Kitaru's cost evaluator reads it, on the calls or else on the root, if that can be exact."""
    reports = model_reports + billed_tries + hidden_reports
    on_calls = [_costs_on_calls(report) for report in model_reports if _cost_of(report) is not None]
    could_cost = [report for report in model_reports if _could_cost(report)] + hidden_reports
    if None not in on_calls:
        placed = [call for calls in on_calls for call in calls or ()] + billed_tries + hidden_reports
    elif all(_cost_of(report) is not None for report in could_cost):
        placed = [_Report(root, {}, _add_costs(map(_cost_of, reports)), [])]
    else:
        placed = [priced for report in reports for priced in _priced_reports(report)]
    costs: dict[_Span, Decimal] = {}
    for report in placed:
        if (total := _add_costs([costs.get(report.span), report.cost])) is not None:
            costs[report.span] = total
    return costs


def _moved_costs(reports: list[_Report], placed: dict[_Span, Decimal]) -> dict[_Span, Decimal]:
    own = {report.span: report.cost for report in reports if report.span.type == _GENERATION}
    return {span: cost for span, cost in own.items() if cost is not None and placed.get(span) != cost}


def _costs_on_calls(report: _Report) -> list[_Report] | None:
    """Return the calls with their costs, or None if the report's cost cannot be put on them exactly."""
    calls, total = _calls(report), _cost_of(report)
    if len(calls) == 1:
        return [calls[0]._replace(cost=total)]
    return calls if _add_costs(call.cost for call in calls) == total else None


def _could_cost(report: _Report) -> bool:
    """A generation that the cache answered, or that failed before it used a token, leaves no gap in the total."""
    has_failed = report.span.error or report.span.finish_reason == "error"
    was_cached = not report.included and "usage" in report.span.attributes
    return bool(_total([report])) or not (has_failed or was_cached)


def _is_fully_priced(report: _Report, tokens: dict[_Span, _Counts]) -> bool:
    if report.cost is not None:
        return True
    return not any(tokens.get(report.span, {}).values()) and all(
        _is_fully_priced(each, tokens) for each in report.included
    )


def _cost_source(priced: list[_Report], prices: _Prices) -> str | None:
    sources = {"metrics" if report.span in prices.costs else "span" for report in priced}
    return "mixed" if len(sources) > 1 else next(iter(sources), None)


# ---- 9. Loss markers -------------------------------------------------------------------------------------------------

_CUT_STRING_END, _CUT_LIST_END = "…[truncated]", r"\[…\d+ more items\]"
_LOSS_MARKER = (  # What Mastra leaves in place of a whole value.
    r"\[(?:REDACTED|MaxDepth|Circular(?: Reference)?|Function|Symbol(?:\(.*\))?|…\d+ more items|[A-Z][A-Z\d_]*_\d+"
    r"|Buffer length=\d+|(?:\w*Array|ArrayBuffer|DataView) byteLength=\d+)\]"
)
_REDACTED_DATA = rf"\*{{3,}}|{_PARTLY_REDACTED}|[\[<]{_REDACTION_WORD}[\]>]"  # Telling anywhere but in prose.
_FILTERED_KEYS = frozenset(  # Mastra's default filter replaces their values, with a text of the user's choice.
    "password token secret key apikey auth authorization bearer bearertoken jwt credential clientsecret privatekey "
    "refresh ssn".split()
)


def _is_altered(span: _Span, field: str, value: Any) -> bool:
    """Tell whether a value from a span's input or output was repaired or masked by us, or cut or redacted by Mastra."""
    masked = span.fields.get(_MASKED_FIELDS)
    return field in span.repaired or (type(masked) is list and field in masked) or _shows_loss(value)


def _shows_loss(value: Any) -> bool:
    pending: list[Iterable[tuple[str, Any]]] = [[("", value)]]
    for entries in pending:
        for key, member in entries:
            if type(member) is str:
                may_be_marker = member[:1] in "[{<*" or "…" in member or _is_filtered_key(key)
                if may_be_marker and _is_marker(key, member):
                    return True
                if may_be_marker and member.startswith(("{", "[")):  # The filter also redacts inside JSON text.
                    pending.append([(key, _json_or_none(member))])
            elif type(member) is dict:
                if "__truncated" in member:
                    return True
                pending.append(member.items())
            elif type(member) is list:
                pending.append(zip(repeat(key), member))
    return False


def _is_marker(key: str, text: str) -> bool:
    if text.endswith(_CUT_STRING_END) or re.fullmatch(_LOSS_MARKER, text):
        return True
    pattern = _REDACTION_TEXT if _is_filtered_key(key) else _REDACTED_DATA
    return key not in ("text", "content") and bool(re.fullmatch(pattern, text))


@lru_cache(maxsize=2**12)
def _is_filtered_key(key: str) -> bool:
    return "".join(_WORD.findall(key)).lower() in _FILTERED_KEYS


def _outputs_are_hidden(tree: _Tree) -> bool:
    """`hideOutput` leaves no marker, but null even on finished steps and generations."""
    if any(span.output is not None for span in tree.work):
        return False
    return any(span.ended for span in tree.by_role[_GENERATION] + tree.by_role[_STEP])


# ---- 10. Nodes -------------------------------------------------------------------------------------------------------
# A node is a plain dict under Kitaru's field names, without the fields that keep their defaults.


def _map_nodes(tree: _Tree, statuses: _Statuses, usage: _Usage, trace_id: str) -> list[_Json]:
    nodes = {span: _plain_node(span, tree.parents.get(span), statuses.of(span), trace_id) for span in tree.spans}
    for span, error in statuses.errors.items():
        nodes[span]["error"] = error
    for span, counts in usage.tokens.items():
        nodes[span]["tokens"] = counts or None
    for span, cost in usage.costs.items():
        nodes[span]["cost"] = cost
    for span, cost in usage.moved_costs.items():
        nodes[span]["metadata"] = {"mastra": span.fields | {"cost": f"{cost:f}"}}
    for span, fields in _fields_by_role(tree, statuses, usage):
        nodes[span] |= fields
    return list(nodes.values())


def _plain_node(span: _Span, parent: _Span | None, status: str, trace_id: str) -> _Json:
    node = {
        "external_id": span.id,
        "parent_external_id": parent.id if parent else None,
        "trace_id": trace_id,
        "node_type": "span",
        "name": span.name,
        "status": status,
        "started_at": span.started,
        "ended_at": span.ended,
        "inputs": span.input,
        "outputs": span.output,
        "attributes": span.attributes,
        "metadata": {"mastra": span.fields},
    }
    if span.type == _CHUNK:
        return node | _chunk_selectors(span)
    if type(span.input) is str:
        node["input_text_selector"] = ""
    if type(span.output) is str:
        node["output_text_selector"] = ""
    return node


def _fields_by_role(tree: _Tree, statuses: _Statuses, usage: _Usage) -> Iterator[tuple[_Span, _Json]]:
    for agent in tree.by_role[_AGENT]:
        yield agent, _conversation_selectors(agent.input, agent.output)
    for agent in _subagents(tree):
        agent_id = _text_field(agent, agent.fields, "entityId")
        yield agent, {"node_type": "subagent_call", "subagent_id": agent_id and agent_id[:_MAX_SUBAGENT_ID_CHARS]}
    hides_outputs = _outputs_are_hidden(tree)
    for tool in tree.by_role[_TOOL]:
        yield tool, _tool_fields(tool, result_is_hidden=hides_outputs and statuses.of(tool) == _COMPLETED)
    for generation in tree.by_role[_GENERATION]:
        yield generation, _generation_fields(tree, generation)
    for step in tree.by_role[_STEP]:
        yield step, _model_fields(step, _answering_model(step)) | _conversation_selectors(step.input, step.output)
    for inference in tree.by_role[_INFERENCE]:
        if inference in usage.calls:
            yield inference, _call_fields(tree, inference, has_failed=inference in statuses.errors)
        else:
            yield inference, _model_fields(inference, {}) | _conversation_selectors(inference.input, inference.output)


def _subagents(tree: _Tree) -> list[_Span]:
    return [first for first, *_ in tree.runs if first.type == _AGENT and first is not tree.root]


def _text_field(span: _Span, holder: _Json, field: str) -> str | None:
    value = holder.get(field)
    if value is None or type(value) is str:
        return value or None
    raise _kind_fault(span, field, value, "text")


def _tool_fields(tool: _Span, result_is_hidden: bool) -> _Json:
    """A bounded value is one that replay must not serve as real."""
    bounds = {}
    if _is_altered(tool, "input", tool.input):
        bounds["inputs_bounded"] = True
    if result_is_hidden or tool.attributes.get("mocked") or _is_altered(tool, "output", tool.output):
        bounds["outputs_bounded"] = True
    name = _text_field(tool, tool.fields, "entityId")
    return {"node_type": "tool_call", "tool_name": name, "attributes": tool.attributes | bounds}


def _answering_model(step: _Span) -> _Json:
    """After a fallback, core 1.51 and earlier name the model that failed everywhere but in the step's metadata."""
    model = step.metadata.get("modelMetadata")
    return model if type(model) is dict else {}


def _model_fields(span: _Span, answering: _Json) -> _Json:
    attributes = span.attributes
    requested = _text_field(span, attributes, "model")
    model = _text_field(span, attributes, "responseModel") or _text_field(span, answering, "modelId") or requested
    provider = _text_field(span, answering, "modelProvider") or _text_field(span, attributes, "provider")
    parameters = attributes.get("parameters")
    return {
        "requested_model": requested,
        "model": model,
        "model_provider": provider and provider.partition(".")[0],
        "model_params": parameters if type(parameters) is dict else None,
    }


def _generation_fields(tree: _Tree, generation: _Span) -> _Json:
    answering = next(filter(None, map(_answering_model, reversed(tree.members(generation, _STEP)))), {})
    fields = _model_fields(generation, answering) | _conversation_selectors(generation.input, generation.output)
    return fields | {"reasoning_selectors": _reasoning_selectors(generation.output)}


def _call_fields(tree: _Tree, call: _Span, has_failed: bool) -> _Json:
    step = tree.owner(call, _STEP)
    if step and (call.error or call is not tree.members(step, _INFERENCE)[-1]):
        step = None  # A step speaks of its last try alone.
    fields = _model_fields(call, _answering_model(step) if step else {})
    fields["node_type"] = "llm_call"
    if not call.attributes.get("responseModel"):
        fields["model"] = _served_model(tree, call, fields["model"])
    # Core 1.51 leaves the input null and 1.85 the output, and Kitaru would show and score an empty call.
    inputs, outputs, taken = call.input, call.output, []
    if step and not has_failed and inputs is None and step.input is not None:
        inputs = fields["inputs"] = step.input
        taken.append("input")
    if step and not has_failed and outputs is None and step.output is not None:
        outputs = fields["outputs"] = step.output
        taken.append("output")
    if taken:
        fields["metadata"] = {"mastra": call.fields | {"takenFromStep": taken}}
    return fields | _conversation_selectors(inputs, outputs)


def _served_model(tree: _Tree, call: _Span, alias: str | None) -> str | None:
    """A generation has the provider's own name for the last model that it used, such as one with a date."""
    generation = tree.owner(tree.owner(call, _STEP) or call, _GENERATION)
    if generation and generation.attributes.get("model") == alias:
        return _text_field(generation, generation.attributes, "responseModel") or alias
    return alias


def _chunk_selectors(chunk: _Span) -> _Json:
    kind = chunk.attributes.get("chunkType")
    if kind == "text":
        return {"output_text_selector": _output_selector(chunk.output)}
    if kind == "reasoning" and (selector := _output_selector(chunk.output)):
        return {"reasoning_selectors": [selector]}
    return {}


def _conversation_selectors(inputs: Any, outputs: Any) -> _Json:
    """Point at the newest user message, a system message that opens the list, and the answer."""
    messages, prefix, question, system_prompt = inputs, "", None, None
    if type(inputs) is dict and "messages" in inputs:
        messages, prefix = inputs["messages"], "/messages"
    if type(messages) is not list:
        question = _message_selector(messages, prefix)
    elif messages:
        question = _question_selector(messages, prefix)
        if type(messages[0]) is dict and messages[0].get("role") == "system":
            system_prompt = _message_selector(messages[0], f"{prefix}/0")
    return {
        "input_text_selector": question,
        "system_prompt_selector": system_prompt,
        "output_text_selector": _output_selector(outputs),
    }


def _question_selector(messages: list[Any], prefix: str) -> str | None:
    """Point at the newest real text among the last user messages in a row, as an attachment may follow the question."""
    if type(messages[-1]) is str and re.fullmatch(_CUT_LIST_END, messages[-1]):
        return None
    is_in_row = False
    for index in reversed(range(len(messages))):
        message = messages[index]
        if type(message) is not dict or message.get("role") == "user":  # Bare text is the user's.
            is_in_row = True
            if selector := _message_selector(message, f"{prefix}/{index}"):
                return selector
        elif is_in_row:
            break
    return None


def _message_selector(message: Any, pointer: str) -> str | None:
    """Point at a message's text: bare, as its content, as a signal's contents, or in the first text of its parts."""
    for key in ("content", "contents", "parts"):
        if type(message) is dict and message.get(key):
            message, pointer = message[key], f"{pointer}/{key}"
    if type(message) is list:
        for index, piece in enumerate(message):
            if type(piece) is dict and piece.get("type") == "text" and _is_real_text(piece.get("text")):
                return f"{pointer}/{index}/text"
    return pointer if _is_real_text(message) else None


def _is_real_text(value: Any) -> bool:
    if type(value) is not str or not value or value.isspace():
        return False
    if not value.lstrip().startswith("["):
        return True
    return bool(_without_files(value).strip()) and not re.fullmatch(_LOSS_MARKER, value)


def _without_files(text: str) -> str:
    """Take out what a step's input shows in place of content that is not text."""
    return text.replace("[file]", "").replace("[image]", "")


def _selected(value: Any, pointer: str) -> str:
    for key in pointer.split("/")[1:]:
        value = value[int(key) if type(value) is list else key]
    return str(value)


def _output_selector(output: Any) -> str | None:
    if type(output) is dict:
        return "/text" if type(output.get("text")) is str else None
    return "" if type(output) is str else None


def _reasoning_selectors(output: Any) -> list[str]:
    return [
        f"/reasoning/{index}/{'/'.join(path)}"
        for index, entry in enumerate(_list_at(output, "reasoning"))
        for path in (("payload", "text"), ("text",))
        if type(_at(entry, *path)) is str
    ]


# ---- 11. Replay ------------------------------------------------------------------------------------------------------

_REPLAY_REASONS = {  # The code that Kitaru's server quotes when it refuses a replay, and the text for people.
    "not_declared": "history-only memory is not declared",
    "not_an_agent_run": "the root is not an agent run",
    "not_completed": "the run has not ended",
    "resumed": "the run was resumed",
    "no_input": "the run has no recorded input",
    "no_thread": "the run has no thread",
    "outputs_hidden": "the run's output is hidden",
    "no_single_context": "there is not exactly one initial context",
    "malformed_message": "a message in the context is malformed",
    "context_altered": "the context was truncated, redacted or repaired",
    "prompt_rewritten": "the prompt was rewritten before the model saw it",
    "message_joined": "a user message joined the run after it began",
    "unfinished_span": "a span is unfinished",
    "reattached_span": "a span was reattached",
    "working_memory": "the run used working memory",
    "semantic_recall": "the run used semantic recall",
    "observational_memory": "the run used observational memory",
    "prepare_step": "the run used prepareStep",
    "custom_processor": "the run used a processor that is not one of Mastra's defaults",
    "client_or_provider_tool": "the run used a client or provider tool",
}
_MESSAGE_ROLES = ("system", "user", "assistant", "tool")
_PROCESSORS_THAT_KEEP_THE_CONTEXT = ("message-history", "memory-input-filter", "stream-error-retry-processor")
_PROCESSORS_THAT_MAY_REWRITE = (  # The rest of Mastra's defaults.
    *("provider-history-compat", "unsupported-file-handler", "prefill-error-handler", "trailing-assistant-guard"),
)
_PROCESSOR_REASONS = {  # By processor id. One that is in none of these three tables is a custom one.
    "working-memory": "working_memory",
    "semantic-recall": "semantic_recall",
    "observational-memory": "observational_memory",
    "prepare-step": "prepare_step",
}


class _Replay(NamedTuple):
    context: _Span | None  # The generation whose input is what the model saw, with recalled history.
    codes: list[str]  # Keys of _REPLAY_REASONS. The run can be replayed exactly when there is none.


def _assess_replay(tree: _Tree, statuses: _Statuses, declared: bool) -> _Replay:
    root, last, context = tree.root, tree.segments[-1], _initial_context(tree)
    status = statuses.of(last)
    tools = root.attributes.get("availableTools")
    checks = {
        "not_declared": not declared,
        "not_an_agent_run": root.type != _AGENT,
        "not_completed": status == _IN_PROGRESS,
        "resumed": last is not root or root in tree.marked_resumed,
        "no_input": not root.input,
        "no_thread": not _thread_id(root),
        "outputs_hidden": last.output is None and (status == _COMPLETED or _outputs_are_hidden(tree)),
        "no_single_context": not context,
        "unfinished_span": any(map(attrgetter("is_open"), tree.work)),
        "reattached_span": tree.reattached,
        "working_memory": type(tools) is list and "updateWorkingMemory" in tools,
        "client_or_provider_tool": _used_outside_tool(tree, statuses, context),
    }
    found = {code for code, holds in checks.items() if holds}
    found.update(_processor_reasons(tree))
    if context:
        found.update(_context_reasons(tree, context))
    return _Replay(context, [code for code in _REPLAY_REASONS if code in found])


def _thread_id(root: _Span) -> str | None:
    thread = root.fields.get("threadId") or root.metadata.get("threadId") or root.attributes.get("conversationId")
    return _text_or_none(thread)


def _initial_context(tree: _Tree) -> _Span | None:
    """A generation that starts once the run has ended only writes the thread's title."""
    end = tree.root.ended or _LAST_INSTANT
    generations = [each for each in tree.members(tree.root, _GENERATION) if each.started < end]
    if tree.root.type != _AGENT or len(generations) != 1:
        return None
    messages = _at(generations[0].input, "messages")
    return generations[0] if messages and type(messages) is list else None


def _processor_reasons(tree: _Tree) -> Iterator[str]:
    for span in tree.work:
        # From core 1.85 a processor's span can be of any type.
        if span.role != _PROCESSOR and (span.role == _TOOL or span.fields.get("entityType") not in _PROCESSOR_ENTITIES):
            continue
        processor_id = span.fields.get("entityId")
        if processor_id in _PROCESSORS_THAT_MAY_REWRITE:
            if _changed_prompt(span):
                yield "prompt_rewritten"
        elif processor_id not in _PROCESSORS_THAT_KEEP_THE_CONTEXT:
            yield _PROCESSOR_REASONS.get(str(processor_id), "custom_processor")


def _changed_prompt(processor: _Span) -> bool:
    output = processor.output if type(processor.output) is dict else {}
    if output.get("retry") or processor.attributes.get("messageListMutations"):
        return True
    if "prompt" in output and _systems_joined(output["prompt"]) != _systems_joined(_at(processor.input, "prompt")):
        return True
    return any(key in output and output[key] != _at(processor.input, key) for key in ("messages", "systemMessages"))


def _systems_joined(messages: Any) -> Any:
    """Join neighbouring system messages, as core 1.85 does for some providers, and would do again in a replay."""
    if type(messages) is not list:
        return messages
    joined: list[Any] = []
    for is_system, group in groupby(messages, key=lambda message: _at(message, "role") == "system"):
        if is_system:
            joined.append(
                {"role": "system", "content": "\n\n".join(_plain_text(each.get("content")) for each in group)}
            )
        else:
            joined += group
    return joined


def _context_reasons(tree: _Tree, context: _Span) -> Iterator[str]:
    messages, turns = context.input["messages"], tree.turns(context)
    if _is_altered(context, "input", messages):
        yield "context_altered"
    if not all(map(_is_message, messages)):
        yield "malformed_message"
    elif turns and _was_rewritten(messages, turns[0].input):
        yield "prompt_rewritten"
    if _lacks_system_message(tree, messages):
        yield "prompt_rewritten"
    if len(turns) > 1 and max(_user_messages(turn.input) for turn in turns[1:]) > _user_messages(messages):
        yield "message_joined"


def _lacks_system_message(tree: _Tree, messages: list[Any]) -> bool:
    """Core 1.10 leaves a call's own `system` option out of the context, while the run's processors show it."""
    for processor in tree.members(tree.root, _PROCESSOR):
        if type(shown := _at(processor.output, "messageList", "systemMessages")) is list:
            return len(shown) > sum(_at(message, "role") == "system" for message in messages)
    return False


def _user_messages(messages: Any) -> int:
    """Count what the user wrote. Mastra also gives that role to reminders of its own."""
    if type(messages) is not list:
        return 0
    contents = [each.get("content") for each in messages if type(each) is dict and each.get("role") == "user"]
    return sum(not _plain_text(content).lstrip().startswith("<system-reminder") for content in contents)


def _used_outside_tool(tree: _Tree, statuses: _Statuses, context: _Span | None) -> bool:
    if any(tool.type in _OUTSIDE_TOOLS and tool not in statuses.invented for tool in tree.by_role[_TOOL]):
        return True
    # Core 1.10 writes no span for a provider's tool, nor for a client's, on which the loop ends.
    steps = tree.members(context, _STEP) if context else []
    if any(_at(call, "providerExecuted") for step in steps for call in _list_at(step.output, "toolCalls")):
        return True
    if not steps or statuses.of(tree.root) == _FAILED:
        return False
    invented = {tool.fields["entityId"] for tool in statuses.invented}
    requested = [str(_at(call, "toolName")) for call in _list_at(steps[-1].output, "toolCalls")]
    return sum(name not in invented for name in requested) > len(tree.members(steps[-1], _TOOL))


def _is_message(message: Any) -> bool:
    if type(message) is not dict:
        return False
    return message.get("role") in _MESSAGE_ROLES and type(message.get("content")) in (str, list)


def _was_rewritten(messages: list[_Json], flattened: Any) -> bool:
    if not _differs_from_flattened(messages, flattened):
        return False
    return _differs_from_flattened(_systems_joined(messages), _systems_joined(flattened))


def _differs_from_flattened(messages: list[_Json], flattened: Any) -> bool:
    """Compare what survives in a step's input: the roles, and the system and user text."""
    if type(flattened) is not list or not flattened:
        return False
    if len(flattened) != len(messages):
        return True
    for message, flat in zip(messages, flattened, strict=True):
        if type(flat) is not dict or flat.get("role") != message["role"]:
            return True
        if message["role"] in ("system", "user") and not _same_text(message["content"], flat.get("content")):
            return True
    return False


def _plain_text(content: Any) -> str:
    if type(content) is list:
        return "".join([piece["text"] for piece in content if type(_at(piece, "text")) is str])
    return content if type(content) is str else ""


def _same_text(content: Any, flat: Any) -> bool:
    text = _plain_text(content)
    return text == flat or (type(flat) is str and _without_files(text) == _without_files(flat))


def _replay_metadata(replay: _Replay, declared: bool) -> _Json:
    return {
        "eligible": not replay.codes,
        "history_only_declared": declared,
        "reasons": [_REPLAY_REASONS[code] for code in replay.codes],
        "context_span_id": replay.context.id if replay.context else None,
        "context_input_pointer": "/messages" if replay.context else None,
    }


def _with_envelope(session: _Json, replay: _Replay) -> _Json:
    """Copy a session, with the messages that the model saw as its input, and the server's gate closed if need be."""
    messages = replay.context.input["messages"] if replay.context else []
    envelope = {"version": 1, "source": "recalled", "complete": not replay.codes, "messages": messages}
    gate = {}
    if replay.codes:  # The state "eligible" belongs to another kind of envelope, and the server would refuse it.
        envelope["reason"] = "; ".join(_REPLAY_REASONS[code] for code in replay.codes)
        gate = {"mastra_replay_state": "ineligible", "mastra_replay_reason": replay.codes[0]}
    selector = session["input_text_selector"]
    return session | {
        "inputs": {"mastra_conversation_context": envelope, "supplied_messages": session["inputs"]},
        "input_text_selector": None if selector is None else f"/supplied_messages{selector}",
        "metadata": session["metadata"] | gate,
    }


# ---- 12. Sessions ----------------------------------------------------------------------------------------------------

_LONGEST_QUESTION = 200  # As a column in Kitaru's list of sessions.


class _Session(NamedTuple):
    source_id: str  # The external id before any namespace is hashed into it.
    fields: _Json  # Under Kitaru's names.
    # The fields have these as sentences, while `show` sums them up.
    replay_codes: list[str]
    cost_gaps: list[str]
    other_warnings: list[str]


def _convert(data: bytes, params: _Params, deadline: float = math.inf) -> Iterator[_Session | _Failure]:
    """Convert each trace when its earliest start comes up. A session that starts later waits its turn."""
    _check_size(len(data))
    payload = _Payload(data)
    index = _index(payload)
    yield from index.failures
    queue: list[tuple[datetime, str, list[_Item] | _Session]]  # A trace's copies, or a session that is ready.
    queue = [(index.earliest[trace_id], trace_id, items) for trace_id, items in index.copies.items()]
    heapq.heapify(queue)
    taken_ids = set(index.copies)
    while queue:
        # `fetch` delivers one trace at a time and keeps to the deadline itself, so a lone trace is never dropped.
        if len(index.copies) > 1 and time.monotonic() > deadline:
            yield _out_of_time(left=len(queue), traces=len(index.copies))
            return
        _, source_id, due = heapq.heappop(queue)
        if isinstance(due, _Session):
            yield due
            continue
        try:
            copies = ((item, index.sole_item or payload.decode(item)) for item in due)
            sessions = _convert_trace(source_id, copies, params)
            _check_further_ids(sessions[1:], taken_ids)
        except _Fault as fault:
            yield _Failure(due[0].position, source_id, fault.about(source_id))
            continue
        for session in sessions:
            taken_ids.add(session.source_id)
            heapq.heappush(queue, (session.fields["started_at"], session.source_id, session))


def _convert_trace(trace_id: str, copies: Iterable[tuple[_Item, _Decoded]], params: _Params) -> list[_Session]:
    """The whole path of one trace."""
    trace = _clean(trace_id, copies)
    spans = _read_spans(trace)
    trees = _build_trees(spans, trace_id, params.reattach)
    rows = _read_rows(trace, spans)
    sessions: list[_Session] = []
    for tree, own_rows in zip(trees, _share_rows(rows, trees, trace.warnings), strict=True):
        statuses = _find_statuses(tree)
        usage = _count_usage(tree, rows.metrics)
        nodes = _map_nodes(tree, statuses, usage, trace_id)
        replay = _assess_replay(tree, statuses, params.history_only)
        source_id = f"{trace_id}:{tree.root.id}" if sessions else trace_id  # The earliest keeps the trace id.
        sessions.append(_session(source_id, tree, statuses, usage, nodes, replay, own_rows, params))
    return sessions


def _out_of_time(left: int, traces: int) -> _Failure:
    done = max(traces - left, 0)
    remedy = (
        f"divide the file with `importer.py split --max-traces {max(done // 2, 1)}` and import the parts, "
        "which skips the sessions that Kitaru has"
    )
    return _Failure(done + 1, None, f"{_OUT_OF_TIME}, with {_counted(left, 'trace')} left; {remedy}")


def _check_further_ids(sessions: list[_Session], taken_ids: set[str]) -> None:
    for session in sessions:
        problem = "another session has that id" if session.source_id in taken_ids else _id_problem(session.source_id)
        if problem:
            root_id = session.fields["nodes"][0]["external_id"]
            raise _SpanFault(root_id, "spanId", f"it is part of its session's id, and {problem}")


def _share_rows(rows: _Rows, trees: list[_Tree], trace_warnings: list[str]) -> list[_Rows]:
    """Scores and feedback go to the session that holds their span. All else goes to the trace's first."""
    shares = [_Rows(rows.metrics, [], [], []) for _ in trees]
    shares[0].warnings.extend(trace_warnings + rows.warnings)
    if rows.scores or rows.feedback:
        holders = {span.id: share for tree, share in zip(trees, shares, strict=True) for span in tree.spans}
        for row in rows.scores:
            holders.get(row.get("spanId", ""), shares[0]).scores.append(row)
        for row in rows.feedback:
            holders.get(row.get("spanId", ""), shares[0]).feedback.append(row)
    return shares


def _session(
    source_id: str,
    tree: _Tree,
    statuses: _Statuses,
    usage: _Usage,
    nodes: list[_Json],
    replay: _Replay,
    rows: _Rows,
    params: _Params,
) -> _Session:
    root, last = tree.root, tree.segments[-1]
    whose = _whose_run(root)
    warnings = [*_span_warnings(tree), *_changed_answer_warnings(tree), *rows.warnings]
    cost_warnings = [_about_span(span, f"cost: missing, as {gap}") for span, gap in usage.cost_gaps.items()]
    mastra = {
        "format": "getTrace",
        "verified_core_version": "1.51.0",
        "trace_id": nodes[0]["trace_id"],
        "source_namespace": params.namespace,
        **whose,
        "finish_reason": _last_finish_reason(tree),
        "node_count": len(nodes),
        "root_span_id": root.id,
        "root_count": len(tree.trace_roots),
        "question": _question(root.input, nodes[0].get("input_text_selector")),
        "cost_source": usage.cost_source,
        "cost_complete": usage.cost_complete,
        "scores": [_score(row) for row in rows.scores],
        "feedback": [_feedback(row) for row in rows.feedback],
        "warnings": warnings + cost_warnings,
        "replay": _replay_metadata(replay, params.history_only),
    }
    error, stack = statuses.errors.get(last), _text_or_none(_at(last.fields, "error", "stack"))
    fields = {
        "external_id": _external_id(source_id, params.namespace),
        "name": _session_name(root, whose),
        "framework": "mastra",
        "status": statuses.of(last),
        "error": f"{error}\n{stack}" if stack else error,
        "started_at": root.started,
        "ended_at": last.ended,
        "inputs": root.input,
        "outputs": last.output,
        "input_text_selector": nodes[0].get("input_text_selector"),
        "output_text_selector": _output_selector(last.output),
        "metadata": {"mastra": mastra},
        "nodes": nodes,
    }
    if params.history_only:
        fields = _with_envelope(fields, replay)
    return _Session(source_id, fields, replay.codes, _why_cost_is_missing(tree, usage, rows), warnings)


def _why_cost_is_missing(tree: _Tree, usage: _Usage, rows: _Rows) -> list[str]:
    if usage.cost_complete:
        return []
    if not usage.tokens_complete:
        return ["a model call did not report its tokens"]
    if usage.cost_gaps:
        return list(dict.fromkeys(usage.cost_gaps.values()))
    if rows.metrics or any(_stated_cost(span) is not None for span in tree.by_role[_GENERATION]):
        return ["Mastra's figures leave out some calls, include others or are not in USD"]
    return ["the file has no metrics for it, which `fetch` brings from DuckDB, ClickHouse and Postgres vNext"]


def _external_id(source_id: str, namespace: str | None) -> str:
    if namespace is None:
        return source_id
    import hashlib

    return hashlib.sha256(json.dumps([namespace, source_id]).encode()).hexdigest()


def _whose_run(root: _Span) -> _Json:
    def text(field: str) -> str | None:
        return _text_or_none(root.fields.get(field) or root.metadata.get(field))

    tags = root.fields.get("tags")
    return {
        "conversation_id": _thread_id(root),
        "invocation_started_at": root.started.isoformat(),
        "instructions": root.attributes.get("instructions"),
        "entity_id": _text_or_none(root.fields.get("entityId")),
        "user_id": text("userId"),
        "resource_id": text("resourceId"),
        "environment": text("environment"),
        "experiment_id": text("experimentId"),
        "tags": tags if type(tags) is list else [],
    }


def _user(mastra: Any) -> Any:
    return _at(mastra, "user_id") or _at(mastra, "resource_id")


def _session_name(root: _Span, whose: _Json) -> str:
    """Kitaru can filter on a session's name, but not on its metadata."""
    labels = {"user": _user(whose), "thread": whose["conversation_id"]}
    return root.name + "".join(f" {label}={value}" for label, value in labels.items() if value)


def _question(inputs: Any, selector: str | None) -> str | None:
    text = None if selector is None else _selected(inputs, selector)
    return text[:_LONGEST_QUESTION] if text and _is_real_text(text) else None


def _last_finish_reason(tree: _Tree) -> str | None:
    """A workflow has that of the agent in it that ended last."""
    last = tree.segments[-1]
    if last.type == _WORKFLOW:
        last = max(tree.by_role[_AGENT], key=lambda agent: agent.ended or agent.started, default=last)
    return _finish_reason(tree, last)


def _score(row: _Json) -> _Json:
    return {"scorer": row["scorerId"], "score": row["score"], "reason": row.get("reason"), "span_id": row.get("spanId")}


def _feedback(row: _Json) -> _Json:
    source = row.get("feedbackSource") or row.get("source")
    return {"type": row["feedbackType"], "value": row["value"], "comment": row.get("comment"), "source": source}


def _span_warnings(tree: _Tree) -> Iterator[str]:
    for span in filter(attrgetter("repaired"), tree.spans):
        for field in span.repaired:
            yield _about_span(span, f"{_quote(field)}: {_REPAIRED}")
    for span in tree.reattached:
        host = _quote(tree.parents[span].id)
        yield _about_span(span, f"parentSpanId: {_quote(span.parent_id)} is absent; reattached under {host}")
    if tree.root.type == _GENERATION and tree.root.parent_id:
        yield _about_span(
            tree.root, f"parentSpanId: its run {_quote(tree.root.parent_id)} is absent, so it is the root"
        )
    for agent in _subagents(tree):
        if len(agent.fields.get("entityId", "")) > _MAX_SUBAGENT_ID_CHARS:
            yield _about_span(agent, f"entityId: subagent_id holds only its first {_MAX_SUBAGENT_ID_CHARS} characters")


def _changed_answer_warnings(tree: _Tree) -> Iterator[str]:
    """A run records its answer before its output processors see it."""
    run = tree.segments[-1]
    recorded = _at(run.output, "text")
    for processor in _answer_processors(tree, run):
        returned = _answer_in(processor.output)
        if returned is not None and returned not in (recorded, _answer_in(processor.input)):
            changer = f"the processor {_quote(processor.fields.get('entityId'))}"
            yield _about_span(processor, f"output: {changer} returned another answer than the session has")


def _answer_processors(tree: _Tree, run: _Span) -> Iterator[_Span]:
    """Yield the processors that were handed the run's answer: after its last step, or as its result."""
    last_steps = tree.members(tree.main_generation(run) or run, _STEP)[-1:]
    for owner in (*last_steps, run):
        for processor in tree.members(owner, _PROCESSOR):
            is_custom = processor.fields.get("entityId") not in _PROCESSORS_THAT_KEEP_THE_CONTEXT
            is_after_step = processor.fields.get("entityType") == "output_step_processor"
            if is_custom and (is_after_step or _is_result_processor(processor)):
                yield processor


def _answer_in(payload: Any) -> str | None:
    """Return what the assistant says in a processor's input or output, if that shows messages."""
    messages = _at(payload, "messages")
    if type(messages) is not list:
        return None
    contents = [message.get("content") for message in messages if _at(message, "role") == "assistant"]
    return "".join(_plain_text(_at(each, "parts") or _at(each, "content") or each) for each in contents)


# ---- 13. Kitaru ------------------------------------------------------------------------------------------------------
# Kitaru's worker takes only its own classes. Where Kitaru is absent, our records have the same attributes.

_NO_TOKENS = dict.fromkeys(name for name, _, _ in _COUNTERS)
_NODE_DEFAULTS = dict.fromkeys(
    "error input_text_selector output_text_selector system_prompt_selector requested_model model model_provider "
    "model_params tokens cost tool_name subagent_id".split()
)
_MAX_EVALUATION_NAME = 240  # Kitaru takes 255, and a repeated name gets a number.
# Evaluations are the only columns that Kitaru's list of sessions can gain. Each shows a key of `metadata.mastra`.
_COLUMN_EVALUATIONS = {"mastra.question": "question", "mastra.user": "user_id", "mastra.thread": "conversation_id"}


class _Verdict(NamedTuple):
    """An evaluation, before its name is made unique."""

    name: str
    value: str | float
    explanation: str | None = None


_NO_VERDICT = _Verdict("mastra_scores", "none", "Mastra held no score or feedback for this run when it was imported.")


def parse(payload: bytes, params: Mapping[str, Any] | None = None) -> Iterator[Any]:
    """Yield a session for each invocation, in order of start time, and a failure for each bad trace.

    Items are Kitaru's `ImportedSession` and `ImportFailure` where Kitaru is installed, and records with the same
    attributes elsewhere. `InvalidImport` is raised before any item, for bad `params` or a payload without a trace.
    """
    make_session, make_failure = _output_classes()
    in_worker = _in_worker()

    def make(item: _Session | _Failure) -> Any:
        if isinstance(item, _Failure):
            return make_failure(**item._asdict())
        if in_worker:
            return make_session(item.fields | {"nodes": _in_order_of_start(item.fields["nodes"])})
        return make_session(item.fields)

    yield from _without_collector(map(make, _convert(payload, _check_params(params or {}), _task_deadline())))


def _in_order_of_start(nodes: list[_Json]) -> list[_Json]:
    """Kitaru serves nodes by their start, and its diagnostics find fault unless they also arrived in that order."""
    starts = {None: _FIRST_INSTANT}
    for node in nodes:  # Still, no node may arrive before its parent.
        starts[node["external_id"]] = max(node["started_at"], starts[node["parent_external_id"]])
    return sorted(nodes, key=lambda node: starts[node["external_id"]])


def evaluate(view: Any) -> list[Any]:
    """Report a session's scores, feedback, question, user and thread as evaluations. `view` is a `SessionView`."""
    try:
        from kitaru.task.evaluator import EvaluationResult
    except ImportError:
        EvaluationResult = _Record
    session = view.session
    mastra = _at(session.metadata, "mastra") or {}
    if "question" not in mastra:  # Format 2 has it only in the inputs.
        with suppress(LookupError, TypeError, ValueError, AttributeError):
            mastra = mastra | {"question": _question(session.inputs, session.input_text_selector)}
    return [EvaluationResult(**evaluation) for evaluation in _evaluations(_verdicts(mastra), taken=())]


def _verdicts(mastra: Any) -> list[_Verdict]:
    """List all that a session's `metadata.mastra` says of it. Kitaru takes no empty list."""
    verdicts = _judgements(_at(mastra, "scores") or [], _at(mastra, "feedback") or [])
    shown = {name: _at(mastra, key) for name, key in _COLUMN_EVALUATIONS.items()}
    shown["mastra.user"] = _user(mastra)
    verdicts += [_Verdict(name, value) for name, value in shown.items() if value]
    return verdicts or [_NO_VERDICT]


def _judgements(scores: list[_Json], feedback: list[_Json]) -> list[_Verdict]:
    given = [(row["scorer"], row["score"], row["reason"]) for row in scores]
    given += [(f"feedback.{row['type']}", row["value"], row["comment"]) for row in feedback]
    return [
        _Verdict(_evaluation_name(name), float(value) if type(value) is int else value, _text_or_none(reason))
        for name, value, reason in given
    ]


def _evaluation_name(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9_.-]+", "_", text)[:_MAX_EVALUATION_NAME].strip("_.-") or "score"


def _evaluations(verdicts: list[_Verdict], taken: Iterable[str]) -> list[_Json]:
    """Put verdicts in Kitaru's form. A name that is taken gets the next free number."""
    names, evaluations = set(taken), []
    uses: Counter[str] = Counter()
    for stem, verdict, explanation in verdicts:
        name = stem
        while name in names:
            uses[stem] += 1
            name = f"{stem}.{uses[stem] + 1}"
        names.add(name)
        score, value = (None, verdict) if type(verdict) is str else (verdict, None)
        evaluations.append({"name": name, "score": score, "value": value, "explanation": explanation})
    return evaluations


def _without_collector(items: Iterator[_T]) -> Iterator[_T]:
    """Pause the cycle collector while each item is made: it would rescan a large trace many times, to no end."""
    while True:
        was_enabled = gc.isenabled()
        gc.disable()
        try:
            item = next(items, None)
        finally:
            if was_enabled:
                gc.enable()
        if item is None:
            return
        yield item


@cache
def _output_classes() -> tuple[Callable[[_Json], Any], Callable[..., Any]]:
    try:
        from kitaru.task.importer import ImportedNode, ImportedSession, ImportFailure
    except ImportError:
        return _session_record, _Record
    if "parent_external_id" not in ImportedNode.model_fields:
        raise InvalidImport("the installed Kitaru is too old for this importer; upgrade it to 0.27 or later")
    return ImportedSession.model_validate, ImportFailure


class _Record(SimpleNamespace):
    """A session, node, token count, failure or evaluation, with the attributes of Kitaru's class for it."""

    def model_dump_json(self) -> str:
        return _compact(vars(self)).decode()


def _json_form(value: _Record | datetime | Decimal) -> object:
    if isinstance(value, datetime):
        return value.isoformat().replace("+00:00", "Z")
    return vars(value) if isinstance(value, _Record) else str(value)


def _compact(value: Any) -> bytes:
    return json.dumps(value, default=_json_form, separators=(",", ":"), check_circular=False).encode()


def _session_record(session: _Json) -> _Record:
    return _Record(**session | {"nodes": [_node_record(node) for node in session["nodes"]]})


def _node_record(node: _Json) -> _Record:
    record = _Record()
    record.__dict__.update({**_NODE_DEFAULTS, "reasoning_selectors": [], "links": [], "children": [], **node})
    if record.tokens:
        record.tokens = _Record(**_NO_TOKENS | record.tokens)
    return record


# ---- 14. HTTP --------------------------------------------------------------------------------------------------------

_SILENCE_SECONDS, _REQUEST_SECONDS = 30, 60
_RETRY_DELAYS = (0.25, 0.5, 1, 2, 4)  # A request that fails while others succeed gets one more try for each.
_TRANSIENT_STATUSES = (408, 500, 502, 503, 504, *range(520, 531))  # The last are Cloudflare's.
_PAUSE_AFTER_REFUSAL = 1
_PATIENCE_SECONDS = 120  # How long an outage or a rate limit is waited out.
_FIRST_PATIENCE_SECONDS = 3  # Until the server has answered once, as the address may simply be wrong.

_Announce = Callable[[str], None]  # Tells a person who is watching why nothing happens.


class _Stop(Exception):
    """The work as a whole cannot go on."""


class _BadConnection(_Stop):
    """Every request would meet this fault."""


class _Transient(Exception):
    """A request failed, and another try may succeed."""

    def __init__(self, problem: str, retry_after: float | None = None) -> None:
        super().__init__(problem)
        self.retry_after = retry_after  # Set, if only to 0, where the server asked its clients to slow down.


class _Hindered(_Fault):
    """The cause lies in a server or on the way to it, not in the trace."""


class _KeptFailing(_Hindered):
    """A request used up its tries while the server answered others."""


class _WrongServer(_Hindered):
    """The answer is not the API's. The address may be wrong, or a proxy may answer while the server restarts."""

    def __init__(self, answer: str, api: _Api) -> None:
        super().__init__(f"{answer} but is not {api.name}'s API; {api.if_wrong_server}")
        self.answer = answer


class _Refused(_Hindered):
    """The server takes the request for a bad one, or the token may not make it."""

    def __init__(self, answer: str) -> None:
        super().__init__(f"{answer}; see the server's log")
        self.answer = answer


class _Api(NamedTuple):
    """Where a server's connection is set, and the remedy for each way in which it can be wrong."""

    name: str
    url_variable: str
    token_variable: str
    other_headers: dict[str, str]  # By the variable that holds each one's value.
    if_malformed: str
    if_wrong_server: str
    if_unauthorised: str


class _Response(NamedTuple):
    status: int
    body: bytes
    retry_after: float | None


class _Http:
    """Requests to one origin, from many threads that pause together. It knows nothing of traces."""

    def __init__(self, base: str, headers: dict[str, str], deadline: float, announce: _Announce) -> None:
        self.base, self.announce = base, announce
        self.has_answered = False  # True once an attempt has worked, which shows that this is the right server.
        self._headers, self._deadline = headers, deadline
        self._opener = _same_origin_opener(base)
        self._clock_offset = 0.0  # From our clock to the server's.
        self._paused_until = 0.0
        self._outage_began: float | None = None
        self._stop: _Stop | None = None
        self._stopped = threading.Event()

    def now(self) -> datetime:
        """Return the time by the server's clock."""
        return datetime.fromtimestamp(time.time() + self._clock_offset, UTC)

    def stop(self, reason: _Stop) -> _Stop:
        """End all waits and refuse all further requests. Return the reason that was given first."""
        self._stop = self._stop or reason
        self._stopped.set()
        return self._stop

    def check_deadline(self, after: float = 0) -> None:
        if time.monotonic() + after > self._deadline:
            raise _Stop(_OUT_OF_TIME)

    def wait(self, seconds: float) -> None:
        self.check_deadline(after=max(seconds, 0))
        self._stopped.wait(max(seconds, 0))
        if self._stop:
            raise self._stop

    def request(self, path: str, body: bytes | None) -> _Response:
        """Try once, when any pause is over: a GET, or a POST of this JSON."""
        from http.client import HTTPException

        self._sit_out_pause()
        deadline = min(time.monotonic() + _REQUEST_SECONDS, self._deadline)
        try:
            return _run_until(deadline, lambda: self._exchange(path, body, deadline))
        except (OSError, HTTPException, ValueError, OverflowError) as error:
            cause = getattr(error, "reason", error)
            raise _Transient(f"no answer from {self.base} ({_quote(str(cause))})") from None

    def persist(self, attempt: Callable[[], _T], others_succeed: Callable[[], bool]) -> _T:
        """Repeat `attempt` until it works. Raise `_Fault` if it alone fails, and `_Stop` if an outage lasts."""
        own_delays = iter(_RETRY_DELAYS)
        shared_delays = chain(_RETRY_DELAYS, repeat(_RETRY_DELAYS[-1]))
        while True:
            self._sit_out_pause()
            began = time.monotonic()
            try:
                result = attempt()
            except _Transient as fault:
                if fault.retry_after is not None or not self.confirm(others_succeed):
                    self._pause_all(fault, next(shared_delays), began)
                elif delay := next(own_delays, None):
                    self._outage_began = None
                    self.wait(delay)
                else:
                    raise _KeptFailing(f"{fault}; see the server's log, and try again later") from None
            else:
                self._outage_began, self.has_answered = None, True
                return result

    def confirm(self, is_up: Callable[[], bool]) -> bool:
        """Ask whether the server is up, which also shows that it is the right one."""
        answer = is_up()
        self.has_answered = self.has_answered or answer
        return answer

    def _sit_out_pause(self) -> None:
        self.wait(0)
        while (pause := self._paused_until - time.monotonic()) > 0:
            self.wait(pause)

    def _pause_all(self, fault: _Transient, delay: float, began: float) -> None:
        now = time.monotonic()
        if self._outage_began is None and self.has_answered:
            self.announce(f"pausing, as {fault}")
        outage_began = self._outage_began = self._outage_began or began
        if fault.retry_after is None:
            patience = _PATIENCE_SECONDS if self.has_answered else _FIRST_PATIENCE_SECONDS
            if now - outage_began > patience:
                raise self.stop(_BadConnection(f"{fault}; check the address and the server"))
        elif began - outage_began + fault.retry_after > _PATIENCE_SECONDS:
            advice = f"for {fault.retry_after:.0f} s" if fault.retry_after else "or lower the concurrency"
            raise self.stop(_Stop(f"{fault}; wait {advice}"))
        self._paused_until = max(self._paused_until, now + max(delay, fault.retry_after or 0))

    def _exchange(self, path: str, sent: bytes | None, deadline: float) -> _Response:
        from urllib.error import HTTPError
        from urllib.request import Request

        headers = self._headers if sent is None else self._headers | {"Content-Type": "application/json"}
        try:
            response = self._opener.open(Request(self.base + path, sent, headers), timeout=_SILENCE_SECONDS)
        except HTTPError as error:
            response = error
        self._set_clock(_http_date(response.headers.get("Date")))
        body = io.BytesIO()
        with response:
            while block := response.read1(_MIB):
                body.write(block)
                if time.monotonic() > deadline:
                    raise TimeoutError("timed out")
                if body.tell() > _MAX_PAYLOAD_BYTES:
                    raise _Fault(f"the answer is over {_MAX_PAYLOAD_BYTES // _MIB} MiB, which is too large to import")
        return _Response(response.status, body.getvalue(), self._retry_after(response.headers.get("Retry-After")))

    def _set_clock(self, server_date: datetime | None) -> None:
        """A Date has whole seconds, and Node reuses it for one more. While our clock fits that, it is the finer one."""
        if server_date and not 0 <= (self.now() - server_date).total_seconds() <= 2:
            self._clock_offset = server_date.timestamp() - time.time()

    def _retry_after(self, header: str | None) -> float | None:
        if header and header.strip().isdecimal():
            return float(header)
        date = _http_date(header)
        return max((date - self.now()).total_seconds(), 0) if date else None


class _Client:
    """Calls to one server's JSON API. A subclass has the routes, and knows the faults that the server itself names."""

    def __init__(
        self, api: _Api, connection: Mapping[str, str], root: str, probe: str, deadline: float, announce: _Announce
    ) -> None:
        base = f"{connection.get(api.url_variable, '').strip().rstrip('/')}/{root}"
        if not re.fullmatch(r"https?://([\w.-]+|\[[\da-fA-F:]+\])(:\d{1,5})?/[\w./~%-]*", base, re.ASCII):
            raise InvalidImport(api.if_malformed)
        self.http: Final = _Http(base, _headers(api, connection), deadline, announce)
        self._api, self._token = api, connection.get(api.token_variable, "").strip()
        self._probe = probe  # A request that works while the server is up.

    def _said(self, answer: _Json) -> str:
        """Return the server's own words in an answer that reports an error."""
        raise NotImplementedError

    def _own_fault(self, path: str, status: int, value: Any, answer: str) -> Exception | None:
        raise NotImplementedError

    def _call(self, expected: type[_T], path: str, body: bytes | None = None) -> _T:
        """Return a route's JSON. Raise `_Fault` if this request failed, and `_Stop` if every one would."""

        def try_while_up() -> _T:
            try:
                return self._try(expected, path, body)
            except (_WrongServer, _Refused) as fault:
                if self.http.confirm(self._is_up):
                    raise
                raise _Transient(fault.answer) from None

        def try_twice() -> _T:
            """A proxy may answer in the server's place for a moment, so such an answer must come again."""
            try:
                return try_while_up()
            except _Refused:
                self.http.wait(_PAUSE_AFTER_REFUSAL)
            except _WrongServer:
                pass
            return try_while_up()

        return self.http.persist(try_twice, self._is_up)

    def _is_up(self) -> bool:
        """Tell an outage from a fault of one request."""
        try:
            self._try(dict, self._probe, None)
        except (_Transient, _WrongServer, _Refused):
            return False
        except _Fault:
            pass
        return True

    def _try(self, expected: type[_T], path: str, body: bytes | None) -> _T:
        response = self.http.request(path, body)
        value = _json_or_none(response.body)
        if response.status in (200, 201) and isinstance(value, expected):
            return value
        answer = f"{self.http.base} answered HTTP {response.status}"
        if type(value) is dict:  # The server might echo the token.
            said = self._said(value).replace(self._token, _MASK) if self._token else self._said(value)
            answer += f" ({_quote(_mask_text(said, in_error=True))})"
        raise self._own_fault(path, response.status, value, answer) or self._common_fault(response, answer)

    def _common_fault(self, response: _Response, answer: str) -> Exception:
        status = response.status
        if status == 401 or (status == 403 and not self.http.has_answered):
            return self.http.stop(_BadConnection(f"{answer}; {self._api.if_unauthorised}"))
        if transient := _transient(response, answer):
            return transient
        if status in (200, 404, 501):
            return self._or_bad_connection(_WrongServer(answer, self._api))
        if 300 <= status < 400:
            problem = f"{answer}, a redirect that is not followed; set {self._api.url_variable} to the final address"
            return self._or_bad_connection(_Hindered(problem))
        return _Refused(answer) if status in (400, 403) else _Hindered(f"{answer}; see the server's log")

    def _or_bad_connection(self, fault: _Fault) -> Exception:
        """Only once the server has answered does a fault of one request say nothing about the others."""
        return fault if self.http.has_answered else _BadConnection(str(fault))


def _headers(api: _Api, connection: Mapping[str, str]) -> dict[str, str]:
    headers = {"Accept": "application/json", "User-Agent": f"mastra-importer/{__version__}"}
    for variable, header in {api.token_variable: "Authorization", **api.other_headers}.items():
        if value := connection.get(variable, "").strip():
            if not re.fullmatch("[!-~]+", value):
                raise InvalidImport(f"{variable} holds a space or a character that no header can; set the bare value")
            headers[header] = f"Bearer {value}" if variable == api.token_variable else value
    return headers


def _transient(response: _Response, answer: str) -> _Transient | None:
    """Return the fault of an unusable response, if another try may mend it."""
    if response.status == 429:
        return _Transient(answer, response.retry_after or 0)
    if response.status in _TRANSIENT_STATUSES:
        return _Transient(answer, response.retry_after)
    if response.status in (200, 201) and response.body.lstrip()[:1] in (b"{", b"[", b""):
        return _Transient(f"{answer} with JSON that is cut short or unreadable")
    return None


def _run_until(deadline: float, work: Callable[[], _T]) -> _T:
    """A socket's timeout covers neither a name's lookup nor headers that drip, so wait for a thread instead."""
    from concurrent.futures import Future, wait

    result: Future[_T] = Future()

    def run() -> None:
        try:
            result.set_result(work())
        except Exception as error:
            result.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    if not wait([result], timeout=max(deadline - time.monotonic(), 0)).done:
        raise TimeoutError("timed out")
    return result.result()


def _http_date(header: str | None) -> datetime | None:
    from email.utils import parsedate_to_datetime

    try:
        date = parsedate_to_datetime(header or "")
    except (ValueError, OverflowError):
        return None
    return date.replace(tzinfo=date.tzinfo or UTC)


def _same_origin_opener(base: str) -> OpenerDirector:
    from urllib.request import BaseHandler, HTTPRedirectHandler, HTTPSHandler, build_opener

    class SameOriginRedirects(HTTPRedirectHandler):
        def redirect_request(self, request: Any, *response: Any) -> Any:
            same_origin = urlsplit(response[-1])[:2] == urlsplit(request.full_url)[:2]
            is_safe = same_origin and request.data is None  # A POST would be repeated as a GET.
            return super().redirect_request(request, *response) if is_safe else None

    handlers: list[BaseHandler] = [SameOriginRedirects()]
    if base.startswith("https:"):
        import ssl

        handlers.append(HTTPSHandler(context=ssl.create_default_context()))  # Or each request loads the certificates.
    return build_opener(*handlers)


@contextmanager
def _threads(number: int) -> Iterator[ThreadPoolExecutor]:
    """A pool whose end waits for no request."""
    from concurrent.futures import ThreadPoolExecutor

    pool = ThreadPoolExecutor(number)
    try:
        yield pool
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _in_threads(work: Callable[[_T], _R], items: Iterator[_T], number: int) -> Iterator[_R]:
    """Yield each item's result in order, and take only a few items ahead of that."""
    with _threads(number) as pool:
        yield from (job.result() for job in _read_ahead((pool.submit(work, item) for item in items), 2 * number))


def _read_ahead(items: Iterator[_T], distance: int) -> Iterator[_T]:
    """Stay ahead of the consumer. If the source stops, pass on what it gave before passing on its reason."""
    ahead: deque[_T] = deque()
    try:
        for item in items:
            ahead.append(item)
            if len(ahead) == distance:
                yield ahead.popleft()
    except _Stop:
        yield from ahead
        raise
    yield from ahead


# ---- 15. Mastra's routes ---------------------------------------------------------------------------------------------

_MASTRA_API = _Api(
    name="Mastra",
    url_variable="MASTRA_API_URL",
    token_variable="MASTRA_API_TOKEN",
    other_headers={"MASTRA_PROJECT_ID": "X-Mastra-Project-Id"},
    if_malformed="set MASTRA_API_URL (or --url) to an address such as http://localhost:4111, with no password or "
    "query in it, and MASTRA_API_PREFIX, if needed, to a path such as /api",
    if_wrong_server="leave the prefix out of MASTRA_API_URL, and set MASTRA_API_PREFIX if it is not /api",
    if_unauthorised="set MASTRA_API_TOKEN to a token that may read traces (and MASTRA_PROJECT_ID, if hosted)",
)
_NOT_SUPPORTED = r"(?i)does not support|observability.*not (available|support)"  # Core 1.51 says so with a 500.
_PAGE_SIZE = 100  # The most that Mastra serves.
_MOST_STALLED_PAGES = 3  # Empty, or the same as the one before.
_MOST_PAGES = 1000  # Of one instant's spans, or of one trace's rows.
_ROUTE_FAULT_SECONDS = 60  # How long a route that fails is not asked again.
_OPTIONAL_ROUTES = (*_ROW_KINDS, "branches")
_ROUTE_FILTERS = {"metrics": {"name": json.dumps(_TOTAL_METRICS)}}  # Every request for the route has these.
_SPAN_SCORES = "span scores"  # The route of a run's own scores, which every store has.
_MILLISECOND = timedelta(milliseconds=1)  # The grain of Mastra's times.
# Stores order a tie at random, so paging by offset shows some of its rows twice and others never. Which ones, changes
# with the order and with where the pages divide, so after both directions come sizes that share no factor.
_TIE_PAGE_SIZES = (100, 100, 97, 89, 83, 79, 73, 71, 67, 61, 59, 53, 47, 43, 41, 37)
_DIRECTIONS = [{"direction": "ASC"}, {"direction": "DESC"}]
_SPAN_ORDERS = [{"field": field, **direction} for field in ("startedAt", "endedAt") for direction in _DIRECTIONS]


class _NotFound(_Fault):
    """Mastra has no such trace."""


class _NoRoute(_Hindered):
    """The server or its store has no such route."""


class _TooMany(_Fault):
    """A listing has more rows than are worth reading."""


class _Page(NamedTuple):
    rows: list[_Json]
    has_more: bool
    total: int | None


class _Listed(NamedTuple):
    """A span or row that a listing shows, or the news that those of one instant could not all be listed."""

    time: datetime
    row: _Json | None
    is_branch: bool = False  # It may lie at any depth.


def _iso(instant: datetime) -> str:
    return instant.isoformat(timespec="milliseconds").replace("+00:00", "Z")


class _Mastra(_Client):
    """Mastra's observability routes, at the connection's address and nowhere else."""

    def __init__(
        self,
        connection: Mapping[str, str],
        skip: Iterable[str],
        deadline: float,
        announce: _Announce = lambda text: None,
    ) -> None:
        prefix = (connection.get("MASTRA_API_PREFIX") or "/api").strip().strip("/")
        root = f"{prefix}/observability".lstrip("/")
        super().__init__(_MASTRA_API, connection, root, "/traces?page=0&perPage=1", deadline, announce)
        self.project: Final = connection.get("MASTRA_PROJECT_ID", "").strip()
        self._has_route = dict.fromkeys(skip, False)
        if "scores" in self._has_route:
            self._has_route[_SPAN_SCORES] = False
        self._route_faults: dict[str, tuple[str, float]] = {}
        self._route_lock = threading.Lock()

    def greet(self) -> None:
        """Make a first, small request, which sets the clock."""
        self._ask_for_nothing("traces")

    def trace(self, trace_id: str) -> _Json:
        trace = self._get(f"/traces/{quote(trace_id, safe='')}")
        if trace.get("traceId") != trace_id or _wrong_file_kind(trace):
            raise _Hindered("the server answered with something other than this full trace; check the id")
        return trace

    def has_route(self, name: str) -> bool:
        """Tell whether the store has one of the optional routes, and it is not skipped."""

        def ask() -> None:
            fault, forgotten_at = self._route_faults.get(name, (None, 0))
            if fault and time.monotonic() < forgotten_at:  # Or each trace would wait for its own tries.
                raise _KeptFailing(fault)
            try:
                self._ask_for_nothing(name)
            except _KeptFailing as error:
                fault = f"/{name}: {error}, or do without it: --skip {name}"
                self._route_faults[name] = fault, time.monotonic() + _ROUTE_FAULT_SECONDS
                raise _KeptFailing(fault) from None

        return self._learn_route(name, ask)

    def rows(self, kind: str, filters: _Json) -> list[_Json]:
        """Return the few metrics, scores or feedback rows that pass these filters."""
        with self._access_to(kind):
            return self._all_rows(f"/{kind}", kind, filters)

    def span_scores(self, trace_id: str, span_id: str) -> list[_Json]:
        route = f"/traces/{quote(trace_id, safe='')}/{quote(span_id, safe='')}/scores"
        is_there = self._learn_route(_SPAN_SCORES, lambda: self._page(route, "scores", {}, 0, size=1))
        return self._all_rows(route, "scores", {}) if is_there else []

    def newest(self, name: str, filters: _Json) -> list[_Json]:
        """Return one page of roots or of branches."""
        return self._page(f"/{name}", _list_key(name), filters, 0).rows

    def by_time(
        self, name: str, filters: _Json, since: datetime, until: datetime, most_rows: float = math.inf
    ) -> Iterator[_Listed]:
        """Page by time, oldest first, as offsets shift when retention deletes rows. A row may come more than once."""
        cursor = since.replace(microsecond=since.microsecond // 1000 * 1000)
        with self._access_to(name):
            while cursor < until:
                listed, page = self._page_from(name, filters, cursor, until)
                yield from (each for each in listed if since <= each.time < until)  # Mastra includes both ends.
                if not page.has_more:
                    return
                if (page.total or 0) > most_rows or most_rows < _PAGE_SIZE:
                    raise _TooMany(f"/{name} has too many rows")
                most_rows -= _PAGE_SIZE - 1  # The last row comes again.
                if listed[-1].time > cursor:
                    cursor = listed[-1].time
                else:
                    yield from (each for each in self._tie(name, filters, cursor) if since <= each.time or not each.row)
                    cursor += _MILLISECOND

    def _page_from(self, name: str, filters: _Json, cursor: datetime, until: datetime) -> tuple[list[_Listed], _Page]:
        order = {"field": _time_field(name), "direction": "ASC"}
        pages = self._pages(f"/{name}", _list_key(name), filters | order | _between(name, cursor, until), _PAGE_SIZE)
        page = next(page for page in pages if page.rows or not page.has_more)
        served = [self._listed(name, row) for row in page.rows]
        listed = sorted(served, key=attrgetter("time"))
        if page.has_more and (served[0].time > served[-1].time or listed[-1].time < cursor):
            raise self._not_paging()  # It ignores the order or the range, so the rest would be skipped.
        return listed, page

    def _tie(self, name: str, filters: _Json, instant: datetime) -> Iterator[_Listed]:
        """List what fills more than a page with one instant."""
        orders = _DIRECTIONS if name in _ROW_KINDS else _SPAN_ORDERS
        at_instant = filters | _between(name, instant, instant)
        rows, is_whole = self._list_in_full(f"/{name}", _list_key(name), at_instant, orders)
        listed = (self._listed(name, row) for row in rows)
        yield from (each for each in listed if each.time == instant)
        if not is_whole:
            yield _Listed(instant, None)

    def _listed(self, name: str, row: _Json) -> _Listed:
        instant = _zoned_time(row.get(_time_field(name)))
        if not instant or not (name in _ROW_KINDS or _is_name(row.get("traceId"))):  # A row may belong to no trace.
            raise self._not_paging()
        return _Listed(instant, row, is_branch=name == "branches")

    def _learn_route(self, name: str, ask: Callable[[], object]) -> bool:
        """Let one request find out whether the store has a route, and keep to that answer."""
        with self._route_lock:
            if name not in self._has_route:
                try:
                    ask()
                except (_NoRoute, _WrongServer):
                    self._has_route[name] = False
                except _Refused as refusal:
                    raise self._stop_for("scores" if name == _SPAN_SCORES else name, refusal) from None
                else:
                    self._has_route[name] = True
            return self._has_route[name]

    @contextmanager
    def _access_to(self, name: str) -> Iterator[None]:
        """Tell a refusal of one request from a refusal of its whole route."""
        try:
            yield
        except _Refused:
            try:
                if name in _OPTIONAL_ROUTES:
                    self._ask_for_nothing(name)
            except _Refused as refusal:
                raise self._stop_for(name, refusal) from None
            raise

    def _stop_for(self, name: str, refusal: _Refused) -> _Stop:
        remedy = f"use a token that may read it, or do without it: --skip {name} (the query key is skip)"
        return self.http.stop(_Stop(f"/{name} is refused: {refusal.answer}; {remedy}"))

    def _ask_for_nothing(self, name: str) -> None:
        now = self.http.now()
        self._page(f"/{name}", _list_key(name), _between(name, now, now), 0, size=1)

    def _all_rows(self, route: str, key: str, filters: _Json) -> list[_Json]:
        page = self._page(route, key, filters, 0)
        rows, is_whole = self._list_in_full(route, key, filters, _DIRECTIONS) if page.has_more else (page.rows, True)
        if not is_whole:
            raise _Hindered(f"its {key} could not be listed in full; try again later")
        return rows

    def _list_in_full(
        self, route: str, key: str, filters: _Json, orders: list[dict[str, str]]
    ) -> tuple[list[_Json], bool]:
        """Page by offset in one way after another. Return the rows, and whether they are as many as Mastra counts."""
        rows: dict[str, _Json] = {}
        total, counts_twice = 0, False
        for size, order in zip(_TIE_PAGE_SIZES, cycle(orders)):
            served = 0
            for page in self._pages(route, key, filters | order, size):
                rows.update((_listing_identity(row), row) for row in page.rows)
                served += len(page.rows)
                total = max(total, page.total or served)
                # DuckDB counts a span's start and its end, and then merges them, which leaves its pages short.
                counts_twice = counts_twice or (page.has_more and len(page.rows) < size)
            ended = sum(1 for row in rows.values() if row.get("endedAt"))
            if len(rows) + (ended if counts_twice else 0) >= total:
                return list(rows.values()), True
        return list(rows.values()), False

    def _pages(self, route: str, key: str, params: _Json, size: int) -> Iterator[_Page]:
        previous, stalled = None, 0
        for number in range(_MOST_PAGES):
            page = self._page(route, key, params, number, size)
            yield page
            if not page.has_more:
                return
            if not page.rows or page == previous:
                stalled += 1
            if stalled >= _MOST_STALLED_PAGES:
                break
            previous = page
        raise self._not_paging()

    def _page(self, route: str, key: str, params: _Json, number: int, size: int = _PAGE_SIZE) -> _Page:
        params = _ROUTE_FILTERS.get(key, {}) | params | {"page": number, "perPage": size}
        listing = self._get(f"{route}?{urlencode(params)}")
        rows, pagination = listing.get(key), listing.get("pagination")
        has_more, total = _at(pagination, "hasMore"), _at(pagination, "total")
        if type(rows) is not list or type(has_more) is not bool or any(type(row) is not dict for row in rows):
            raise self._not_paging()
        return _Page(rows, has_more, total if type(total) is int else None)

    def _not_paging(self) -> _Fault:
        return _Hindered(f"{self.http.base} does not page like Mastra's lists; check MASTRA_API_URL and any proxy")

    def _get(self, path: str) -> _Json:
        answer = self._call(dict, path)
        if path.startswith("/traces") and "/scores?" not in path:  # An optional route may fail by itself.
            self._probe = path
        return answer

    def _said(self, answer: _Json) -> str:
        return _error_message(answer.get("error") or answer)

    def _own_fault(self, path: str, status: int, value: Any, answer: str) -> Exception | None:
        said = _text_or_none(_at(value, "error")) or ""
        is_unsupported = status in (500, 501) and re.search(_NOT_SUPPORTED, said[:1000])
        if is_unsupported or (status == 501 and not self.http.has_answered):
            return self._or_bad_connection(_NoRoute(f"{answer}; give Mastra a storage that supports observability"))
        if status != 404 or not said or not path.startswith("/traces/"):
            return None
        if f"'{unquote(path.removeprefix('/traces/'))}'" in said:  # A gateway's 404 does not quote the id.
            return _NotFound(f"{answer}; check the id and Mastra's retention, or wait a few seconds if it is new")
        return _WrongServer(answer, self._api)


def _list_key(name: str) -> str:
    return "spans" if name == "traces" else name


def _time_field(name: str) -> str:
    return "timestamp" if name in _ROW_KINDS else "startedAt"


def _between(name: str, start: datetime, end: datetime = _LAST_INSTANT) -> _Json:
    bounds = {"start": start.isoformat()} | ({"end": end.isoformat()} if end < _LAST_INSTANT else {})
    return {_time_field(name): json.dumps(bounds)}


def _listing_identity(row: _Json) -> str:
    if "startedAt" in row:  # A span, which may end between two listings.
        return f"{row.get('traceId')} {row.get('spanId')}"
    return json.dumps(row, sort_keys=True)


# ---- 16. Selection ---------------------------------------------------------------------------------------------------

_DEFAULT_CONCURRENCY, _MAX_CONCURRENCY = 4, 64
_DEFAULT_SETTLE, _MAX_SETTLE = 60, 86_400
_CLOCK_SLACK = timedelta(seconds=2)  # How much longer than `settle` a wait may be, for clocks that differ.
_MOST_AHEAD = timedelta(days=1)  # A time that is further ahead of the server's clock is wrong.
_CHECK_CLOCKS = "check the clocks of Mastra and its store (on ClickHouse 26.8 and later, use ClickhouseStoreVNext)"
_AGO_UNITS = {"m": "minutes", "h": "hours", "d": "days"}
_SIDE_WORK = ("scorer_run", "scorer", _PROCESSOR, *_PROCESSOR_ENTITIES)  # As the type of a root or of its entity.


class _Filter(NamedTuple):
    """A way to select roots. Its key in `_FILTERS` is its key in a query."""

    flag: str
    field: str  # Mastra's name for it.
    metadata_key: str  # A session's, in `metadata.mastra`.
    selects: str
    span_type: str | None = None
    is_list: bool = False


_FILTERS = {
    "agent": _Filter("--agent", "entityId", "entity_id", "whose root is a run of this agent", _AGENT),
    "workflow": _Filter("--workflow", "entityId", "entity_id", "whose root is a run of this workflow", _WORKFLOW),
    "thread": _Filter("--thread", "threadId", "conversation_id", "of this conversation"),
    "user": _Filter("--user", "userId", "user_id", "of this user"),
    "resource": _Filter("--resource", "resourceId", "resource_id", "of this memory resource"),
    "environment": _Filter("--environment", "environment", "environment", "from this environment"),
    "tags": _Filter("--tag", "tags", "tags", "with this tag; repeat it to require several", is_list=True),
}


def _is_name_list(value: Any) -> bool:
    return type(value) is list and all(map(_is_name, value))


def _query_time(text: Any, now: datetime = _LAST_INSTANT) -> datetime | None:
    """Read a time with a zone, a plain date as its midnight in UTC, or a time before `now` such as 7d."""
    if type(text) is not str:
        return None
    if ago := re.fullmatch(r"(\d{1,5})([mhd])", text):
        return now - timedelta(**{_AGO_UNITS[ago[2]]: int(ago[1])})
    return _zoned_time(f"{text}T00:00Z" if len(text) == len("2026-01-31") else text)


_TIME_FORMS = "a date, a time with a zone such as 2026-01-31T09:30:00Z, or a time ago such as 30m, 12h or 7d"
_QUERY_CHECKS: dict[str, tuple[Callable[[Any], object], str]] = {
    "trace_ids": (_is_name_list, "a list of trace ids"),
    **dict.fromkeys(("since", "until"), (_query_time, _TIME_FORMS)),
    **{
        key: (_is_name_list, f"a list of {key}") if row.is_list else (_is_name, "an id")
        for key, row in _FILTERS.items()
    },
    "concurrency": (lambda value: type(value) is int and 1 <= value <= _MAX_CONCURRENCY, f"1 to {_MAX_CONCURRENCY}"),
    "skip": (
        lambda value: type(value) is list and all(route in _OPTIONAL_ROUTES for route in value),
        f"a list of some of {', '.join(_OPTIONAL_ROUTES)}",
    ),
    "include_unfinished": (lambda value: type(value) is bool, "true or false"),
    "settle": (lambda value: type(value) in _NUMBER and 0 <= value <= _MAX_SETTLE, f"0 to {_MAX_SETTLE} seconds"),
}


class _Query(NamedTuple):
    trace_ids: list[str] | None
    since: str | None  # As given, since "7d" needs the server's clock.
    until: str | None
    filters: _Json  # Under Mastra's names.
    concurrency: int
    include_unfinished: bool
    settle: timedelta
    skip: list[str]


class _Wanted(NamedTuple):
    trace_id: str
    started: datetime | None = None  # Known if a listing showed the trace.
    only_if_root: str | None = None  # The id of a listed run that may yet turn out to be nested.
    # What else a listing showed of the root.
    span_id: str | None = None
    entity_id: str | None = None
    is_run: bool = True
    is_resumed: bool = False

    @property
    def is_listed(self) -> bool:
        return self.started is not None

    @property
    def key(self) -> tuple[str, str | None]:
        return self.trace_id, self.only_if_root


class _Reached(NamedTuple):
    """All roots that started before this instant have come."""

    instant: datetime


class _Unlisted(NamedTuple):
    """Some roots may be missing from the listing."""

    instant: datetime  # When they started.
    error: str


class _Window(NamedTuple):
    since: datetime
    until: datetime
    stored_until: datetime  # A run that starts later may not be stored yet when the window is listed.


_Listing = Iterator[_Wanted | _Unlisted | _Reached]


def _check_query(given: Mapping[str, Any]) -> _Query:
    _refuse_unknown(given, list(_QUERY_CHECKS), "query key")  # Mastra would ignore it and list everything.
    query = {key: value for key, value in given.items() if value is not None}
    for key, value in query.items():
        is_valid, expected = _QUERY_CHECKS[key]
        if not is_valid(value):
            raise InvalidImport(f"{key} cannot be {_quote(value)}; give {expected}")
    selectors = sorted(query.keys() - {"trace_ids", "concurrency", "include_unfinished", "settle", "skip"})
    if "trace_ids" in query and selectors:
        raise InvalidImport(f"trace ids select exact traces, so leave out {' and '.join(selectors)}")
    if "trace_ids" not in query and "since" not in query:
        raise InvalidImport("nothing is selected; give since (--since) or trace_ids (--trace-id)")
    if "agent" in query and "workflow" in query:
        raise InvalidImport("a trace has one root; give agent or workflow, not both")
    since, until = (_query_time(query.get(key), _own_time()) for key in ("since", "until"))
    if since and until and (until <= since or query["until"] == query["since"]):
        raise InvalidImport("the window is empty; until must be later than since, and a plain date means its midnight")
    return _Query(
        trace_ids=query.get("trace_ids"),
        since=query.get("since"),
        until=query.get("until"),
        filters=_list_filters(query),
        concurrency=query.get("concurrency", _DEFAULT_CONCURRENCY),
        include_unfinished=query.get("include_unfinished", False),
        settle=timedelta(seconds=query.get("settle", _DEFAULT_SETTLE)),
        skip=query.get("skip", []),
    )


def _list_filters(query: _Json) -> _Json:
    filters = {}
    for key, row in _FILTERS.items():
        if value := query.get(key):
            filters[row.field] = json.dumps(sorted(set(value))) if row.is_list else value
            if row.span_type:
                filters["spanType"] = row.span_type
    return filters


def _window_at(now: datetime, query: _Query) -> _Window:
    since = _query_time(query.since, now) or now
    until = min(_query_time(query.until, now) or now, now)
    return _Window(since, until, until if query.until else max(since, now - query.settle))


def _open_window(query: _Query, mastra: _Mastra) -> _Window:
    """Set the bounds by the server's clock."""
    try:
        mastra.greet()
    except _Fault as fault:
        raise InvalidImport(f"the trace list failed: {fault}") from None
    return _window_at(mastra.http.now(), query)


def _list_window(window: _Window, query: _Query, mastra: _Mastra) -> _Listing:
    """List the roots that started in a window, oldest first. Whatever ends the listing, it says how far it came."""
    side_traces, ties, reached, is_empty = set(), set(), window.since, True
    try:
        for listed in _settled_rows(window, query, mastra):
            reached = listed.instant if isinstance(listed, _Reached) else listed.time
            if isinstance(listed, _Reached):
                continue
            if (row := listed.row) is None:
                if reached not in ties:
                    yield _Unlisted(reached, _about_tie(reached))
                ties.add(reached)
            elif _is_side_work(row):
                side_traces.add(row["traceId"])
            elif not (wanted := _wanted(row, listed)).only_if_root or wanted.trace_id not in side_traces:
                is_empty = False
                yield wanted
        if is_empty:
            yield from _roots_in_future(query.filters, mastra)
    except (_Fault, _Stop) as error:
        yield _Reached(reached)
        raise error if isinstance(error, _Stop) else _Stop(f"the trace list failed: {error}") from None
    yield _Reached(max(window.since, window.until))


def _wanted(root: _Json, listed: _Listed) -> _Wanted:
    span_id = str(root.get("spanId"))
    return _Wanted(
        trace_id=root["traceId"],
        started=listed.time,
        only_if_root=span_id if listed.is_branch and root.get("parentSpanId") else None,
        span_id=span_id,
        entity_id=_text_or_none(root.get("entityId")),
        is_run=root.get("spanType") in _RUNS,
        is_resumed=_at(root, "metadata", "resumed") is True,
    )


def _settled_rows(window: _Window, query: _Query, mastra: _Mastra) -> Iterator[_Listed | _Reached]:
    """Wait for the end of a window with a given `until`, as no later window would hold a run that is stored late."""
    since, settled = window.since, max(window.since, mastra.http.now() - query.settle)
    if query.until and settled < window.until:
        yield from _root_rows(query.filters, since, settled, mastra)
        yield _Reached(settled)
        _wait_to_settle(window.until + query.settle, query, mastra)
        since = settled
    yield from _root_rows(query.filters, since, window.until, mastra)


def _root_rows(filters: _Json, since: datetime, until: datetime, mastra: _Mastra) -> Iterator[_Listed]:
    """Core 1.51 lists no root under an outside parent, and Postgres vNext only a trace's last. `/branches` has all."""
    listings = [_spans_by_time("traces", filters, since, until, mastra)]
    for span_type in _RUNS:
        if filters.get("spanType", span_type) == span_type and mastra.has_route("branches"):
            listings.append(_branches(filters | {"spanType": span_type}, since, until, mastra))
    yield from heapq.merge(*listings, key=attrgetter("time"))


def _branches(filters: _Json, since: datetime, until: datetime, mastra: _Mastra) -> Iterator[_Listed]:
    try:
        yield from filter(_may_be_root, _spans_by_time("branches", filters, since, until, mastra))
    except _Fault as fault:
        raise _Hindered(f"/branches: {fault}, or do without it: --skip branches") from None


def _spans_by_time(name: str, filters: _Json, since: datetime, until: datetime, mastra: _Mastra) -> Iterator[_Listed]:
    """A DuckDB of some size answers 500 to a type that it holds only outside the range. Then we filter by type."""
    try:
        for listed in mastra.by_time(name, filters, since, until):
            since = listed.time
            yield listed
    except _KeptFailing:
        if "spanType" not in filters:
            raise
        of_any_type = {field: value for field, value in filters.items() if field != "spanType"}
        for listed in mastra.by_time(name, of_any_type, since, until):
            if not listed.row or listed.row.get("spanType") == filters["spanType"]:
                yield listed


def _may_be_root(branch: _Listed) -> bool:
    """A run is nested if it names its parent's entity, or judges the trace that it is in."""
    if not (row := branch.row) or not row.get("parentSpanId"):
        return True
    return not row.get("parentEntityType") and _at(row, "metadata", "targetTraceId") != row["traceId"]


def _is_side_work(root: _Json) -> bool:
    is_experiment = bool(root.get("experimentId"))
    return is_experiment or root.get("spanType") in _SIDE_WORK or root.get("entityType") in _SIDE_WORK


def _about_tie(instant: datetime) -> str:
    return (
        f"more traces started at {_iso(instant)} than Mastra lists reliably, so some may be missing; "
        "fetch that instant again with narrower filters, or fetch them by id"
    )


def _roots_in_future(filters: _Json, mastra: _Mastra) -> Iterator[_Unlisted]:
    """Name a root that no window lists, which may be why nothing matches."""
    earliest = mastra.http.now() + _MOST_AHEAD
    for row in mastra.newest("traces", filters | _between("traces", earliest))[:1]:
        if (started := _zoned_time(row.get("startedAt"))) and started >= earliest:
            problem = (
                f"no trace matches, but trace {_quote(row.get('traceId'))} starts in the future, at {_iso(started)}"
            )
            yield _Unlisted(started, f"{problem}; {_CHECK_CLOCKS}")


def _wait_to_settle(due: datetime, query: _Query, mastra: _Mastra) -> None:
    seconds = min(due - mastra.http.now(), query.settle + _CLOCK_SLACK).total_seconds()
    if seconds > 0:
        mastra.http.announce(f"waiting {math.ceil(seconds)} s for the newest traces to settle")
        mastra.http.wait(seconds + _MILLISECOND.total_seconds())


# ---- 17. Shared rows -------------------------------------------------------------------------------------------------
# One request for each trace and kind of row would take most of a fetch's time. So metrics are asked for by many ids
# where the server can do that, and rows are otherwise listed by time. Where such a listing would hold more of other
# traces' rows than it saves, or fails, each trace asks for its own after all.

_ROW_MARGIN = timedelta(hours=1)  # Before a trace's start, as whoever writes a row stamps it by their own clock.
_METRIC_MARGIN = timedelta(minutes=2)  # Around a trace, as the process that ends a span writes its metrics.
_EARLIEST_ROW = datetime(2000, 1, 1, tzinfo=UTC)
_LEAST_ROW_DELAY = timedelta(seconds=10)  # Mastra stores rows in batches, up to 5 s after their time.
_ROWS_WORTH_A_REQUEST = 50
_FEWEST_TO_SHARE = 3
_LONGEST_ID_LIST = 6000  # In a URL. Many proxies take 8 KB.

_RowsByTrace = dict[str, dict[str, _Json]]  # Each trace's rows, by their identity.


class _Extent(NamedTuple):
    """A trace, and the times of its first and last span."""

    trace_id: str
    started: datetime
    last_active: datetime


def _before(started: datetime, margin: timedelta) -> datetime:
    return max(started, _EARLIEST_ROW) - margin


def _rows_by_time(
    mastra: _Mastra, kind: str, since: datetime, until: datetime, filters: _Json | None = None, most: float = math.inf
) -> Iterator[tuple[str, _Json]]:
    """Yield the rows that were written in a stretch of time, cut down, each with its trace's id."""
    ties = []
    for instant, row, _ in mastra.by_time(kind, filters or {}, since, until, most):
        if row is None:
            ties.append(instant)
        elif type(row.get("traceId")) is str:
            yield row["traceId"], _cut_row(kind, row)
    if ties:
        raise _Hindered(f"more {kind} rows were written at {_iso(ties[0])} than Mastra lists reliably")


def _own_rows(mastra: _Mastra, kind: str, trace: _Extent) -> list[_Json]:
    filters = {"traceId": trace.trace_id}
    if kind == "metrics":  # Postgres vNext searches them by time.
        filters |= _between(kind, _before(trace.started, _ROW_MARGIN))
    return _cut_rows(kind, mastra.rows(kind, filters), trace.trace_id)


def _cut_rows(kind: str, rows: list[_Json], trace_id: str) -> list[_Json]:
    return [_cut_row(kind, row) for row in rows if row.get("traceId") in (None, trace_id)]


class _SharedRows:
    """Gets one kind of rows for one batch of traces after another."""

    def __init__(self, mastra: _Mastra, kind: str, settle: timedelta) -> None:
        self._mastra, self._kind, self._delay = mastra, kind, max(settle, _LEAST_ROW_DELAY)
        self._takes_ids = kind == "metrics"  # Until an answer shows that the server ignores them, as core 1.51 does.
        self._allowance = 0  # How many rows may still be listed, for the requests that this saves or would have saved.
        self._rows: _RowsByTrace = defaultdict(dict)  # All that were written in `_stretch`, until they are taken.
        self._taken: set[str] = set()
        self._stretch: tuple[datetime, datetime] | None = None

    def take(self, traces: list[_Extent]) -> dict[str, list[_Json]]:
        """Return the rows by trace id. A trace that is left out had better ask for its own."""
        self._allowance += _ROWS_WORTH_A_REQUEST * len(traces)
        if len(traces) < _FEWEST_TO_SHARE and not self._stretch:
            return {}
        started, last_active = min(each.started for each in traces), max(each.last_active for each in traces)
        try:
            rows = self._list_by_ids(traces, _before(started, _ROW_MARGIN)) if self._takes_ids else None
            if rows is None and self._kind == "metrics":
                rows = self._list_by_time(_before(started, _METRIC_MARGIN), last_active + _METRIC_MARGIN)
            elif rows is None:
                rows = self._list_by_time(_before(started, _ROW_MARGIN), _LAST_INSTANT)
        except _Fault:
            return {}
        trace_ids = {trace.trace_id for trace in traces} - self._taken  # One may come again, for a second root.
        self._taken |= trace_ids
        return {trace_id: list(rows.pop(trace_id, {}).values()) for trace_id in trace_ids}

    def _list_by_ids(self, traces: list[_Extent], since: datetime) -> _RowsByTrace | None:
        rows: _RowsByTrace = {trace.trace_id: {} for trace in traces}
        filters = {"traceIds": json.dumps(list(rows), separators=(",", ":"))}
        if len(urlencode(filters)) > _LONGEST_ID_LIST:
            return None
        most = _ROWS_WORTH_A_REQUEST * len(rows)
        for trace_id, row in _rows_by_time(self._mastra, self._kind, since, _LAST_INSTANT, filters, most):
            if trace_id not in rows:
                self._takes_ids = False
                return None
            rows[trace_id][_row_identity(self._kind, row)] = row
        return rows

    def _list_by_time(self, since: datetime, until: datetime) -> _RowsByTrace:
        """Make the stretch hold these times. It ends where rows may still be on their way, to list those again."""
        stored_until = min(until, self._mastra.http.now() - self._delay)
        if not self._stretch or until < self._stretch[0] or self._stretch[1] < since:
            self._rows.clear()
            self._stretch = None
        start, end = self._stretch or (since, since)
        for gap in ((since, start), (end, until)):
            for trace_id, row in _rows_by_time(self._mastra, self._kind, *gap, most=self._allowance):
                self._rows[trace_id][_row_identity(self._kind, row)] = row
                self._allowance -= 1
        self._stretch = min(since, start), max(end, stored_until)
        return self._rows


# ---- 18. Fetch -------------------------------------------------------------------------------------------------------
# A fetch is one stream of outcomes, in the order of the listing. How far it has come travels in that stream too, so
# whoever has dealt with the outcomes before a `_Covered` may rely on it.

_OPEN_SPAN_SETTLES = 10  # Some finished runs keep an open span for good, so one holds back its trace only this long.
_MOST_FAILURES_IN_A_ROW = 20  # Past this no others arrive, so it is an outage.
_SETTLING_WAITS = 2  # A trace that is active again after each of these waits is left for a later fetch.
_ABANDONED_AFTER = timedelta(days=30)
# How many traces wait to share the requests for their rows, and how long.
_BATCH_TRACES, _BATCH_BYTES, _BATCH_SECONDS = 50, 16 * _MIB, 2


class _Delivered(NamedTuple):
    wanted: _Wanted
    payload: bytes


class _WithoutRows(NamedTuple):
    """A trace that is delivered once it has its rows."""

    wanted: _Wanted
    payload: bytes
    extent: _Extent
    kinds: list[str]  # Of the rows that it may have.


class _Waiting(NamedTuple):
    """A trace that is left out, as importing it now would block the finished one."""

    wanted: _Wanted
    started: datetime
    state: str


class _Unsettled(NamedTuple):
    """A trace that is worth asking for again at `due`."""

    wanted: _Wanted
    due: datetime


class _Failed(NamedTuple):
    wanted: _Wanted
    fault: _Fault

    @property
    def error(self) -> str:
        return self.fault.about(self.wanted.trace_id)


class _Nested(NamedTuple):
    """A run that might have been a root is none, so its trace is not in the selection."""

    wanted: _Wanted


class _Stopped(NamedTuple):
    """The fetch ended early. This is its last outcome."""

    reason: str
    advice: str

    @property
    def error(self) -> str:
        return f"the fetch ended early: {self.reason}; {self.advice}"


class _Covered(NamedTuple):
    """Every trace whose root started in this stretch has had its outcome."""

    since: datetime
    until: datetime


_Answer = _Delivered | _Waiting | _Failed | _Nested  # What became of one wanted trace.
_Event = _Answer | _Unsettled | _Unlisted | _Reached  # What passes from one stage of a fetch to the next.
_Outcome = _Answer | _Unlisted | _Covered | _Stopped
if TYPE_CHECKING:
    _Job = Future[_Event | _WithoutRows] | _Unlisted | _Reached


class _Progress(NamedTuple):
    """How far a trace has come."""

    started: datetime
    last_active: datetime
    unfinished: str | None = None  # The state of a trace that has not come to an end.
    has_open_span: bool = False
    root_ids: Sequence[str] = ()
    trees: Sequence[_Tree] = ()


def fetch(query: Mapping[str, Any]) -> Iterator[bytes]:
    """Yield the traces that `query` selects from the Mastra server at `MASTRA_API_URL`, as payloads for `parse`.

    What is not delivered becomes a payload that `parse` reports as a failure: one for an early end, one for
    each tie that could not be listed, one for all waiting traces, and one for each trace that failed. They come last
    and in that order, as Kitaru lists only 20.
    `InvalidImport` is raised for a bad query or connection, before any payload.
    """
    general, waiting, failed = [], [], []
    checked = _check_query(query)
    for outcome in _Fetch(checked, _Mastra(os.environ, checked.skip, _task_deadline())).outcomes():
        if isinstance(outcome, _Delivered):
            yield outcome.payload
        elif isinstance(outcome, _Waiting):
            waiting.append(outcome)
        elif isinstance(outcome, _Failed):
            failed.append(_fetch_error(outcome.error, outcome.wanted))
        elif isinstance(outcome, _Unlisted | _Stopped):
            general.append(_fetch_error(outcome.error))
    yield from reversed(general)  # An early end is the last outcome.
    if waiting:
        yield _fetch_error(_about_waiting(waiting), waiting[0].wanted if len(waiting) == 1 else None)
    yield from failed


importer = SimpleNamespace(parse=parse, fetch=fetch)


def _fetch_error(error: str, wanted: _Wanted | None = None) -> bytes:
    return json.dumps({"traceId": wanted and wanted.trace_id, _FETCH_ERROR_KEY: error}).encode()


def _about_waiting(waiting: list[_Waiting]) -> str:
    names = ", ".join(_quote(each.wanted.trace_id) for each in waiting[:3])
    since = _iso(min(each.started for each in waiting))
    return (
        f"{_counted(len(waiting), 'waiting trace')} left out (first {names}), as importing an unfinished trace "
        f"would block the finished one; import again later with --since {since}, or set include_unfinished"
    )


class _Fetch:
    """One pass over a selection. Each trace in it gets one outcome, unless the fetch stops early and says so."""

    def __init__(
        self,
        query: _Query,
        mastra: _Mastra,
        *,
        is_known: Callable[[_Wanted], bool] = lambda wanted: False,  # Such a trace is passed over.
        remembered: Iterable[_Wanted] = (),  # These are asked for, whatever the selection.
        takes_abandoned: bool = False,
    ) -> None:
        self._query, self._mastra, self._http = query, mastra, mastra.http
        self._is_known, self._takes_abandoned = is_known, takes_abandoned
        self._shared_rows = {kind: _SharedRows(mastra, kind, query.settle) for kind in _ROW_KINDS}
        self._root_ids: dict[str, Sequence[str]] = {}  # So that a trace is not fetched again for each nested run.
        by_id = chain(remembered, map(_Wanted, query.trace_ids or ()))
        self._by_id = list(dict.fromkeys(each for each in by_id if not is_known(each)))

    def outcomes(self) -> Iterator[_Outcome]:
        window = _window_at(self._http.now(), self._query) if self._query.since else None  # By our clock, for now.
        reached = window.since if window else None
        left_out: list[datetime] = []  # When the listed traces began that are not delivered.
        unanswered = dict.fromkeys(each.trace_id for each in self._by_id)
        try:
            listing: _Listing = iter(self._by_id)
            if window:
                window = _open_window(self._query, self._mastra)
                reached = window.since
                yield _Covered(reached, reached)
                listing = chain(listing, self._newly_listed(window))
            events = self._settled(listing)
            for event in _unless_all_fail(events) if window else events:
                if not isinstance(event, _Reached):
                    left_out += _starts_left_out(event)
                    if not isinstance(event, _Unlisted):
                        unanswered.pop(event.wanted.trace_id, None)
                    yield event
                elif window:
                    reached = event.instant
                    yield _Covered(window.since, min(reached, window.stored_until))
        except _Stop as stop:
            if isinstance(stop, _BadConnection) and not self._http.has_answered:
                raise InvalidImport(str(stop)) from None
            advice = _go_on_from(reached, left_out) if reached else _go_on_with(list(unanswered))
            yield _Stopped(str(stop), advice)
        finally:
            self._http.stop(_Stop("the fetch is over"))

    def _newly_listed(self, window: _Window) -> _Listing:
        seen = {wanted.key for wanted in self._by_id}
        for listed in _list_window(window, self._query, self._mastra):
            if not isinstance(listed, _Wanted):
                yield listed
            elif not ((listed.trace_id, None) in seen or listed.key in seen or self._is_known(listed)):
                seen.add(listed.key)
                yield listed

    def _settled(self, listing: _Listing) -> Iterator[_Answer | _Unlisted | _Reached]:
        """Traces that have yet to settle are put off to the end, so that one wait serves them all."""
        answered: set[str] = set()  # A trace with several roots may be wanted for each.
        for waits_left in reversed(range(_SETTLING_WAITS + 1)):
            unsettled: list[_Unsettled] = []
            progress_after: list[_Reached] = []  # It counts only once the unsettled traces have come.
            for event in self._take_all(listing, may_wait=waits_left > 0):
                if isinstance(event, _Unsettled):
                    unsettled.append(event)
                elif isinstance(event, _Reached) and unsettled:
                    progress_after = [event]
                elif isinstance(event, _Reached | _Unlisted):
                    yield event
                elif event.wanted.trace_id not in answered:
                    self._http.check_deadline()
                    yield event
                    if isinstance(event, _Delivered | _Waiting) or not event.wanted.only_if_root:
                        answered.add(event.wanted.trace_id)
            if not unsettled:
                return
            _wait_to_settle(max(each.due for each in unsettled), self._query, self._mastra)
            listing = chain([each.wanted for each in unsettled], progress_after)

    def _take_all(self, listing: _Listing, may_wait: bool) -> Iterator[_Event]:
        """Yield results in the order of the listing, and never far ahead of the consumer."""
        with _threads(self._query.concurrency) as pool:

            def start(listed: _Wanted | _Unlisted | _Reached) -> list[_Job]:
                if not isinstance(listed, _Wanted):
                    return [listed]
                job = pool.submit(self._take, listed, may_wait)
                return [_Reached(listed.started), job] if listed.started else [job]

            jobs = chain.from_iterable(_read_ahead(map(start, listing), 2 * self._query.concurrency))
            for batch in _batches(jobs):
                yield from self._with_rows(batch, pool)

    def _take(self, wanted: _Wanted, may_wait: bool) -> _Event | _WithoutRows:
        """Fetch one trace, in a thread of the pool."""
        known_roots = self._root_ids.get(wanted.trace_id)
        if wanted.only_if_root and known_roots is not None and wanted.only_if_root not in known_roots:
            return _Nested(wanted)
        try:
            asked_at = time.monotonic()
            trace = self._mastra.trace(wanted.trace_id)
            as_of = self._http.now() - timedelta(seconds=time.monotonic() - asked_at)
            trace = trace | {"spans": _mask_spans(_raw_spans(trace))}  # Kitaru keeps an uploaded file as it is.
            progress = _progress(trace)
            if wanted.only_if_root:
                self._root_ids[wanted.trace_id] = progress.root_ids
                if wanted.only_if_root not in progress.root_ids:
                    return _Nested(wanted)
            if progress.last_active > as_of + _MOST_AHEAD:
                raise _Fault(f"it holds a time in the future, {_iso(progress.last_active)}; {_CHECK_CLOCKS}")
            if held_back := self._hold_back(wanted, progress, as_of, may_wait):
                return held_back
            kinds = [kind for kind in _row_kinds(progress) if self._mastra.has_route(kind)]
            if "scores" not in kinds and (scores := _scores_of_runs(self._mastra, wanted.trace_id, progress)):
                trace["scores"] = scores
        except _Fault as fault:
            return _Failed(wanted, fault.with_traceback(None))  # Or it would keep the trace in memory.
        if not kinds:
            return _Delivered(wanted, _compact(trace))
        extent = _Extent(wanted.trace_id, progress.started, progress.last_active)
        return _WithoutRows(wanted, _compact(trace), extent, kinds)

    def _with_rows(self, batch: list[_Event | _WithoutRows], pool: ThreadPoolExecutor) -> Iterator[_Event]:
        traces = [event for event in batch if isinstance(event, _WithoutRows)]
        shared = {}
        for kind, source in self._shared_rows.items():
            if extents := [trace.extent for trace in traces if kind in trace.kinds]:
                shared[kind] = source.take(extents)
        has_all = all(trace.wanted.trace_id in shared[kind] for trace in traces for kind in trace.kinds)
        run = map if has_all else pool.map
        completed = run(self._complete, traces, repeat(shared))
        yield from (next(completed) if isinstance(event, _WithoutRows) else event for event in batch)

    def _complete(self, trace: _WithoutRows, shared: dict[str, dict[str, list[_Json]]]) -> _Delivered | _Failed:
        found = {}
        try:
            for kind in trace.kinds:
                rows = shared[kind].get(trace.wanted.trace_id)
                found[kind] = _own_rows(self._mastra, kind, trace.extent) if rows is None else rows
        except _Fault as fault:
            return _Failed(trace.wanted, fault.with_traceback(None))
        # The rows join the trace's JSON text, as a decoded trace would take several times the memory while it waits.
        entries = [b",%s:%s" % (_compact(kind), _compact(rows)) for kind, rows in found.items() if rows]
        return _Delivered(trace.wanted, b"".join([trace.payload.removesuffix(b"}"), *entries, b"}"]))

    def _hold_back(
        self, wanted: _Wanted, progress: _Progress, now: datetime, may_wait: bool
    ) -> _Waiting | _Unsettled | None:
        settle, quiet_for = self._query.settle, now - progress.last_active
        if progress.unfinished:
            state = progress.unfinished
        elif quiet_for < settle and may_wait:
            return _Unsettled(wanted, progress.last_active + settle)
        elif quiet_for < settle:
            state = "still active"
        elif progress.has_open_span and quiet_for < _OPEN_SPAN_SETTLES * settle:
            state = "finished, but with a span that is still open"
        elif wanted.only_if_root and quiet_for < _OPEN_SPAN_SETTLES * settle:
            state = "under a parent that may yet be stored"  # Some stores keep only ended spans.
        else:
            return None
        if self._query.include_unfinished or (self._takes_abandoned and _is_abandoned(progress, now)):
            return None
        return _waiting(wanted, progress, state)


def _is_abandoned(progress: _Progress, now: datetime) -> bool:
    """Our own clock must agree with the server's, as an unfinished session is for good."""
    return min(now, _own_time()) - progress.last_active >= _ABANDONED_AFTER


def _waiting(wanted: _Wanted, progress: _Progress, state: str) -> _Waiting:
    if progress.trees and not wanted.entity_id:
        wanted = wanted._replace(entity_id=_text_or_none(progress.trees[0].root.fields.get("entityId")))
    return _Waiting(wanted, wanted.started or progress.started, state)


def _batches(jobs: Iterator[_Job]) -> Iterator[list[_Event | _WithoutRows]]:
    """Gather results in their order, from one that lacks its rows until there are enough or the next one is slow."""
    from concurrent.futures import Future, wait

    batch: list[_Event | _WithoutRows] = []
    sizes: list[int] = []  # Of the traces in it that lack their rows.
    due = 0.0
    try:
        for job in jobs:
            if batch and isinstance(job, Future) and not wait([job], max(due - time.monotonic(), 0)).done:
                yield batch
                batch, sizes = [], []
            if not batch:
                due = time.monotonic() + _BATCH_SECONDS
            result = job.result() if isinstance(job, Future) else job
            batch.append(result)
            if isinstance(result, _WithoutRows):
                sizes.append(len(result.payload))
            if not sizes or len(sizes) >= _BATCH_TRACES or sum(sizes) >= _BATCH_BYTES:
                yield batch
                batch, sizes = [], []
    except _Stop:
        yield batch
        raise
    yield batch


def _unless_all_fail(events: Iterator[_T]) -> Iterator[_T]:
    """Only listed traces count, so that those which a folder remembers cannot block it."""
    in_a_row = 0
    for event in events:
        if isinstance(event, _Failed | _Delivered | _Waiting | _Nested):
            if in_a_row >= _MOST_FAILURES_IN_A_ROW:
                raise _Stop(f"{in_a_row} traces in a row failed; see the server's log")
            kept_failing = isinstance(event, _Failed) and isinstance(event.fault, _KeptFailing)
            in_a_row = in_a_row + 1 if kept_failing and event.wanted.is_listed else 0
        yield event


def _starts_left_out(event: _Answer | _Unlisted) -> list[datetime]:
    if isinstance(event, _Unlisted):
        return [event.instant]
    return [event.wanted.started] if isinstance(event, _Waiting | _Failed) and event.wanted.started else []


def _go_on_from(reached: datetime, left_out: list[datetime]) -> str:
    since = min([reached, *left_out])
    advice = f"to go on, run it again with --since {_iso(since)}"
    if since < reached:
        advice += f" (or {_iso(reached)}, to pass over the traces that are reported as waiting or failed)"
    return advice


def _go_on_with(trace_ids: list[str]) -> str:
    names = ", ".join(map(_quote, trace_ids[:5]))
    return f"to go on, ask again for the {_counted(len(trace_ids), 'trace')} left (first {names})"


def _progress(trace: _Json) -> _Progress:
    raw_spans = trace["spans"]
    times = [_zoned_time(span.get(field)) for span in raw_spans for field in ("startedAt", "endedAt")]
    known_times = [instant for instant in times if instant] or [_FIRST_INSTANT]
    started, last_active = min(known_times), max(known_times)
    try:
        spans = _read_spans(_CleanTrace(trace["traceId"], raw_spans, [()] * len(raw_spans), {}, []))
        trees = _build_trees(spans, trace["traceId"], reattach=True)
    except _NoRoot:
        return _Progress(started, last_active, unfinished="a fragment of a run that is not stored yet")
    except _Fault:  # No wait would mend it, and `parse` reports it.
        return _Progress(started, last_active, root_ids=_ids_of_tops(raw_spans))
    unfinished = next(filter(None, map(_unfinished_state, trees)), None)
    has_open_span = any(map(_has_open_span, trees))
    return _Progress(started, last_active, unfinished, has_open_span, [tree.root.id for tree in trees], trees)


def _ids_of_tops(raw_spans: list[_Json]) -> list[str]:
    parents = {str(span.get("spanId")): str(span.get("parentSpanId")) for span in raw_spans}
    return [span_id for span_id, parent in parents.items() if parent not in parents]


def _unfinished_state(tree: _Tree) -> str | None:
    last = tree.segments[-1]
    if _find_statuses(tree).of(last) != _IN_PROGRESS:
        return None
    return "running" if last.is_open else "suspended"


def _has_open_span(tree: _Tree) -> bool:
    """Some stores keep only ended spans. There, an open span shows as a missing parent."""
    return bool(tree.reattached) or tree.root.type == _GENERATION or any(span.is_open for span in tree.spans)


def _row_kinds(progress: _Progress) -> Sequence[str]:
    if any(_may_be_priced_in_metrics(span) for tree in progress.trees for span in tree.work):
        return _ROW_KINDS
    return "scores", "feedback"


def _scores_of_runs(mastra: _Mastra, trace_id: str, progress: _Progress) -> list[_Json]:
    segments = [segment for tree in progress.trees for segment in tree.segments]
    return _cut_rows("scores", [row for each in segments for row in mastra.span_scores(trace_id, each.id)], trace_id)


def _may_be_priced_in_metrics(span: _Span) -> bool:
    has_own_cost = _stated_cost(span) is not None
    return "internalUsage" in span.attributes or (span.type in (_GENERATION, _CLASSIFIER) and not has_own_cost)


# ---- 19. Folders of parts --------------------------------------------------------------------------------------------

_UPLOAD_LIMIT_BYTES = 100 * _MIB
# A part of this size takes a worker a minute or so, well within Kitaru's 600 s even beside other parts.
_PART_TRACES, _PART_MIB = 1000, 50
_PART_NAME = re.compile(r"part-(\d{1,9})\.")
_NOTES_FOLDER = ".fetch"
_NEW_STATE: _Json = {"source": {}, "pending": [], "nested": [], "covered": []}
_TOO_LARGE = _Fault("it is larger than the 100 MiB that Kitaru lets you upload; import it through a connection")
_LINE_BREAKS_TO_TABS = bytes.maketrans(b"\r\n", b"\t\t")  # Like a line break, a tab is valid only outside strings.

_Lines = dict[str, bytes]  # The content of a part: for each trace id, a line for each copy.


def _read_file(name: str, limit: float = _MAX_PAYLOAD_BYTES) -> bytes:
    try:
        with open(0 if name == "-" else name, "rb", closefd=name != "-") as file:
            _check_size(os.fstat(file.fileno()).st_size, limit)
            content = io.BytesIO()
            while content.tell() <= limit and (block := file.read(_MIB)):
                content.write(block)
            return content.getvalue()
    except OSError as error:
        raise InvalidImport(f"{error.strerror}; give the path of a trace file") from None


def _lines_of(payload: _Payload, copies: list[_Item]) -> bytes:
    return b"".join(payload.data[copy.start : copy.end].translate(_LINE_BREAKS_TO_TABS) + b"\n" for copy in copies)


def _part_number(path: Path) -> int:
    match = _PART_NAME.match(path.name)
    return int(match[1]) if match else 0


def _parts_in(folder: Path) -> list[Path]:
    return sorted(filter(_part_number, folder.glob("part-*.jsonl")), key=_part_number)


def _open_privately(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


def _write_whole(path: Path, pieces: Iterable[bytes]) -> None:
    """Make a file appear whole or not at all, readable by its owner alone."""
    draft = path.with_name(".incomplete")
    draft.unlink(missing_ok=True)
    with open(draft, "xb", opener=_open_privately) as file:
        file.writelines(pieces)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)


class _PartWriter:
    """Divides traces among part-0001.jsonl and the rest."""

    def __init__(self, folder: Path, max_traces: int | None, max_mib: int | None) -> None:
        max_traces = _PART_TRACES if max_traces is None else max_traces
        max_mib = _PART_MIB if max_mib is None else max_mib
        if max_traces < 1 or not 1 <= max_mib * _MIB <= _UPLOAD_LIMIT_BYTES:
            raise InvalidImport("--max-traces must be at least 1, and --max-mib from 1 to 100")
        self._folder, self._max_traces, self._max_bytes = folder, max_traces, max_mib * _MIB

    def write(self, traces: Iterable[tuple[str, bytes]]) -> Iterator[tuple[Path, list[str]]]:
        """Take trace ids with their lines, and yield each part with its trace ids once it is in place."""
        # A number is never used again, so that a mark such as part-0007.jsonl.done never speaks of a new part.
        names = chain(self._folder.glob("part-*"), self._folder.glob(f"{_NOTES_FOLDER}/part-*"))
        last_number = max(map(_part_number, names), default=0)
        for number, lines in enumerate(self._divide(traces), last_number + 1):
            path = self._folder / f"part-{number:04}.jsonl"
            self._folder.mkdir(0o700, parents=True, exist_ok=True)
            _write_whole(path, lines.values())
            yield path, list(lines)

    def _divide(self, traces: Iterable[tuple[str, bytes]]) -> Iterator[_Lines]:
        part: _Lines = {}
        size = 0
        for trace_id, lines in traces:
            if part and size + len(lines) > self._max_bytes:
                yield part
                part, size = {}, 0
            part[trace_id] = lines
            size += len(lines)
            if len(part) == self._max_traces:
                yield part
                part, size = {}, 0
        if part:
            yield part


class _Folder:
    """What a folder that `fetch` keeps knows of itself. The notes lie in `.fetch`, beside the parts:

    part-0001.json  The size of part-0001.jsonl and its trace ids. The part is decoded only if this lacks either.
    state.json      What `_load` reads.
    lock            Locked while a fetch runs.
    """

    def __init__(self, path: Path) -> None:
        self.path, self._notes = path, path / _NOTES_FOLDER
        self.held: Final[set[str]] = set()
        self.warnings: Final[list[str]] = []  # Of what was wrong with the folder, and has been mended.
        self._covered: _Covered | None = None  # By this run.
        parts, state_path = _parts_in(path), self._notes / "state.json"
        try:
            self._load(json.loads(state_path.read_bytes()) if state_path.exists() else _NEW_STATE)
        except (ValueError, TypeError, KeyError, AttributeError):
            remedy = "remove it, and fetch a window that holds any waiting traces"
            raise InvalidImport(f"{state_path} is damaged; {remedy}") from None
        if parts and not state_path.exists():
            problem = f"{path} has parts but no notes, so it knows of no earlier window and no waiting trace"
            self.warnings.append(f"{problem}; if it had any, fetch a window that reaches back to them")
        for part in parts:
            self._read_part(part)

    def _load(self, state: _Json) -> None:
        self._source: _Json = dict(state["source"])  # The server and the filters.
        # The traces that wait or have failed, and the listed runs that were no roots. Both go by `_Wanted.key`.
        self._pending = dict.fromkeys(_noted_key(*key) for key in state["pending"])
        self._nested = {_noted_key(*key): _noted_time(started) for *key, started in state["nested"]}
        self._windows = [_Covered(*map(_noted_time, window)) for window in state.get("covered", ())]
        if "covered_until" in state:  # Format 2 notes only where its windows end.
            self._windows.append(_Covered(_FIRST_INSTANT, _noted_time(state["covered_until"])))

    def _read_part(self, part: Path) -> None:
        note_path = self._notes / f"{part.stem}.json"
        note: Any = _json_or_none(note_path.read_bytes()) if note_path.exists() else None
        if type(note) is not dict:  # Format 2 notes only the ids.
            note = {"trace_ids": note}
        size, noted = note.get("bytes"), note.get("trace_ids", ())
        if not _is_name_list(noted):
            size, noted = None, []
        if size == part.stat().st_size:
            self.held.update(noted)
            return
        found = _trace_ids_in(part)
        if noted and (type(size) is int or not set(found).issuperset(noted)):
            self.warnings.append(f"{part} has changed since it was written, so its traces are fetched again")
            self._pending |= dict.fromkeys((trace_id, None) for trace_id in noted)
            self.save()  # Before the note forgets them.
            found = []
        self._note_ids(part, found)

    def bind(self, mastra: _Mastra, query: _Query) -> None:
        """Trace ids fit any filters, as they are the only way to some traces."""
        source: _Json = {"server": mastra.http.base, "project": mastra.project}
        if query.trace_ids is None:
            source["filters"] = query.filters
        if any(self._source.get(key, value) != value for key, value in source.items()):
            problem = f"{self.path} belongs to another server or other filters ({json.dumps(self._source)})"
            raise InvalidImport(f"{problem}; give the same ones, or choose another folder")
        self._source |= source

    def knows(self, wanted: _Wanted) -> bool:
        return wanted.trace_id in self.held or wanted.key in self._nested

    def remembered(self) -> list[_Wanted]:
        return [_Wanted(trace_id, only_if_root=span_id) for trace_id, span_id in self._pending]

    def note(self, outcome: _Outcome) -> _Outcome:
        """Keep what a later run must know of an outcome, and return what there is to tell of it."""
        if isinstance(outcome, _Delivered) and len(outcome.payload) >= _UPLOAD_LIMIT_BYTES:
            outcome = _Failed(outcome.wanted, _TOO_LARGE)
        if isinstance(outcome, _Waiting | _Failed):
            return self._remember(outcome)
        if isinstance(outcome, _Nested):
            self._pending.pop(outcome.wanted.key, None)
            if outcome.wanted.started:
                self._nested[outcome.wanted.key] = outcome.wanted.started
        elif isinstance(outcome, _Covered):  # It is saved with the next part, which holds the traces before it.
            is_first, self._covered = self._covered is None, outcome
            if is_first:
                self.save()  # So that whatever a kill makes it forget shows as a gap.
        return outcome

    def _remember(self, outcome: _Waiting | _Failed) -> _Waiting | _Failed:
        """Note a trace to ask for again, unless Mastra has lost one that was noted."""
        key = outcome.wanted.key
        if isinstance(outcome, _Failed) and isinstance(outcome.fault, _NotFound) and key in self._pending:
            del self._pending[key]
            return _Failed(outcome.wanted, _Fault("Mastra no longer has it, so it is not asked for again"))
        self._pending[key] = None
        return outcome

    def note_part(self, part: Path, trace_ids: list[str]) -> None:
        self._note_ids(part, trace_ids)
        self.save()

    def _note_ids(self, part: Path, trace_ids: list[str]) -> None:
        _write_whole(
            self._notes / f"{part.stem}.json", [_compact({"bytes": part.stat().st_size, "trace_ids": trace_ids})]
        )
        self.held.update(trace_ids)

    def gaps(self) -> list[tuple[datetime, datetime]]:
        """List the stretches between its windows, if this run has had one."""
        return [(one.until, following.since) for one, following in pairwise(self._windows)] if self._covered else []

    def save(self) -> None:
        self._pending = dict.fromkeys(key for key in self._pending if key[0] not in self.held)
        if self._covered:
            self._nested = {run: started for run, started in self._nested.items() if started >= self._covered.since}
            self._windows = _joined([*self._windows, self._covered])
        state = {
            "source": self._source,
            "pending": list(self._pending),
            "nested": [[*key, _iso(started)] for key, started in self._nested.items()],
            "covered": [[since.isoformat(), until.isoformat()] for since, until in self._windows],
        }
        _write_whole(self._notes / "state.json", [_compact(state)])


def _noted_key(trace_id: Any, span_id: Any) -> tuple[str, str | None]:
    if not _is_name(trace_id) or not (span_id is None or type(span_id) is str):
        raise ValueError(trace_id, span_id)
    return trace_id, span_id


def _noted_time(text: Any) -> datetime:
    if not (instant := _zoned_time(text)):
        raise ValueError(text)
    return instant


def _trace_ids_in(part: Path) -> list[str]:
    try:
        content = _read_file(str(part))
    except InvalidImport as error:
        raise InvalidImport(f"{part}: {error}") from None
    with suppress(InvalidImport):  # It holds none.
        return list(_index(_Payload(content)).copies)
    return []


def _joined(windows: list[_Covered]) -> list[_Covered]:
    """Join those that meet. None ends after now by our own clock, or one wrong answer would hide all later gaps."""
    now = _own_time()
    joined: list[_Covered] = []
    for since, until in sorted(windows):
        if joined and since <= joined[-1].until:
            joined[-1] = _Covered(joined[-1].since, max(joined[-1].until, min(until, now)))
        elif since <= now:
            joined.append(_Covered(since, min(until, now)))
    return joined


@contextmanager
def _locked_folder(path: Path) -> Iterator[_Folder]:
    if os.name != "posix":
        raise InvalidImport("--out needs Linux or macOS; fetch to a file instead, and divide it with `split`")
    import fcntl

    for folder in (path, path / _NOTES_FOLDER):
        folder.mkdir(0o700, parents=True, exist_ok=True)
    with open(path / _NOTES_FOLDER / "lock", "ab", opener=_open_privately) as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InvalidImport(f"another fetch is writing to {path}; wait until it has ended") from None
        yield _Folder(path)


# ---- 20. Kitaru's routes ---------------------------------------------------------------------------------------------

_KITARU_ADDRESS = "set KITARU_API_URL (or --server) to Kitaru's address, such as http://localhost:8000, without /api/v1"
_KITARU_API = _Api(
    name="Kitaru",
    url_variable="KITARU_API_URL",
    token_variable="KITARU_API_KEY",
    other_headers={},
    if_malformed=_KITARU_ADDRESS,
    if_wrong_server=_KITARU_ADDRESS,
    if_unauthorised="set KITARU_API_KEY to a key that may write sessions",
)
_OLDEST_KITARU = (0, 27)
_PROVIDER = "mastra"
_MAX_AGENT_NAME = 255
_KITARU_PAGE_SIZE, _NODES_A_REQUEST, _IDS_A_FILTER = 1000, 500, 100  # The most that Kitaru takes.
_WORKERS_NODE_BATCH = 200  # A worker that is stopped leaves a multiple of this many nodes.
_HASHES_A_FILTER = 50  # More external ids would make an address too long for a proxy.


class _Conflict(_Hindered):
    """Kitaru has that already: from another run, or from a try whose answer was lost."""


class _TooLong(_Hindered):
    """A proxy refuses a request of this size."""


class _Evaluation(NamedTuple):
    verdict: _Verdict  # Under its unique name.
    is_posted: bool  # Through the API, rather than by an evaluator.


def _is(field: str, operator: str, value: Any) -> _Json:
    return {"field": field, "op": operator, "value": value}


def _chunks(items: Sequence[_T], size: int) -> Iterator[Sequence[_T]]:
    return (items[start : start + size] for start in range(0, len(items), size))


def _agent_name(entity_id: str | None) -> str:
    return re.sub(r"[^A-Za-z0-9_-]+", "-", entity_id or "").strip("_-")[:_MAX_AGENT_NAME].rstrip("_-") or "mastra"


class _Kitaru(_Client):
    """Kitaru's REST API. Each write is atomic, and safe to repeat."""

    def __init__(self, connection: Mapping[str, str], announce: _Announce) -> None:
        super().__init__(_KITARU_API, connection, "api/v1", "/agents?size=1", math.inf, announce)
        self._agent_ids: dict[str, str] = {}  # By name.
        self._agent_lock = threading.Lock()

    def greet(self) -> None:
        """Check the address, the version and the key."""
        version = str(self._call(dict, "/info").get("version"))
        if tuple(map(int, re.findall(r"\d{1,9}", version))) < _OLDEST_KITARU:
            raise InvalidImport(f"{self.http.base} has version {_quote(version)}; use a Kitaru of 0.27 or later")
        self._read_agents()

    def agent_id(self, name: str) -> str | None:
        return self._agent_ids.get(name)

    def agent_name(self, agent_id: str) -> str | None:
        return next((name for name, each in self._agent_ids.copy().items() if each == agent_id), None)

    def sessions(self, *conditions: _Json) -> Iterator[_Json]:
        """List sessions that came from Mastra, without their payloads. Those of deleted agents are among them."""
        return self._list("/sessions", [_is("imported_from", "eq", _PROVIDER), *conditions])

    def sessions_with_ids(self, external_ids: Sequence[str]) -> Iterator[_Json]:
        for chunk in _chunks(external_ids, _HASHES_A_FILTER):
            yield from self.sessions(_is("external_id", "in", chunk))

    def node_ids(self, session_id: str) -> set[str]:
        return {node["external_id"] for node in self._list(f"/sessions/{session_id}/nodes")}

    def evaluations(self, session_ids: Sequence[str]) -> dict[str, list[_Evaluation]]:
        found: dict[str, list[_Evaluation]] = {session_id: [] for session_id in session_ids}
        for chunk in _chunks(session_ids, _IDS_A_FILTER):
            for row in self._list("/evaluations", [_is("session_id", "in", chunk)]):
                value = row["value"] if row["score"] is None else row["score"]
                verdict = _Verdict(row["name"], value, row["explanation"] or None)
                found[row["session_id"]].append(_Evaluation(verdict, is_posted=not row["evaluator_version_id"]))
        return found

    def add_session(self, agent: str, fields: _Json) -> str:
        """Write a session without its nodes, and return its id."""
        body = {name: value for name, value in fields.items() if name != "nodes"}
        body |= {"agent_id": self._ensure_agent(agent), "origin": "imported", "imported_from": _PROVIDER}
        return self._id_in(self._call(dict, "/sessions", _compact(body)))

    def add_nodes(self, session_id: str, nodes: list[_Json]) -> None:
        for chunk in _chunks(_in_order_of_start(nodes), _NODES_A_REQUEST):
            self._post_nodes(session_id, chunk, may_divide=True)

    def add_nodes_as_worker(self, session_id: str, nodes: list[_Json]) -> None:
        """Write in a worker's batches, undivided, so that a repair that is cut short looks like any half session."""
        for chunk in _chunks(_in_order_of_start(nodes), _WORKERS_NODE_BATCH):
            self._post_nodes(session_id, chunk, may_divide=False)

    def add_evaluations(self, session_id: str, evaluations: list[_Json]) -> None:
        self._call(list, f"/sessions/{session_id}/evaluations", _compact({"evaluations": evaluations}))

    def _post_nodes(self, session_id: str, nodes: Sequence[_Json], may_divide: bool) -> None:
        try:
            self._call(list, f"/sessions/{session_id}/nodes", _compact({"nodes": nodes}))
        except _TooLong:
            if len(nodes) == 1 or not may_divide:
                raise
            for half in _chunks(nodes, math.ceil(len(nodes) / 2)):
                self._post_nodes(session_id, half, may_divide)

    def _ensure_agent(self, name: str) -> str:
        with self._agent_lock:
            if name not in self._agent_ids:
                try:
                    self._agent_ids[name] = self._id_in(self._call(dict, "/agents", _compact({"name": name})))
                except _Conflict:
                    self._read_agents()
                    if name not in self._agent_ids:
                        raise
            return self._agent_ids[name]

    def _read_agents(self) -> None:
        self._agent_ids = {agent["name"]: agent["id"] for agent in self._list("/agents")}

    def _list(self, route: str, conditions: Sequence[_Json] = ()) -> Iterator[_Json]:
        params: _Json = {"size": _KITARU_PAGE_SIZE} | ({"filter": _compact({"and": conditions})} if conditions else {})
        while True:
            page = self._call(dict, f"{route}?{urlencode(params)}")
            cursor = page.get("next_cursor")
            if type(page.get("items")) is not list or (cursor and cursor == params.get("cursor")):
                raise _WrongServer(f"{self.http.base}{route} answered", self._api)
            yield from page["items"]
            if not cursor:
                return
            params["cursor"] = cursor

    def _id_in(self, created: _Json) -> str:
        if not _is_name(created.get("id")):
            raise _WrongServer(f"{self.http.base} answered", self._api)
        return str(created["id"])

    def _said(self, answer: _Json) -> str:
        detail = answer.get("detail")
        if type(detail) is list and detail:  # Each entry also repeats all that was sent.
            return f"{_at(detail[0], 'loc')}: {_at(detail[0], 'msg')}"
        return _error_message(detail or answer)

    def _own_fault(self, path: str, status: int, value: Any, answer: str) -> Exception | None:
        if status == 409:
            return _Conflict(f"{answer}; run sync again")
        if status == 422:
            return _Fault(f"{answer}; Kitaru cannot store this session")
        if status == 403 and _at(value, "detail"):  # A firewall's may be about one session.
            return self.http.stop(_BadConnection(f"{answer}; {self._api.if_unauthorised}"))
        if status == 413:
            return _TooLong(f"{answer}; let the proxy before Kitaru take larger requests")
        if status == 404 and self.http.has_answered and _at(value, "detail"):
            return _Hindered(f"{answer}; if it was deleted just now, run sync again")
        return None


# ---- 21. Comparison --------------------------------------------------------------------------------------------------
# What sync can tell from listings alone, without fetching a trace.

_AFTER_NODES = (*_COLUMN_EVALUATIONS, _NO_VERDICT.name)  # Sync posts these only once all nodes are there.

_LateRows = list[tuple[str | None, _Verdict]]  # A trace's scores and feedback, each with the span that it is for.
_Evaluations = dict[str, list[_Evaluation]]  # By session.


class _OtherNamespace(InvalidImport):
    """To go on would count a trace twice."""

    def __init__(self, agent: str, trace_id: str, namespace: str | None) -> None:
        same = f"--source-namespace {_quote(namespace)}" if namespace else "no --source-namespace"
        problem = f"the Kitaru agent {agent} holds trace {_quote(trace_id)} under another namespace"
        super().__init__(f"{problem}, and would count it twice; give {same}, or another agent with --into")


class _Held(NamedTuple):
    """What a listing shows of a session in Kitaru."""

    id: str
    agent: str
    external_id: str
    started: datetime
    ended: datetime
    is_finished: bool
    is_workers: bool
    has_any_node: bool
    # The rest is from its metadata.
    trace_id: str
    namespace: str | None
    has_history: bool | None
    # Format 2 and other importers give none of these.
    root_id: str | None
    root_count: int  # Of its trace, when it was imported.
    node_count: int | None
    verdicts: Sequence[_Verdict]

    def has_root(self, span_id: str | None, started: datetime | None) -> bool:
        return self.root_id == span_id if self.root_id else self.started == started

    def has_all_nodes(self, stored: int) -> bool:
        return stored >= self.node_count if self.node_count else stored % _WORKERS_NODE_BATCH > 0

    def has_all_verdicts(self, evaluations: list[_Evaluation]) -> bool:
        """Where its metadata does not say which it should have, they came with any column, or with sync's own."""
        if not self.is_finished:
            return True
        if self.verdicts:
            return not _lacking(self.verdicts, evaluations)
        return any(each.name in (_AFTER_NODES if is_posted else _COLUMN_EVALUATIONS) for each, is_posted in evaluations)


class _Standing(NamedTuple):
    trace_id: str
    held: list[_Held]
    missing: list[_Wanted]
    is_selected: bool = True  # Otherwise only its rows are.


class _Destination(NamedTuple):
    """Where in Kitaru a session belongs."""

    kitaru: _Kitaru
    params: _Params
    into: str | None

    def agent_for(self, entity_id: Any) -> str:
        return self.into or _agent_name(_text_or_none(entity_id))

    def external_id(self, trace_id: str, span_id: str | None = None) -> str:
        return _external_id(_storable_text(f"{trace_id}:{span_id}" if span_id else trace_id), self.params.namespace)

    def find(self, external_ids: Sequence[str]) -> Iterator[tuple[_Held, _Json]]:
        """Yield the sessions with these ids that are where they belong, each with its `metadata.mastra`."""
        for session in self.kitaru.sessions_with_ids(external_ids):
            if agent := self.kitaru.agent_name(session["agent_id"]):
                # Another importer does not say whose run it was.
                mastra = {"entity_id": agent} | (_at(session, "metadata", "mastra") or {})
                if agent == self.agent_for(mastra["entity_id"]):
                    yield _held(session, agent), mastra


def _held(session: _Json, agent: str) -> _Held:
    mastra = _at(session, "metadata", "mastra")
    node_count, is_finished = _at(mastra, "node_count"), session["status"] != _IN_PROGRESS
    return _Held(
        id=session["id"],
        agent=agent,
        external_id=session["external_id"],
        started=_zoned_time(session["started_at"]) or _FIRST_INSTANT,
        ended=(is_finished and _zoned_time(session["ended_at"])) or _LAST_INSTANT,
        is_finished=is_finished,
        is_workers=bool(session.get("import_id")),
        has_any_node=session["tokens"] is not None,  # Kitaru adds them up, if only to 0, as nodes arrive.
        trace_id=_at(mastra, "trace_id") or session["external_id"],
        namespace=_at(mastra, "source_namespace"),
        has_history=_at(mastra, "replay", "history_only_declared"),
        root_id=_at(mastra, "root_span_id"),
        root_count=_at(mastra, "root_count") or 1,
        node_count=node_count,
        verdicts=_verdicts(mastra) if node_count else (),
    )


def _passes(mastra: _Json, filters: _Json) -> bool:
    """Tell whether a session's `metadata.mastra` shows that its root passes a query's filters."""
    for row in _FILTERS.values():
        wanted, own = filters.get(row.field), mastra.get(row.metadata_key)
        if wanted and not (all(tag in (own or ()) for tag in json.loads(wanted)) if row.is_list else own == wanted):
            return False
    return True


def _compare(roots: list[_Wanted], destination: _Destination) -> list[_Standing]:
    by_agent, by_trace = defaultdict(list), defaultdict(list)
    for root in roots:
        by_agent[destination.agent_for(root.entity_id)].append(root)
        by_trace[root.trace_id].append(root)
    sessions = {}
    for agent, its_roots in by_agent.items():
        sessions[agent] = _sessions_around(agent, its_roots, destination)
        for trace_id in _held_elsewhere(its_roots, sessions[agent], destination):
            by_trace.pop(trace_id, None)
    return [_standing(trace_id, its_roots, sessions, destination) for trace_id, its_roots in by_trace.items()]


def _sessions_around(agent: str, roots: list[_Wanted], destination: _Destination) -> dict[str, _Held]:
    """Return an agent's sessions from the time of these roots, by external id."""
    agent_id, starts = destination.kitaru.agent_id(agent), [root.started for root in roots if root.started]
    if not agent_id or not starts:
        return {}
    bounds = _is("started_at", "ge", min(starts)), _is("started_at", "le", max(starts))
    sessions = destination.kitaru.sessions(_is("agent_id", "eq", agent_id), *bounds)
    return {session["external_id"]: _held(session, agent) for session in sessions}


def _held_elsewhere(roots: list[_Wanted], sessions: dict[str, _Held], destination: _Destination) -> set[str]:
    """Return the traces to leave alone, as they are held under another namespace. If only such are held, it is wrong.

    An agent that holds some under each could otherwise never be synced again.
    """
    runs = {(root.trace_id, root.started) for root in roots}
    selected = [held for held in sessions.values() if (held.trace_id, held.started) in runs]
    own = {held.trace_id for held in selected if held.namespace == destination.params.namespace}
    if selected and not own:
        raise _OtherNamespace(selected[0].agent, selected[0].trace_id, selected[0].namespace)
    return {held.trace_id for held in selected} - own


def _standing(
    trace_id: str, roots: list[_Wanted], sessions: dict[str, dict[str, _Held]], destination: _Destination
) -> _Standing:
    parentless_runs = [root for root in roots if root.is_run and not root.only_if_root]
    held: list[_Held] = []
    unmatched = []
    for root in parentless_runs or roots:  # Beside such a run, no other span is a root.
        in_agent = sessions[destination.agent_for(root.entity_id)]
        first = in_agent.get(destination.external_id(trace_id))
        if further := in_agent.get(destination.external_id(trace_id, root.span_id)):
            held.append(further)
        elif first and first.has_root(root.span_id, root.started) and first not in held:
            held.append(first)
        else:
            unmatched.append(root)
    return _Standing(trace_id, held, [root for root in unmatched if not _is_part_of(root, held)])


def _is_part_of(root: _Wanted, held: list[_Held]) -> bool:
    """Tell whether a listed span that need not be a root began while a held session of its trace went on."""
    if not root.started or (root.is_run and not root.is_resumed and not root.only_if_root):
        return False
    return any(session.started <= root.started <= session.ended for session in held)


def _outside_selection(
    rows: dict[str, _LateRows], standings: list[_Standing], filters: _Json, destination: _Destination
) -> list[_Standing]:
    """Find the sessions of the traces that have rows in the window, but began before it."""
    sought = {destination.external_id(trace_id): trace_id for trace_id in rows}
    for standing in standings:
        if standing.held or any(not root.only_if_root for root in standing.missing):
            sought.pop(destination.external_id(standing.trace_id), None)
    found = []
    for held, mastra in destination.find(list(sought)):
        trace_id = sought[held.external_id]
        if _passes(mastra, filters) or _may_be_for_another_root(rows[trace_id], held):
            found.append(_Standing(trace_id, [held], [], is_selected=False))
    return found


def _may_be_for_another_root(rows: _LateRows, held: _Held) -> bool:
    return bool(held.root_id) and any(span_id not in (None, held.root_id) for span_id, _ in rows)


def _is_whole(held: _Held, evaluations: list[_Evaluation], kitaru: _Kitaru) -> bool:
    """Tell whether a session is known to have all its nodes and evaluations. Counting nodes is the last resort."""
    if not held.has_all_verdicts(evaluations):
        return False
    if any(is_posted and verdict.name in _AFTER_NODES for verdict, is_posted in evaluations):
        return True
    if not held.has_any_node:
        return False
    if held.is_workers and held.node_count and held.node_count <= _WORKERS_NODE_BATCH:
        return True
    return held.has_all_nodes(len(kitaru.node_ids(held.id)))


def _lacking(verdicts: Iterable[_Verdict], evaluations: list[_Evaluation]) -> list[_Verdict]:
    """Return the verdicts that no evaluation has, under their name or that name with a number."""
    known = {verdict for verdict, _ in evaluations}
    known |= {verdict._replace(name=re.sub(r"\.\d+$", "", verdict.name)) for verdict in known}
    return [verdict for verdict in verdicts if verdict not in known]


def _late_rows(trace_id: str, rows: dict[str, list[Any]]) -> _LateRows:
    """Read scores and feedback just as a session would."""
    _, scores, feedback, _ = _read_rows(_CleanTrace(trace_id, [], [], rows, []), spans=())
    verdicts = _judgements([*map(_score, scores)], [*map(_feedback, feedback)])
    return [(_text_or_none(row.get("spanId")), each) for row, each in zip(scores + feedback, verdicts, strict=True)]


def _new_verdicts(
    standing: _Standing, rows: _LateRows, evaluations: _Evaluations, destination: _Destination
) -> dict[str, list[_Verdict]] | None:
    """Return the verdicts that each session lacks, or None if only the trace can tell which session one is for."""
    finished = [held for held in standing.held if held.is_finished]
    lacking = {held.id: set(_lacking((verdict for _, verdict in rows), evaluations[held.id])) for held in finished}
    may_be_joined = not standing.is_selected and _may_be_for_another_root(rows, standing.held[0])
    if not any(lacking.values()) and not may_be_joined:
        return {}
    holders = {span_id: held.id for held in standing.held for span_id in destination.kitaru.node_ids(held.id)}
    first = next((held.id for held in finished if held.external_id == destination.external_id(standing.trace_id)), "")
    new = defaultdict(list)
    for span_id, verdict in rows:
        session_id = holders.get(span_id or "", first)
        is_new = verdict in lacking.get(session_id, ())
        if span_id and span_id not in holders and (is_new or may_be_joined):
            return None
        if is_new:
            new[session_id].append(verdict)
    return new


# ---- 22. Sync --------------------------------------------------------------------------------------------------------
# Sync keeps no state. It compares, and takes only the traces of which a session is missing or may not be whole. It can
# be stopped at any point: a session says how many nodes it has and how many sessions its trace has, and its
# evaluations are written last, in one request.

_TRIES_AFTER_CONFLICTS = 5


class _Count(NamedTuple):
    """Something that has happened in one Kitaru agent."""

    agent: str
    what: str  # new, held, repaired, waiting, late, other_mode or missing.
    number: int = 1


class _Problem(NamedTuple):
    error: str
    bad_trace_started: datetime | None = None  # Known if the fault lies in a listed trace itself.


class _Filed(NamedTuple):
    """What a listing would show of a trace that is in a file."""

    file: str
    copies: list[_Item]
    roots: list[_Wanted]
    rows: _LateRows
    last_active: datetime = _FIRST_INSTANT
    waiting: _Waiting | None = None
    spans_hash: int = 0
    rows_hash: int = 0
    other_lines: bytes = b""  # Copies from other files, with the same spans and other rows.


_News = _Count | _Problem


def _problem(fault: _Fault, wanted: _Wanted) -> _Problem:
    return _Problem(fault.about(wanted.trace_id), None if isinstance(fault, _Hindered) else wanted.started)


def _past_conflicts(attempt: Callable[[bool], _T]) -> _T:
    """Repeat an attempt that met what Kitaru already has, and tell it so, so that it looks first."""
    for tries in range(_TRIES_AFTER_CONFLICTS):
        with suppress(_Conflict):
            return attempt(tries > 0)
    return attempt(True)


def _same_run(held: _Held, sessions: list[_Json]) -> int | None:
    """Return the index of the session that a held one stands for: by its root, else the nearest that overlaps it."""
    distances = {}
    for index, session in enumerate(sessions):
        if session["nodes"][0]["external_id"] == held.root_id:
            return index
        if session["started_at"] <= held.ended and held.started <= (session["ended_at"] or _LAST_INSTANT):
            distances[index] = abs(session["started_at"] - held.started)
    return min(distances, key=distances.__getitem__, default=None)


class _Writer:
    """Makes the sessions of one trace whole in Kitaru, whatever is there of them."""

    def __init__(self, destination: _Destination) -> None:
        self._destination, self._kitaru = destination, destination.kitaru

    def write(self, delivered: _Delivered, seems_new: bool) -> Sequence[_News]:
        wanted = delivered.wanted
        try:
            items = list(_convert(delivered.payload, self._destination.params))
        except InvalidImport as error:
            return [_problem(_Fault(error), wanted)]
        if failures := [item for item in items if isinstance(item, _Failure)]:
            return [_Problem(failure.error, wanted.started) for failure in failures]
        sessions = [item.fields for item in items if isinstance(item, _Session)]
        must_look = not seems_new or len(sessions) > 1
        try:
            return _past_conflicts(lambda is_again: self._write(wanted.trace_id, sessions, must_look or is_again))
        except _Fault as fault:
            return [_problem(fault, wanted)]

    def add_lacking(self, session_id: str, verdicts: Sequence[_Verdict], known: list[_Evaluation] | None) -> int:
        """Add the verdicts that a session lacks, and return their number."""

        def add(is_again: bool) -> int:
            present = self._kitaru.evaluations([session_id])[session_id] if is_again or known is None else known
            if lacking := _lacking(verdicts, present):
                self._kitaru.add_evaluations(session_id, _evaluations(lacking, (each.verdict.name for each in present)))
            return len(lacking)

        return _past_conflicts(add)

    def _write(self, trace_id: str, sessions: list[_Json], must_look: bool) -> list[_Count]:
        agents = [self._destination.agent_for(session["metadata"]["mastra"]["entity_id"]) for session in sessions]
        plain_id = self._destination.external_id(trace_id)
        ids = [self._destination.external_id(trace_id, session["nodes"][0]["external_id"]) for session in sessions]
        held = self._find([plain_id, *ids], agents) if must_look else {}
        # The earliest root has the plain id, unless another was stored sooner and came to Kitaru under it.
        owners = {_same_run(each, sessions) for each in held.values() if each.external_id == plain_id} or {0}
        counts = []
        for index, (session, agent, own_id) in enumerate(zip(sessions, agents, ids, strict=True)):
            external_id = plain_id if index in owners and (agent, own_id) not in held else own_id
            if (agent, external_id) in held:
                counts += self._complete(held[agent, external_id], session)
            else:
                counts.append(self._create(session | {"external_id": external_id}, agent))
        return counts

    def _find(self, external_ids: list[str], agents: list[str]) -> dict[tuple[str, str], _Held]:
        names = {self._kitaru.agent_id(agent): agent for agent in agents}
        found = (each for each in self._kitaru.sessions_with_ids(external_ids) if each["agent_id"] in names)
        sessions = (_held(each, names[each["agent_id"]]) for each in found)
        return {(held.agent, held.external_id): held for held in sessions}

    def _create(self, session: _Json, agent: str) -> _Count:
        session_id = self._kitaru.add_session(agent, session)
        self._kitaru.add_nodes(session_id, session["nodes"])
        if session["status"] != _IN_PROGRESS:
            self.add_lacking(session_id, _verdicts(session["metadata"]["mastra"]), known=[])
        return _Count(agent, "new")

    def _complete(self, held: _Held, session: _Json) -> list[_Count]:
        """A whole session keeps its values, even if its trace has grown since."""
        stored = self._kitaru.node_ids(held.id)
        may_lack_nodes = not held.has_all_nodes(len(stored)) or (held.is_finished and not held.node_count)
        needs_repair = may_lack_nodes and not stored.issuperset(node["external_id"] for node in session["nodes"])
        if needs_repair:  # All again, since another import may have put a token count on another node.
            write = self._kitaru.add_nodes_as_worker if held.is_workers else self._kitaru.add_nodes
            write(held.id, session["nodes"])
        added, mastra = 0, session["metadata"]["mastra"]
        if held.is_finished:
            verdicts = list(held.verdicts) or _verdicts(mastra)
            known = set(verdicts)
            verdicts += [each for each in _judgements(mastra["scores"], mastra["feedback"]) if each not in known]
            added = self.add_lacking(held.id, verdicts, known=None)
        if needs_repair:
            return [_Count(held.agent, "repaired")]
        return [*_count_held([held], self._destination.params), _Count(held.agent, "late", added)]


def _count_held(sessions: Iterable[_Held], params: _Params) -> Iterator[_Count]:
    for held in sessions:
        yield _Count(held.agent, "held")
        if held.has_history is not None and held.has_history != params.history_only:
            yield _Count(held.agent, "other_mode")


class _Sync:
    """Brings Kitaru into step with a window, some trace ids or some files."""

    def __init__(self, destination: _Destination, concurrency: int, is_dry: bool) -> None:
        self._destination, self._kitaru, self._writer = destination, destination.kitaru, _Writer(destination)
        self._concurrency, self._is_dry = concurrency, is_dry

    def of_window(self, query: _Query, mastra: _Mastra) -> Iterator[_News]:
        window = _open_window(query, mastra)
        roots: dict[tuple[str, str | None], _Wanted] = {}
        for listed in _list_window(window, query, mastra):
            if isinstance(listed, _Wanted):
                roots.setdefault((listed.trace_id, listed.span_id), listed)
            elif isinstance(listed, _Unlisted):
                yield _Problem(listed.error)
        if not roots:
            _check_entity(query.filters, mastra)
        standings = _compare(list(roots.values()), self._destination)
        rows = {} if self._is_dry else (yield from _rows_in_window(window, query, mastra))
        standings += _outside_selection(rows, standings, query.filters, self._destination)

        def take(wanted: list[_Wanted]) -> Iterator[_Outcome]:
            without_window = query._replace(since=None, until=None)
            return _Fetch(without_window, mastra, remembered=wanted, takes_abandoned=True).outcomes()

        yield from self._reconcile(standings, rows, take)

    def of_ids(self, query: _Query, mastra: _Mastra) -> Iterator[_News]:
        """Only a trace itself says which agent it belongs to, so each is fetched first."""
        if self._is_dry:
            ids = [self._destination.external_id(trace_id) for trace_id in dict.fromkeys(query.trace_ids or ())]
            held = [session for session, _ in self._destination.find(ids)]
            yield from _count_held(held, self._destination.params)
            if len(held) < len(ids):
                yield _Count(self._destination.agent_for("unknown"), "missing", len(ids) - len(held))
            return
        payloads = {}
        for outcome in _Fetch(query, mastra, takes_abandoned=True).outcomes():
            if isinstance(outcome, _Delivered):
                payloads[outcome.wanted.trace_id] = outcome.payload
            else:
                yield from self._undelivered(outcome)
        yield from self.of_files(payloads, payloads.__getitem__, mastra.http.now())

    def of_files(self, names: Iterable[str], read: Callable[[str], bytes], now: datetime) -> Iterator[_News]:
        """Each file is read twice, so that all are compared before any is written and one is held at a time."""
        filed: dict[str, _Filed] = {}
        for name in names:
            try:
                payload = _Payload(read(name))
                index = _index(payload)
            except InvalidImport as error:
                yield _Problem(f"{name}: {error}")
                continue
            yield from (_Problem(f"{name}: {failure.error}") for failure in index.failures)
            for trace_id, copies in index.copies.items():
                trace = _look_at(trace_id, name, payload, copies, now)
                filed[trace_id] = _newest_copy(filed[trace_id], trace, payload) if trace_id in filed else trace
        standings = _compare([root for trace in filed.values() for root in trace.roots], self._destination)

        def take(wanted: list[_Wanted]) -> Iterator[_Outcome]:
            by_file = defaultdict(list)
            for each in wanted:
                by_file[filed[each.trace_id].file].append(each)
            for name, in_file in by_file.items():
                payload = _Payload(read(name))
                for each in in_file:
                    trace = filed[each.trace_id]
                    yield trace.waiting or _Delivered(each, _lines_of(payload, trace.copies) + trace.other_lines)

        yield from self._reconcile(standings, {trace_id: trace.rows for trace_id, trace in filed.items()}, take)

    def _reconcile(
        self,
        standings: list[_Standing],
        rows: dict[str, _LateRows],
        take: Callable[[list[_Wanted]], Iterator[_Outcome]],
    ) -> Iterator[_News]:
        """Give whole sessions their late rows, and take and write the traces that are needed for all else."""
        if self._is_dry:
            yield from chain.from_iterable(map(self._count, standings))
            return

        def review(chunk: Sequence[_Standing]) -> list[_News | _Wanted]:
            evaluations = self._kitaru.evaluations([held.id for standing in chunk for held in standing.held])
            return [news for each in chunk for news in self._review(each, rows.get(each.trace_id, []), evaluations)]

        wanted = []
        for news in chain.from_iterable(_in_threads(review, _chunks(standings, _IDS_A_FILTER), self._concurrency)):
            if isinstance(news, _Wanted):
                wanted.append(news)
            else:
                yield news
        partly_held = {standing.trace_id for standing in standings if standing.held}

        def write(outcome: _Outcome) -> Sequence[_News]:
            if not isinstance(outcome, _Delivered):
                return self._undelivered(outcome)
            return self._writer.write(outcome, seems_new=outcome.wanted.trace_id not in partly_held)

        yield from chain.from_iterable(_in_threads(write, take(wanted), self._concurrency))

    def _count(self, standing: _Standing) -> Iterator[_Count]:
        yield from _count_held(standing.held, self._destination.params)
        missing = [root for root in standing.missing if not root.only_if_root]
        if not missing and not standing.held:  # One of the runs that `/branches` shows may be a root.
            missing = standing.missing[:1]
        yield from (_Count(self._destination.agent_for(root.entity_id), "missing") for root in missing)

    def _review(self, standing: _Standing, rows: _LateRows, evaluations: _Evaluations) -> Sequence[_News | _Wanted]:
        trace_id, sessions, missing, is_selected = standing
        if not sessions:
            return [root for root in missing if not root.only_if_root][:1] or missing
        whole_trace = _Wanted(trace_id, sessions[0].started)
        try:
            are_all = all(held.root_count <= len(sessions) for held in sessions)
            are_whole = not is_selected or all(_is_whole(held, evaluations[held.id], self._kitaru) for held in sessions)
            new = _new_verdicts(standing, rows, evaluations, self._destination) if are_all and are_whole else None
            if new is None:
                return [whole_trace]
            counts = [
                _Count(held.agent, "late", self._writer.add_lacking(held.id, new[held.id], evaluations[held.id]))
                for held in sessions
                if held.id in new
            ]
        except _Fault as fault:
            return [_problem(fault, whole_trace)]
        if missing:  # Its late rows have not waited for the run that has joined it.
            return [*counts, whole_trace]
        return [*counts, *_count_held(sessions if is_selected else [], self._destination.params)]

    def _undelivered(self, outcome: _Outcome) -> list[_News]:
        if isinstance(outcome, _Stopped):
            raise _Stop(outcome.reason)
        if isinstance(outcome, _Waiting):
            return [_Count(self._destination.agent_for(outcome.wanted.entity_id), "waiting")]
        return [_problem(outcome.fault, outcome.wanted)] if isinstance(outcome, _Failed) else []


def _check_entity(filters: _Json, mastra: _Mastra) -> None:
    """A mistyped agent or workflow would look like a quiet night."""
    if "entityId" not in filters:
        return
    of_kind = {"spanType": filters["spanType"]}
    route = "branches" if mastra.has_route("branches") else "traces"
    if not mastra.newest(route, of_kind | {"entityId": filters["entityId"]}):
        known = dict.fromkeys(_quote(row.get("entityId")) for row in mastra.newest("traces", of_kind))
        problem = f"Mastra has no run of the {filters['spanType'].removesuffix('_run')} {_quote(filters['entityId'])}"
        remedy = f"give an id such as {', '.join(known)}" if known else "check that Mastra stores its traces"
        raise InvalidImport(f"{problem}; {remedy}")


def _rows_in_window(window: _Window, query: _Query, mastra: _Mastra) -> Generator[_Problem, None, dict[str, _LateRows]]:
    """List the scores and feedback that were written in a window, whenever their traces began."""
    until = window.until if query.until else _LAST_INSTANT
    rows: dict[str, dict[str, list[_Json]]] = defaultdict(lambda: defaultdict(list))
    for kind in ("scores", "feedback"):
        try:
            for trace_id, row in _rows_by_time(mastra, kind, window.since, until) if mastra.has_route(kind) else ():
                rows[trace_id][kind].append(row)
        except _Fault as fault:
            yield _Problem(f"late {kind} may be missing: {fault}; sync with --trace-id brings all of a trace's")
    return {trace_id: _late_rows(trace_id, its_rows) for trace_id, its_rows in rows.items()}


def _look_at(trace_id: str, file: str, payload: _Payload, copies: list[_Item], now: datetime) -> _Filed:
    unknown = _Wanted(trace_id)  # It is never taken for held, so its conversion will say what is wrong with it.
    try:
        trace = _clean(trace_id, ((item, payload.decode(item)) for item in copies))
    except _Fault:
        return _Filed(file, copies, [unknown], [])
    progress = _progress({"traceId": trace_id, "spans": trace.spans})
    roots = [
        _Wanted(trace_id, root.started, span_id=root.id, entity_id=_text_or_none(root.fields.get("entityId")))
        for root in (tree.root for tree in progress.trees)
    ]
    state = None if _is_abandoned(progress, now) else progress.unfinished
    waiting = _waiting(unknown, progress, state) if state else None
    hashes = hash(tuple(_comparable(trace.spans))), hash(repr(trace.rows))
    rows = _late_rows(trace_id, trace.rows)
    return _Filed(file, copies, roots or [unknown], rows, progress.last_active, waiting, *hashes)


def _newest_copy(earlier: _Filed, later: _Filed, laters_payload: _Payload) -> _Filed:
    """Copies with the same spans have their rows merged, as they would in one file."""
    if earlier.spans_hash != later.spans_hash:
        return max(earlier, later, key=attrgetter("last_active"))
    if earlier.rows_hash == later.rows_hash:
        return earlier
    rows = earlier.rows + [row for row in later.rows if row not in earlier.rows]
    return earlier._replace(rows=rows, other_lines=earlier.other_lines + _lines_of(laters_payload, later.copies))


# ---- 23. The table ---------------------------------------------------------------------------------------------------

_COLUMNS = ("START (UTC)", "TRACE", "NAME", "STATUS", "TOKENS", "COST", "REPLAY", "QUESTION OR ERROR")
_DISPENSABLE_COLUMNS = (
    "NAME",
    "START (UTC)",
    "TOKENS",
    "REPLAY",
    "COST",
)  # A narrow terminal loses them in this order.
_WIDTH_WITHOUT_TERMINAL, _NARROWEST_TEXT, _WIDEST_ID, _WIDEST_NAME, _LONGEST_TEXT = 120, 24, 40, 20, 300
_JOINERS = "\u200c\u200d"  # Part of Persian words and of emoji.
_TIMELINE_WIDTH, _DEEPEST_INDENT = 24, 20
_REASONS_WITHOUT_HISTORY = (  # The others speak only of the envelope.
    *("not_an_agent_run", "not_completed", "resumed", "no_input", "message_joined", "client_or_provider_tool"),
)


class _Tally(NamedTuple):
    model_calls: int
    tool_calls: int
    tokens: _Counts
    cost: Decimal | None


class _TableRow(NamedTuple):
    """All that `show` keeps of a session."""

    cells: tuple[str, ...]  # See _COLUMNS.
    timeline: list[str]
    tally: _Tally
    notes: list[tuple[str, str]]  # Each is a verdict and its reason, which are summed up under the table.


def _printable(text: str) -> str:
    """Escape whatever a terminal would act on."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() or char in _JOINERS else ascii(char)[1:-1] for char in text)


def _width(text: str) -> int:
    if text.isascii():
        return len(text)
    return sum(1 + (unicodedata.east_asian_width(char) in "WF") for char in text if char not in _JOINERS)


def _cut(text: str, width: int) -> str:
    if _width(text) <= width:
        return text
    fitting = sum(1 for used in accumulate(map(_width, text[:width])) if used <= width - len("..."))
    return text[:fitting] + "..."


def _tally(nodes: list[_Json]) -> _Tally:
    types = [node["node_type"] for node in nodes]
    tokens = _add_counts([node["tokens"] for node in nodes if node.get("tokens")])
    cost = _add_costs([node["cost"] for node in nodes if "cost" in node])
    return _Tally(types.count("llm_call"), types.count("tool_call"), tokens, cost)


def _tokens_text(tokens: _Counts) -> str:
    return f"{tokens.get('input_tokens', '-')}/{tokens.get('output_tokens', '-')}"


def _cost_text(cost: Decimal | None) -> str:
    if cost is None:
        return "-"
    decimals = 6 if cost.adjusted() > -5 else 9
    return f"${cost:.{decimals}f}".rstrip("0").rstrip(".")


def _table_row(session: _Session, with_timeline: bool) -> _TableRow:
    fields, mastra = session.fields, session.fields["metadata"]["mastra"]
    tally = _tally(fields["nodes"])
    replay, notes = _replay_verdict(session.replay_codes)
    notes += [("Cost is missing", gap) for gap in session.cost_gaps]
    cells = (
        f"{fields['started_at']:%Y-%m-%d %H:%M}",
        _cut(_printable(mastra["trace_id"]), _WIDEST_ID),
        _cut(_printable((mastra["entity_id"] or fields["name"])[:_LONGEST_TEXT]), _WIDEST_NAME),
        fields["status"],
        _tokens_text(tally.tokens),
        _cost_text(tally.cost),
        replay,
        _printable(" ".join(_question_or_error(fields)[:_LONGEST_TEXT].split())),
    )
    return _TableRow(cells, list(_timeline(fields["nodes"])) if with_timeline else [], tally, notes)


def _replay_verdict(codes: list[str]) -> tuple[str, list[tuple[str, str]]]:
    if "not_declared" in codes and "no_thread" in codes:  # Kitaru replays its bare input, which is all there was.
        codes = [code for code in codes if code in _REASONS_WITHOUT_HISTORY]
    if codes == ["not_declared"]:
        return "history", [("Replay needs history", "import with replay_context set to history-only")]
    reasons = [("No replay", _REPLAY_REASONS[code]) for code in codes if code != "not_declared"]
    return "no" if reasons else "yes", reasons


def _question_or_error(fields: _Json) -> str:
    if fields["error"]:
        return str(fields["error"]).partition("\n")[0]
    root = fields["nodes"][0]
    value, pointer = root["inputs"], root.get("input_text_selector")
    if pointer is None:
        return "" if value is None else json.dumps(value, ensure_ascii=False)
    return _selected(value, pointer)


def _timeline(nodes: list[_Json]) -> Iterator[str]:
    start = min(node["started_at"] for node in nodes)
    length = (max(node["ended_at"] or node["started_at"] for node in nodes) - start).total_seconds() or 1
    depths = {None: -1}
    for node in nodes:
        depth = depths[node["external_id"]] = depths[node["parent_external_id"]] + 1
        offset = (node["started_at"] - start).total_seconds()
        seconds = ((node["ended_at"] or node["started_at"]) - node["started_at"]).total_seconds()
        left = min(int(offset / length * _TIMELINE_WIDTH), _TIMELINE_WIDTH - 1)
        bar = " " * left + "=" * max(1, int(seconds / length * _TIMELINE_WIDTH))
        duration = "open" if node["status"] == _IN_PROGRESS and not node["ended_at"] else f"{seconds * 1000:.0f} ms"
        label = "  " * min(depth, _DEEPEST_INDENT) + node["name"][:_LONGEST_TEXT]
        if "error" in node:
            label += f" (failed: {node['error'][:_LONGEST_TEXT].splitlines()[0]})"
        yield f"  |{bar:{_TIMELINE_WIDTH}}| {duration:>9}  {_printable(label)}"


def _table(rows: list[_TableRow], width: int) -> Iterator[str]:
    header = _TableRow(_COLUMNS, [], _Tally(0, 0, {}, None), [])
    rows = [header, *rows]
    widths = {column: max(_width(row.cells[column]) for row in rows) + 2 for column in range(len(_COLUMNS) - 1)}
    for title in _DISPENSABLE_COLUMNS:
        if sum(widths.values()) + _NARROWEST_TEXT > width:
            del widths[_COLUMNS.index(title)]
    for row in rows:
        padded = [row.cells[column] + " " * (size - _width(row.cells[column])) for column, size in widths.items()]
        for line in ["".join(padded) + row.cells[-1], *row.timeline]:
            yield _cut(line.rstrip(), width)


def _summary(rows: list[_TableRow]) -> Iterator[str]:
    calls, tools, tokens, costs = zip(*(row.tally for row in rows), strict=True)
    cost = _add_costs(costs)
    yield (
        f"{_counted(len(rows), 'session')}: {_counted(sum(calls), 'model call')}, {_counted(sum(tools), 'tool call')}, "
        f"{_tokens_text(_add_counts(tokens))} tokens in/out" + ("" if cost is None else f", {_cost_text(cost)}")
    )
    notes = Counter(note for row in rows for note in row.notes)
    for (verdict, reason), sessions in sorted(notes.items(), key=lambda note: (note[0][0], -note[1])):
        yield f"{verdict} for {sessions}: {reason}"


# ---- 24. Command line ------------------------------------------------------------------------------------------------

_PROGRESS_SECONDS = 0.5
_NO_MATCH = "no trace matches; check the window and the filters, and that Mastra stores its traces"
_CONNECTION_FLAGS = {
    "url": "MASTRA_API_URL",
    "prefix": "MASTRA_API_PREFIX",
    "project_id": "MASTRA_PROJECT_ID",
    "server": "KITARU_API_URL",
}
_ALL_TIME = "1970-01-01"
_OLD_PROBLEM = timedelta(days=7)  # A sync of everything does not fail for ever over a trace that nobody will mend.


class _Console:
    """Counts a command's results, tells of its failures, and shows progress on a terminal."""

    def __init__(self) -> None:
        self.done = self.failed = 0
        self._has_covered_window = False  # A folder may need nothing new, and that is not the same as nothing done.
        self._is_terminal = sys.stderr.isatty()
        self._next_progress = time.monotonic() + _PROGRESS_SECONDS
        self._progress = ""

    def advance(self) -> None:
        self.done += 1
        if self._is_terminal and time.monotonic() > self._next_progress:
            self._next_progress = time.monotonic() + _PROGRESS_SECONDS
            self._progress = f"{self.done} done, {self.failed} failed"
            print(self._progress, end="\r", file=sys.stderr, flush=True)

    def clear_progress(self) -> None:
        if self._progress:
            print(" " * len(self._progress), end="\r", file=sys.stderr, flush=True)
            self._progress = ""

    def announce(self, text: str) -> None:
        if self._is_terminal:
            self.say(text)

    def tell(self, outcome: _Outcome, if_waiting: str) -> None:
        if isinstance(outcome, _Delivered):
            self.advance()
        elif isinstance(outcome, _Waiting):
            self.say(f"waiting: trace {_quote(outcome.wanted.trace_id)} is {outcome.state}; {if_waiting}")
        elif isinstance(outcome, _Failed | _Unlisted | _Stopped):
            self.fail(outcome.error)

    def note_window(self, is_covered: bool) -> None:
        self._has_covered_window = is_covered

    def report(self, text: str) -> None:
        """Print a line about the result. A reader who has seen enough of these does not end the command."""
        self.clear_progress()
        try:
            print(_printable(text), flush=True)
        except BrokenPipeError:
            _discard(sys.stdout)

    def say(self, text: str) -> None:
        self.clear_progress()
        sys.stdout.flush()
        try:
            print(_printable(text), file=sys.stderr, flush=True)
        except BrokenPipeError:
            _discard(sys.stderr)

    def fail(self, text: str) -> None:
        self.failed += 1
        self.say(f"error: {text}")

    def exit_status(self) -> int:
        if not self.failed:
            return 0
        return 1 if self.done or self._has_covered_window else 2


def _discard(stream: TextIO) -> None:
    """Python would try again to flush it as it exits."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def _params(args: Namespace) -> _Params:
    return _check_params({name: getattr(args, name) for name in ("source_namespace", *_PARAM_CHOICES)})


def _connection(args: Namespace) -> dict[str, str]:
    """A flag wins over its variable."""
    flags = {variable: getattr(args, flag, None) for flag, variable in _CONNECTION_FLAGS.items()}
    return os.environ | {variable: value for variable, value in flags.items() if value is not None}


def _given_query(args: Namespace) -> _Json:
    return {key: value for key in _QUERY_CHECKS if (value := getattr(args, key, None)) is not None}


def _sessions(args: Namespace, console: _Console, fail: Callable[[str], None]) -> Iterator[_Session]:
    """Convert each file on its own, as Kitaru would."""
    params = _params(args)
    for name in _file_names(args.files, fail):
        try:
            for item in _without_collector(_convert(_read_file(name), params)):
                if isinstance(item, _Session):
                    console.advance()
                    yield item
                else:
                    fail(f"{name}: {item.error}")
        except InvalidImport as error:
            fail(f"{name}: {error}")


def _file_names(names: list[str], fail: Callable[[str], None]) -> Iterator[str]:
    for name in names:
        if not os.path.isdir(name):
            yield name
        elif parts := _parts_in(Path(name)):
            yield from map(str, parts)
        else:
            fail(f"{name}: the folder holds no part such as part-0001.jsonl; name the trace files themselves")


def _convert_command(args: Namespace, console: _Console) -> None:
    for session in _sessions(args, console, console.fail):
        print(_session_record(session.fields).model_dump_json())


def _show_command(args: Namespace, console: _Console) -> None:
    rows: dict[str, _TableRow] = {}
    warnings: list[str] = []
    failures: list[str] = []
    for session in _sessions(args, console, failures.append):
        subject = f"warning: trace {session.fields['metadata']['mastra']['trace_id']!r}"
        if session.source_id in rows:
            warnings.append(f"{subject} is in several files; Kitaru keeps the first that it is given")
        else:
            rows[session.source_id] = _table_row(session, args.tree)
            warnings += [f"{subject}, {warning}" for warning in session.other_warnings]
    console.clear_progress()
    if rows:
        _print_table(list(rows.values()), warnings)
    for failure in failures:
        console.fail(failure)


def _print_table(rows: list[_TableRow], warnings: list[str]) -> None:
    width = shutil.get_terminal_size((_WIDTH_WITHOUT_TERMINAL, 0)).columns
    print(*_table(rows, width), "", sep="\n")
    for line in chain(_summary(rows), warnings):
        print(textwrap.fill(_printable(line), width, subsequent_indent="  ", break_on_hyphens=False))


def _fetch_command(args: Namespace, console: _Console) -> None:
    query = _check_query(_given_query(args))
    mastra = _Mastra(_connection(args), query.skip, math.inf, console.announce)
    if args.out is not None:
        _fetch_into_folder(args, query, mastra, console)
        return
    if args.max_traces is not None or args.max_mib is not None:
        raise InvalidImport("--max-traces and --max-mib size the parts of a folder; add --out, or leave them out")
    is_empty = True
    for outcome in _Fetch(query, mastra).outcomes():
        is_empty = is_empty and isinstance(outcome, _Nested | _Covered)
        console.tell(outcome, "fetch it later, or use --include-unfinished")
        if isinstance(outcome, _Delivered):
            print(outcome.payload.decode())
    if is_empty:
        console.say(_NO_MATCH)


def _fetch_into_folder(args: Namespace, query: _Query, mastra: _Mastra, console: _Console) -> None:
    if query.include_unfinished:
        raise InvalidImport("a folder takes each trace once, when it has finished; leave out --include-unfinished")
    writer = _PartWriter(Path(args.out), args.max_traces, args.max_mib)
    with _locked_folder(Path(args.out)) as folder:
        for warning in folder.warnings:
            console.say(f"warning: {warning}")
        folder.bind(mastra, query)
        job = _Fetch(query, mastra, is_known=folder.knows, remembered=folder.remembered(), takes_abandoned=True)
        for part, trace_ids in writer.write(_lines_for_folder(map(folder.note, job.outcomes()), console)):
            folder.note_part(part, trace_ids)
            console.report(str(part))
        if mastra.http.has_answered:  # A mistyped address must not claim the folder.
            folder.save()
        for start, end in folder.gaps():
            gap = f"no fetch into {args.out} has covered the time from {_iso(start)} to {_iso(end)}"
            console.say(f"warning: {gap}; run it once with --since {_iso(start)}")
        if not (folder.held or folder.remembered() or console.failed):
            console.say(_NO_MATCH)


def _lines_for_folder(outcomes: Iterable[_Outcome], console: _Console) -> Iterator[tuple[str, bytes]]:
    for outcome in outcomes:
        console.tell(outcome, "each later fetch into this folder asks for it again")
        if isinstance(outcome, _Covered | _Stopped):
            console.note_window(is_covered=isinstance(outcome, _Covered))
        elif isinstance(outcome, _Delivered):
            yield outcome.wanted.trace_id, outcome.payload + b"\n"


def _sync_command(args: Namespace, console: _Console) -> None:
    is_everything = not (args.files or args.trace_ids or args.since)
    old_before = _own_time() - _OLD_PROBLEM if is_everything else _FIRST_INSTANT
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    has_passed_over = False
    try:
        for news in _sync_news(args, console):
            if isinstance(news, _Count):
                counts[news.agent][news.what] += news.number
                if news.number:
                    console.advance()
            elif news.bad_trace_started and news.bad_trace_started < old_before:
                console.report(f"passed over: {news.error}")
                has_passed_over = True
            else:
                console.fail(news.error)
    except (_Stop, _Fault) as error:
        console.fail(f"the sync ended early: {error}; run it again to go on" if counts else str(error))
    finally:
        for agent in sorted(counts):
            console.report(_sync_line(agent, counts[agent], args.dry_run))
    if not (counts or has_passed_over or console.failed):
        console.report(_NO_MATCH)


def _sync_query(args: Namespace) -> _Query:
    given = _given_query(args)
    if args.files and (keys := sorted(given.keys() - {"concurrency", "settle"})):
        flag = _FILTERS[keys[0]].flag if keys[0] in _FILTERS else f"--{keys[0].replace('trace_ids', 'trace-id')}"
        raise InvalidImport(f"files are taken whole, and {flag} speaks of Mastra; leave out one or the other")
    return _check_query(given if args.trace_ids else {"since": _ALL_TIME} | given)


def _sync_news(args: Namespace, console: _Console) -> Iterator[_News]:
    if args.into is not None and args.into != _agent_name(args.into):
        raise InvalidImport(f"Kitaru refuses the name {_quote(args.into)}; give --into {_agent_name(args.into)}")
    query, connection = _sync_query(args), _connection(args)
    kitaru = _Kitaru(connection, console.announce)
    sync = _Sync(_Destination(kitaru, _params(args), args.into), query.concurrency, args.dry_run)
    kitaru.greet()
    if args.files:
        read_once = cache(_read_file)  # A pipe cannot be read again.
        names = _file_names(args.files, console.fail)
        return sync.of_files(names, lambda name: (_read_file if os.path.isfile(name) else read_once)(name), _own_time())
    mastra = _Mastra(connection, query.skip, math.inf, console.announce)
    return sync.of_ids(query, mastra) if query.trace_ids else sync.of_window(query, mastra)


def _sync_line(agent: str, counts: Counter[str], is_dry: bool) -> str:
    kinds = ("held", "missing") if is_dry else ("new", "held", "repaired", "waiting")
    line = f"{agent}: " + ", ".join(f"{counts[kind]} {kind}" for kind in kinds)
    if not is_dry:
        line += f", {_counted(counts['late'], 'late evaluation')}"
    if counts["other_mode"]:
        line += f"; {counts['other_mode']} held in another replay mode"
    return line


def _split_command(args: Namespace, console: _Console) -> None:
    writer = _PartWriter(Path(args.out), args.max_traces, args.max_mib)
    if any(Path(args.out).glob("part-*")):
        raise InvalidImport(f"{args.out} already holds parts; remove them or choose another folder")
    try:
        payload = _Payload(_read_file(args.file, limit=math.inf))
        index = _index(payload)
    except InvalidImport as error:
        raise InvalidImport(f"{args.file}: {error}") from None
    for failure in index.failures:
        console.fail(f"{args.file}: {failure.error}")
    for part, _ in writer.write(_lines_to_split(payload, index, args.file, console)):
        console.report(str(part))


def _lines_to_split(payload: _Payload, index: _Index, name: str, console: _Console) -> Iterator[tuple[str, bytes]]:
    """Keep all copies of a trace together, so that copies which differ are still noticed."""
    for trace_id, copies in index.copies.items():
        lines = _lines_of(payload, copies)
        if len(lines) > _UPLOAD_LIMIT_BYTES:
            console.fail(f"{name}: {_TOO_LARGE.about(trace_id)}")
        else:
            console.advance()
            yield trace_id, lines


def _argument_parser() -> ArgumentParser:
    parser = ArgumentParser(
        description="Bring Mastra traces into Kitaru, or look at, convert, fetch and split them.",
        epilog="Exit status: 0 if all went through, 1 if some traces failed, 2 if nothing could be done.",
    )
    parser.add_argument("--version", action="version", version=f"mastra-importer {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, run, add_arguments, summary in (
        ("show", _show_command, _add_show_arguments, "list what an import would create"),
        ("sync", _sync_command, _add_sync_arguments, "bring Kitaru into step with Mastra, or with files"),
        ("convert", _convert_command, _add_import_arguments, "print one session per line, as JSON"),
        ("fetch", _fetch_command, _add_fetch_arguments, "get traces from a Mastra server, one per line"),
        ("split", _split_command, _add_split_arguments, "divide a file into parts that Kitaru can take"),
    ):
        command = commands.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
        command.set_defaults(run=run)
        add_arguments(command.add_argument)
    return parser


def _add_show_arguments(add: Callable[..., object]) -> None:
    add("--tree", action="store_true", help="draw each session's spans as a timeline")
    _add_import_arguments(add)


def _add_import_arguments(add: Callable[..., object]) -> None:
    add("files", nargs="+", metavar="FILE", help="getTrace responses, a folder of parts, or - for standard input")
    _add_param_arguments(add)


def _add_sync_arguments(add: Callable[..., object]) -> None:
    add("files", nargs="*", metavar="FILE", help="files or folders of parts to take in place of Mastra")
    add("--server", metavar="URL", help="Kitaru's address (default: KITARU_API_URL); a key is read from KITARU_API_KEY")
    add("--into", metavar="NAME", help="one Kitaru agent for all sessions (default: one for each agent and workflow)")
    add("--dry-run", action="store_true", help="only count the traces that Kitaru holds and lacks")
    _add_param_arguments(add)
    _add_selection_arguments(add)


def _add_param_arguments(add: Callable[..., object]) -> None:
    add("--source-namespace", metavar="NAME", help="keep apart deployments whose trace ids may collide")
    add("--replay-context", choices=[_PARAM_CHOICES["replay_context"]], help="declare plain message history")
    add("--missing-parents", choices=[_PARAM_CHOICES["missing_parents"]], help="import spans whose parent is missing")


def _add_selection_arguments(add: Callable[..., object]) -> None:
    add("--url", help="Mastra's address (default: MASTRA_API_URL); a token is read from MASTRA_API_TOKEN")
    add("--prefix", help="Mastra's API prefix (default: MASTRA_API_PREFIX, or /api)")
    add("--project-id", metavar="ID", help="the project on Mastra's platform (default: MASTRA_PROJECT_ID)")
    add("--since", metavar="TIME", help=f"traces that started at or after this: {_TIME_FORMS}")
    add("--until", metavar="TIME", help="traces that started before this (default: now)")
    add("--trace-id", dest="trace_ids", action="append", metavar="ID", help="this trace, not a window; repeatable")
    for key, row in _FILTERS.items():
        action = "append" if row.is_list else "store"
        add(row.flag, dest=key, action=action, metavar="NAME", help=f"traces {row.selects}")
    add("--settle", type=float, metavar="SECONDS", help=f"how long a trace must be quiet (default: {_DEFAULT_SETTLE})")
    add("--concurrency", type=int, metavar="N", help=f"traces to fetch at once (default: {_DEFAULT_CONCURRENCY})")
    add("--skip", action="append", choices=_OPTIONAL_ROUTES, help="do without a route that Mastra refuses; repeatable")


def _add_fetch_arguments(add: Callable[..., object]) -> None:
    _add_selection_arguments(add)
    add("--include-unfinished", action="store_true", help="keep running and suspended traces too")
    add("--out", metavar="DIR", help="keep a folder of parts, fetch only what it lacks, and print the new parts")
    _add_part_arguments(add)


def _add_split_arguments(add: Callable[..., object]) -> None:
    add("file", metavar="FILE", help="getTrace responses, or - for standard input")
    add("--out", required=True, metavar="DIR", help="the folder for part-0001.jsonl and the rest")
    _add_part_arguments(add)


def _add_part_arguments(add: Callable[..., object]) -> None:
    add("--max-traces", type=int, metavar="N", help=f"traces in a part (default: {_PART_TRACES})")
    add("--max-mib", type=int, metavar="N", help=f"MiB in a part (default: {_PART_MIB})")


def main(argv: list[str] | None = None) -> int:
    """Run the command line and return its exit status."""
    sys.stderr = sys.stderr or io.StringIO()  # A stream is None if it was closed before Python started.
    if not sys.stdout:
        print(f"error: standard output is closed; send it to a file or to {os.devnull}", file=sys.stderr)
        return 2
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    args, console = _argument_parser().parse_args(argv), _Console()
    try:
        args.run(args, console)
        console.clear_progress()
        sys.stdout.flush()
    except InvalidImport as error:
        console.fail(str(error))
        return 2
    except BrokenPipeError:  # A reader that has seen enough is no fault.
        _discard(sys.stdout)
    except OSError as error:
        if not error.filename:
            _discard(sys.stdout)
        console.fail(f"cannot write {error.filename or 'the output'}: {error.strerror}; choose another place")
        return 2
    except KeyboardInterrupt:  # End as the signal would, with no traceback and no wait for open requests.
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.raise_signal(signal.SIGINT)
    return console.exit_status()


if __name__ == "__main__":
    sys.exit(main())
