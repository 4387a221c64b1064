"""Who may call what."""

import hmac
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Keys:
    """Calls that change the server need `admin` if it is set. All others need `api`, if set."""

    api: str | None = field(repr=False)
    admin: str | None = field(repr=False)

    def allows(self, presented: bytes | None, admin: bool = False) -> bool:
        needed = (self.admin or self.api) if admin else self.api
        return not needed or hmac.compare_digest(presented or b"", needed.encode())


def bearer_token(authorization: bytes) -> bytes | None:
    """The key in the value of an `Authorization` header."""
    scheme, _, token = authorization.strip().partition(b" ")
    return token.strip() if scheme.lower() == b"bearer" else None
