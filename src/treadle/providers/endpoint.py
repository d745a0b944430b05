"""Where a model's requests go: the base URL, and whose it is."""

from __future__ import annotations

import os
import re

from yarl import URL

from treadle.core.errors import ConfigError
from treadle.providers.services import SERVICES, Service


def base_url(service: Service, given: object) -> URL:
    text = str(given or os.environ.get(service.url_variable, "")).strip() or service.url
    try:
        if service.self_hosted and "://" not in text:  # OLLAMA_HOST is often a bare host, or host and port.
            bare = URL(f"http://{'localhost' * text.startswith(':')}{text}")
            text = str(bare if bare.explicit_port else bare.with_port(URL(service.url).port))
        url = URL(text)
    except ValueError:
        url = URL()
    if url.scheme not in ("http", "https") or not url.host:
        source = "base_url" if given else service.url_variable  # The value may hold a key.
        raise ConfigError(f"{source} must be an http or https URL, such as {service.url}.")
    return url.with_path("/v1", keep_query=True) if service.self_hosted and url.path == "/" else url


def speaker(prefix: str, url: URL) -> str:
    """The row whose quirks apply: `openai-chat:` may point at a service that has its own."""
    if prefix == "openai-chat":
        for name, service in SERVICES.items():
            known = service.protocol == "chat" and not service.self_hosted  # A port says little.
            if known and URL(service.url).origin() == url.origin():
                return name
    return prefix


def is_hosted(url: URL) -> bool:
    """Whether this is the address of a service in the table."""
    return any(URL(row.url).host == url.host for row in SERVICES.values() if not row.self_hosted)


def is_local(url: URL) -> bool:
    return url.host in ("localhost", "::1") or (url.host or "").startswith("127.")


def is_unfamiliar(url: URL) -> bool:
    """Whether a server is neither on this machine nor in the table."""
    return not (is_local(url) or is_hosted(url))


def secrets(url: URL) -> list[str]:
    """The parts of a URL that may be keys, as they are written and as they are meant."""
    values = [
        value
        for name, value in url.query.items()
        if re.search("key|token|sig|secret|code|auth|pass", name, re.I)
    ]
    return [*values, url.password or url.user or "", url.raw_password or ""]
