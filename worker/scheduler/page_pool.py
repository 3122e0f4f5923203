"""The arena's page allocator and the prefix cache's index, like vLLM's `BlockPool`."""

from collections import OrderedDict
from collections.abc import Iterable
from itertools import takewhile


class PagePool:
    """Reference-counted pages of equal size, identified by their index in the arena.

    Publishing a page under a key adds it to the prefix cache. A published page with no references
    is idle: it keeps its contents and can still be found, until `allocate` runs out of free pages
    and evicts it.
    """

    def __init__(self, count: int) -> None:
        self.count = count
        self.users = [0] * count  # reference count of each page
        self._free = list(reversed(range(count)))
        self._idle: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._pages: dict[bytes, int] = {}  # published pages by key
        self._keys: dict[int, bytes] = {}  # the inverse of `_pages`

    @property
    def available(self) -> int:
        """The number of pages that are free or can be evicted from the prefix cache."""
        return len(self._free) + len(self._idle)

    def allocate(self, count: int) -> list[int]:
        """Return `count` pages with one reference each. `count` must not exceed `available`."""
        while len(self._free) < count:
            page, _ = self._idle.popitem(last=False)
            del self._pages[self._keys.pop(page)]
            self._free.append(page)
        pages = [self._free.pop() for _ in range(count)]
        self.retain(pages)
        return pages

    def retain(self, pages: list[int]) -> None:
        """Add a reference to each page, which protects it from eviction."""
        for page in pages:
            self.users[page] += 1
            self._idle.pop(page, None)

    def release(self, pages: list[int]) -> None:
        """Drop a reference to each page. An unreferenced page is freed unless it is published."""
        for page in reversed(pages):  # reversed, so that a prefix's last page is evicted first
            self.users[page] -= 1
            if self.users[page] > 0:
                continue
            if page in self._keys:
                self._idle[page] = None
            else:
                self._free.append(page)

    def publish(self, page: int, key: bytes) -> None:
        """Add a page to the prefix cache, unless another page already has this key."""
        if key not in self._pages:
            self._pages[key], self._keys[page] = page, key

    def withdraw(self, keys: Iterable[bytes]) -> None:
        """Remove these keys from the prefix cache. Sequences that use the pages keep them."""
        for page in [self._pages.pop(key) for key in keys if key in self._pages]:
            del self._keys[page]
            if page in self._idle:
                del self._idle[page]
                self._free.append(page)

    def withdraw_all(self) -> None:
        self.withdraw(list(self._pages))

    def find(self, keys: Iterable[bytes]) -> list[int]:
        """The pages of `keys`, up to the first key that is not published. Adds no references."""
        return [self._pages[key] for key in takewhile(self._pages.__contains__, keys)]
