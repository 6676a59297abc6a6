import pytest

from builders import model, nodes_of, session_of, span

CREDENTIAL_KEYS = """apiKey openaiApiKey OPENAI_API_KEY x-api-key APIKEY stripeKey key accessToken ACCESSTOKEN tokens
    refresh_token mastra__authToken clientSecret AWS_SECRET_ACCESS_KEY password db.passwd PassWord passphrase
    Set-Cookie Authorization authorisation Helicone-Auth jwt bearer credentials privateKey OPENAI_KEY_PROD openaiKeyV2
    OPENAIKEY signingkey dbpwd basicauth connStr
    apiKeysByProvider secretsByName createdByToken KEY_OPENAI key_prod key1"""
HARMLESS_KEYS = """tenant author authority keyword keyPoints monkey promptCacheKey tenantKey tokenizer tokenUsage
    secretary passenger passRate authMethod cookieConsent userId authStatus tokenBalance promptKey tokenUsageByModel
    promptTokensDetails anthropic-ratelimit-tokens-reset x-ratelimit-reset-tokens"""


def kept(value):
    """Return what is left of a value in each place where Mastra copies credentials."""
    attributes = {"parameters": value, "providerOptions": value}
    generation = span("g", "root", "model_generation", requestContext=value, metadata=value, attributes=attributes)
    node = nodes_of(span("root", requestContext=value, metadata=value), generation)["g"]
    fields = node.metadata["mastra"]
    return [fields["requestContext"], fields["metadata"], node.model_params, *node.attributes.values()]


@pytest.mark.parametrize("key", CREDENTIAL_KEYS.split())
def test_a_value_under_a_credential_key_is_masked_at_any_depth(key):
    masked = {key: "[REDACTED]", "deep": [{key: "[REDACTED]"}]}
    assert kept({key: "s3", "deep": [{key: {"value": "s3"}}]}) == [masked] * 5


def test_harmless_keys_and_token_counts_stay():
    value = dict.fromkeys(HARMLESS_KEYS.split(), "plain") | {"maxTokens": 9, "maxOutputTokens": "9", "hasToken": True}
    value |= {"avgTokens": 12.5, "tokens": {"input": 1}, "site": "https://example.com/a:b@c"}
    assert kept(value) == [value] * 5


def test_a_bearer_token_or_a_url_with_a_password_is_masked_under_any_key():
    value = {"POSTGRES_URL": "postgres://me:s3@db/app", "headers": [["Authorization", "Bearer s3"]]}
    assert kept(value)[0] == {"POSTGRES_URL": "[REDACTED]", "headers": [["Authorization", "[REDACTED]"]]}


@pytest.mark.parametrize("key", ["password", "token", "tokenSecret", "tokenString"])
@pytest.mark.parametrize("number", [1234, "1234"])
def test_a_credential_made_of_digits_is_not_taken_for_a_count(key, number):
    assert kept({key: number})[0] == {key: "[REDACTED]"}


def test_every_provider_header_is_masked():
    node = nodes_of(span("root"), model("g", "root", "generation", parameters={"headers": {"x-org": "s3"}}))["g"]
    assert node.model_params == node.attributes["parameters"] == {"headers": {"x-org": "[REDACTED]"}}


@pytest.mark.parametrize(
    "layout",
    [
        lambda key, value: [[key, value]],
        lambda key, value: {"__type": "Map", "__map_entries": [["string", key, value]]},
        lambda key, value: [{"name": key, "value": value}],
        lambda key, value: f'{{"a": "\\"", "b": {{"{key}": "{value}", "n": 1.50}}}}',
        lambda key, value: f"https://example.com/mcp?page=2&{key}={value}#top",
        lambda key, value: f'{{"url": "https://example.com?{key}={value}"}}',
    ],
    ids=["pairs", "Map", "name and value", "JSON text", "URL", "URL in JSON text"],
)
def test_a_key_is_found_however_its_entry_is_laid_out(layout):
    assert kept({"config": layout("x-api-key", "s3")}) == [{"config": layout("x-api-key", "[REDACTED]")}] * 5
    assert kept({"config": layout("tenant", "acme")}) == [{"config": layout("tenant", "acme")}] * 5


def test_a_list_of_words_is_not_taken_for_an_entry():
    assert kept({"fields": ["password", "email"]})[0] == {"fields": ["password", "email"]}


def test_the_options_that_mastras_own_workflows_pass_along_are_masked():
    def options(secret):
        context, settings = {"openaiApiKey": secret, "tenant": "acme"}, {"headers": {"x-org": secret}}
        parent = {
            "traceId": "t",
            "requestContext": context,
            "metadata": context,
            "attributes": {"parameters": settings},
        }
        copies = {"requestContext": context, "providerOptions": context, "modelSettings": settings}
        return copies | {"spans": [parent], "args": {"token": "USDC"}}

    step = nodes_of(span("root"), span("s", "root", "workflow_step", input=options("s3"), output=options("s3")))["s"]
    assert step.inputs == step.outputs == options("[REDACTED]")


@pytest.mark.parametrize("kind", ["agent_run", "workflow_run"])
def test_inputs_stay_as_exported(kind):
    value = {"token": "USDC", "metadata": {"key": "a"}}
    assert session_of(span("root", kind=kind, input=value)).inputs == value
