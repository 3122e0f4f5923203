"""Packing an adapter into pages, and tracking the adapters that are resident in the arena.

`page_plan` assigns each matrix its place from shapes alone, `packing` writes the values into pages
on the host, and `pool` copies those pages into the arena.
"""
