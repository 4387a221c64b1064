"""Taking the port before the model loads, and listening on it afterwards."""

import errno
import socket

from treadle.errors import ConfigError


class Reservation:
    """Holds a port without listening, so that clients are refused at once and not kept waiting."""

    def __init__(self, host: str, port: int, flag: str = "--port") -> None:
        try:
            self._socket = bind(host, port)
        except (OSError, UnicodeError) as error:
            in_use = getattr(error, "errno", None) in (errno.EADDRINUSE, errno.EACCES)
            reason = getattr(error, "strerror", None) or error
            raise ConfigError(
                f"cannot listen on {authority(host, port)}: {reason}. "
                f"Choose another {flag if in_use else '--host'}"
            ) from None
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 0)
        self.port: int = self._socket.getsockname()[1]

    def hand_over(self) -> None:
        """Let the transports bind the port."""
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)

    def close(self) -> None:
        self._socket.close()


def bind(host: str, port: int, shared: bool = False) -> socket.socket:
    """With `shared`, every worker binds its own socket and the kernel deals out connections."""
    found = socket.getaddrinfo(host or "0.0.0.0", port, type=socket.SOCK_STREAM)
    family, kind, protocol, _, address = min(found)  # IPv4 first, for `localhost`
    bound = socket.socket(family, kind, protocol)
    try:
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        if shared:
            bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        bound.bind(address)
    except OSError:
        bound.close()
        raise
    return bound


def authority(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def reachable_host(host: str) -> str:
    """Where this machine reaches a server that listens on `host`."""
    return {"": "127.0.0.1", "0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
