import json
import tracemalloc

import pytest

from builders import GENERATED, MASK, UUID, VENDOR_KEY, model, nodes_of, session_of, span

CERTAIN_NAMES = """apiKey openaiApiKey OPENAI_API_KEY x-api-key APIKEY accessToken ACCESSTOKEN refresh_token
    mastra__authToken clientSecret AWS_SECRET_ACCESS_KEY password db.passwd PassWord passphrase password_confirmation
    smtpPass dbpwd Set-Cookie Authorization authorisation jwt bearer privateKey signingkey apiKeysByProvider
    secretsByName API_KEY_PROD_2 passwordOld"""
LIKELY_NAMES = "token crmToken tokens tokenString Helicone-Auth basicauth credentials"
POSSIBLE_NAMES = """key anthropicKey OPENAIKEY KEY_OPENAI openaiKeyV2 key1 connStr githubPat JSESSIONID connect.sid sig
    AZURE_STORAGE_KEY hasPassword maxTokens x-ratelimit-reset-tokens"""
HARMLESS_NAMES = """tenant author keyword idempotencyKey promptCacheKey s3Key publicKey nextPageToken authUserId
    apiKeyName sessionId secretId tokenAddress projectKey passenger"""


def kept(value):
    """Return what is left of a value, which must be the same in each place where Mastra copies credentials."""
    attributes = {"parameters": value, "providerOptions": value}
    generation = span("g", "root", "model_generation", requestContext=value, metadata=value, attributes=attributes)
    node = nodes_of(span("root"), generation)["g"]
    fields = node.metadata["mastra"]
    assert [fields["metadata"], node.model_params, *node.attributes.values()] == [fields["requestContext"]] * 4
    return fields["requestContext"]


@pytest.mark.parametrize(
    ("name", "masked"),
    [
        *((name, ["monkey", "my-dev-1", GENERATED]) for name in CERTAIN_NAMES.split()),
        *((name, ["my-dev-1", GENERATED]) for name in LIKELY_NAMES.split()),
        *((name, [GENERATED]) for name in POSSIBLE_NAMES.split()),
        *((name, []) for name in HARMLESS_NAMES.split()),
    ],
)
def test_the_surer_the_name_the_less_a_value_must_look_like_a_secret(name, masked):
    for text in ("monkey", "my-dev-1", GENERATED):
        left = MASK if text in masked else text
        assert kept({name: text, "deep": [{name: [text]}]}) == {name: left, "deep": [{name: [left]}]}


@pytest.mark.parametrize(
    "text", [UUID, "9c1d4e7a0b3f6582d1c4e7a0b3f6582d", "qhzvkwpxmnbtrldgfjsc", "c2VjcmV0OnZhbHVl=="]
)
def test_what_looks_generated_is_masked_under_a_name_that_may_mean_a_credential(text):
    assert kept({"acmeKey": text, "requestId": text}) == {"acmeKey": MASK, "requestId": text}


@pytest.mark.parametrize(
    "value",
    [
        {"avatarKey": f"avatars/{GENERATED}.png", "flagKey": "checkoutRedesignRollout", "jiraKey": "OPS-311"},
        {"token": "USDC", "stopToken": "</s>", "fromToken": "0x" + "a1" * 20, "lastToken": "see you soon"},
        {"timeToFirstToken": 120, "costPerToken": 2e-5, "maxTokens": "4096", "tokens": {"input": 1}, "secret": False},
        {"results": {"pass": 12}, "summary": "pass=41 fail=2", "password": "", "apiKey": None},
        {"auth": {"userId": UUID, "plan": "pro-2026"}, "secret": {"name": "db", "region": "eu-west-1"}},
        {"cart": [{"name": "Chocolate Chip Cookie", "value": "4.50"}, {"name": "Rolling Pin", "value": 9}]},
        {"dropoffPin": {"label": "Home"}, "cookies": {"analytics": "accepted"}, "note": "Bearer authentication failed"},
        {"allowedHeaders": ["Authorization", "Content-Type", "X-Api-Key", "X-Request-Id", "cookie"]},
        {"article": "sk-2210-RED-M-2027", "template": "sk-SK-delivery-notification-v2", "stop_token": "<|eot_id|>"},
        {"google": {"thoughtSignature": GENERATED}, "providerMetadata": {"router": [{"signature": GENERATED}]}},
        {"tools": ["reset-password", "lookupOrder", "get-secret", "send_mail"], "body": '{"password": null, "n": 1}'},
        {"rows": [["Pat", "Smith"]], "fields": ["password", "email"], "package": "sk-learn-for-beginners"},
        {"policy": "Bearer bonds are exempt.", "hint": "password: required", "plan": "Basic plan-2026"},
        {"site": "https://example.com/a:b@c?q=keys&page=2", "mail": "https://example.com:8080?to=a@b.c"},
    ],
)
def test_business_data_that_resembles_a_credential_stays(value):
    assert kept(value) == value


@pytest.mark.parametrize("name", ["password", "cardPin", "otp"])
def test_a_number_is_masked_under_a_passwords_or_pins_name(name):
    assert kept({name: 1234}) == {name: MASK}


def test_a_number_is_masked_although_the_span_before_holds_an_equal_flag():
    nodes = nodes_of(span("root", metadata={"pin": True}), span("next", "root", "generic", metadata={"pin": 1}))
    assert nodes["next"].metadata["mastra"]["metadata"] == {"pin": MASK}


def test_an_objects_name_speaks_for_its_members():
    value = {"secrets": {"db": "monkey"}, "auth": {"session": GENERATED, "role": "admin"}, "apiKey": {"value": "k"}}
    assert kept(value) == {
        "secrets": {"db": MASK},
        "auth": {"session": MASK, "role": "admin"},
        "apiKey": {"value": MASK},
    }


@pytest.mark.parametrize(
    ("layout", "secret"),
    [
        ("use {} here", VENDOR_KEY),
        ("{}", "ghp_" + "a1B2" * 9),
        ("id {}", "AKIA" + "MADEUP01" * 2),
        ("{}.", "eyJhbGciOiJub25lIn0.eyJzdWIiOiJtZSJ9.c2ln"),
        ("pem: {}\nnext", "-----BEGIN RSA PRIVATE KEY-----\nabc\n-----END RSA PRIVATE KEY-----"),
        ("Authorization: Bearer {}", "abc123"),
        ("Authorization: SSWS {}", GENERATED),
        ("Unknown API key '{}'", GENERATED),
        ("https://chat.example/bot1234567890:{}/send", "AA" + "a1B2" * 8),
        ("Cookie: {} was sent", "theme=dark; li_at=abc"),
        ("The API key you provided is invalid: {}", GENERATED),
        ("Basic {}", "dXNlcjpwYXNz"),
        ("postgres://admin@srv:{}@db/app", "p@ss"),
        ("https://{}@errors.example/1", GENERATED),
        ("https://hooks.slack.com/services/{}", "T0/B0/abc"),
        ("Server=db;User Id=sa;Password={};Encrypt=true", "monkey"),
        ("https://files.example/b?sv=2022&sig={}&se=1", GENERATED),
        ("/login?next=/chat?token={}", "abc-123"),
        ("x-api-key: {}", "abc-123"),
        ("Bad auth: password={}", "monkey"),
        ('{{"dsn": "host=db password={} port=1"}}', "monkey"),
        ('{{"password":\n  "{}"}}', "monkey"),
        ("pin: {} is set", "1234"),
        ("postgres://app:{}@db/x", "1234#abcd"),
        ("Incorrect API key provided: {}.", GENERATED),
        ('{{"a": "\\"", "b": {{"password": "{}", "n": 1.50}}}}', 'mon\\"key'),
        ('{{"apiKeys": ["{0}", "{0}"]}}', "monkey"),
        ('"{{\\"secret\\":\\"{}\\"}}"', "monkey"),
        ("{{ password: '{}' }}", "two words"),
    ],
)
def test_a_form_that_gives_a_secret_away_is_masked_under_any_name_and_the_rest_stays(layout, secret):
    masked = {"note": layout.format(MASK)}
    assert kept({"note": layout.format(secret)}) == masked
    assert kept(masked) == masked


@pytest.mark.parametrize(
    "layout",
    [
        lambda key, value: [[key, value]],
        lambda key, value: {"__type": "Map", "__map_entries": [["string", key, value]]},
        lambda key, value: [{"name": key, "value": value}],
        lambda key, value: [{"Key": key, "Value": value}],
    ],
    ids=["pairs", "Map", "name and value", "Key and Value"],
)
def test_a_name_is_found_however_its_entry_is_laid_out(layout):
    assert kept({"config": layout("x-api-key", "s3")}) == {"config": layout("x-api-key", MASK)}
    assert kept({"config": layout("API Key", "s3")}) == {"config": layout("API Key", MASK)}
    assert kept({"config": layout("tenant", "acme")}) == {"config": layout("tenant", "acme")}


def test_every_provider_header_is_masked():
    node = nodes_of(span("root"), model("g", "root", "generation", parameters={"headers": {"x-org": "s3"}}))["g"]
    assert node.model_params == node.attributes["parameters"] == {"headers": {"x-org": MASK}}


@pytest.mark.parametrize("kind", ["workflow_step", "scorer_run", "scorer_step"])
def test_the_copies_that_mastra_passes_along_are_masked(kind):
    def payload(secret):
        context, settings = {"openaiApiKey": secret, "tenant": "acme"}, {"headers": {"x-org": secret}}
        whole_span = {"traceId": "t", "metadata": context, "attributes": {"parameters": settings}}
        copies = {"requestContext": context, "providerOptions": context, "modelSettings": settings}
        return {"run": copies | {"spans": [whole_span]}, "args": {"password": "the user's own"}}

    node = nodes_of(span("root"), span("s", "root", kind, input=payload("s3"), output=payload("s3")))["s"]
    assert node.inputs == node.outputs == payload(MASK)


@pytest.mark.parametrize("kind", ["agent_run", "workflow_run"])
def test_other_inputs_stay_as_exported(kind):
    value = {"password": "monkey", "metadata": {"key": GENERATED}, "text": VENDOR_KEY}
    value |= {"error": {"password": "too short"}}
    assert session_of(span("root", kind=kind, input=value)).inputs == value


@pytest.mark.parametrize(
    "unit", ["a", "key=", '"key":[', '"token":"\\', "://a:", "sk-", "eyJ", "-----BEGIN PRIVATE KEY", "?a=.", "Bearer ."]
)
def test_a_long_text_does_not_stall_the_search(unit):
    """A search that started again at each unit would take hours."""
    text = unit * (500_000 // len(unit))
    assert session_of(span("root", requestContext={"note": text, "acmeKey": text}, error=text)).status == "failed"


def test_json_quoted_inside_json_text_does_not_stall_the_search():
    def quoted(secret):
        return {"body": json.dumps(json.dumps({"apiKeys": [secret] * 50_000}))}

    assert session_of(span("root", metadata=quoted("s3"))).nodes[0].metadata["mastra"]["metadata"] == quoted(MASK)


def test_a_long_quoted_value_takes_memory_in_proportion():
    text = json.dumps({"signature": 'a1B2c3\\"' * 100_000})
    tracemalloc.start()
    session_of(span("root", metadata={"body": text}))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 20 * len(text)


@pytest.mark.parametrize("key", ["requestContextEntries", "targetMetadata", "tracingOptions"])
def test_a_copy_under_another_name_is_masked_in_the_payload_and_its_preview(key):
    value = {key: {"apiKey": "s3"}}
    node = nodes_of(span("root", kind="scorer_run", input=value, inputPreview=json.dumps(value)[:-3]))["root"]
    assert node.inputs == {key: {"apiKey": MASK}}
    assert node.metadata["mastra"]["inputPreview"].endswith(f'"apiKey": "{MASK}')


def test_an_id_inside_an_object_of_secrets_is_masked_only_if_it_looks_generated():
    assert kept({"cookies": {"sessionId": GENERATED, "userId": "7"}}) == {"cookies": {"sessionId": MASK, "userId": "7"}}


def test_a_value_is_masked_once_however_deeply_it_is_wrapped():
    def wrapped(value):
        for _ in range(100):
            value = {"value": value}
        return {"password": value}

    assert kept(wrapped(1234)) == wrapped(MASK)


@pytest.mark.parametrize("name", ["X-Api-Key", "authorization", "Cookie", "apikey"])
def test_a_header_is_found_in_a_flat_list(name):
    def headers(value):
        return {"rawHeaders": ["Accept", "*/*", name, value, "X-Request-Id", GENERATED]}

    assert kept(headers(GENERATED if name == "apikey" else "s3")) == headers(MASK)


@pytest.mark.parametrize("field", ["input", "output"])
@pytest.mark.parametrize("kind", ["processor_run", "memory_operation"])
def test_a_processors_copy_is_masked_in_a_trace_without_any_error(kind, field):
    node = nodes_of(span("root"), span("p", "root", kind, **{field: {"requestContext": {"acmeKey": GENERATED}}}))["p"]
    assert getattr(node, f"{field}s") == {"requestContext": {"acmeKey": MASK}}


def test_a_providers_cookie_is_masked_in_the_answer_to_a_served_request():
    def answer(cookie):
        return {"steps": [{"response": {"id": "r1", "headers": {"set-cookie": cookie, "x-request-id": GENERATED}}}]}

    assert session_of(span("root", kind="mcp_server_request", output=answer("a=b"))).outputs == answer(MASK)


@pytest.mark.parametrize(
    "layout",
    [
        lambda value: {"requestContext": {"tenantKey": value}},
        lambda value: {"traceId": "x", "metadata": {"shardKey": value}},
        lambda value: {"error": {"message": "Taken", "key": value}},
    ],
)
def test_what_only_may_be_a_credential_stays_in_a_workflows_data_unless_the_context_holds_it_too(layout):
    step = span("step", "root", "workflow_step", output=layout(GENERATED))
    assert nodes_of(span("root", kind="workflow_run"), step)["step"].outputs == layout(GENERATED)
    root = span("root", kind="workflow_run", requestContext={"acmeKey": GENERATED})
    assert nodes_of(step, root)["step"].outputs == layout(MASK)


def test_a_models_signature_stays_in_the_prompt_that_a_processor_shows():
    prompt = {"prompt": [{"type": "reasoning", "providerOptions": {"anthropic": {"signature": GENERATED}}}]}
    assert nodes_of(span("root"), span("p", "root", "processor_run", input=prompt))["p"].inputs == prompt


def test_a_providers_cookie_is_masked_wherever_mastras_own_workflows_pass_it_along():
    def result(cookie):
        return {"stepResult": {"headers": {"set-cookie": cookie, "server": "edge"}}}

    assert session_of(span("root", kind="workflow_run", output=result("a=b"))).outputs == result(MASK)


def test_a_served_tools_own_data_stays():
    result = {"requestContext": {"shardKey": GENERATED}}
    assert session_of(span("root", kind="mcp_server_request", output=result)).outputs == result


def test_a_workflows_copy_of_a_providers_header_is_masked():
    generation = model("g", "root", "generation", parameters={"headers": {"x-gw": GENERATED}})
    root = span("root", kind="workflow_run", input={"requestContext": {"gatewayKey": GENERATED}})
    assert session_of(root, generation).inputs == {"requestContext": {"gatewayKey": MASK}}
