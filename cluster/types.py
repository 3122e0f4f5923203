"""Type aliases that many modules share."""

from typing import Any

Json = dict[str, Any]  # a JSON object
