"""Fetching from a real Mastra server that demands a token: through a Kitaru connection, and on the command line."""

import json
import secrets
from pathlib import Path

import pytest
import readme
from kitaru_client import counts, result
from processes import Processes

SERVER = Path(__file__).with_name("mastra_server") / "server.mjs"
TRACES = 250  # Three pages.
TOKEN = secrets.token_hex(16)
EVER = "--since 2026-01-01"


@pytest.fixture(scope="module")
def mastra(kitaru, tmp_path_factory):
    """The server's `url`, and its own account of its `traces`, oldest first."""
    folder = tmp_path_factory.mktemp("mastra")
    ready = folder / "ready.json"
    with Processes(folder, kitaru.env) as processes:
        processes.start("mastra", ["node", SERVER, str(TRACES)], {"MASTRA_API_TOKEN": TOKEN})
        processes.wait_for("mastra", ready.exists)
        yield json.loads(ready.read_bytes())


@pytest.fixture(scope="module")
def connection(mastra):
    return {"MASTRA_API_URL": mastra["url"], "MASTRA_API_TOKEN": TOKEN}


@pytest.fixture
def fetch(kitaru, connection):
    def run(flags, **variables):
        return kitaru.shell(f"python3 importer.py fetch {flags}", check=False, **connection | variables)

    return run


def trace_ids(traces):
    return [trace["traceId"] for trace in traces]


def fetched(done):
    assert (done.returncode, done.stderr) == (0, "")
    return [json.loads(line) for line in done.stdout.splitlines()]


def totals(session):
    calls = {"modelCalls": session["llm_call_count"], "toolCalls": session["tool_call_count"]}
    return calls | {
        "inputTokens": session["tokens"]["input_tokens"],
        "outputTokens": session["tokens"]["output_tokens"],
    }


@pytest.fixture(scope="module")
def pull(kitaru, connection):
    """The README's command that imports through a connection, once that is set up."""
    (kitaru.folder / "schema.json").write_text(readme.connection_schema())
    kitaru.shell(readme.command("importer register mastra-api"))
    kitaru.shell(readme.command("connection create"), **connection)
    return readme.command("session import", "--connection my-mastra")


def test_a_query_narrows_an_import_through_a_connection(kitaru, agent, mastra, pull):
    kitaru.shell(pull + """ --query '{"agent": "greeter", "tags": ["vip"]}'""", AGENT=agent)
    wanted = [trace for trace in mastra["traces"] if "vip" in trace.get("tags", [])]
    assert 0 < len(wanted) < TRACES
    assert [each["external_id"] for each in kitaru.sessions(agent)] == trace_ids(wanted)


def test_a_connection_imports_every_trace_with_its_totals_and_skips_them_all_the_second_time(
    kitaru, agent, mastra, pull
):
    assert counts(result(kitaru.shell(pull, AGENT=agent))["stats"]) == {"created": TRACES}
    assert [(each["external_id"], each["status"], totals(each)) for each in kitaru.sessions(agent)] == [
        (trace["traceId"], "completed", trace["totals"]) for trace in mastra["traces"]
    ]
    assert counts(result(kitaru.shell(pull, AGENT=agent))["stats"]) == {"skipped": TRACES}


def test_the_fetch_command_saves_every_trace_oldest_first(kitaru, mastra, connection):
    kitaru.shell(readme.command("importer.py fetch"), **connection)
    saved = (kitaru.folder / "backlog.jsonl").read_bytes().splitlines()
    assert trace_ids(map(json.loads, saved)) == trace_ids(mastra["traces"])


@pytest.mark.parametrize(
    ("flags", "field", "value"),
    [
        ("--agent calculator", "agent", "calculator"),
        ("--thread thread-1", "thread", "thread-1"),
        ("--tag vip", "tags", ["greeting", "vip"]),
        ("--tag greeting --tag vip", "tags", ["greeting", "vip"]),
    ],
)
def test_a_filter_selects_exactly_its_traces(fetch, mastra, flags, field, value):
    wanted = [trace for trace in mastra["traces"] if trace.get(field) == value]
    assert 0 < len(wanted) < TRACES
    assert trace_ids(fetched(fetch(f"{EVER} {flags}"))) == trace_ids(wanted)


def test_a_window_includes_its_start_and_leaves_out_its_end(fetch, mastra):
    traces = mastra["traces"]
    flags = f"--since {traces[10]['startedAt']} --until {traces[20]['startedAt']}"
    assert trace_ids(fetched(fetch(flags))) == trace_ids(traces[10:20])


def test_trace_ids_select_those_traces_and_an_unknown_one_fails_alone(fetch, mastra):
    late, early = mastra["traces"][200]["traceId"], mastra["traces"][3]["traceId"]
    done = fetch(f"--trace-id {late} --trace-id no-such-trace --trace-id {early}")

    assert trace_ids(map(json.loads, done.stdout.splitlines())) == [late, early]
    assert done.returncode == 1
    assert "no-such-trace" in done.stderr


def test_a_wrong_token_gets_a_message_that_names_the_variable_but_not_its_value(fetch):
    done = fetch(EVER, MASTRA_API_TOKEN="not-the-token")

    assert (done.returncode, done.stdout) == (2, "")
    assert "set MASTRA_API_TOKEN" in done.stderr
    assert "not-the-token" not in done.stderr


@pytest.mark.parametrize("prefix", ["/wrong", "/api/api"])
def test_a_wrong_prefix_gets_a_message_that_names_the_variable(fetch, prefix):
    done = fetch(f"{EVER} --prefix {prefix}")

    assert (done.returncode, done.stdout) == (2, "")
    assert "set MASTRA_API_PREFIX" in done.stderr
