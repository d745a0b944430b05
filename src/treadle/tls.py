"""Whose certificates are trusted: the roots in the system's store, and those that SSL_CERT_FILE names."""

import os
import ssl
import sys
from functools import lru_cache


def client_context() -> ssl.SSLContext:
    """The first call reads the certificates, which blocks."""
    return _context(os.environ.get("SSL_CERT_FILE"), os.environ.get("SSL_CERT_DIR"))


@lru_cache(maxsize=1)
def _context(*variables: str | None) -> ssl.SSLContext:
    import truststore

    # On Linux the store is OpenSSL's own file, which truststore would parse again for every connection:
    # 50 ms each, on the event loop.
    in_a_file = sys.platform == "linux" and ssl.get_default_verify_paths().cafile
    context = (ssl.SSLContext if in_a_file else truststore.SSLContext)(ssl.PROTOCOL_TLS_CLIENT)
    context.set_default_verify_paths()
    context.set_alpn_protocols(["http/1.1"])
    return context
