# /// script
# requires-python = ">=3.11"
# dependencies = []
# ///
# SPDX-License-Identifier: Apache-2.0
"""Import Mastra agent traces as Kitaru sessions.

`parse(payload, params)` turns `getTrace` responses into sessions and failures, and never touches the network.
`fetch(query)` pulls such responses from a Mastra server, `importer` holds both, and `main` is the command line.
Kitaru never updates an imported session, so a trace is checked in full before any part of it is yielded, and a
bad trace costs that trace alone.

Kitaru loads this file by itself, under a module name of its own: it needs no sibling file and only the standard
library. The sections follow the path of one trace, and each calls only those above it.
"""

from __future__ import annotations

import sys

if sys.version_info < (3, 11):  # noqa: UP036
    print("The Mastra importer needs Python 3.11 or later; run it with a newer interpreter.", file=sys.stderr)
    sys.exit(2)

import codecs
import gc
import heapq
import io
import json
import math
import operator
import os
import re
import reprlib
import signal
import time
import unicodedata
from argparse import ArgumentParser, Namespace
from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from datetime import UTC, datetime
from decimal import MAX_PREC, Context, Decimal, InvalidOperation
from functools import cache, cached_property, lru_cache, reduce
from itertools import accumulate, repeat
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, BinaryIO, NamedTuple

if TYPE_CHECKING:
    from urllib.request import OpenerDirector

__all__ = ["InvalidImport", "fetch", "importer", "main", "parse"]
__version__ = "0.1.0"

_Json = dict[str, Any]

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

_PARAM_CHOICES = {"replay_context": "history-only", "missing_parents": "reattach"}
_UNSTORABLE = re.compile("[\0\ud800-\udfff]")
_EXPORT_AGAIN = "export the trace again, without editing it"
_GET_FULL_TRACE = (
    "save full traces with `importer.py fetch`, `mastra api trace get ID --verbose` or GET /api/observability/traces/ID"
)


class InvalidImport(ValueError):
    """The parameters, the query, the connection or the payload as a whole cannot be used."""


class _Fault(Exception):
    """One trace cannot be imported. The text gives the place and the cause, then the remedy."""


class _NoTrace(_Fault):
    """An item of the payload is something other than a full trace."""


class _Params(NamedTuple):
    namespace: str | None
    history_only: bool
    reattach: bool


def _quote(value: object) -> str:
    """Show a user's value in a message: short, and with anything unprintable escaped."""
    shortener = reprlib.Repr()
    shortener.maxlevel, shortener.maxstring = 1, 120
    return shortener.repr(value)


def _is_name(value: Any) -> bool:
    return type(value) is str and bool(value.strip()) and not _UNSTORABLE.search(value)


def _refuse_unknown(given: Iterable[str], known: list[str], what: str) -> None:
    for name in given:
        if name not in known:
            raise InvalidImport(f"unknown {what} {_quote(name)}; use only {', '.join(known)}")


def _check_params(params: Mapping[str, Any]) -> _Params:
    _refuse_unknown(params, ["source_namespace", *_PARAM_CHOICES], "parameter")
    for name, choice in _PARAM_CHOICES.items():
        if params.get(name) not in (None, choice):
            raise InvalidImport(f"{name} cannot be {_quote(params[name])}; set it to {choice!r} or leave it out")
    namespace = params.get("source_namespace")
    if namespace is not None and not _is_name(namespace):
        raise InvalidImport(f"source_namespace cannot be {_quote(namespace)}; use a name such as 'production'")
    return _Params(namespace, bool(params.get("replay_context")), bool(params.get("missing_parents")))


# ---- 2. Output records -----------------------------------------------------------------------------------------------
# The mapping builds plain dicts under Kitaru's field names. Kitaru's classes validate them; where Kitaru is
# absent, these records stand in.

_NO_TOKENS = dict.fromkeys(("input_tokens", "output_tokens", "cached_input_tokens", "reasoning_tokens"))
_NODE_DEFAULTS = dict.fromkeys(
    "error input_text_selector output_text_selector system_prompt_selector requested_model model model_provider "
    "model_params tokens cost tool_name subagent_id".split()
)


class _Record(SimpleNamespace):
    """A session, node, token count or failure, with the attributes of Kitaru's class for it."""

    def model_dump_json(self) -> str:
        return json.dumps(vars(self), default=_json_form, separators=(",", ":"), check_circular=False)


def _json_form(value: _Record | datetime | Decimal) -> object:
    if isinstance(value, datetime):
        return value.isoformat().replace("+00:00", "Z")
    return vars(value) if isinstance(value, _Record) else str(value)


def _session_record(session: _Json) -> _Record:
    record = _Record(**session)
    record.nodes = [_node_record(node) for node in session["nodes"]]
    return record


def _node_record(node: _Json) -> _Record:
    record = _Record()
    record.__dict__.update({**_NODE_DEFAULTS, "reasoning_selectors": [], "links": [], "children": [], **node})
    if record.tokens:
        record.tokens = _Record(**_NO_TOKENS | record.tokens)
    return record


# ---- 3. JSON loading -------------------------------------------------------------------------------------------------
# Sessions come out in order of time, yet only one trace is held decoded at once. So a first pass finds where each
# item lies, without decoding those that are laid out as Mastra writes them.

_NEXT_IN_ARRAY = re.compile(rb"[ \t\r\n,]*+(.)")
_NEXT_AT_TOP = re.compile(rb"(?>(?:[ \t\r\n,\]]+|\[\s*\]|\xef\xbb\xbf)*)(.)")  # Joined files keep their BOMs.
_TRACE_HEAD = re.compile(  # A trace up to its spans, perhaps wrapped. The group is its id, if that comes first.
    rb'\{\s*(?:"(?:data|trace)"\s*:\s*\{\s*)?(?:"traceId"\s*:\s*"([\w.:/-]{1,200})"\s*,\s*)?"spans"'
)
_SPANS_KEY = re.compile(rb'"spans"')
_START_TIME = re.compile(rb'"startedAt"\s*:\s*"([^"]*)')
# Passes over text and strings to a closing bracket, or to a run of opening ones, which is the group.
_NEXT_BRACKETS = re.compile(rb'(?>(?:[^][{}"]+|"(?>(?:[^"\\]+|\\.)*)")*)(?:([\[{]+)|[\]}])')
# A line that is not indented, or that begins a compact trace: where reading goes on after broken JSON.
_LINE_OF_NEW_ITEM = re.compile(rb'\n(?=[^\s,\]}]|[ \t]+\{"(?:traceId|data|trace)"|\Z)')
_ESCAPES = re.compile(rb'\\(?:\\|"(?>(?:[^"]*+(?<=[^\\]\\)")*))')  # A backslash, or text between escaped quotes.
_BRACE_STEPS = bytes.maketrans(b"{}", b"\x01\xff")  # +1 and -1 as signed bytes.
_ALL_BUT_BRACES_AND_QUOTES = bytes(set(range(256)) - set(b'{}"'))
_UNSTORABLE_ESCAPE = re.compile(  # NUL, or half of a surrogate pair. A false alarm only costs time.
    rb"\\u(?:0000|[dD][89abAB]..(?!\\u[dD][c-fC-F])|(?<![^\\]\\u[dD][89abAB]..\\u)[dD][c-fC-F])"
)
_LINE_COUNT_BLOCK = 2**16
_BRACKET_FLOOD = 10**6  # The depth at which the search for a value's end gives up.

_WRONG_FILE_STARTS = {b"<": "an HTML page", b"\x1f\x8b": "a gzip archive", b"PK\x03\x04": "a zip archive"}
_WRONG_FILE_KEYS = {  # A key that gives away an object which is not a trace. The first match wins.
    "resourceSpans": "an OpenTelemetry (OTLP) payload",
    "exportedSpan": "a raw exporter event",
    "events": "a TestExporter file",
    "metrics": "a list of metrics",
    "logs": "a list of logs",
    "scores": "a list of scores",
    "branches": "a list of branches",
    **dict.fromkeys(("pagination", "delta", "page", "traces"), "a trace list, which holds only root spans"),
    **dict.fromkeys(("span", "spanId"), "a single span, not its whole trace"),
}


class _Item(NamedTuple):
    """Where one top-level value of a payload lies."""

    position: int  # From 1.
    start: int
    end: int
    whole: bool  # False if its end could not be found, so that it runs up to the next line that starts an item.
    decoded: tuple[Any, bool] | None = None  # Only for an item that is the whole payload.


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

    @cached_property
    def _lines_before_block(self) -> list[int]:
        blocks = range(0, len(self.data), _LINE_COUNT_BLOCK)
        return [0, *accumulate(self.data.count(b"\n", at, at + _LINE_COUNT_BLOCK) for at in blocks)]

    def locate(self, offset: int) -> str:
        """Name a place by its line and byte column, without counting from the top for every fault."""
        block, within = divmod(offset, _LINE_COUNT_BLOCK)
        line = self._lines_before_block[block] + self.data.count(b"\n", offset - within, offset) + 1
        last_break_before = min(offset, bisect_left(self._lines_before_block, line - 1) * _LINE_COUNT_BLOCK)
        column = offset - self.data.rfind(b"\n", 0, last_break_before)
        return f"line {line}, column {column}"


def _check_size(size: int, limit: float = _MAX_PAYLOAD_BYTES) -> None:
    if size > limit:
        raise InvalidImport(f"the input is over {_MAX_PAYLOAD_BYTES // _MIB} MiB; divide it with `importer.py split`")


def _read_stream(stream: BinaryIO, limit: float = _MAX_PAYLOAD_BYTES) -> bytes:
    content = io.BytesIO()
    while content.tell() <= limit and (block := stream.read(_MIB)):
        content.write(block)
    return content.getvalue()


class _NonFinite(Exception):
    """Stops the usual decoder at a number that needs repair."""


def _finite(literal: str) -> float:
    if not math.isfinite(number := float(literal)):
        raise _NonFinite
    return number


_FINITE_DECODER = json.JSONDecoder(parse_float=_finite, parse_constant=_finite)
_SKIPPING_DECODER = json.JSONDecoder(parse_int=len)


def _json_or_none(text: str | bytes) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None


def _sole_trace(payload: _Payload) -> list[_Item]:
    """Decode a payload that is just one trace, as every fetched one is, without looking for its end first."""
    data, head = payload.data, _TRACE_HEAD.match(payload.data)
    if head and head[1] and data.find(head[1], data.rfind(b'"traceId"')) > 0:  # It ends with the id it began with.
        with suppress(_Fault):
            return [_Item(1, 0, len(data), True, decoded=_decode(payload, _Item(1, 0, len(data), True)))]
    return []


def _find_items(data: bytes) -> Iterator[_Item]:
    """Find the members of an array, values in a row, or any mix of the two."""
    offset, position, in_array = 0, 0, False
    stop = len(data)  # Once an item is broken, no later one is sought past its own lines.
    while token := (_NEXT_IN_ARRAY if in_array else _NEXT_AT_TOP).match(data, offset):
        start = token.start(1)
        if token[1] == (b"]" if in_array else b"["):
            offset, in_array = token.end(), not in_array
            continue
        position, end = position + 1, None
        if start >= stop:
            stop = _end_of_lines(data, start)
        if in_array or token[1] == b"{":
            end = _end_of_plain_trace(data, start) or _end_of_value(data, start, stop)
        if not end:
            stop, in_array = _end_of_lines(data, start), False
        offset = end or stop
        yield _Item(position, start, offset, whole=bool(end))
    if in_array:
        yield _Item(position + 1, len(data), len(data), whole=False)


def _end_of_lines(data: bytes, start: int) -> int:
    line = _LINE_OF_NEW_ITEM.search(data, start)
    return line.start() - data.endswith(b"\r", start, line.start()) if line else len(data)


def _end_of_plain_trace(data: bytes, start: int) -> int | None:
    """Guess that a trace ends just before the next one's spans, and prove it by the braces outside strings."""
    head = _TRACE_HEAD.match(data, start)
    if not head:
        return None
    following = _SPANS_KEY.search(data, head.end())
    end = data.rfind(b"}", start, following.start() if following else len(data)) + 1
    marks = _ESCAPES.sub(b"", data[start:end]).translate(_BRACE_STEPS, _ALL_BUT_BRACES_AND_QUOTES)
    pieces = marks.replace(b'""', b"").split(b'"')  # Outside and inside strings, by turns.
    steps = memoryview(b"".join(pieces[::2])).cast("b")
    closes = len(pieces) % 2 and pieces[-1] and sum(steps) == 0
    return end if closes and all(accumulate(steps[:-1])) else None


def _end_of_value(data: bytes, start: int, stop: int) -> int | None:
    """Decode ever larger windows until one holds the value. Latin-1 keeps offsets in bytes."""
    size = 2**12
    while True:
        window = data[start : min(start + size, stop)].decode("latin-1")
        try:
            return start + _SKIPPING_DECODER.raw_decode(window)[1]
        except RecursionError:
            return _end_of_deep_value(data, start, stop)
        except json.JSONDecodeError as error:
            if len(window) < size or not _breaks_off(error):
                return None
        size *= 4


def _end_of_deep_value(data: bytes, offset: int, stop: int) -> int | None:
    """Count brackets through a value that is too deep to decode, so that its neighbours can still be read."""
    depth = 0
    while depth < _BRACKET_FLOOD and (brackets := _NEXT_BRACKETS.match(data, offset, stop)):
        depth, offset = depth + (len(brackets[1]) if brackets[1] else -1), brackets.end()
        if not depth:
            return offset
    return None


def _breaks_off(error: json.JSONDecodeError) -> bool:
    longest_cut_token = len(r"\ud83d\ude00")
    is_near_end = error.pos >= len(error.doc) - longest_cut_token and (error.pos > 0 or not error.doc)
    return is_near_end or error.msg.startswith("Unterminated string")


def _decode(payload: _Payload, item: _Item) -> tuple[Any, bool]:
    """Return an item's value, and whether it may hold something that Kitaru cannot store."""
    if item.decoded:
        return item.decoded
    source = payload.data[item.start : item.end]
    try:
        text = source.decode()
        try:
            return _FINITE_DECODER.decode(text), b"\\" in source and bool(_UNSTORABLE_ESCAPE.search(source))
        except _NonFinite:
            return json.loads(text), True
    except (ValueError, RecursionError) as error:
        raise _decoding_fault(payload, item, error) from None


def _decoding_fault(payload: _Payload, item: _Item, error: ValueError | RecursionError) -> _Fault:
    for start, kind in _WRONG_FILE_STARTS.items():
        if payload.data.startswith(start, item.start):
            return _NoTrace(f"this is {kind}, not a JSON trace{_lost_traces(payload, item, own=0)}; {_GET_FULL_TRACE}")
    offset, remedy = 0, "remove that value from the trace"
    if isinstance(error, RecursionError):
        problem = f"a value is nested more than {_MAX_NESTING} deep in the item"
    elif isinstance(error, json.JSONDecodeError):
        cut = not item.whole and _breaks_off(error)
        offset, remedy = len(error.doc[: None if cut else error.pos].encode()), "download or export it again"
        problem = "the JSON breaks off" if cut else f"the JSON is not valid ({error.msg.removesuffix(' at')})"
    elif isinstance(error, UnicodeDecodeError):
        offset, problem, remedy = error.start, "the text is cut or is not UTF-8", "export it again and save it as UTF-8"
    else:
        problem = "a number has more than 4300 digits in the item"
    place = payload.locate(item.start + offset) + _lost_traces(payload, item, own=1)
    fault = _Fault if payload.data.find(b'"traceId"', item.start, item.end) >= 0 else _NoTrace
    return fault(f"{problem} at {place}; {remedy}")


def _lost_traces(payload: _Payload, item: _Item, own: int) -> str:
    """Say so if a broken item runs over more traces than its `own`."""
    if item.whole or payload.data.count(b'"spans"', item.start, item.end) <= own:
        return ""
    return f", and the traces after it, up to {payload.locate(item.end)}, cannot be read"


def _unwrap(value: Any) -> _Json:
    """Return the trace that an item holds, or say what the item is instead."""
    for wrapper in ("data", "trace"):
        if type(value) is dict and type(value.get(wrapper)) is dict and "spans" not in value:
            value = value[wrapper]
    if kind := _wrong_file_kind(value):
        raise _NoTrace(f"this is {kind}; {_GET_FULL_TRACE}")
    trace: _Json = value
    return trace


def _wrong_file_kind(value: Any) -> str | None:
    if type(value) is not dict:
        return f"{_quote(value)}, not a trace"
    spans = value.get("spans")
    if "traceId" not in value or spans is None:
        if spans is None and "spanId" not in value and (value.get("error") or "message" in value):
            return f"an error from Mastra's API or CLI ({_quote(_error_message(value.get('error') or value))})"
        for key, kind in _WRONG_FILE_KEYS.items():
            if key in value:
                return kind
        if spans is None and "traceId" not in value:
            return f"not a trace but an object with the keys {_quote(list(value))}"
    # Hidden inputs leave `attributes` in place, so only that key tells a light trace from a full one.
    if spans and type(spans) is list and all(type(span) is dict and "attributes" not in span for span in spans):
        return "a light trace, which has no inputs, outputs or token counts"
    return None


def _error_message(error: Any) -> str:
    message = error.get("message") or error.get("name") if type(error) is dict else error
    return (type(message) is str and message.strip()) or "Mastra recorded an error without a message"


def _peek_trace_id(payload: _Payload, item: _Item) -> str | None:
    head = _TRACE_HEAD.match(payload.data, item.start)
    return head[1].decode() if head and head[1] else None


def _earliest_start(payload: _Payload, item: _Item) -> datetime:
    """Return a time that no span of the item starts before."""
    stamps = _START_TIME.findall(payload.data, item.start, item.end)
    try:
        return max(min(map(datetime.fromisoformat, map(bytes.decode, stamps))), _FIRST_INSTANT)
    except (ValueError, TypeError):  # No stamp, or one that is malformed or has no zone.
        return _FIRST_INSTANT


# ---- 4. Span validation ----------------------------------------------------------------------------------------------

_AGENT, _WORKFLOW = "agent_run", "workflow_run"
_GENERATION, _STEP, _INFERENCE = "model_generation", "model_step", "model_inference"
_TOOL, _PROCESSOR = "tool_call", "processor_run"
_RUNS = (_AGENT, _WORKFLOW)
_MODEL_SPANS = (_GENERATION, _STEP, _INFERENCE)
_ROLES = {  # The span types that rules speak of. A span of any other type only passes its children through.
    **{kind: kind for kind in (_AGENT, _PROCESSOR, *_MODEL_SPANS)},
    **dict.fromkeys((_TOOL, "mcp_tool_call", "client_tool_call", "provider_tool_call"), _TOOL),
}
_PROCESSOR_ENTITIES = ("input_processor", "input_step_processor", "output_processor", "output_step_processor")


class _Span:
    """A checked span. Links point only downwards, so that a trace is freed without the cycle collector."""

    id: str
    parent_id: str  # Empty if it has none.
    name: str
    type: str
    role: str | None  # See _ROLES.
    started: datetime
    ended: datetime | None
    order: tuple[datetime, int, str]  # Among siblings.
    input: Any
    output: Any
    attributes: _Json
    metadata: _Json
    fields: _Json  # All other fields that are not null, `metadata` and `error` among them.
    repaired: tuple[str, ...]  # Names of fields.
    warnings: list[str]
    # Later sections fill in the rest.
    children: list[_Span]
    members: list[_Span]  # The nearest descendants that have a role. A span without one shares its parent's list.
    reattached: bool
    resumes: bool
    was_resumed: bool
    status: str
    error: str | None
    tokens: dict[str, int] | None
    cost: Decimal | None
    answered_by: _Json | None  # A step's `modelMetadata`.

    __slots__ = tuple(__annotations__)

    def __init__(self) -> None:
        self.children, self.warnings, self.repaired = [], [], ()
        self.reattached = self.resumes = self.was_resumed = False
        self.error = self.tokens = self.cost = self.answered_by = None


def _span_fault(span_id: object, field: str, problem: str, remedy: str = _EXPORT_AGAIN) -> _Fault:
    return _Fault(f"span {_quote(span_id)}, {field}: {problem}; {remedy}")


def _kind_fault(span: _Span, field: str, value: object, expected: str) -> _Fault:
    return _span_fault(span.id, field, f"{_quote(value)} is not {expected}")


def _warn(span: _Span, text: str) -> None:
    span.warnings.append(f"span {_quote(span.id)}, {text}")


def _at(value: Any, *path: str) -> Any:
    """Follow keys into data that may have any shape."""
    for key in path:
        value = value.get(key) if type(value) is dict else None
    return value


def _run_id(span: _Span) -> str | None:
    run_id = span.fields.get("runId") or span.metadata.get("runId")
    return run_id if type(run_id) is str else None


def _id_problem(value: Any) -> str | None:
    if type(value) is not str or not value:
        return f"{_quote(value)} is not an id"
    is_long = len(value.encode(errors="surrogatepass")) > _MAX_ID_BYTES
    return f"Kitaru cannot store an id of more than {_MAX_ID_BYTES} bytes" if is_long else None


def _check_trace_id(trace: _Json) -> str:
    trace_id = trace.get("traceId")
    trace_id = _storable(trace_id) if type(trace_id) is str else trace_id
    if problem := _id_problem(trace_id):
        raise _Fault(f"traceId: {problem}; {_EXPORT_AGAIN}")
    return str(trace_id)


def _raw_spans(trace: _Json) -> list[_Json]:
    """Return a trace's spans once they are known to be objects that are safe to recurse into."""
    raws = trace.get("spans")
    if type(raws) is not list or not raws:
        raise _Fault(f"spans: {_quote(raws)} holds no root span; {_GET_FULL_TRACE}")
    for raw in raws:
        if type(raw) is not dict:
            raise _Fault(f"spans: {_quote(raw)} is not a span; {_EXPORT_AGAIN}")
    if _too_deep(gc.get_referents(*raws)):
        raw, field = next((raw, field) for raw in raws for field in raw if _too_deep([raw[field]]))
        problem = f"Kitaru cannot store a value nested more than {_MAX_NESTING} deep"
        raise _span_fault(raw.get("spanId"), _quote(field), problem, "remove that value from the trace")
    return raws


def _too_deep(values: list[Any]) -> bool:
    for _ in range(_MAX_NESTING):
        values = gc.get_referents(*values)  # The contents of all lists and dicts of one level, in one C call.
        if not values:
            return False
    return any(type(value) in (dict, list) for value in values)


def _read_spans(trace: _Json, trace_id: str, needs_repair: bool) -> dict[str, _Span]:
    spans: dict[str, _Span] = {}
    read = _read_repaired_span if needs_repair else _read_span
    for raw in _raw_spans(trace):
        span = read(raw, trace_id)
        if spans.setdefault(span.id, span) is not span:
            raise _span_fault(span.id, "spanId", "two spans have this id", "keep only the later of the two rows")
    return spans


def _read_span(raw: _Json, trace_id: str) -> _Span:
    span = _Span()
    span.input, span.output = raw.pop("input", None), raw.pop("output", None)
    attributes, started, ended = raw.pop("attributes", None), raw.pop("startedAt", None), raw.pop("endedAt", None)
    fields: Any
    span.fields = fields = {name: value for name, value in raw.items() if value is not None}
    span.id, span.type, span.parent_id = fields.get("spanId"), fields.get("spanType"), fields.get("parentSpanId", "")
    span.name, span.metadata = fields.get("name", span.type), fields.get("metadata", {})
    span.attributes = attributes = {} if attributes is None else attributes
    _check_fields(span, trace_id)
    span.started = _instant(span, "startedAt", started)
    span.ended = None if ended is None else _instant(span, "endedAt", ended)
    if span.ended and span.ended < span.started:
        raise _span_fault(span.id, "endedAt", "the span ends before it starts", "correct its times")
    index = attributes.get("stepIndex") or attributes.get("sequenceNumber")
    span.order = (span.started, index if type(index) is int else 0, span.id)
    span.role = _ROLES.get(span.type)
    if span.type == "memory_operation" and fields.get("entityType") in _PROCESSOR_ENTITIES:
        span.role = _PROCESSOR
    span.status = "completed" if span.ended or fields.get("isEvent") else "in_progress"
    if "error" in fields:
        span.status, span.error = "failed", _error_message(fields["error"])
    return span


def _check_fields(span: _Span, trace_id: str) -> None:
    is_plain_id = type(span.id) is str and 0 < len(span.id) <= _SURELY_SHORT_ID
    if not is_plain_id and (problem := _id_problem(span.id)):
        raise _span_fault(span.name, "spanId", problem)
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
    if span.fields.get("isEvent", False) not in (False, True):
        raise _kind_fault(span, "isEvent", span.fields["isEvent"], "true or false")
    if span.fields.get("traceId", trace_id) != trace_id:
        raise _kind_fault(span, "traceId", span.fields["traceId"], "this trace's id")


def _instant(span: _Span, field: str, text: Any) -> datetime:
    try:
        instant = datetime.fromisoformat(text)
        if instant.tzinfo is not UTC and instant.tzinfo:
            instant = instant.astimezone(UTC)
        if _FIRST_INSTANT < instant < _LAST_INSTANT:  # A time without a zone cannot be compared.
            return instant
    except (TypeError, ValueError, OverflowError):
        pass
    problem = f"{_quote(text)} is not a time with a zone, within the years 1 to 9999"
    raise _span_fault(span.id, field, problem, "write it like 2026-01-31T09:30:00.000Z")


def _read_repaired_span(raw: _Json, trace_id: str) -> _Span:
    storable = _storable(raw)
    repaired = tuple(sorted(field for field in storable if field not in raw or storable[field] != raw[field]))
    span = _read_span(storable, trace_id)
    span.repaired = repaired
    for field in repaired:
        _warn(span, f"{_quote(field)}: NUL or a lone surrogate became U+FFFD, or a non-finite number became null")
    return span


def _storable(value: Any) -> Any:
    """Copy a value, without what Kitaru would reject."""
    if type(value) is str:
        return _UNSTORABLE.sub("\ufffd", value)
    if type(value) is float:
        return value if math.isfinite(value) else None
    if type(value) is list:
        return [_storable(member) for member in value]
    if type(value) is not dict:
        return value
    copy = {key: _storable(member) for key, member in value.items()}
    for number, key in enumerate(sorted(filter(_UNSTORABLE.search, value)), 1):
        new_key = _storable(key)
        while new_key in copy:
            new_key += f"#{number}"
        copy[new_key] = copy.pop(key)
    return copy


# ---- 5. Credentials --------------------------------------------------------------------------------------------------
# Mastra copies a call's context and settings onto its spans, secrets included.

_MASK = "[REDACTED]"
_WORD_BREAK = re.compile(r"[^A-Za-z0-9]+|(?<=[a-z])(?=[A-Z0-9])|(?<=[A-Z])(?=[A-Z][a-z])")
_CREDENTIAL_STEM = (  # Anywhere in a key, once its case and punctuation are gone.
    r"token(?!i[sz])|secret(?!ar)|pass(word|wd|phrase|code)|pwd|cookie|credential|authori[sz]ation|bearer|jwt"
    r"|conn(ection)?str|(api|access|private)key|(auth|dbpass)$"
)
_CREDENTIAL_WORDS = frozenset("auth oauth authentication creds pass pat dsn otp".split())
_HARMLESS_LAST_WORDS = frozenset(  # As in tokenCount and authMethod.
    "count limit usage budget cost rate balance type provider method mode status consent scope name at ttl".split()
)
_PROVIDER_STATISTICS = r"^(?=.*rate ?limit).*tokens|tokens details$"  # From responses, which Mastra puts in metadata.
_HARMLESS_KINDS_OF_KEY = frozenset(  # As in cacheKey and keyPoints. A key of any other kind may be a vendor's.
    "cache idempotency partition sort primary foreign public object routing tenant project issue translation "
    "feature flag prompt template workflow experiment list file locale id points facts findings terms topics".split()
)
_WORDS_THAT_NAME_NO_KEY = frozenset("monkey donkey turkey hotkey hockey whiskey".split())
_BEARER = ("Bearer ", "bearer ")
_URL_WITH_PASSWORD = r"[\w+.:-]+?://[^/@:\s]*+:[^/@\s]++@"
_ENTRY_IN_URL = r"[?&;](?P<key>[\w.-]++)=(?P<value>[^&;#\s\"\\]++)"
_ENTRY_IN_JSON = r'"(?P<key>[\w. -]++)"\s*+:\s*+"(?P<value>(?>(?:[^"\\]+|\\.)+))'
_WORKFLOW_SPANS = (_WORKFLOW, "workflow_step")
_CALL_OPTIONS = ("requestContext", "providerOptions", "modelSettings")


def _words(key: str) -> list[str]:
    return _WORD_BREAK.sub(" ", key).lower().split()


@lru_cache(maxsize=2**12)
def _names_credential(key: str) -> bool:
    words = _words(key)
    subject = words[: words.index("by", 1)] if "by" in words[1:] else words  # As in secretsByName.
    if not words or subject[-1] in _HARMLESS_LAST_WORDS or re.search(_PROVIDER_STATISTICS, " ".join(words)):
        return False
    if re.search(_CREDENTIAL_STEM, "".join(words)) or _CREDENTIAL_WORDS.intersection(words):
        return True
    if words[0] in ("key", "keys"):
        return words[-1] not in _HARMLESS_KINDS_OF_KEY
    phrase = " ".join(word for word in words if word.removesuffix("s") not in _WORDS_THAT_NAME_NO_KEY)
    return not _HARMLESS_KINDS_OF_KEY.issuperset(re.findall(r"\b([a-z\d]+?) ?keys?\b", phrase))


def _is_credential(key: Any, value: Any) -> bool:
    """A flag or a count of tokens is none, whatever its key."""
    if type(key) is not str or not _names_credential(key) or value is None or type(value) is bool:
        return False
    counts = value.values() if type(value) is dict else [value]
    names_count = re.search(r"tokens\b|max ?token\b", " ".join(_words(key)))
    return not (names_count and all(re.fullmatch(r"-?[\d.]+", str(n)) for n in counts))


def _mask_credentials(value: Any) -> Any:
    """Mask in place, and return the value."""
    if type(value) is str:
        return _mask_text(value)
    if type(value) is dict:
        if "value" in value and _is_credential(value.get("name", value.get("key")), value["value"]):
            value["value"] = _MASK
        for key, member in value.items():
            value[key] = _MASK if _names_credential(key) and _is_credential(key, member) else _mask_credentials(member)
    elif type(value) is list:
        for entry in value:  # Headers come as [key, value], and Mastra writes a Map's entries as [type, key, value].
            if type(entry) is list and len(entry) in (2, 3) and _is_credential(*entry[-2:]):
                entry[-1] = _MASK
        value[:] = map(_mask_credentials, value)
    return value


def _mask_text(text: str) -> str:
    if text.startswith(_BEARER) or ("@" in text and re.match(_URL_WITH_PASSWORD, text)):
        return _MASK
    if '"' in text:
        text = re.sub(_ENTRY_IN_JSON, _mask_entry, text)
    return re.sub(_ENTRY_IN_URL, _mask_entry, text) if "://" in text else text


def _mask_entry(entry: re.Match[str]) -> str:
    is_credential = _is_credential(entry["key"], entry["value"])
    return entry[0].removesuffix(entry["value"]) + _MASK if is_credential else entry[0]


def _mask_parameters(parameters: Any) -> None:
    if headers := _at(_mask_credentials(parameters), "headers"):
        parameters["headers"] = dict.fromkeys(headers, _MASK) if type(headers) is dict else _MASK


def _mask_call_options(options: _Json) -> None:
    """With `includeInternalSpans`, Mastra's own workflows pass a call's options along, and whole spans within them."""
    pending: list[Any] = [options]
    for holder in pending:
        if type(holder) is dict:
            _mask_credentials(holder.get("requestContext"))
            _mask_credentials(holder.get("providerOptions"))
            _mask_parameters(holder.get("modelSettings"))
            if "traceId" in holder:
                _mask_credentials(holder.get("metadata"))
                _mask_parameters(_at(holder, "attributes", "parameters"))
        pending += gc.get_referents(holder)


def _mask_spans(spans: Iterable[_Span]) -> None:
    metadata = context = None  # Mastra hands both down to most spans. What equals a masked value needs no masking.
    for span in spans:
        if span.metadata != metadata:
            metadata = _mask_credentials(span.metadata)
        if span.fields.get("requestContext", context) != context:
            context = span.fields["requestContext"] = _mask_credentials(span.fields["requestContext"])
        if "providerOptions" in span.attributes:
            _mask_credentials(span.attributes["providerOptions"])
        if parameters := span.attributes.get("parameters"):
            _mask_parameters(parameters)
        if span.type in _WORKFLOW_SPANS:
            for value in (span.input, span.output):
                if type(value) is dict and not value.keys().isdisjoint(_CALL_OPTIONS):
                    _mask_call_options(value)


# ---- 6. Tree building ------------------------------------------------------------------------------------------------

_IN_ORDER = operator.attrgetter("order")


class _Tree(NamedTuple):
    """One invocation, which becomes one session."""

    spans: list[_Span]  # Depth-first, from the root.
    segments: list[_Span]  # The root, then its resumptions.
    runs: list[list[_Span]]  # The segments of every run that began in this tree.


def _build_trees(spans: dict[str, _Span], reattach: bool) -> list[_Tree]:
    ordered = sorted(spans.values(), key=_IN_ORDER)
    runs = _join_resumptions([span for span in ordered if span.type in _RUNS], spans)
    tops = []
    for span in ordered:
        if span.parent_id in spans:
            spans[span.parent_id].children.append(span)
        else:
            tops.append(span)
    roots = _choose_roots(tops, ordered[0])
    if len(tops) > len(roots):
        strays = sorted(set(tops) - set(roots), key=_IN_ORDER)
        if not reattach:
            _refuse_orphans(strays)
        _adopt(roots, strays)
    trees = []
    for root in roots:
        root.parent_id = ""
        subtree = _walk(root)
        own_runs = [runs[span.id] for span in subtree if span.id in runs]
        trees.append(_Tree(subtree, runs.get(root.id, [root]), own_runs))
    if sum(len(tree.spans) for tree in trees) < len(spans):
        reached = {span for tree in trees for span in tree.spans}
        raise _cycle_fault(next(span for span in ordered if span not in reached))
    return trees


def _cycle_fault(span: _Span) -> _Fault:
    return _span_fault(span.id, "parentSpanId", f"{_quote(span.parent_id)} leads into a cycle, never to a root")


def _refuse_orphans(strays: list[_Span]) -> None:
    for stray in strays:
        if stray.parent_id:
            remedy = "if a span filter dropped it, set missing_parents to 'reattach' (--missing-parents reattach)"
            raise _span_fault(stray.id, "parentSpanId", f"{_quote(stray.parent_id)} is absent", remedy)


def _join_resumptions(ordered_runs: list[_Span], spans: dict[str, _Span]) -> dict[str, list[_Span]]:
    """Return each run's segments under the id of its first. A resumption with no parent goes under that one."""
    runs: dict[str, list[_Span]] = {}
    latest: dict[tuple[str, str, str | None], list[_Span]] = {}
    marked = {span: _marked_resumed(span, spans.get(span.parent_id)) for span in ordered_runs}
    for span in sorted(ordered_runs, key=lambda span: (span.started, marked[span])):
        identity = (span.type, str(span.fields.get("entityId")), _run_id(span))
        segments = latest.get(identity)
        if segments and (marked[span] or _resumes_unmarked(span, segments[-1])):
            span.resumes = segments[-1].was_resumed = True
            segments.append(span)
            if span.parent_id not in spans:
                span.parent_id = segments[0].id
        else:
            runs[span.id] = latest[identity] = [span]
    return runs


def _marked_resumed(run: _Span, parent: _Span | None = None) -> bool:
    if run.name.endswith(" (resumed)"):
        return True
    # Metadata is inherited, so a new run inside a resumed step has the step's mark without resuming anything.
    mark = ("resumed", "resumedFromSpanId")
    inherited = parent and parent.type not in _RUNS and all(parent.metadata.get(k) == run.metadata.get(k) for k in mark)
    return run.metadata.get("resumed") is True and not inherited


def _resumes_unmarked(run: _Span, previous: _Span) -> bool:
    """Old versions leave a suspended agent open, and resume it under the same run id with no input."""
    return run.type == _AGENT and not previous.ended and not run.input and bool(_run_id(run))


def _choose_roots(tops: list[_Span], first: _Span) -> list[_Span]:
    """Choose among the spans whose parent is not in the trace."""
    if not tops:
        raise _cycle_fault(first)
    runs = [span for span in tops if span.type in _RUNS]
    if runs:  # If each names a parent, those parents belong to an outside tracer.
        return [run for run in runs if not run.parent_id] or runs
    parentless = [span for span in tops if not span.parent_id]
    if len(parentless) != 1:
        problem = f"the trace has no root, as no run stands above this {_quote(tops[0].type)} span"
        raise _span_fault(tops[0].id, "parentSpanId", problem, "export the whole trace, with its run spans")
    return parentless


class _Hosts:
    """Spans that may take in a stray. Offers and searches must come in order of time."""

    def __init__(self) -> None:
        self._by_run: dict[str | None, list[_Span]] = {None: []}  # None holds those for a stray of any run.

    def offer(self, span: _Span, to_other_runs: bool) -> None:
        for run_id in {_run_id(span), None} if to_other_runs else {_run_id(span)}:
            self._by_run.setdefault(run_id, []).append(span)

    def find(self, stray: _Span) -> _Span | None:
        """Return the latest host that was open as the stray began, from the stray's own run if that has any."""
        stack = self._by_run.get(_run_id(stray), self._by_run[None])
        while len(stack) > 1 and (stack[-1].ended or _LAST_INSTANT) < stray.started:
            stack.pop()
        return stack[-1] if stack else None


def _adopt(roots: list[_Span], strays: list[_Span]) -> None:
    """Hang a parentless span under a root, an orphaned generation under a run, and any other under either."""
    # No span is offered before the top of its own subtree has been placed, so no cycle can form.
    tops = [*roots, *sorted(strays, key=lambda span: (span.type not in _RUNS, span.type != _GENERATION))]
    sweep = [(max(top.started, span.started), span, top) for top in tops for span in _walk(top)]
    only_roots, only_runs, anywhere = _Hosts(), _Hosts(), _Hosts()
    is_root, is_stray, adoptive = set(roots), set(strays), set()
    for _, span, top in sorted(sweep, key=operator.itemgetter(0)):
        if span in is_stray:
            hosts = only_roots if not span.parent_id else only_runs if span.type == _GENERATION else anywhere
            adoptive.add(host := hosts.find(span) or roots[0])
            _attach(span, host)
        is_run = span.type in _RUNS
        for hosts, fits in (
            (only_roots, span in is_root),
            (only_runs, is_run),
            (anywhere, is_run or span.type == _GENERATION),
        ):
            if fits:  # Of two stranded sub-agents that overlap in time, neither called the other.
                hosts.offer(span, to_other_runs=top in is_root)
    for host in adoptive:
        host.children.sort(key=_IN_ORDER)


def _attach(stray: _Span, host: _Span) -> None:
    if stray.parent_id:
        stray.reattached = True
        _warn(stray, f"parentSpanId: {_quote(stray.parent_id)} is absent; reattached under {_quote(host.id)}")
    stray.parent_id = host.id
    host.children.append(stray)


def _walk(top: _Span) -> list[_Span]:
    """List a subtree depth-first, and give each span its members."""
    subtree, stack = [], [top]
    top.members = []
    while stack:
        span = stack.pop()
        subtree.append(span)
        if span.children:
            for child in span.children:
                if child.role:
                    span.members.append(child)
                child.members = [] if child.role else span.members
            stack += reversed(span.children)
    return subtree


def _members(span: _Span, role: str) -> list[_Span]:
    return [member for member in span.members if member.role == role]


def _main_generation(run: _Span) -> _Span | None:
    """Return the generation that runs an agent's loop. A later one only writes the thread's title."""
    return min(_members(run, _GENERATION), key=_IN_ORDER, default=None) if run.type == _AGENT else None


# ---- 7. Status -------------------------------------------------------------------------------------------------------
# Most bad endings leave no `error` on the run, and each Mastra version marks them in another place.

_ABORTED, _TRIPPED = "The run was aborted", "A tripwire stopped the run"
_BAD_FINISH_REASONS = {
    "error": "The model call failed",
    "aborted": _ABORTED,
    "abort": _ABORTED,  # A durable agent's spelling.
    "tripwire": "An abort or a tripwire stopped the run",
}
_BAD_OUTCOMES = {"error": "The run failed", "abort": _ABORTED, "interrupted": _ABORTED, "blocked": _TRIPPED}
_BAD_WORKFLOW_STATUSES = {
    "failed": "The workflow failed",
    "canceled": "The workflow was canceled",
    "tripwire": _TRIPPED,
}
_WAITING = ("suspended", "suspend", "paused", "waiting")


def _judge_run(run: _Span) -> None:
    if run.error:
        return
    generation, outcome = _main_generation(run), run.fields.get("outcome")
    finish_reason = generation and generation.attributes.get("finishReason")
    if run.type == _AGENT:
        state = _at(run.output, "status")
        run.error = _agent_failure(run, generation) or (_ABORTED if state == "aborted" else None)
    else:  # A workflow's output is the user's data, never a marker.
        state = run.attributes.get("status")
        run.error = _workflow_failure(run, str(state))
    run.error = run.error or _BAD_FINISH_REASONS.get(str(finish_reason)) or _BAD_OUTCOMES.get(str(outcome))
    if run.error:
        run.status = "failed"
    elif run.ended and not run.was_resumed and (state in _WAITING or finish_reason in _WAITING or outcome in _WAITING):
        run.status = "in_progress"


def _workflow_failure(run: _Span, state: str) -> str | None:
    headline = _BAD_WORKFLOW_STATUSES.get(state)
    cause = headline and next((step.error for step in run.children if step.error), None)
    return f"{headline}: {cause}" if cause else headline


def _agent_failure(run: _Span, generation: _Span | None) -> str | None:
    for span in (run, *_deciding_processors(run, generation)):
        tripwire = span.attributes.get("tripwireAbort") or _at(span.output, "tripwire")
        if tripwire or _at(span.fields, "error", "name") == "TripWire":
            reason = _at(tripwire, "reason") or tripwire or span.error
            return f"{_TRIPPED}: {reason.strip()}" if type(reason) is str else _TRIPPED
        if span.error and (not run.ended or _fails_ended_run(span, run)):
            return f"The processor {_quote(span.fields.get('entityId'))} failed: {span.error}"
    if generation and generation.attributes.get("finishReason") == "error":
        return generation.error or next((step.error for step in _members(generation, _STEP)[-1:]), None)
    return generation.error if generation and not run.ended else None


def _fails_ended_run(processor: _Span, run: _Span) -> bool:
    """Versions that write no `outcome` end a run as usual after its result's processor threw, then raise the error.

    A run outlives the error of any other processor. So does a durable agent, whose output has no `files`.
    """
    is_durable = type(run.output) is dict and "files" not in run.output
    return processor.name.startswith("output processor:") and "outcome" not in run.fields and not is_durable


def _deciding_processors(run: _Span, generation: _Span | None) -> list[_Span]:
    """List the processors whose tripwire or error would have ended the run, as no retry followed."""
    holders = [run]
    finish_reason = generation and generation.attributes.get("finishReason")
    if not finish_reason or str(finish_reason) in _BAD_FINISH_REASONS:
        holders += [generation] if generation else []
        holders += [step for step in _members(holders[-1], _STEP) if step.attributes.get("finishReason") != "retry"]
    processors = [processor for holder in holders for processor in _members(holder, _PROCESSOR)]
    # Where steps are not exported, a retry shows only in that the same processor judged a later step.
    verdicts = {each.name: each for each in processors if each.fields.get("entityType") == "output_step_processor"}
    return [each for each in processors if verdicts.get(each.name, each) is each]


# ---- 8. Tokens and cost ----------------------------------------------------------------------------------------------
# Mastra repeats usage on the inference, its step and their generation, while Kitaru adds up all nodes. So each
# total keeps only what its parts do not cover.

_COUNTERS = (  # Kitaru's name, and the group and key under which Mastra keeps it in `usage`.
    ("input_tokens", None, "inputTokens"),
    ("output_tokens", None, "outputTokens"),
    ("cached_input_tokens", "inputDetails", "cacheRead"),
    ("reasoning_tokens", "outputDetails", "reasoning"),
)
_PART_ROLES = {_GENERATION: (_STEP, _INFERENCE), _STEP: (_INFERENCE,)}
_REDACTION_WORD = "(?i:redacted|hidden|masked|removed|filtered)"
_PARTLY_REDACTED = "(?s:.{3}….{3})"
_STAND_IN = (  # What people choose as the redaction filter's text, or its partial and indexed styles.
    rf"(?s)\[.*\]|<.*>|[\W_xX]{{3,}}|[A-Z_ ]{{5,}}|{_PARTLY_REDACTED}|[\W_]*+{_REDACTION_WORD}[\W_]*"
)
_EXACT = Context(prec=MAX_PREC)

_Parts = dict[_Span, list[_Span]]  # For each model span, the spans whose usage it includes.


def _count_usage(trees: list[_Tree]) -> None:
    """Leave each token and each dollar on exactly one span."""
    parts = {span: _read_usage(span) for tree in trees for span in tree.spans if span.role in _MODEL_SPANS}
    for tree in trees:
        for segments in tree.runs:
            if len(segments) > 1 and segments[0].type == _AGENT:
                _link_segments(segments, parts)
    for span in parts:
        if span.error and span.type == _GENERATION:
            _drop_overcounted_total(span, parts)
    included = {part for own in parts.values() for part in own}
    for tree in trees:
        scopes = [_scope(span, parts) for span in tree.spans if span in parts and span not in included]
        hidden = [span for span in tree.spans if "internalUsage" in span.attributes]
        _place_tokens(tree.spans[0], scopes, parts, hidden)
        if any(span.cost is not None for scope in scopes for span in scope):
            _place_costs(tree.spans[0], scopes, parts, bool(hidden))


def _read_usage(span: _Span) -> list[_Span]:
    """Read a model span's own figures, and return its parts."""
    span.tokens = _counts(span, "usage")
    if "costContext" in span.attributes:
        span.cost = _cost(span)
    roles = _PART_ROLES.get(span.type)
    if not roles:
        return []
    run_id = _run_id(span)  # Span filters can leave another run's calls right under this span.
    return [part for part in span.members if part.role in roles and (not run_id or _run_id(part) in (run_id, None))]


def _counts(span: _Span, field: str) -> dict[str, int]:
    usage = span.attributes.get(field)
    if type(usage) is not dict:
        if usage is None or type(usage) is str:
            return {}
        raise _kind_fault(span, f"attributes.{field}", usage, "an object")
    counts = {}
    for name, group, key in _COUNTERS:
        holder = usage.get(group) if group else usage
        count = holder.get(key) if type(holder) is dict else None
        if count is None or (type(count) is str and (count.isalpha() or re.fullmatch(_STAND_IN, count))):
            continue
        if type(count) not in (int, float) or count < 0 or count % 1:
            path = ".".join(filter(None, ("attributes", field, group, key)))
            raise _span_fault(span.id, path, f"{_quote(count)} is not a whole number of tokens", "correct or remove it")
        counts[name] = int(count)
    return counts


def _cost(span: _Span) -> Decimal | None:
    context = span.attributes["costContext"]
    amount = _at(context, "estimatedCost")
    if amount is None or (type(amount) is str and re.fullmatch(_STAND_IN, amount)):
        return None
    try:
        cost = Decimal(str(amount))
        if cost >= 0 and cost.adjusted() < _MAX_COST_DIGITS and int(cost.as_tuple().exponent) >= -_MAX_COST_DIGITS:
            return cost if context.get("costUnit") == "USD" else None
    except (InvalidOperation, ValueError):
        pass
    problem = f"{_quote(amount)} is negative, not a number or too long to store"
    raise _span_fault(span.id, "attributes.costContext.estimatedCost", problem, "correct or remove it")


def _link_segments(segments: list[_Span], parts: _Parts) -> None:
    """Stop a resumed agent from counting again what its earlier segments used."""
    previous, last_call_counts = None, None
    for segment in segments:
        generation = _main_generation(segment)
        steps = parts[generation] if generation else _members(segment, _STEP) or _members(segment, _INFERENCE)
        steps = [step for step in steps if _step_counts(step, parts)]
        # After an approval, the first step repeats the suspended call without making it.
        if steps and "messageId" not in steps[0].attributes and _step_counts(steps[0], parts) == last_call_counts:
            for echo in _scope(steps.pop(0), parts):
                echo.tokens, echo.cost = {}, None
        if steps:
            last_call_counts = _step_counts(steps[-1], parts)
        # Versions that leave the suspended generation without usage carry the total over to the next.
        if generation and previous and not previous.tokens and previous.cost is None:
            parts[generation].append(previous)
        previous = generation or previous


def _drop_overcounted_total(generation: _Span, parts: _Parts) -> None:
    """When a step fails before its call, newer versions add the previous call to the total a second time."""
    calls = [counts for step in parts[generation] if step.type != _GENERATION and (counts := _step_counts(step, parts))]
    if calls and generation.tokens == _add_counts([*calls, calls[-1]]):
        generation.tokens = {}


def _step_counts(step: _Span, parts: _Parts) -> dict[str, int]:
    return step.tokens or _add_counts([call.tokens or {} for call in parts[step]])


def _scope(total: _Span, parts: _Parts) -> list[_Span]:
    """List a span and all that it includes, each before its own parts."""
    scope = [total]
    for span in scope:
        scope += parts[span]
    return scope


def _add_counts(addends: list[dict[str, int]]) -> dict[str, int]:
    if len(addends) == 1:
        return addends[0]
    total: dict[str, int] = {}
    for counts in addends:
        for name, count in counts.items():
            total[name] = total.get(name, 0) + count
    return total


def _place_tokens(root: _Span, scopes: list[list[_Span]], parts: _Parts, hidden: list[_Span]) -> None:
    totals = [_settle_tokens(scope, parts) for scope in scopes]
    for span in hidden:
        totals.append(counts := _counts(span, "internalUsage"))
        span.tokens = _add_counts([span.tokens or {}, counts])
    if max(_add_counts(totals).values(), default=0) > _MAX_TOKENS:
        raise _span_fault(root.id, "usage", "the run has more tokens than Kitaru can store")


def _settle_tokens(scope: list[_Span], parts: _Parts) -> dict[str, int]:
    """Take from each span what its parts cover, from the calls upwards, and return the scope's total."""
    totals: dict[_Span, dict[str, int]] = {}
    for span in reversed(scope):
        own = totals[span] = span.tokens or {}
        if not parts[span]:
            continue
        covered = _add_counts([totals[part] for part in parts[span]])
        if covered == own:
            span.tokens = None
            continue
        totals[span] = covered | own
        span.tokens = {name: count for name, count in own.items() if count != covered.get(name)}
        for name, count in span.tokens.items():
            if count > covered.get(name, 0):
                span.tokens[name] = count - covered.get(name, 0)
            elif name in covered:  # The parts exceed the total, and the total wins.
                for part in _scope(span, parts)[1:]:
                    part.tokens = {other: kept for other, kept in (part.tokens or {}).items() if other != name}
    return totals[scope[0]]


def _add_costs(costs: Iterable[Decimal | None]) -> Decimal | None:
    known = [cost for cost in costs if cost is not None]
    return reduce(_EXACT.add, known) if known else None


def _place_costs(root: _Span, scopes: list[list[_Span]], parts: _Parts, has_hidden_calls: bool) -> None:
    """Put cost where Kitaru's cost evaluator reads it, on the calls or else on the root, if that can be exact."""
    standing = [_standing_costs(scope[0], parts) for scope in scopes]
    totals = [_add_costs(costs.values()) for costs in standing]
    on_calls = [_costs_on_calls(scope, total) for scope, total in zip(scopes, totals, strict=True) if total is not None]
    if all(on_calls):
        standing = on_calls
    elif None not in totals and not has_hidden_calls:
        standing = [{root: _add_costs(totals)}]
    for scope in scopes:
        for span in scope:
            span.cost = None
    for costs in standing:
        for span, cost in costs.items():
            span.cost = cost


def _standing_costs(total: _Span, parts: _Parts) -> dict[_Span, Decimal | None]:
    """A span's cost wins over those of its parts."""
    spans = [total]
    for span in spans:
        if span.cost is None:
            spans += parts[span]
    return {span: span.cost for span in spans}


def _costs_on_calls(scope: list[_Span], total: Decimal) -> dict[_Span, Decimal | None]:
    costs = {span: span.cost for span in scope if span.type == _INFERENCE}
    if len(costs) == 1:
        return dict.fromkeys(costs, total)
    return costs if _add_costs(costs.values()) == total else {}


# ---- 9. Node mapping -------------------------------------------------------------------------------------------------

_CUT_STRING_END = "…[truncated]"
_LOSS_MARKER = (  # What Mastra leaves in place of a whole value.
    r"\[(?:REDACTED|MaxDepth|Circular(?: Reference)?|Function|Symbol(?:\(.*\))?|…\d+ more items|[A-Z][A-Z\d_]*_\d+"
    r"|Buffer length=\d+|(?:\w*Array|ArrayBuffer|DataView) byteLength=\d+)\]"
)
_REDACTED_DATA = (
    rf"\*{{3,}}|{_PARTLY_REDACTED}|[\[<]{_REDACTION_WORD}[\]>]"  # Telling under any key but those of prose.
)
_FILTERED_KEYS = frozenset(  # Mastra's default filter replaces their values, with a text of the user's choice.
    "password token secret key apikey auth authorization bearer bearertoken jwt credential clientsecret privatekey "
    "refresh ssn".split()
)


def _shows_loss(value: Any) -> bool:
    """Tell whether Mastra truncated or redacted any part of a value."""
    pending: list[Iterable[tuple[str, Any]]] = [[("", value)]]
    for entries in pending:
        for key, member in entries:
            if type(member) is str:
                if member[:1] in "[{<*" or "…" in member or _is_filtered_key(key):
                    if _is_marker(key, member):
                        return True
                    pending.append([(key, _embedded_json(member))])
            elif type(member) is dict:
                if "__truncated" in member:
                    return True
                pending.append(member.items())
            elif type(member) is list:
                pending.append(zip(repeat(key), member))
    return False


def _embedded_json(text: str) -> Any:
    """The filter also redacts inside text that is a JSON object or array."""
    return _json_or_none(text) if text.startswith(("{", "[")) else None


def _is_marker(key: str, text: str) -> bool:
    if text.endswith(_CUT_STRING_END) or re.fullmatch(_LOSS_MARKER, text):
        return True
    pattern = _STAND_IN if _is_filtered_key(key) else _REDACTED_DATA
    return key not in ("text", "content") and bool(re.fullmatch(pattern, text))


@lru_cache(maxsize=2**12)
def _is_filtered_key(key: str) -> bool:
    return "".join(_words(key)) in _FILTERED_KEYS


def _bound_hidden_outputs(spans: list[_Span]) -> None:
    """`hideOutput` leaves null even on finished steps, and replay would serve that null as a tool's result."""
    holders = (_GENERATION, _STEP)
    if all(span.output is None for span in spans) and any(span.ended and span.type in holders for span in spans):
        for span in spans:
            if span.role == _TOOL and span.status == "completed":
                span.attributes["outputs_bounded"] = True


def _find_answering_models(spans: list[_Span]) -> None:
    """After a fallback, older versions name the model that failed everywhere but in the step's metadata."""
    for span in reversed(spans):  # Steps before their generation.
        if span.type == _STEP and type(model := span.metadata.get("modelMetadata")) is dict:
            span.answered_by = model
            for call in _members(span, _INFERENCE)[-1:]:
                call.answered_by = None if call.error else model
        elif span.type == _GENERATION:
            for step in _members(span, _STEP):
                span.answered_by = step.answered_by or span.answered_by


def _node(span: _Span, trace_id: str) -> _Json:
    node = {
        "external_id": span.id,
        "parent_external_id": span.parent_id or None,
        "trace_id": trace_id,
        "node_type": "span",
        "name": span.name,
        "status": span.status,
        "started_at": span.started,
        "ended_at": span.ended,
        "inputs": span.input,
        "outputs": span.output,
        "attributes": span.attributes,
        "metadata": {"mastra": span.fields},
    }
    if span.error:
        node["error"] = span.error
    if span.tokens:
        node["tokens"] = span.tokens
    if span.cost is not None:
        node["cost"] = span.cost
    _ROLE_MAPPERS.get(span.role or span.type, _select_plain_text)(span, node)
    return node


def _text_field(span: _Span, holder: _Json, field: str) -> str | None:
    value = holder.get(field)
    if value is None or type(value) is str:
        return value or None
    raise _kind_fault(span, field, value, "text")


def _map_agent(span: _Span, node: _Json) -> None:
    _select_conversation(span, node)
    if span.parent_id and not span.resumes:
        agent_id = _text_field(span, span.fields, "entityId")
        if agent_id and len(agent_id) > _MAX_SUBAGENT_ID_CHARS:
            agent_id = agent_id[:_MAX_SUBAGENT_ID_CHARS]
            _warn(span, f"entityId: subagent_id holds only its first {_MAX_SUBAGENT_ID_CHARS} characters")
        node["node_type"], node["subagent_id"] = "subagent_call", agent_id


def _map_tool(span: _Span, node: _Json) -> None:
    _select_plain_text(span, node)
    node["node_type"], node["tool_name"] = "tool_call", _text_field(span, span.fields, "entityId")
    for field, value in (("input", span.input), ("output", span.output)):
        if field in span.repaired or _shows_loss(value):
            span.attributes[f"{field}s_bounded"] = True


def _map_model(span: _Span, node: _Json) -> None:
    _select_conversation(span, node)
    attributes, answered = span.attributes, span.answered_by or {}
    provider = _text_field(span, answered, "modelProvider") or _text_field(span, attributes, "provider")
    node["requested_model"] = requested = _text_field(span, attributes, "model")
    node["model"] = (
        _text_field(span, attributes, "responseModel") or _text_field(span, answered, "modelId") or requested
    )
    node["model_provider"] = provider and provider.partition(".")[0]
    if type(attributes.get("parameters")) is dict:
        node["model_params"] = attributes["parameters"]
    if span.type == _INFERENCE:
        node["node_type"] = "llm_call"
    elif span.type == _GENERATION:
        node["reasoning_selectors"] = _reasoning_selectors(span.output)


def _map_chunk(span: _Span, node: _Json) -> None:
    kind = span.attributes.get("chunkType")
    if kind == "text":
        node["output_text_selector"] = _output_selector(span.output)
    elif kind == "reasoning" and (selector := _output_selector(span.output)):
        node["reasoning_selectors"] = [selector]


def _select_plain_text(span: _Span, node: _Json) -> None:
    if type(span.input) is str:
        node["input_text_selector"] = ""
    if type(span.output) is str:
        node["output_text_selector"] = ""


def _select_conversation(span: _Span, node: _Json) -> None:
    """Point at the newest user message, a system message that opens the list, and the answer."""
    node["output_text_selector"] = _output_selector(span.output)
    messages, prefix = span.input, ""
    if type(messages) is dict and "messages" in messages:
        messages, prefix = messages["messages"], "/messages"
    if type(messages) is list:
        indexes = range(len(messages))
        node["input_text_selector"] = _first_text(messages, reversed(indexes), "user", prefix)
        node["system_prompt_selector"] = _first_text(messages, indexes[:1], "system", prefix)
    elif messages is not None:
        node["input_text_selector"] = _message_selector(messages, prefix)


def _first_text(messages: list[Any], indexes: Iterable[int], role: str, prefix: str) -> str | None:
    for index in indexes:
        message = messages[index]
        if (message.get("role") if type(message) is dict else "user") == role:  # Bare text is the user's.
            return _message_selector(message, f"{prefix}/{index}")
    return None


def _message_selector(message: Any, pointer: str) -> str | None:
    """Point at a message's text: bare, as content, or in the parts of a model, UI or stored message."""
    for key in ("content", "parts"):
        if type(message) is dict and key in message:
            message, pointer = message[key], f"{pointer}/{key}"
    if type(message) is list:
        for index, part in enumerate(message):
            if type(part) is dict and part.get("type") == "text" and type(part.get("text")) is str:
                return f"{pointer}/{index}/text"
    return pointer if type(message) is str else None


def _output_selector(output: Any) -> str | None:
    if type(output) is dict:
        return "/text" if type(output.get("text")) is str else None
    return "" if type(output) is str else None


def _reasoning_selectors(output: Any) -> list[str]:
    entries = _at(output, "reasoning")
    return [
        f"/reasoning/{index}/{'/'.join(path)}"
        for index, entry in enumerate(entries if type(entries) is list else ())
        for path in (("payload", "text"), ("text",))
        if type(_at(entry, *path)) is str
    ]


_ROLE_MAPPERS: dict[str, Callable[[_Span, _Json], None]] = {
    _AGENT: _map_agent,
    _TOOL: _map_tool,
    "model_chunk": _map_chunk,
    **dict.fromkeys(_MODEL_SPANS, _map_model),
}

# ---- 10. Replay ------------------------------------------------------------------------------------------------------

_REPLAY_REASONS = {  # The code that Kitaru's server quotes when it refuses a replay, and the text for people.
    "not_declared": "history-only memory is not declared",
    "not_an_agent_run": "the root is not an agent run",
    "not_completed": "the run did not complete",
    "resumed": "the run was resumed",
    "no_input": "the run has no recorded input",
    "no_thread": "the run has no thread",
    "outputs_hidden": "the run's output is hidden",
    "no_single_context": "there is not exactly one initial context",
    "malformed_message": "a message in the context is malformed",
    "context_altered": "the context was truncated, redacted or repaired",
    "prompt_rewritten": "the prompt was rewritten before the model saw it",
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
_FLAT_FILE = r"\[(file|image)\]"  # How a step's input shows a part that is not text.
_PROCESSOR_REASONS = {  # By processor id. Mastra's defaults give no reason; an id that is not here is a custom one.
    **dict.fromkeys(("message-history", "memory-input-filter", "provider-history-compat", "unsupported-file-handler")),
    **dict.fromkeys(("prefill-error-handler", "stream-error-retry-processor", "trailing-assistant-guard")),
    "working-memory": "working_memory",
    "semantic-recall": "semantic_recall",
    "observational-memory": "observational_memory",
    "prepare-step": "prepare_step",
}
_PROCESSORS_THAT_KEEP_THE_CONTEXT = ("message-history", "memory-input-filter", "stream-error-retry-processor")


def _thread_id(root: _Span) -> str | None:
    thread = root.fields.get("threadId") or root.metadata.get("threadId") or root.attributes.get("conversationId")
    return thread if type(thread) is str and thread else None


def _initial_context(root: _Span) -> _Span | None:
    """Return the generation whose input is what the model saw, with recalled history."""
    generations = _members(root, _GENERATION) if root.type == _AGENT else []
    messages = _at(generations[0].input, "messages") if len(generations) == 1 else None
    return generations[0] if messages and type(messages) is list else None


def _replay_reasons(tree: _Tree, context: _Span | None, declared: bool) -> list[str]:
    root, last = tree.segments[0], tree.segments[-1]
    tools = root.attributes.get("availableTools")
    checks = {
        "not_declared": not declared,
        "not_an_agent_run": root.type != _AGENT,
        "not_completed": last.status != "completed",
        "resumed": last.resumes or _marked_resumed(root),
        "no_input": not root.input,
        "no_thread": not _thread_id(root),
        "outputs_hidden": last.status == "completed" and last.output is None,
        "no_single_context": not context,
        "prompt_rewritten": context and _lacks_system_message(context, root),
        "working_memory": type(tools) is list and "updateWorkingMemory" in tools,
    }
    found: set[str | None] = {code for code, holds in checks.items() if holds}
    found.update(_span_reasons(tree.spans), _context_reasons(context) if context else ())
    return [code for code in _REPLAY_REASONS if code in found]


def _lacks_system_message(context: _Span, root: _Span) -> bool:
    """Core 1.10 leaves a call's own `system` option out of the context, while the run's processors show it."""
    for processor in _members(root, _PROCESSOR):
        if type(shown := _at(processor.output, "messageList", "systemMessages")) is list:
            return len(shown) > sum(_at(message, "role") == "system" for message in context.input["messages"])
    return False


def _span_reasons(spans: list[_Span]) -> Iterator[str | None]:
    for span in spans:
        if not span.ended and not span.fields.get("isEvent"):
            yield "unfinished_span"
        if span.reattached:
            yield "reattached_span"
        if span.role == _TOOL:
            if span.type in ("client_tool_call", "provider_tool_call"):
                yield "client_or_provider_tool"
        elif span.role == _PROCESSOR or span.fields.get("entityType") in _PROCESSOR_ENTITIES:
            processor_id = str(span.fields.get("entityId"))
            if reason := _PROCESSOR_REASONS.get(processor_id, "custom_processor"):
                yield reason
            elif processor_id not in _PROCESSORS_THAT_KEEP_THE_CONTEXT and _changed_prompt(span):
                yield "prompt_rewritten"


def _changed_prompt(processor: _Span) -> bool:
    output = processor.output if type(processor.output) is dict else {}
    if "prompt" in output or output.get("retry") or processor.attributes.get("messageListMutations"):
        return True
    return any(key in output and output[key] != _at(processor.input, key) for key in ("messages", "systemMessages"))


def _context_reasons(context: _Span) -> Iterator[str]:
    messages, steps = context.input["messages"], _members(context, _STEP) or _members(context, _INFERENCE)
    if "input" in context.repaired or _shows_loss(messages):
        yield "context_altered"
    if not all(map(_is_message, messages)):
        yield "malformed_message"
    elif steps and _differs_from_flattened(messages, steps[0].input):
        yield "prompt_rewritten"
    if any(_has_outside_tool(step, is_last=step is steps[-1]) for step in steps if step.type == _STEP):
        yield "client_or_provider_tool"


def _has_outside_tool(step: _Span, is_last: bool) -> bool:
    """Old versions write no span for a provider's tool, nor for a client's, on which the loop ends."""
    calls = _at(step.output, "toolCalls")
    if not calls or type(calls) is not list:
        return False
    return any(_at(call, "providerExecuted") for call in calls) or (is_last and len(calls) > len(_members(step, _TOOL)))


def _is_message(message: Any) -> bool:
    return (
        type(message) is dict and message.get("role") in _MESSAGE_ROLES and type(message.get("content")) in (str, list)
    )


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


def _same_text(content: str | list[Any], flat: Any) -> bool:
    text = content if isinstance(content, str) else "".join(p["text"] for p in content if type(_at(p, "text")) is str)
    return text == flat or (type(flat) is str and re.sub(_FLAT_FILE, "", text) == re.sub(_FLAT_FILE, "", flat))


def _add_replay(session: _Json, tree: _Tree, declared: bool) -> None:
    context = _initial_context(tree.spans[0])
    codes = _replay_reasons(tree, context, declared)
    reasons = [_REPLAY_REASONS[code] for code in codes]
    session["metadata"]["mastra"]["replay"] = {
        "eligible": not reasons,
        "history_only_declared": declared,
        "reasons": reasons,
        "context_span_id": context.id if context else None,
        "context_input_pointer": "/messages" if context else None,
    }
    if not declared:
        return
    messages = context.input["messages"] if context else []
    envelope = {"version": 1, "source": "recalled", "complete": not reasons, "messages": messages}
    if reasons:  # The state "eligible" belongs to another kind of envelope, and the server would refuse it.
        envelope["reason"] = "; ".join(reasons)
        session["metadata"] |= {"mastra_replay_state": "ineligible", "mastra_replay_reason": codes[0]}
    session["inputs"] = {"mastra_conversation_context": envelope, "supplied_messages": session["inputs"]}
    if session["input_text_selector"] is not None:
        session["input_text_selector"] = "/supplied_messages" + session["input_text_selector"]


# ---- 11. parse -------------------------------------------------------------------------------------------------------

_FETCH_ERROR_KEY = "fetchError"  # A fetcher cannot yield a failure, so it yields a trace id with this key instead.


def parse(payload: bytes, params: Mapping[str, Any] | None = None) -> Iterator[Any]:
    """Yield a session for each invocation, in order of start time, and a failure for each bad trace.

    Items are Kitaru's `ImportedSession` and `ImportFailure` where Kitaru is installed, and records with the same
    attributes elsewhere. `InvalidImport` is raised before any item, for bad `params` or a payload without a trace.
    """
    make_session, make_failure = _output_classes()
    items = _convert(payload, _check_params(params or {}))
    yield from _without_collector(make_session(item) if "nodes" in item else make_failure(**item) for item in items)


def _without_collector(items: Iterator[Any]) -> Iterator[Any]:
    """Pause the cycle collector while each item is made: it would rescan a large trace many times, to no end."""
    while True:
        was_enabled = gc.isenabled()
        try:
            if was_enabled:
                gc.disable()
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


def _convert(data: bytes, params: _Params) -> Iterator[_Json]:
    _check_size(len(data))
    payload = _Payload(data)
    traces, failures = _index(payload)
    yield from failures
    yield from _in_start_order(payload, traces, params)


def _about_trace(trace_id: str, fault: _Fault | str) -> str:
    return f"trace {_quote(trace_id)}{',' if str(fault).startswith('span ') else ':'} {fault}"


def _failure(position: int, trace_id: str | None, fault: _Fault) -> _Json:
    error = _about_trace(trace_id, fault) if trace_id else f"item {position}: {fault}"
    return {"line": position, "external_id": None if _id_problem(trace_id) else trace_id, "error": error}


def _index(payload: _Payload) -> tuple[dict[str, list[_Item]], list[_Json]]:
    """Group the copies of each trace, and report the items that cannot be told to be one."""
    traces: dict[str, list[_Item]] = {}
    failures: list[_Json] = []
    has_bad_trace = False
    for item in _sole_trace(payload) or _find_items(payload.data):
        trace_id = _peek_trace_id(payload, item)
        try:
            if not (trace_id and item.whole and payload.data.find(b'"attributes"', item.start, item.end) > 0):
                trace_id = _check_trace_id(_unwrap(_decode(payload, item)[0]))
            traces.setdefault(trace_id, []).append(item)
        except _Fault as fault:
            has_bad_trace |= not isinstance(fault, _NoTrace)
            failures.append(_failure(item.position, trace_id, fault))
            if len(failures) > _MAX_UNREADABLE_ITEMS:
                problem = f"over {_MAX_UNREADABLE_ITEMS} items are unreadable, starting with {failures[0]['error']}"
                raise InvalidImport(problem) from None
    if not traces and not has_bad_trace:
        raise InvalidImport(failures[0]["error"] if failures else f"the file holds no trace; {_GET_FULL_TRACE}")
    return traces, failures


def _in_start_order(payload: _Payload, traces: dict[str, list[_Item]], params: _Params) -> Iterator[_Json]:
    """Convert each trace when its earliest possible start comes up. A session that starts later waits its turn."""
    queue: list[tuple[datetime, str, _Json | None]] = [  # A trace's id with None, or a session's with the session.
        (_earliest_start(payload, copies[0]) if len(traces) > 1 else _LAST_INSTANT, trace_id, None)
        for trace_id, copies in traces.items()
    ]
    heapq.heapify(queue)
    taken_ids = set(traces)
    while queue:
        earliest, source_id, ready = heapq.heappop(queue)
        if ready:
            yield ready
            continue
        try:
            sessions = _convert_trace(*_load_trace(payload, traces[source_id]), source_id, params, taken_ids)
        except _Fault as fault:
            yield _failure(traces[source_id][0].position, source_id, fault)
            continue
        for session_id, session in sessions.items():
            is_early = len(sessions) == 1 and earliest < session["started_at"]  # Convert it again, rather than hold it.
            heapq.heappush(queue, (session["started_at"], session_id, None if is_early else session))


def _load_trace(payload: _Payload, copies: list[_Item]) -> tuple[_Json, bool]:
    value, needs_repair = _decode(payload, copies[0])
    trace = _unwrap(value)
    if "spans" not in trace and type(trace.get(_FETCH_ERROR_KEY)) is str:
        raise _Fault(_storable(trace[_FETCH_ERROR_KEY][:1000]))
    content = _comparable(trace) if len(copies) > 1 else None
    for copy in copies[1:]:
        if _comparable(_unwrap(_decode(payload, copy)[0])) != content:
            places = f"items {copies[0].position} and {copy.position}"
            raise _Fault(f"{places} are copies of this trace that differ; keep only the newest")
    return trace, needs_repair


def _comparable(trace: _Json) -> list[str]:
    return sorted(json.dumps(raw, sort_keys=True) for raw in _raw_spans(trace))


def _read_trees(trace: _Json, trace_id: str, needs_repair: bool, reattach: bool) -> list[_Tree]:
    spans = _read_spans(trace, trace_id, needs_repair)
    _mask_spans(spans.values())
    trees = _build_trees(spans, reattach)
    for tree in trees:
        for segments in tree.runs:
            for run in segments:
                _judge_run(run)
    return trees


def _convert_trace(
    trace: _Json, needs_repair: bool, trace_id: str, params: _Params, taken_ids: set[str]
) -> dict[str, _Json]:
    """Return a trace's sessions by source id. The earliest keeps the trace id."""
    first, *others = trees = _read_trees(trace, trace_id, needs_repair, params.reattach)
    _count_usage(trees)
    if trace_id != trace.get("traceId"):
        _warn(first.spans[0], "traceId: NUL or a lone surrogate in the trace's id became U+FFFD")
    sessions = {trace_id: _session(first, trace_id, trace_id, params)}
    for tree in others:
        source_id = f"{trace_id}:{tree.spans[0].id}"
        if problem := "another session has that id" if source_id in taken_ids else _id_problem(source_id):
            raise _span_fault(tree.spans[0].id, "spanId", f"it is part of its session's id, and {problem}")
        taken_ids.add(source_id)
        sessions[source_id] = _session(tree, trace_id, source_id, params)
    return sessions


def _external_id(source_id: str, namespace: str | None) -> str:
    if namespace is None:
        return source_id
    import hashlib

    return hashlib.sha256(json.dumps([namespace, source_id]).encode()).hexdigest()


def _session(tree: _Tree, trace_id: str, source_id: str, params: _Params) -> _Json:
    root, last = tree.segments[0], tree.segments[-1]
    _bound_hidden_outputs(tree.spans)
    _find_answering_models(tree.spans)
    nodes = [_node(span, trace_id) for span in tree.spans]
    stack = _at(last.fields, "error", "stack")
    mastra = {
        "format": "getTrace",
        "verified_core_version": "1.51.0",
        "trace_id": trace_id,
        "source_namespace": params.namespace,
        "conversation_id": _thread_id(root),
        "invocation_started_at": root.started.isoformat(),
        "instructions": root.attributes.get("instructions"),
        "warnings": [warning for span in tree.spans for warning in span.warnings],
    }
    session = {
        "external_id": _external_id(source_id, params.namespace),
        "name": nodes[0]["name"],
        "framework": "mastra",
        "status": last.status,
        "error": f"{last.error}\n{stack}" if type(stack) is str and stack else last.error,
        "started_at": root.started,
        "ended_at": last.ended,
        "inputs": root.input,
        "outputs": last.output,
        "input_text_selector": nodes[0].get("input_text_selector"),
        "output_text_selector": _output_selector(last.output),
        "metadata": {"mastra": mastra},
        "nodes": nodes,
    }
    _add_replay(session, tree, params.history_only)
    return session


# ---- 12. HTTP fetch --------------------------------------------------------------------------------------------------

_TIMEOUT_SECONDS = 30
_RETRY_DELAYS = (0.25, 0.5, 1, 2)
_LONGEST_RETRY_AFTER = 120
_PASSING_STATUSES = (408, 429, 500, 502, 503, 504)
_PAGE_SIZE = 100  # The most that Mastra serves.
_DEFAULT_CONCURRENCY, _MAX_CONCURRENCY = 4, 64
_ENTITY_FILTERS = {"agent": _AGENT, "workflow": _WORKFLOW}
_CONNECTION_HEADERS = {
    "MASTRA_API_TOKEN": ("Authorization", "Bearer "),
    "MASTRA_PROJECT_ID": ("X-Mastra-Project-Id", ""),
}


def _is_name_list(value: Any) -> bool:
    return type(value) is list and all(map(_is_name, value))


def _query_time(text: Any) -> datetime | None:
    """Read a time with a zone, or a plain date as its midnight in UTC."""
    try:
        instant = datetime.fromisoformat(f"{text}T00:00Z" if len(text) == len("2026-01-31") else text)
        return instant.astimezone(UTC) if instant.tzinfo else None
    except (TypeError, ValueError, OverflowError):
        return None


_QUERY_CHECKS: dict[str, tuple[Callable[[Any], object], str]] = {
    "trace_ids": (_is_name_list, "a list of trace ids"),
    **dict.fromkeys(("since", "until"), (_query_time, "a date or a time with a zone, such as 2026-01-31T09:30:00Z")),
    **dict.fromkeys(("agent", "workflow", "thread"), (_is_name, "an id")),
    "tags": (_is_name_list, "a list of tags"),
    "concurrency": (lambda value: type(value) is int and 1 <= value <= _MAX_CONCURRENCY, f"1 to {_MAX_CONCURRENCY}"),
    "include_unfinished": (lambda value: type(value) is bool, "true or false"),
}


def fetch(query: Mapping[str, Any]) -> Iterator[bytes]:
    """Yield the traces that `query` selects from the Mastra server at `MASTRA_API_URL`, as payloads for `parse`.

    A trace that cannot be fetched, or has not finished, becomes a payload that `parse` reports as a failure.
    `InvalidImport` is raised for a bad query, or a fault of the connection that would meet every trace.
    """
    for trace_id, result in _fetch_traces(query, os.environ):
        if isinstance(result, _Fault):
            result = json.dumps({"traceId": trace_id, _FETCH_ERROR_KEY: str(result)}).encode()
        yield result


importer = SimpleNamespace(parse=parse, fetch=fetch)


def _check_query(given: Mapping[str, Any]) -> _Json:
    _refuse_unknown(given, list(_QUERY_CHECKS), "query key")  # Mastra would ignore it and list everything.
    query = {key: value for key, value in given.items() if value is not None}
    for key, value in query.items():
        is_valid, expected = _QUERY_CHECKS[key]
        if not is_valid(value):
            raise InvalidImport(f"{key} cannot be {_quote(value)}; give {expected}")
    query |= {key: _query_time(query[key]) for key in ("since", "until") if key in query}
    filters = sorted(query.keys() - {"trace_ids", "concurrency", "include_unfinished"})
    if "trace_ids" in query and filters:
        raise InvalidImport(f"trace ids select exact traces, so leave out {' and '.join(filters)}")
    if "trace_ids" not in query and "since" not in query:
        raise InvalidImport("nothing is selected; give since (--since) or trace_ids (--trace-id)")
    if query.keys() >= _ENTITY_FILTERS.keys():
        raise InvalidImport("a trace has one root; give agent or workflow, not both")
    if "until" in query and query["until"] <= query["since"]:
        raise InvalidImport("the window is empty; until must be later than since, and a plain date means its midnight")
    return query


class _Api:
    """Mastra's observability routes, at the connection's address and nowhere else."""

    def __init__(self, connection: Mapping[str, str]) -> None:
        url, prefix = connection.get("MASTRA_API_URL", "").strip(), connection.get("MASTRA_API_PREFIX") or "/api"
        self.base = "/".join(filter(None, (url.rstrip("/"), prefix.strip().strip("/"), "observability/traces")))
        if not re.fullmatch(r"https?://([\w.-]+|\[[\da-fA-F:]+\])(:\d{1,5})?/[\w./~%-]*", self.base, re.ASCII):
            raise InvalidImport(
                "set MASTRA_API_URL (or --url) to an address such as http://localhost:4111, with no password or "
                "query in it, and MASTRA_API_PREFIX, if needed, to a path such as /api"
            )
        self.token = connection.get("MASTRA_API_TOKEN", "").strip()
        self.headers = {"Accept": "application/json", "User-Agent": f"mastra-importer/{__version__}"}
        for name, (header, scheme) in _CONNECTION_HEADERS.items():
            if value := connection.get(name, "").strip():
                if not re.fullmatch("[!-~]+", value):
                    raise InvalidImport(f"{name} holds a space or a character that no header can; set the bare value")
                self.headers[header] = scheme + value
        self.opener = _same_origin_opener()
        self.has_answered = False  # From then on, a fault on one trace says nothing about the others.

    def get(self, path: str) -> Any:
        """Return a route's JSON. Raise `_Fault` if this request failed, and `InvalidImport` if every one would."""
        from http.client import HTTPException
        from urllib.error import URLError

        for delay in (*_RETRY_DELAYS, None):
            retry_after, is_unreachable = None, False
            try:
                status, retry_after, body = self._request(path)
            except (OSError, HTTPException, ValueError, OverflowError) as error:
                is_unreachable = isinstance(error, URLError)  # It could not even connect.
                problem = f"no answer from {self.base} ({self._safe(str(error))}); check the address and the server"
            else:
                value = _json_or_none(body)
                if status == 200 and type(value) is dict:
                    self.has_answered = True
                    return value
                problem = self._passing_problem(path, status, body, value)
            wait = _retry_wait(retry_after, delay)
            if wait is None:
                break
            time.sleep(wait)
        raise (InvalidImport if is_unreachable else _Fault)(problem)

    def _request(self, path: str) -> tuple[int, str | None, bytes]:
        from urllib.error import HTTPError
        from urllib.request import Request

        try:
            response = self.opener.open(Request(self.base + path, headers=self.headers), timeout=_TIMEOUT_SECONDS)
        except HTTPError as error:
            response = error
        with response:
            body = _read_stream(response)
        if len(body) > _MAX_PAYLOAD_BYTES:
            raise _Fault(f"the answer is over {_MAX_PAYLOAD_BYTES // _MIB} MiB, which is too large to import")
        return response.status, response.headers.get("Retry-After"), body

    def _passing_problem(self, path: str, status: int, body: bytes, value: Any) -> str:
        """Describe a bad answer that is worth another try, and raise for any other."""
        said = _error_message(value.get("error") or value) if type(value) is dict else ""
        answer = f"{self.base} answered HTTP {status}" + (f" ({self._safe(said)})" if said else "")
        setup_error = _Fault if self.has_answered else InvalidImport
        if status in (401, 403):
            remedy = "set MASTRA_API_TOKEN to a token that may read traces (and MASTRA_PROJECT_ID, if hosted)"
            raise (InvalidImport if status == 401 else setup_error)(f"{answer}; {remedy}")
        if status == 501 or (status == 500 and re.search("(?i)observability.*not (available|support)", said)):
            raise InvalidImport(f"{answer}; configure Mastra with a storage that supports observability")
        if status in _PASSING_STATUSES:
            return f"{answer}; try again later"
        if status == 200 and body.lstrip().startswith(b"{"):
            return f"{answer} with JSON that is cut short or unreadable; try again later"
        if 300 <= status < 400:
            raise setup_error(f"{answer}, a redirect that is not followed; set MASTRA_API_URL to the final address")
        if status == 200 or (status == 404 and not (said and path.startswith("/"))):
            remedy = "leave the prefix out of MASTRA_API_URL, and set MASTRA_API_PREFIX if it is not /api"
            raise setup_error(f"{answer} but is not Mastra's API; {remedy}")
        remedy = "check the id, or wait a few seconds if the trace is new" if status == 404 else "see the server's log"
        raise _Fault(f"{answer}; {remedy}")

    def _safe(self, text: str) -> str:
        """Quote the other side, which might echo the token."""
        return _quote(text.replace(self.token, _MASK) if self.token else text)


def _same_origin_opener() -> OpenerDirector:
    from urllib.parse import urlsplit
    from urllib.request import HTTPRedirectHandler, build_opener

    class SameOriginRedirects(HTTPRedirectHandler):
        def redirect_request(self, request: Any, *response: Any) -> Any:
            same_origin = urlsplit(response[-1])[:2] == urlsplit(request.full_url)[:2]
            return super().redirect_request(request, *response) if same_origin else None

    return build_opener(SameOriginRedirects)


def _retry_wait(retry_after: str | None, delay: float | None) -> float | None:
    """Return the seconds until the next try, or None to give up."""
    from email.utils import parsedate_to_datetime

    if not retry_after or delay is None:
        return delay
    try:
        if retry_after.isdecimal():
            wait = float(retry_after)
        else:
            wait = parsedate_to_datetime(retry_after).timestamp() - time.time()
    except (ValueError, OverflowError):
        return delay
    return max(wait, delay) if wait <= _LONGEST_RETRY_AFTER else None


def _list_filters(query: _Json) -> _Json:
    """Oldest first, so that new traces land at the end instead of shifting the pages."""
    bounds = {edge: query[key].isoformat() for edge, key in (("start", "since"), ("end", "until")) if key in query}
    filters = {"field": "startedAt", "direction": "ASC", "perPage": _PAGE_SIZE, "startedAt": json.dumps(bounds)}
    for key, span_type in _ENTITY_FILTERS.items():
        if key in query:
            filters |= {"entityId": query[key], "spanType": span_type}
    if "thread" in query:
        filters["threadId"] = query["thread"]
    if query.get("tags"):
        filters["tags"] = json.dumps(query["tags"])
    return filters


def _list_trace_ids(api: _Api, query: _Json) -> Iterator[str]:
    from urllib.parse import urlencode

    seen, previous_rows = set(), None
    for page in range(sys.maxsize):
        try:
            listing = api.get("?" + urlencode(_list_filters(query) | {"page": page}))
        except _Fault as fault:
            raise InvalidImport(f"page {page + 1} of the trace list failed: {fault}") from None
        rows, has_more = listing.get("spans"), _at(listing, "pagination", "hasMore")
        if type(rows) is not list or type(has_more) is not bool or (has_more and rows == previous_rows):
            raise InvalidImport(
                f"{api.base} does not page like Mastra's trace list; check MASTRA_API_URL and any proxy"
            )
        for row in rows:
            trace_id, started = _at(row, "traceId"), _query_time(_at(row, "startedAt"))
            is_late = started and "until" in query and started >= query["until"]  # Mastra includes both ends.
            if _is_name(trace_id) and trace_id not in seen and not is_late:
                seen.add(trace_id)
                yield trace_id
        if not has_more:
            return
        previous_rows = rows


def _fetch_traces(given: Mapping[str, Any], connection: Mapping[str, str]) -> Iterator[tuple[str, bytes | _Fault]]:
    """Yield results in the order of their ids, never far ahead of the consumer."""
    from concurrent.futures import ThreadPoolExecutor

    query, api = _check_query(given), _Api(connection)
    trace_ids = dict.fromkeys(query["trace_ids"]) if "trace_ids" in query else _list_trace_ids(api, query)
    concurrency = query.get("concurrency", _DEFAULT_CONCURRENCY)
    pool = ThreadPoolExecutor(concurrency)
    try:
        jobs = (pool.submit(_fetch_trace, api, each, query.get("include_unfinished", False)) for each in trace_ids)
        yield from (job.result() for job in _read_ahead(jobs, 2 * concurrency))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _read_ahead(items: Iterator[Any], distance: int) -> Iterator[Any]:
    """Stay ahead of the consumer. If the source fails, pass on what it gave before passing on its error."""
    ahead: deque[Any] = deque()
    try:
        for item in items:
            ahead.append(item)
            if len(ahead) == distance:
                yield ahead.popleft()
    except InvalidImport:
        yield from ahead
        raise
    yield from ahead


def _fetch_trace(api: _Api, trace_id: str, include_unfinished: bool) -> tuple[str, bytes | _Fault]:
    from urllib.parse import quote

    try:
        trace = api.get("/" + quote(trace_id, safe=""))
        if trace.get("traceId") != trace_id or _wrong_file_kind(trace):
            raise _Fault("the server answered with something other than this full trace; check the id")
        _raw_spans(trace)
        payload = json.dumps(trace, separators=(",", ":")).encode()
        if not include_unfinished and _is_unfinished(trace, trace_id):
            problem = "left out, as it is still running or suspended and importing it would block the finished trace"
            raise _Fault(f"{problem}; fetch it later, or set include_unfinished (--include-unfinished)")
    except _Fault as fault:
        return trace_id, fault
    return trace_id, payload


def _is_unfinished(trace: _Json, trace_id: str) -> bool:
    try:
        trees = _read_trees(trace, trace_id, needs_repair=False, reattach=True)
    except _Fault:
        return False  # `parse` reports it.
    return any(tree.segments[-1].status == "in_progress" for tree in trees)


# ---- 13. Command line ------------------------------------------------------------------------------------------------

_UPLOAD_LIMIT_BYTES = 100 * _MIB
# A part of this size takes a worker a minute or so, well within Kitaru's 600 s even beside other parts.
_PART_TRACES, _PART_MIB = 1000, 50
_LINE_BREAKS_TO_TABS = bytes.maketrans(b"\r\n", b"\t\t")  # Like a line break, a tab is valid only outside strings.
_TABLE_HEADER = ("START (UTC)", "NAME", "STATUS", "LLM CALLS", "TOOL CALLS", "TOKENS IN/OUT", "COST", "REPLAY")
_NAME_WIDTH, _TIMELINE_WIDTH, _DEEPEST_INDENT = 40, 24, 20
_PROGRESS_SECONDS = 0.5


def _printable(text: str) -> str:
    """Escape whatever a terminal would act on."""
    return text if text.isprintable() else "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


class _Report:
    """Counts a command's results, tells of its failures, and shows progress on a terminal."""

    def __init__(self) -> None:
        self.done = self.failed = 0
        self._next_progress = time.monotonic() + _PROGRESS_SECONDS if sys.stderr.isatty() else math.inf
        self._progress = ""

    def advance(self) -> None:
        self.done += 1
        if time.monotonic() > self._next_progress:
            self._next_progress = time.monotonic() + _PROGRESS_SECONDS
            self._progress = f"{self.done} done, {self.failed} failed"
            print(self._progress, end="\r", file=sys.stderr, flush=True)

    def clear_progress(self) -> None:
        if self._progress:
            print(" " * len(self._progress), end="\r", file=sys.stderr, flush=True)
            self._progress = ""

    def say(self, text: str) -> None:
        self.clear_progress()
        sys.stdout.flush()
        print(_printable(text), file=sys.stderr)

    def fail(self, text: str) -> None:
        self.failed += 1
        self.say(f"error: {text}")

    def exit_code(self) -> int:
        return 0 if not self.failed else 1 if self.done else 2


def _read_file(name: str, limit: float = _MAX_PAYLOAD_BYTES) -> bytes:
    try:
        with open(0 if name == "-" else name, "rb", closefd=name != "-") as file:
            _check_size(os.fstat(file.fileno()).st_size, limit)
            return _read_stream(file, limit)
    except OSError as error:
        raise InvalidImport(f"{error.strerror}; give the path of a trace file") from None


def _sessions(args: Namespace, report: _Report, fail: Callable[[str], None]) -> Iterator[_Json]:
    """Convert each file on its own, as Kitaru would."""
    params = _check_params({name: getattr(args, name) for name in ("source_namespace", *_PARAM_CHOICES)})
    for name in args.files:
        try:
            for item in _without_collector(_convert(_read_file(name), params)):
                if "nodes" in item:
                    report.advance()
                    yield item
                else:
                    fail(f"{name}: {item['error']}")
        except InvalidImport as error:
            fail(f"{name}: {error}")


def _convert_command(args: Namespace, report: _Report) -> None:
    for session in _sessions(args, report, report.fail):
        print(_session_record(session).model_dump_json())


class _Tally(NamedTuple):
    model_calls: int
    tool_calls: int
    tokens: dict[str, int]
    cost: Decimal | None


def _tally(nodes: list[_Json]) -> _Tally:
    types = [node["node_type"] for node in nodes]
    tokens = _add_counts([node["tokens"] for node in nodes if "tokens" in node])
    cost = _add_costs([node["cost"] for node in nodes if "cost" in node])
    return _Tally(types.count("llm_call"), types.count("tool_call"), tokens, cost)


def _tally_cells(tally: _Tally) -> tuple[str, str, str, str]:
    tokens = f"{tally.tokens.get('input_tokens', '-')}/{tally.tokens.get('output_tokens', '-')}"
    cost = "-" if tally.cost is None else f"${tally.cost:.8f}".rstrip("0").rstrip(".")
    return str(tally.model_calls), str(tally.tool_calls), tokens, cost


def _table_row(session: _Json, tally: _Tally) -> tuple[str, ...]:
    name = _printable(session["name"][: _NAME_WIDTH + 1])
    name = name if len(name) <= _NAME_WIDTH else name[: _NAME_WIDTH - 3] + "..."
    replay = session["metadata"]["mastra"]["replay"]
    reasons = [reason for reason in replay["reasons"] if reason != _REPLAY_REASONS["not_declared"]]
    verdict = f"no: {'; '.join(reasons)}" if reasons else "yes" if replay["eligible"] else "if history-only"
    return f"{session['started_at']:%Y-%m-%d %H:%M:%S}", name, session["status"], *_tally_cells(tally), verdict


def _timeline(session: _Json) -> Iterator[str]:
    nodes = session["nodes"]
    start = min(node["started_at"] for node in nodes)
    length = (max(node["ended_at"] or node["started_at"] for node in nodes) - start).total_seconds() or 1
    depths = {None: -1}
    yield f"  trace {_printable(session['metadata']['mastra']['trace_id'])}"
    for node in nodes:
        depth = depths[node["external_id"]] = depths[node["parent_external_id"]] + 1
        offset = (node["started_at"] - start).total_seconds()
        seconds = ((node["ended_at"] or node["started_at"]) - node["started_at"]).total_seconds()
        left = min(int(offset / length * _TIMELINE_WIDTH), _TIMELINE_WIDTH - 1)
        bar = " " * left + "=" * max(1, int(seconds / length * _TIMELINE_WIDTH))
        duration = "open" if node["status"] == "in_progress" and not node["ended_at"] else f"{seconds * 1000:.0f} ms"
        label = "  " * min(depth, _DEEPEST_INDENT) + node["name"][:200]
        if "error" in node:
            label += f" (failed: {node['error'][:200].splitlines()[0]})"
        yield f"  |{bar:{_TIMELINE_WIDTH}}| {duration:>9}  {_printable(label)}"


def _columns_taken(text: str) -> int:
    return len(text) if text.isascii() else sum(1 + (unicodedata.east_asian_width(char) in "WF") for char in text)


def _print_table(rows: list[tuple[tuple[str, ...], str]]) -> None:
    """Print each row's cells in columns, then the lines that go under it."""
    widths = [max(map(_columns_taken, column)) for column in zip(*(cells for cells, _ in rows), strict=True)]
    for cells, below in rows:
        padded = (cell + " " * (width - _columns_taken(cell)) for cell, width in zip(cells, widths, strict=True))
        print("  ".join(padded).rstrip() + below)


def _show_command(args: Namespace, report: _Report) -> None:
    rows: list[tuple[tuple[str, ...], str]] = [(_TABLE_HEADER, "")]
    tallies: dict[str, _Tally] = {}
    warnings: list[str] = []
    failures: list[str] = []
    for session in _sessions(args, report, failures.append):
        mastra = session["metadata"]["mastra"]
        subject = f"warning: trace {mastra['trace_id']!r}"
        if session["external_id"] in tallies:
            warnings.append(f"{subject} is in several files; Kitaru keeps the first that it is given")
            continue
        tally = tallies[session["external_id"]] = _tally(session["nodes"])
        rows.append((_table_row(session, tally), "\n".join(["", *_timeline(session)]) if args.tree else ""))
        warnings += [f"{subject}, {warning}" for warning in mastra["warnings"]]
    report.clear_progress()
    if tallies:
        calls, tools, tokens, costs = zip(*tallies.values(), strict=True)
        total = _Tally(sum(calls), sum(tools), _add_counts(list(tokens)), _add_costs(costs))
        sessions = f"{len(tallies)} session{'s' * (len(tallies) != 1)}"
        _print_table([*rows, (("Total", sessions, "", *_tally_cells(total), ""), "")])
    for warning in warnings:
        print(_printable(warning))
    for failure in failures:
        report.fail(failure)


def _fetch_command(args: Namespace, report: _Report) -> None:
    flags = {"MASTRA_API_URL": args.url, "MASTRA_API_PREFIX": args.prefix, "MASTRA_PROJECT_ID": args.project_id}
    connection = os.environ | {name: value for name, value in flags.items() if value is not None}
    for trace_id, result in _fetch_traces({key: getattr(args, key) for key in _QUERY_CHECKS}, connection):
        if isinstance(result, _Fault):
            report.fail(_about_trace(trace_id, result))
        else:
            print(result.decode())
            report.advance()
    if not report.done and not report.failed:
        report.say("no trace matches; check the window and the filters, and that Mastra stores its traces")


def _plan_parts(traces: dict[str, list[_Item]], args: Namespace, report: _Report) -> list[list[_Item]]:
    """Keep all copies of a trace in one part, so that copies which differ are still noticed."""
    parts: list[list[_Item]] = []
    room, slots = 0, 0
    for trace_id, copies in traces.items():
        size = sum(copy.end - copy.start + 1 for copy in copies)
        if size > _UPLOAD_LIMIT_BYTES:
            problem = "it is larger than the 100 MiB that Kitaru lets you upload; import it through a connection"
            report.fail(f"{args.file}: {_about_trace(trace_id, problem)}")
            continue
        if size > room or not slots:
            parts.append([])
            room, slots = args.max_mib * _MIB, args.max_traces
        parts[-1] += copies
        room, slots = room - size, slots - 1
    return parts


def _split_command(args: Namespace, report: _Report) -> None:
    if args.max_traces < 1 or not 1 <= args.max_mib * _MIB <= _UPLOAD_LIMIT_BYTES:
        raise InvalidImport("--max-traces must be at least 1, and --max-mib from 1 to 100")
    if os.path.isdir(args.out) and any(name.startswith("part-") for name in os.listdir(args.out)):
        raise InvalidImport(f"{args.out} already holds parts; remove them or choose another folder")
    try:
        payload = _Payload(_read_file(args.file, limit=math.inf))
        traces, failures = _index(payload)
    except InvalidImport as error:
        raise InvalidImport(f"{args.file}: {error}") from None
    for failure in failures:
        report.fail(f"{args.file}: {failure['error']}")
    for number, part in enumerate(_plan_parts(traces, args, report), 1):
        os.makedirs(args.out, exist_ok=True)
        path = os.path.join(args.out, f"part-{number:04}.jsonl")
        with open(path, "xb") as file:
            for item in part:
                file.write(payload.data[item.start : item.end].translate(_LINE_BREAKS_TO_TABS) + b"\n")
                report.advance()
        report.clear_progress()
        print(_printable(path))


def _argument_parser() -> ArgumentParser:
    parser = ArgumentParser(
        description="Look at, convert, fetch and split Mastra traces for Kitaru.",
        epilog="Exit status: 0 if all went through, 1 if some traces failed, 2 if nothing could be done.",
    )
    parser.add_argument("--version", action="version", version=f"mastra-importer {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, run, add_arguments, summary in (
        ("show", _show_command, _add_show_arguments, "list what an import would create"),
        ("convert", _convert_command, _add_import_arguments, "print one session per line, as JSON"),
        ("fetch", _fetch_command, _add_fetch_arguments, "print traces from a Mastra server, one per line"),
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
    add("files", nargs="+", metavar="FILE", help="getTrace responses, or - for standard input")
    add("--source-namespace", metavar="NAME", help="keep apart deployments whose trace ids may collide")
    add("--replay-context", choices=[_PARAM_CHOICES["replay_context"]], help="declare plain message history")
    add("--missing-parents", choices=[_PARAM_CHOICES["missing_parents"]], help="import orphans of a span filter")


def _add_fetch_arguments(add: Callable[..., object]) -> None:
    add("--url", help="the server's address (default: MASTRA_API_URL); a token is read from MASTRA_API_TOKEN")
    add("--prefix", help="the server's API prefix (default: MASTRA_API_PREFIX, or /api)")
    add("--project-id", metavar="ID", help="the project on Mastra's platform (default: MASTRA_PROJECT_ID)")
    add("--since", metavar="DATE", help="traces that started at or after this date (UTC) or time with a zone")
    add("--until", metavar="DATE", help="traces that started before this date or time")
    add("--trace-id", dest="trace_ids", action="append", metavar="ID", help="this trace, not a window; repeatable")
    add("--agent", metavar="ID", help="traces whose root is a run of this agent")
    add("--workflow", metavar="ID", help="traces whose root is a run of this workflow")
    add("--thread", metavar="ID", help="traces of this conversation")
    add("--tag", dest="tags", action="append", metavar="TAG", help="traces with this tag; repeat it to require several")
    add("--concurrency", type=int, metavar="N", help=f"traces to fetch at once (default: {_DEFAULT_CONCURRENCY})")
    add("--include-unfinished", action="store_true", help="keep running and suspended traces too")


def _add_split_arguments(add: Callable[..., object]) -> None:
    add("file", metavar="FILE", help="getTrace responses, or - for standard input")
    add("--out", required=True, metavar="DIR", help="the folder for part-0001.jsonl and the rest")
    add("--max-traces", type=int, default=_PART_TRACES, metavar="N", help="traces in a part (default: %(default)s)")
    add("--max-mib", type=int, default=_PART_MIB, metavar="N", help="MiB in a part (default: %(default)s)")


def main(argv: list[str] | None = None) -> int:
    """Run the command line and return its exit status."""
    args, report = _argument_parser().parse_args(argv), _Report()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        try:
            args.run(args, report)
        except InvalidImport as error:
            report.fail(str(error))
        report.clear_progress()
        sys.stdout.flush()
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python would flush again as it exits.
        if not isinstance(error, BrokenPipeError):  # A reader that has seen enough is no fault.
            report.fail(f"cannot write {error.filename or 'the output'}: {error.strerror}; choose another place")
            return 2
    except KeyboardInterrupt:  # End as the signal would, with no traceback and no wait for open requests.
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.raise_signal(signal.SIGINT)
    return report.exit_code()


if __name__ == "__main__":
    sys.exit(main())
