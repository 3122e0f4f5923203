"""`polyrank adapters` and `polyrank status`, which talk to a running server."""

import asyncio
import json
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

import aiohttp
from yarl import URL

from lora.folder import adapter_files

Json = dict[str, Any]

CONNECT_TIMEOUT_S = 10


class Server(NamedTuple):
    url: str
    key: str | None


def add(server: Server, name: str, source: str, replace: bool, pin: bool) -> None:
    """A folder here is uploaded. Anything else is for the server to find."""
    folder, query = Path(source).expanduser(), {"replace": str(replace)}
    query |= {"pinned": "true"} if pin else {}
    with ExitStack() as opened:
        body: Json = {"json": {"source": source}}
        if folder.exists():
            body = {
                "data": {f.name: opened.enter_context(f.open("rb")) for f in adapter_files(folder)}
            }
        card = _call("PUT", server, "adapters", name, params=query, **body)
    print(f"{name} is served, with digest {card['digest']}")
    for notice in card["notices"]:
        print(f"notice: {notice}")


def remove(server: Server, name: str) -> None:
    _call("DELETE", server, "adapters", name)
    print(f"{name} is removed")


def pin(server: Server, name: str, pinned: bool) -> None:
    _call("PATCH", server, "adapters", name, json={"pinned": pinned})
    print(f"{name} is {'pinned' if pinned else 'not pinned'}")


def list_adapters(server: Server, as_json: bool) -> None:
    cards = _call("GET", server, "adapters")["data"]
    rows = (
        (c["name"], c["digest"][:12], "yes" * c["pinned"], ",".join(c["replicas"]), c["source"])
        for c in cards
    )
    heads = "NAME", "DIGEST", "PINNED", "RESIDENT ON", "SOURCE"
    print(json.dumps(cards, indent=2) if as_json else _table(heads, rows))


def status(server: Server, as_json: bool) -> int:
    """The exit status is 1 unless a replica is ready."""
    cluster = _call("GET", server, "cluster")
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
        return str(cell) if str(cell).isprintable() else repr(cell)  # no terminal escapes

    lines = [list(map(text, row)) for row in (heads, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def root_of(url: str) -> str:
    return (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")


def authorization(key: str | None) -> dict[str, str]:
    return {"Authorization": f"Bearer {key.strip()}"} if key else {}


def _call(method: str, server: Server, route: str, name: str | None = None, **options: Any) -> Json:
    """Raises `ValueError` with the server's own message."""
    url, key = server
    options["headers"] = authorization(key)
    base = root_of(url)
    path = route if name is None else f"{route}/{quote(name, safe='')}"
    target = URL(f"{URL(base)}/v1/{path}", encoded=True)  # so that a name such as ".." stays one

    async def exchange() -> tuple[bool, Json]:
        timeout = aiohttp.ClientTimeout(connect=CONNECT_TIMEOUT_S)
        async with aiohttp.request(method, target, timeout=timeout, **options) as response:
            return response.ok, await response.json()

    try:
        ok, answer = asyncio.run(exchange())
    except aiohttp.ContentTypeError as error:
        raise ValueError(f"{base} answered {error.status}, and not as Polyrank does") from error
    except aiohttp.ClientError as error:
        raise OSError(f"no server answers at {base}: {error}") from error
    if not ok:
        raise ValueError(answer.get("error", {}).get("message", answer))
    return answer
