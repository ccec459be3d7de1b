"""Making a URL's download trust the certificates that a download from the Hub does.

requests trusts certifi's list or `REQUESTS_CA_BUNDLE`. From 1.0, huggingface_hub uses httpx, which reads
`SSL_CERT_FILE` and `SSL_CERT_DIR` instead, and from 2.0 the system's store. So a company's proxy that was set up for
the Hub would be refused for URLs.
"""

import ssl
import sys
from typing import Any

import requests
from huggingface_hub import get_session
from requests.adapters import HTTPAdapter


def session_with_hub_certificates() -> requests.Session:
    session = requests.Session()
    hub_session: object = get_session()
    if isinstance(hub_session, requests.Session):
        session.verify = hub_session.verify
    else:
        session.mount("https://", _HttpxTrust(hub_session))
    return session


class _HttpxTrust(HTTPAdapter):
    """Starts each connection from httpx's certificates. requests then adds its own."""

    def __init__(self, hub_session: object) -> None:
        super().__init__()
        # The user's client may be of a subclass, so the library is found by the last class before `object`.
        library = type(hub_session).__mro__[-2].__module__.partition(".")[0]
        self._httpx = sys.modules[library]

    def cert_verify(self, conn: Any, url: str, verify: object, cert: object) -> None:
        context: ssl.SSLContext = self._httpx.create_ssl_context()
        conn.conn_kw["ssl_context"] = context
        super().cert_verify(conn, url, verify, cert)  # type: ignore[no-untyped-call]
