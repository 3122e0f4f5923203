"""An HTTP client for a running server's management routes."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple
from urllib.parse import quote

import aiohttp
from yarl import URL

from cluster.types import Json

CONNECT_TIMEOUT_S = 10


def root_of(url: str) -> str:
    """Normalize a server's URL: add `http://` if it has no scheme, and drop a trailing `/v1`."""
    return (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")


def authorization(key: str | None) -> dict[str, str]:
    return {"Authorization": f"Bearer {key.strip()}"} if key else {}


class ApiClient(NamedTuple):
    """A blocking client for the server at `url`. `key` is sent as the bearer token."""

    url: str
    key: str | None
    tenant: str | None = None  # for whom the server's admin key acts

    def call(self, method: str, route: str, name: str | None = None, **options: Any) -> Json:
        """Send a request to `/v1/ROUTE` or `/v1/ROUTE/NAME`, and return the JSON response.

        `options` go to `aiohttp.request`. Raises `ValueError` with the server's message if it
        returns an error, and `OSError` if it cannot be reached.
        """
        answer: Json = self._send(aiohttp.ClientResponse.json, method, route, name, options)
        return answer

    def download(self, route: str, name: str, **options: Any) -> bytes:
        """Like `call`, for a GET whose response is not JSON."""
        return bytes(self._send(aiohttp.ClientResponse.read, "GET", route, name, options))

    def _send(
        self, read: Callable[[aiohttp.ClientResponse], Awaitable[Any]], method: str, route: str,
        name: str | None, options: Json,
    ) -> Any:  # fmt: skip
        base, options["headers"] = root_of(self.url), authorization(self.key)
        options["headers"] |= {"x-polyrank-tenant": self.tenant} if self.tenant else {}
        path = route if name is None else f"{route}/{quote(name, safe='')}"
        # `encoded` turns off URL normalization, which would resolve an adapter named "..".
        target = URL(f"{URL(base)}/v1/{path}", encoded=True)

        async def exchange() -> tuple[bool, Any]:
            timeout = aiohttp.ClientTimeout(connect=CONNECT_TIMEOUT_S)
            async with aiohttp.request(method, target, timeout=timeout, **options) as response:
                return response.ok, await (read(response) if response.ok else response.json())

        try:
            ok, answer = asyncio.run(exchange())
        except aiohttp.ContentTypeError as error:
            raise ValueError(f"{base} answered {error.status}, and not as Polyrank does") from error
        except aiohttp.ClientError as error:
            raise OSError(f"no server answers at {base}: {error}") from error
        if not ok:
            raise ValueError(answer.get("error", {}).get("message", answer))
        return answer
