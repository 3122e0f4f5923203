"""`polyrank adapters` and `polyrank status`, which talk to a running server."""

import json
from collections.abc import Sequence
from contextlib import ExitStack
from datetime import datetime
from pathlib import Path
from tempfile import TemporaryDirectory

from cluster.types import Json
from deploy.client import ApiClient
from deploy.tables import table
from lora.checkpoint.digest import is_intact
from lora.checkpoint.folder import KNOWN_FILES, SHARD, adapter_files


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


def export(client: ApiClient, name: str, folder: Path) -> None:
    """Write an adapter's stored files into a new or empty folder, which appears only when whole."""
    if (folder := folder.expanduser().resolve()).exists() and any(folder.iterdir()):
        raise FileExistsError(f"{folder} is not empty")
    listing = client.call("GET", "adapter_files", name)
    version = f"{listing['name']}@{listing['digest']}"  # the name may be replaced meanwhile
    folder.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=".polyrank-", dir=folder.parent) as scratch:
        (staged := Path(scratch, "adapter")).mkdir()
        for path, size in listing["files"].items():
            if path not in KNOWN_FILES and not SHARD.fullmatch(path):
                raise ValueError(f"the server lists {path!r}, which is no file of an adapter")
            (staged / path).parent.mkdir(exist_ok=True)
            with (staged / path).open("wb") as file:
                while (start := file.tell()) < size:
                    query = {"file": path, "start": start}
                    file.write(client.download("adapter_files", version, params=query))
        if not is_intact(staged, listing["digest"]):
            raise ValueError(f"the server's files of {name} are damaged; load the adapter again")
        if folder.exists():  # it may be the working directory, which must stay in place
            for entry in staged.iterdir():
                entry.rename(folder / entry.name)
        else:
            staged.rename(folder)
    print(f"{folder} has {name}, with digest {listing['digest']}")


def versions(client: ApiClient, name: str) -> None:
    card = client.call("GET", "adapters", name)
    rows = (
        (v["digest"][:12], "yes" * (v["digest"] == card["digest"]),
         datetime.fromtimestamp(v["created"]), v["source"])
        for v in card["versions"]
    )  # fmt: skip
    print(table(("DIGEST", "CURRENT", "CREATED", "SOURCE"), rows))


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
    cards = client.call("GET", "adapters", params={"contents": "true"})["data"]

    def joined(card: Json, field: str) -> str:
        return ",".join(map(str, card.get(field) or ()))

    rows: list[tuple[str, ...]] = [
        (c["name"], c["digest"][:12], "yes" * c["pinned"], joined(c, "replicas"), c["source"],
         f"{c.get('bytes') or 0:,}", *(joined(c, field) for field in ("ranks", "terms", "modules")))
        for c in cards
    ]  # fmt: skip
    heads: tuple[str, ...] = (
        "NAME", "DIGEST", "PINNED", "RESIDENT ON", "SOURCE", "BYTES", "RANKS", "TERMS", "MODULES",
    )  # fmt: skip
    if any(card.get("tenant") for card in cards):
        heads += ("TENANT",)
        rows = [(*row, card["tenant"] or "") for row, card in zip(rows, cards, strict=True)]
    print(json.dumps(cards, indent=2) if as_json else table(heads, rows))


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
        f"\n\n{table(heads, map(row, cluster['replicas']))}"
    )
