"""Who may call what."""

import hmac
from dataclasses import dataclass, field

from treadle.errors import RequestError


@dataclass(frozen=True)
class Keys:
    """Calls that change the server need `admin` if it is set. All others need `api`, if set."""

    api: str | None = field(repr=False)
    admin: str | None = field(repr=False)

    def check(self, authorization: bytes, api_key: bytes, is_admin: bool) -> None:
        """Raise `RequestError` unless one of these two headers' values holds the right key."""
        needed = (self.admin or self.api) if is_admin else self.api
        scheme, _, token = authorization.strip().partition(b" ")
        presented = (token.strip() if scheme.lower() == b"bearer" else b"", api_key)
        if needed and not any(hmac.compare_digest(key, needed.encode()) for key in presented):
            kind = "admin API key" if is_admin and self.admin else "API key"
            raise RequestError(
                f"a valid {kind} is needed, as 'Authorization: Bearer KEY' or 'x-api-key: KEY'",
                status=401,
                code="invalid_api_key",
            )
