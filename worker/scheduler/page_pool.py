"""The arena's page allocator, with the prefix cache as its second-chance list."""

from collections import OrderedDict
from collections.abc import Iterable
from itertools import takewhile


class PagePool:
    """Counted references to equal pages.

    A page that was published under a key keeps its contents after its last release, until it is
    needed for something else.
    """

    def __init__(self, count: int) -> None:
        self.count = count
        self.users = [0] * count
        self._free = list(reversed(range(count)))
        self._idle: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._pages: dict[bytes, int] = {}
        self._keys: dict[int, bytes] = {}

    @property
    def available(self) -> int:
        return len(self._free) + len(self._idle)

    def allocate(self, count: int) -> list[int]:
        while len(self._free) < count:
            page, _ = self._idle.popitem(last=False)
            del self._pages[self._keys.pop(page)]
            self._free.append(page)
        pages = [self._free.pop() for _ in range(count)]
        self.retain(pages)
        return pages

    def retain(self, pages: list[int]) -> None:
        for page in pages:
            self.users[page] += 1
            self._idle.pop(page, None)

    def release(self, pages: list[int]) -> None:
        for page in reversed(pages):  # so that a prefix is evicted from its end
            self.users[page] -= 1
            if self.users[page] > 0:
                continue
            if page in self._keys:
                self._idle[page] = None
            else:
                self._free.append(page)

    def publish(self, page: int, key: bytes) -> None:
        if key not in self._pages:
            self._pages[key], self._keys[page] = page, key

    def withdraw(self, keys: Iterable[bytes]) -> None:
        """Let nobody else find these pages."""
        for page in [self._pages.pop(key) for key in keys if key in self._pages]:
            del self._keys[page]
            if page in self._idle:
                del self._idle[page]
                self._free.append(page)

    def find(self, keys: Iterable[bytes]) -> list[int]:
        """The pages of the longest run of published keys, not yet retained."""
        return [self._pages[key] for key in takewhile(self._pages.__contains__, keys)]
