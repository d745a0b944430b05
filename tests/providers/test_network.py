"""Reaching a provider from a company's network: proxies, and certificates of its own authority."""

import os
import ssl
import sys
from datetime import UTC, datetime, timedelta
from ipaddress import ip_address

import pytest
import truststore
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from yarl import URL

from tests.providers.protocols import CHAT
from tests.providers.server import Answer, Server
from treadle import ConfigError, ModelError, Request, User, load_model, tls
from treadle.providers.proxies import proxy_for

ASK = Request([User("Hello")])


@pytest.fixture(autouse=True)
def no_proxies(monkeypatch, no_ambient_settings):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)


@pytest.mark.parametrize(
    ("no_proxy", "address", "direct"),
    [
        ("127.0.0.0/8", "127.0.0.1:8000", True),
        ("127.0.0.0/8", "localhost:8000", True),
        ("a.test, 10.1.2.3/16", "10.1.200.4", True),
        ("10.1.0.0/16", "10.2.0.1", False),
        ("10.1.0.0/16", "models.test", False),
        ("10.1.0.0/99", "10.1.0.1", False),
        ("fd00::/8", "[fd12::1]:8000", True),
        ("fd00::/8", "10.0.0.1", False),
        ("::1", "[0:0:0:0:0:0:0:1]", True),
        ("[::1]:8000", "[::1]:8000", True),
        ("10.0.0.1:8000", "10.0.0.1:8001", False),
        ("*.corp.test", "models.corp.test", True),
        ("a.test .CORP.test", "models.corp.test", True),
        ("corp.test:80", "corp.test", True),
        ("corp.test", "notcorp.test", False),
        ("a.test,*", "models.test", True),
        (",", "models.test", False),
    ],
)
def test_what_no_proxy_exempts(monkeypatch, no_proxy, address, direct):
    monkeypatch.setenv("HTTP_PROXY", "proxy.test:3128")
    monkeypatch.setenv("NO_PROXY", no_proxy)
    assert proxy_for(URL(f"http://{address}")) == (None if direct else URL("http://proxy.test:3128"))


async def test_an_address_in_an_exempt_range_is_reached_directly(server, dead_url, monkeypatch):
    server.script(CHAT.reply("Hi"))
    monkeypatch.setenv("HTTP_PROXY", dead_url)
    monkeypatch.setenv("NO_PROXY", "127.0.0.0/8")
    assert (await CHAT.load(server).reply(ASK)).text == "Hi"


@pytest.mark.parametrize("variable", ["ALL_PROXY", "all_proxy", "HTTPS_PROXY"])
@pytest.mark.parametrize("scheme", ["socks", "socks4", "SOCKS5", "socks5h"])
def test_a_socks_proxy_is_named_with_its_variable(monkeypatch, variable, scheme):
    monkeypatch.setenv(variable, f"{scheme}://me:hunter2@proxy.test:1080")
    with pytest.raises(ConfigError, match=f"{variable} names a SOCKS proxy.*HTTPS_PROXY.*NO_PROXY") as caught:
        load_model("openai:m")
    assert "hunter2" not in str(caught.value)


async def test_a_proxy_that_wants_a_login_does_not_blame_the_key(server, dead_url, monkeypatch):
    server.script(Answer("Denied", 407))
    monkeypatch.setenv("HTTP_PROXY", server.url)
    with pytest.raises(ModelError, match="proxy wants a login") as caught:
        await CHAT.load(server, base_url=dead_url).reply(ASK)
    assert "key" not in str(caught.value)


@pytest.fixture
def own_authority(tmp_path):
    """A server whose certificate is its own root, and the file of that root."""
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
    name = x509.Name.from_rfc4514_string("CN=Test authority")
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), 1, now - timedelta(1), now + timedelta(1))
        .add_extension(x509.SubjectAlternativeName([x509.IPAddress(ip_address("127.0.0.1"))]), False)
        .add_extension(x509.BasicConstraints(ca=True, path_length=None), True)
        .sign(key, hashes.SHA256())
    )
    root, secret, pem = tmp_path / "root.pem", tmp_path / "key.pem", serialization.Encoding.PEM
    root.write_bytes(certificate.public_bytes(pem))
    secret.write_bytes(
        key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    )
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(root, secret)
    with Server(CHAT.reply("Hi"), tls=context) as server:
        yield server, root


@pytest.mark.parametrize("platform", ["linux", "darwin"])
async def test_a_root_is_trusted_only_once_it_is_added(own_authority, monkeypatch, platform):
    server, root = own_authority
    with pytest.raises(ModelError, match=r"not trusted.*trust store.*SSL_CERT_FILE") as caught:
        await CHAT.load(server).reply(ASK)
    assert (caught.value.retryable, server.requests) == (False, [])
    monkeypatch.setenv("SSL_CERT_FILE", str(root))
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", platform)
        assert (type(tls.client_context()) is truststore.SSLContext) == (platform != "linux")
    assert (await CHAT.load(server).reply(ASK)).text == "Hi"
