"""Who may call what."""

import hmac
from collections.abc import Mapping
from dataclasses import dataclass, field

from treadle.errors import RequestError


@dataclass(frozen=True)
class Keys:
    """Calls that change the server need `admin` if it is set. All others need `api`, if set."""

    api: str | None = field(repr=False)
    admin: str | None = field(repr=False)

    def needed(self, is_admin: bool) -> str | None:
        return (self.admin or self.api) if is_admin else self.api

    def check(self, headers: Mapping[str, str], is_admin: bool) -> None:
        """Raise `RequestError` unless one of the two headers for it holds the right key."""
        needed = self.needed(is_admin)
        sent = (headers.get(name, "") for name in ("authorization", "x-api-key"))
        authorization, api_key = (value.encode("latin-1", "replace") for value in sent)
        scheme, _, token = authorization.strip().partition(b" ")
        presented = (token.strip() if scheme.lower() == b"bearer" else b"", api_key)
        if needed and not any(hmac.compare_digest(key, needed.encode()) for key in presented):
            kind = "admin API key" if is_admin and self.admin else "API key"
            raise RequestError(
                f"a valid {kind} is needed, as 'Authorization: Bearer KEY' or 'x-api-key: KEY'",
                status=401,
                code="invalid_api_key",
            )
