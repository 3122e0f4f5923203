"""Reading the file that an `image_url` names, within what the server's flags allow."""

import asyncio
import base64
from pathlib import Path
from urllib.parse import unquote, urlsplit

import aiohttp
from yarl import URL

from cluster.config import MediaAccess

MAX_FILE_BYTES = 32 << 20
FETCH_S = 10  # for a whole download, with its redirects
MAX_REDIRECTS = 5
TOO_LARGE = f"it is larger than {MAX_FILE_BYTES:,} bytes"


def is_remote(url: str) -> bool:
    return url[:8].lower().startswith(("http://", "https://"))


def read_local(url: str, access: MediaAccess) -> bytes:
    """The bytes of a `data:` or `file:` URL. It blocks, and raises `ValueError` with the cause."""
    scheme = url[:5].lower()
    if scheme == "file:":
        return _read_file(url, access.local_path)
    header, comma, payload = url.partition(",")
    if scheme != "data:" or not comma or not header.lower().endswith(";base64"):
        raise ValueError("its URL must be data: in base64, file:, http: or https:")
    try:
        # Encoders differ in line breaks, in padding and in their last two letters.
        data = base64.b64decode(unquote(payload) + "==", altchars=b"-_")
    except ValueError:
        raise ValueError("its data is not base64") from None
    if len(data) > MAX_FILE_BYTES:
        raise ValueError(TOO_LARGE)
    return data


def _read_file(url: str, root: Path | None) -> bytes:
    if root is None:
        raise ValueError("a file: URL needs a server with --allowed-local-media-path")
    # One message for every cause, so that a caller learns nothing of the files outside the folder.
    refusal = ValueError("it is not a file inside --allowed-local-media-path")
    try:
        parts = urlsplit(url)
        path = Path(unquote(parts.path)).resolve(strict=True)
        is_here = parts.netloc in ("", "localhost")
        if not (is_here and path.is_relative_to(root.resolve()) and path.is_file()):
            raise refusal
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except (OSError, RuntimeError, ValueError):
        raise refusal from None
    if len(data) > MAX_FILE_BYTES:
        raise ValueError(TOO_LARGE)
    return data


async def fetch(url: str, access: MediaAccess) -> bytes:
    """Download from an allowed host. Raises `ValueError` with the cause."""
    try:
        async with (
            asyncio.timeout(FETCH_S),
            aiohttp.ClientSession(auto_decompress=False) as session,
        ):
            target = URL(url)
            for _ in range(MAX_REDIRECTS + 1):
                if target.scheme not in ("http", "https") or target.host not in access.domains:
                    raise ValueError(
                        f"its host {target.host!r:.80} is not in --allowed-media-domains"
                    )
                async with session.get(
                    target, allow_redirects=False, headers={"Accept-Encoding": "identity"}
                ) as response:
                    if not (300 <= response.status < 400 and "Location" in response.headers):
                        return await _body(response)
                    target = target.join(URL(response.headers["Location"]))
    except TimeoutError:
        raise ValueError(f"it took more than {FETCH_S} s to fetch") from None
    except aiohttp.ClientError as error:
        raise ValueError(f"it could not be fetched: {type(error).__name__}") from error
    raise ValueError(f"its URL redirects more than {MAX_REDIRECTS} times")


async def _body(response: aiohttp.ClientResponse) -> bytes:
    if response.status != 200:
        raise ValueError(f"its host answered with the status {response.status}")
    data = bytearray()
    async for piece in response.content.iter_any():
        data += piece
        if len(data) > MAX_FILE_BYTES:
            raise ValueError(TOO_LARGE)
    return bytes(data)
