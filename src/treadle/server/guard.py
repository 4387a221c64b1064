"""The checks that every HTTP request passes before it reaches a route."""

import ipaddress
import re
from collections.abc import Callable, Sequence
from contextlib import ExitStack

from starlette.types import ASGIApp, Receive, Scope, Send

from treadle.errors import RequestError
from treadle.server import page
from treadle.server.body_budget import BodyBudget
from treadle.server.service import Service

OPEN_PATHS = frozenset({"/health", "/health_generate", *page.FILES})
Headers = dict[bytes, bytes]


class Guard:
    """Origin, key and drain. It is plain ASGI and leaves `send` alone, so streams pay nothing."""

    def __init__(
        self,
        app: ASGIApp,
        service: Service,
        admin_paths: Sequence[re.Pattern[str]],
        refuse: Callable[[Scope, RequestError], ASGIApp],
    ) -> None:
        self._app = app
        self._service = service
        self._admin_paths = admin_paths
        self._refuse = refuse
        self._origins = frozenset(service.server_args.allowed_origins)
        self._is_local = _is_loopback(service.server_args.host)
        self._bodies = BodyBudget(service.server_args.tokenizer_worker_num)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with ExitStack() as stack:
            app = self._app
            scope["count_body"] = stack.enter_context(self._bodies.claim())
            try:
                self._check(scope, stack)
            except RequestError as error:
                app = self._refuse(scope, error)
            await app(scope, receive, send)

    def _check(self, scope: Scope, stack: ExitStack) -> None:
        path, headers = scope["path"], dict(scope["headers"])
        # The router's own patterns decide, so no spelling of a path gets around the admin key.
        is_admin = any(pattern.match(path) for pattern in self._admin_paths)
        self._check_origin(headers, is_admin)
        if path not in OPEN_PATHS:
            presented = headers.get(b"authorization", b""), headers.get(b"x-api-key", b"")
            self._service.keys.check(*presented, is_admin)
            if not is_admin and path != "/metrics":  # operators still need these in a drain
                stack.enter_context(self._service.admit())

    def _check_origin(self, headers: Headers, is_admin: bool) -> None:
        if b"origin" in headers:
            origin = headers[b"origin"].decode("latin-1").lower()
            allowed = origin in self._origins or self._is_own(origin, headers)
        else:  # a link or an image carries no origin, and a GET can flush the cache
            origin = "another site"
            allowed = not is_admin or not headers.get(b"sec-fetch-site", b"").endswith(b"-site")
        if not allowed and "*" not in self._origins:
            raise RequestError(
                f"browsers on {origin} are refused: name the origin in --allowed-origins",
                status=403,
                code="origin_not_allowed",
            )

    def _is_own(self, origin: str, headers: Headers) -> bool:
        host = headers.get(b"host", b"").decode("latin-1").lower()
        if origin not in (f"http://{host}", f"https://{host}"):
            return False
        # Any site can point its own name at 127.0.0.1.
        return not self._is_local or _is_loopback(re.sub(r":\d+$", "", host).strip("[]"))


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
