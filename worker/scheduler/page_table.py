"""The KV pages that one sequence holds in one KV group."""

from worker.messages import KVGroup


class PageTable:
    """`pages` are those from the index `first` on. A sliding window has left the earlier ones."""

    def __init__(self, index: int, group: KVGroup, computed: int = 0) -> None:
        """An empty table, for a sequence whose first `computed` positions are a prefix hit."""
        self.index, self.group = index, group
        self.first, self.pages = group.first_visible(computed), list[int]()
        self.published = computed // group.page_tokens  # pages already offered to the prefix cache

    @property
    def end(self) -> int:
        """The first position that has no page."""
        return (self.first + len(self.pages)) * self.group.page_tokens

    def missing(self, tokens: int) -> int:
        """How many more pages the positions before `tokens` take."""
        return max(0, -((self.end - tokens) // self.group.page_tokens))

    def missing_to_start(self, tokens: int, chunk: int) -> int:
        """Like `missing`, but a sliding window needs only its span and `chunk` more rows."""
        most = self.group.pages_needed(tokens) + -(-chunk // self.group.page_tokens)
        return min(self.missing(tokens), most - len(self.pages))

    def slide(self, position: int) -> list[int]:
        """Remove and return the pages that `position`, and so any later one, cannot attend to."""
        count = self.group.first_visible(position) - self.first
        left, self.first = self.pages[:count], self.first + count
        del self.pages[:count]
        return left
