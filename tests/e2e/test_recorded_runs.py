"""Every recorded fixture, as the server holds it and as Kitaru's evaluators judge it."""

import json
from decimal import Decimal
from functools import cache

import pytest
from expectations import FIXTURES, content, parsed_content, recorded

from builders import COUNTERS

VERSIONS = sorted(path.parent.name for path in FIXTURES.glob("1.*/expected.json"))
SCENARIOS = [(version, name) for version in VERSIONS for name in recorded(version)]


def payload(version, name):
    return (FIXTURES / version / f"{name}.json").read_bytes()


@pytest.fixture(scope="module")
def stored(kitaru, new_agent):
    """Return a scenario's sessions. To save time, those of one version and the same params share an import."""

    @cache
    def import_together(version, params_json):
        params, agent, path = json.loads(params_json), new_agent(), kitaru.folder / "joined.json"
        names = [name for name, scenario in recorded(version).items() if scenario.get("params") == params]
        path.write_bytes(b"".join(payload(version, name) for name in names))
        assert kitaru.import_file(path, agent, params)["failures"] == []
        return kitaru.full_sessions(agent)

    def sessions_of(version, name):
        sessions = import_together(version, json.dumps(recorded(version)[name].get("params")))
        return [each for each in sessions if each["metadata"]["mastra"]["trace_id"].encode() in payload(version, name)]

    return sessions_of


@pytest.mark.parametrize(("version", "name"), SCENARIOS)
def test_the_server_has_the_status_tokens_and_cost_that_the_recorder_counted(stored, version, name):
    def totals(status, tokens, cost):  # The server shows an unknown total as 0.
        return status, {counter: (tokens or {}).get(counter) or 0 for counter in COUNTERS}, Decimal(cost or 0)

    assert [totals(each["status"], each["tokens"], each["cost"]) for each in stored(version, name)] == [
        totals(each["status"], each, each["cost"]) for each in recorded(version)[name]["sessions"]
    ]


@pytest.mark.parametrize(("version", "name"), SCENARIOS)
def test_the_server_holds_all_that_parse_yields(stored, version, name):
    params = recorded(version)[name].get("params")
    assert content(stored(version, name)) == parsed_content(payload(version, name), params)


@pytest.fixture(scope="module")
def verdicts(kitaru, stored):
    """The evaluations of a run of three model calls, by name."""
    (session,) = stored("1.85.0", "cost")
    evaluators = ["--evaluator", "kitaru/cost@latest", "--evaluator", "kitaru/resource-budget@latest"]
    budget = 'kitaru/resource-budget@latest={"max_cost": 1, "max_total_tokens": 1000}'
    kitaru.cli("session", "evaluate", session["id"], *evaluators, "--evaluator-params", budget, "--wait")
    return {each["name"]: each for each in kitaru.evaluations(session)}


def test_the_cost_evaluator_gives_the_total_of_a_multi_step_run(verdicts):
    (run,) = recorded("1.85.0")["cost"]["sessions"]
    assert verdicts["cost"]["score"] == float(run["cost"])


def test_the_budget_evaluator_reaches_a_token_verdict(verdicts):
    (run,) = recorded("1.85.0")["cost"]["sessions"]
    assert verdicts["total_tokens_budget"]["score"] == run["input_tokens"] + run["output_tokens"]
    assert verdicts["total_tokens_budget"]["passed"] is True


def test_the_budget_evaluator_leaves_cost_undecided_as_mastra_records_none_per_call(verdicts):
    assert verdicts["cost_budget"]["passed"] is None
