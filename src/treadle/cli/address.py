"""How a client reaches a server: its key, and its URL with or without `/v1` or a whole route."""

import os
from dataclasses import dataclass
from typing import Self
from urllib.parse import quote, urlsplit

from treadle.args.checks import checked_key
from treadle.errors import ConfigError


def client_key(given: str | None) -> str | None:
    return checked_key(given or os.environ.get("TREADLE_API_KEY") or None, "api_key")


@dataclass(frozen=True)
class Address:
    is_tls: bool
    authority: str  # the host and the port as they were written
    host: str
    port: int
    root: str  # the path that all routes lie under

    @classmethod
    def parse(cls, url: str) -> Self:
        try:
            parts = urlsplit(url if "://" in url else f"http://{url}")
            port = parts.port or {"http": 80, "https": 443}[parts.scheme]
            host = (parts.hostname or "").encode("idna").decode()
        except (KeyError, ValueError):
            host = ""
        if not host or parts.scheme not in ("http", "https") or set(parts.netloc) & set("@ "):
            raise ConfigError("the server's URL must look like http://127.0.0.1:30000")
        path = parts.path.rstrip("/").removesuffix("/completions").removesuffix("/chat")
        root = quote(path.removesuffix("/v1"), safe="/%")
        return cls(parts.scheme == "https", parts.netloc, host, port, root)

    @property
    def url(self) -> str:
        return f"{'https' if self.is_tls else 'http'}://{self.authority}{self.root}"
