"""The numbers of the KV pages that nobody uses."""


class PagePool:
    """Hands out the page that came back last, so that the memory ever touched stays small."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._returned: list[int] = []
        self._first_unused = 0

    @property
    def free(self) -> int:
        return len(self._returned) + self.size - self._first_unused

    def take(self) -> int:
        """The caller has checked that one is free."""
        if self._returned:
            return self._returned.pop()
        self._first_unused += 1
        return self._first_unused - 1

    def put_back(self, page: int) -> None:
        self._returned.append(page)
