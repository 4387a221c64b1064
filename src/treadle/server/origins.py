"""Keeping web pages of other sites away from a server that their visitor can reach."""

import ipaddress
import re
import socket

from treadle.args.server_args import ServerArgs
from treadle.errors import RequestError

# No site can own these. The last two are what containers call the machine that they run on.
_LOCAL_NAMES = ("localhost", "host.docker.internal", "host.containers.internal")


class Origins:
    def __init__(self, args: ServerArgs) -> None:
        self._allowed = frozenset(args.allowed_origins)
        self._is_local = _is_loopback(args.host)
        hosts = (_name_in(origin.partition("://")[2]) for origin in self._allowed)
        self._names = {*_LOCAL_NAMES, socket.gethostname().lower(), *hosts}

    def check(self, method: str, headers: dict[str, str], is_admin: bool, has_key: bool) -> None:
        """Raises `RequestError`. `has_key` says whether a key guards the route."""
        if "*" in self._allowed:
            return
        host = headers.get("host", "").lower()
        if "origin" in headers:
            origin = headers["origin"].lower()
            if origin not in self._allowed and not self._is_own(origin, host):
                raise _refusal(f"browsers on {origin[:200]} are refused")
        # A link or an image carries no origin, and a GET can flush the cache.
        elif is_admin and headers.get("sec-fetch-site", "").endswith("-site"):
            raise _refusal("browsers on another site are refused")
        # Nor does a page's GET to its own site, and any site can point its name at 127.0.0.1.
        elif method in ("GET", "HEAD") and not has_key and self._is_strange(_name_in(host)):
            raise _refusal(f"a server on loopback with no key is not called {host[:200]}")

    def _is_own(self, origin: str, host: str) -> bool:
        is_same = origin in (f"http://{host}", f"https://{host}")
        return is_same and (not self._is_local or _is_loopback(_name_in(host)))

    def _is_strange(self, name: str) -> bool:
        is_known = not name or name in self._names or name.endswith(".localhost")
        return self._is_local and not is_known and not _address(name)


def _refusal(problem: str) -> RequestError:
    message = f"{problem}: name the origin in --allowed-origins"
    return RequestError(message, status=403, code="origin_not_allowed")


def _name_in(host: str) -> str:
    return re.sub(r":\d+$", "", host).strip("[]").removesuffix(".")


def _address(name: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(name)
    except ValueError:
        return None


def _is_loopback(name: str) -> bool:
    return address.is_loopback if (address := _address(name)) else name == "localhost"
