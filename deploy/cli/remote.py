"""`polyrank adapters` and `polyrank status`, which talk to a running server."""

import json
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from datetime import datetime
from pathlib import Path

from cluster.types import Json
from deploy.client import ApiClient
from lora.checkpoint.folder import adapter_files


def add(client: ApiClient, name: str, source: str, replace: bool, pin: bool) -> None:
    """Add an adapter. A `source` that exists on this machine is uploaded.

    Any other `source` is sent as a string, which the server resolves as a path or a Hub id.
    """
    folder, query = Path(source).expanduser(), {"replace": str(replace)}
    query |= {"pinned": "true"} if pin else {}
    with ExitStack() as opened:
        body: Json = {"json": {"source": source}}
        if folder.exists():
            paths = {str(path.relative_to(folder)): path for path in adapter_files(folder)}
            body = {"data": {k: opened.enter_context(v.open("rb")) for k, v in paths.items()}}
        card = client.call("PUT", "adapters", name, params=query, **body)
    print(f"{name} is served, with digest {card['digest']}")
    for notice in card["notices"]:
        print(f"notice: {notice}")


def remove(client: ApiClient, name: str) -> None:
    client.call("DELETE", "adapters", name)
    print(f"{name} is removed")


def pin(client: ApiClient, name: str, pinned: bool) -> None:
    client.call("PATCH", "adapters", name, json={"pinned": pinned})
    print(f"{name} is {'pinned' if pinned else 'not pinned'}")


def versions(client: ApiClient, name: str) -> None:
    card = client.call("GET", "adapters", name)
    rows = (
        (v["digest"][:12], "yes" * (v["digest"] == card["digest"]),
         datetime.fromtimestamp(v["created"]), v["source"])
        for v in card["versions"]
    )  # fmt: skip
    print(_table(("DIGEST", "CURRENT", "CREATED", "SOURCE"), rows))


def rollback(client: ApiClient, name: str, digest: str | None) -> None:
    if digest is None:
        card = client.call("GET", "adapters", name)
        digests = [version["digest"] for version in card["versions"]]
        if not (older := digests[digests.index(card["digest"]) + 1 :]):
            raise ValueError(f"{name} has no kept version before its current one")
        digest = older[0]
    card = client.call("PATCH", "adapters", name, json={"digest": digest})
    print(f"{name} is served, with digest {card['digest']}")


def list_adapters(client: ApiClient, as_json: bool) -> None:
    cards = client.call("GET", "adapters")["data"]
    rows: list[tuple[str, ...]] = [
        (c["name"], c["digest"][:12], "yes" * c["pinned"], ",".join(c["replicas"]), c["source"])
        for c in cards
    ]
    heads: tuple[str, ...] = "NAME", "DIGEST", "PINNED", "RESIDENT ON", "SOURCE"
    if any(card.get("tenant") for card in cards):
        heads += ("TENANT",)
        rows = [(*row, card["tenant"] or "") for row, card in zip(rows, cards, strict=True)]
    print(json.dumps(cards, indent=2) if as_json else _table(heads, rows))


def status(client: ApiClient, as_json: bool) -> int:
    """Print the server's replicas. Returns the exit status: 0 if one is ready, else 1."""
    cluster = client.call("GET", "cluster")
    print(json.dumps(cluster, indent=2) if as_json else _summary(cluster))
    return 0 if any(replica["state"] == "ready" for replica in cluster["replicas"]) else 1


def _summary(cluster: Json) -> str:
    def row(replica: Json) -> Sequence[object]:
        pages, names = replica["pages"], replica["adapters"]
        shown = ", ".join(names[:4]) + f" and {len(names) - 4} more" * (len(names) > 4)
        return (
            replica["id"], replica["state"], replica["node"][:8], len(replica["ranks"]),
            replica["running"], replica["waiting"],
            f"{(pages['kv'] + pages['adapters']) / pages['all']:.0%}", shown,
        )  # fmt: skip

    heads = "REPLICA", "STATE", "NODE", "RANKS", "RUNNING", "WAITING", "ARENA", "ADAPTERS"
    controller = "is up" if cluster["controller"] else "does not answer"
    return (
        f"{cluster['model']} with {cluster['adapter_count']} adapters; the controller {controller}"
        f"\n\n{_table(heads, map(row, cluster['replicas']))}"
    )


def _table(heads: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    def text(cell: object) -> str:
        # `repr` keeps terminal escape sequences in a name from taking effect.
        return str(cell) if str(cell).isprintable() else repr(cell)

    lines = [list(map(text, row)) for row in (heads, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)
