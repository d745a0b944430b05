"""Model strings, keys, addresses and prices."""

import subprocess
import sys

import pytest

from tests.providers.protocols import ANTHROPIC, CHAT, GEMINI, KEY, RESPONSES
from treadle.core.errors import ConfigError, ModelError
from treadle.core.messages import Request, User
from treadle.core.usage import Usage
from treadle.ports.price import Price
from treadle.providers import default_model, load_model
from treadle.providers.services import SERVICES

ASK = Request([User("Hello")])


def test_heavy_imports_wait_until_they_are_needed():
    program = (
        "import sys, treadle.providers as p; assert 'aiohttp' not in sys.modules;"
        "p.load_model('openai:gpt-4o'); assert not {'genai_prices', 'litellm'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize(
    ("string", "settings", "message"),
    [
        ("gpt-4o", {}, "Unknown model 'gpt-4o'. Write PREFIX:NAME.*openai, openai-chat"),
        ("antropic:claude", {}, "Did you mean anthropic:"),
        ("openai/gpt-4o", {}, "Did you mean openai:"),
        ("openai:", {}, "names no model"),
        (None, {}, "named by a string"),
        ("openai:m", {"base_url": "localhost:8000"}, "base_url must be an http"),
        ("openai:m", {"base_url": "http://[bad"}, "base_url must be an http"),
        ("openai:m", {"api_key": "two\nlines"}, "api_key must be one line"),
        ("openai:m", {"headers": {"X": "a\r\nY: b"}}, "one line"),
        ("openai:m", {"concurrency": 0}, "concurrency"),
        ("openai:m", {"context_window": "8k"}, "context_window"),
        ("openai:m", {"max_tokens": 0}, "max_tokens"),
        ("openai-chat:m", {"n": 3}, "never read"),
        ("openai:m", {"timeout": -1}, "timeout"),
        ("openai:m", {"retries": -1}, "retries"),
        ("openai:m", {"temperature": object()}, "JSON"),
        ("openai:m", {"price": 3}, "dollars per million"),
        ("openai:m", {"price": {"in": 1}}, "dollars per million"),
        ("openai:m", {"price": (-1, 2)}, "dollars per million"),
        ("local", {"api_key": "k"}, "openai-chat"),
    ],
)
def test_a_mistake_is_named(string, settings, message):
    with pytest.raises(ConfigError, match=message):
        load_model(string, **settings)


@pytest.mark.parametrize("prefix", [prefix for prefix, row in SERVICES.items() if not row.self_hosted])
async def test_a_missing_key_fails_the_first_reply_and_names_its_variable(prefix):
    model = load_model(f"{prefix}:m")
    with pytest.raises(ModelError, match=SERVICES[prefix].key_variables[0]) as caught:
        await model.reply(ASK)
    assert (caught.value.kind, caught.value.retryable, caught.value.free) == ("auth", False, True)


@pytest.mark.parametrize(
    ("protocol", "key", "url", "path", "target"),
    [
        (CHAT, "OPENAI_API_KEY", "OPENAI_BASE_URL", "/v1/", "/v1/chat/completions"),
        (RESPONSES, "OPENAI_API_KEY", "OPENAI_BASE_URL", "/v1", "/v1/responses"),
        (ANTHROPIC, "ANTHROPIC_API_KEY", "ANTHROPIC_BASE_URL", "", "/v1/messages"),
        (ANTHROPIC, "ANTHROPIC_API_KEY", "ANTHROPIC_BASE_URL", "/gateway/v1", "/gateway/v1/messages"),
        (GEMINI, "GEMINI_API_KEY", "GOOGLE_GEMINI_BASE_URL", "", "/v1beta/models/{}:generateContent"),
        (GEMINI, "GOOGLE_API_KEY", "GOOGLE_GEMINI_BASE_URL", "/v1", "/v1/models/{}:generateContent"),
    ],
)
async def test_key_and_address_come_from_the_environment(
    server, monkeypatch, protocol, key, url, path, target
):
    monkeypatch.setenv(key, KEY + "\r\n")
    monkeypatch.setenv(url, server.url + path)
    server.script(protocol.reply("Hi"))
    await load_model(protocol.name).reply(ASK)
    assert server.requests[0].target == target.format(protocol.name.partition(":")[2])
    assert {KEY, f"Bearer {KEY}"} & set(server.requests[0].headers.values())


async def test_ollama_takes_a_bare_host_and_no_key(server, monkeypatch):
    monkeypatch.setenv("OLLAMA_HOST", server.url.removeprefix("http://"))
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    server.script(CHAT.reply("Hi"))
    model = load_model("ollama:qwen3:4b", max_tokens=50, retries=1)
    assert (await model.reply(ASK)).usage.usd is None
    [seen] = server.requests
    assert (seen.target, seen.body["model"], seen.body["max_tokens"]) == (
        "/v1/chat/completions",
        "qwen3:4b",
        50,
    )
    assert "authorization" not in seen.headers
    assert (model.name, model.max_tokens, model.retries) == ("ollama:qwen3:4b", 50, 1)


def test_the_default_is_the_first_provider_with_a_key(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", " ")
    assert default_model() is None
    for prefix, service in reversed(SERVICES.items()):
        if service.default:
            monkeypatch.setenv(service.key_variables[-1], KEY)
            assert default_model() == (f"{prefix}:{service.default}", service.key_variables[-1])
            assert load_model(default_model()[0]).price.output > 0


@pytest.mark.parametrize("price", [Price(1, 2), (1, 2), [1.0, 2.0], {"input": 1, "output": 2}])
def test_a_price_in_any_usual_form(price):
    assert load_model("openai:gpt-4o", price=price).price == Price(1, 2)


def test_prices_and_windows_are_looked_up_by_name_and_address():
    model = load_model("openai-chat:gpt-4o", base_url="http://127.0.0.1:1/v1")
    assert (model.price, model.context_window) == (Price(2.5, 10, 1.25), 128_000)
    model = load_model("openai-chat:unheard-of")
    assert (model.price, model.context_window) == (None, None)
    by_address = load_model("openai-chat:deepseek-chat", base_url="https://api.deepseek.com")
    assert by_address.price == load_model("deepseek:deepseek-chat").price is not None


def test_long_prompts_and_long_caching_cost_more():
    price = load_model("anthropic:claude-sonnet-4-5").price
    assert price.cost(Usage(input_tokens=200_000)) == pytest.approx(0.6)
    assert price.cost(Usage(input_tokens=300_000)) == pytest.approx(1.8)
    hour = load_model("anthropic:claude-sonnet-4-5", cache_control={"type": "ephemeral", "ttl": "1h"})
    assert (price.cache_write, hour.price.cache_write) == (3.75, 6)
