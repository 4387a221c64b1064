"""Where and how spans are sent, checked before the model loads and without importing the SDK."""

import os
from importlib.util import find_spec
from urllib.parse import urlsplit

from treadle.errors import ConfigError, install_hint

_PROTOCOL_VARIABLES = ("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "OTEL_EXPORTER_OTLP_PROTOCOL")


def check_trace_settings(endpoint: str) -> None:
    try:
        installed = find_spec("opentelemetry.sdk") and find_spec("opentelemetry.exporter.otlp")
    except ModuleNotFoundError:
        installed = None
    if not installed:
        raise ConfigError(f"--enable-trace needs OpenTelemetry: {install_hint('trace')}")
    export_url(endpoint)


def uses_http() -> bool:
    for name in _PROTOCOL_VARIABLES:
        if protocol := os.environ.get(name, "").strip().lower():
            if protocol not in ("grpc", "http/protobuf"):
                raise ConfigError(f"{name} must be grpc or http/protobuf, not {protocol!r}")
            return protocol != "grpc"
    return False


def export_url(endpoint: str) -> str:
    """A bare `host:port` means no TLS. Over HTTP, a URL with no path gets the standard one."""
    url = endpoint if "://" in endpoint else f"http://{endpoint}"
    try:
        parts = urlsplit(url)
        is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_valid = False
    if not is_valid:
        raise ConfigError(f"--otlp-traces-endpoint takes host:port or a URL, not {endpoint!r}")
    return f"{url.rstrip('/')}/v1/traces" if uses_http() and not parts.path.strip("/") else url
