"""Tenants, and the YAML file that `--tenants` names."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import yaml
from pydantic import BaseModel, BeforeValidator, ByteSize, Field, PositiveInt, ValidationError

from cluster.config import key_digest, parse_key

NAME = re.compile(r"[A-Za-z0-9][\w.-]{0,63}", re.ASCII)  # so that it is safe in a header or label
HASHED = "sha256:"


@dataclass(frozen=True)
class Tenant:
    """A team that shares the cluster. A limit of `None` is no limit."""

    name: str
    weight: float = 1
    max_concurrency: int | None = None  # open requests
    tokens_per_minute: int | None = None  # of prompts and outputs
    max_adapter_bytes: int | None = None  # of its stored files, with the kept versions


# Every caller of a server without `--tenants`, and the holders of the server's own keys. Its
# adapters are the shared ones.
NO_TENANT = Tenant("")


class TenantKey(NamedTuple):
    tenant: Tenant
    is_admin: bool  # whether it may change the tenant's adapters


class Tenants(NamedTuple):
    by_name: dict[str, Tenant]
    by_key: dict[bytes, TenantKey]  # by `key_digest`


def _digests(keys: Any) -> list[bytes]:
    """Accepts a list of keys, one key, or nothing."""
    listed = [] if keys is None else keys if isinstance(keys, list) else [keys]
    if not all(isinstance(key, str) for key in listed):
        raise ValueError("a key must be text; put it in quotes")
    return [_digest(parse_key(key)) for key in listed]


def _digest(key: str) -> bytes:
    if not key.lower().startswith(HASHED):
        return key_digest(key.encode())
    if not re.fullmatch(r"[0-9a-fA-F]{64}", key[len(HASHED) :]):
        raise ValueError(f"{HASHED} must be followed by 64 hexadecimal digits")
    if (digest := bytes.fromhex(key[len(HASHED) :])) == key_digest(b""):
        raise ValueError("a key must be set to something, but this is the hash of an empty one")
    return digest


class _Entry(BaseModel, extra="forbid"):
    api_keys: Annotated[list[bytes], BeforeValidator(_digests)] = []
    admin_keys: Annotated[list[bytes], BeforeValidator(_digests)] = []
    weight: Annotated[float, Field(ge=0.001, le=1000)] = 1
    max_concurrency: PositiveInt | None = None
    tokens_per_minute: PositiveInt | None = None
    max_adapter_bytes: ByteSize | None = None


class _Loader(yaml.SafeLoader):
    """Refuses a repeated name, and reads a name such as `no` or `2024` as text."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and not key.tag.endswith(":merge"):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(None, None, "a name is repeated", key.start_mark)
                seen.add(key.value)
                key.tag = "tag:yaml.org,2002:str"
        return super().construct_mapping(node, deep)


def read_tenants(path: Path) -> Tenants:
    """Raises `OSError`, or `ValueError` with a cause that shows no key."""
    return parse_tenants(path.read_bytes(), path)


def parse_tenants(data: bytes, path: Path) -> Tenants:
    try:
        entries = yaml.load(data, _Loader)
    except yaml.MarkedYAMLError as error:  # its own text quotes the line, which may hold a key
        line = error.problem_mark.line + 1 if error.problem_mark else "?"
        problem = re.sub(r"(alias|tag|handle) .*", r"\1", error.problem or "")
        raise ValueError(f"{path}, line {line}: {problem}") from None
    except yaml.YAMLError:
        raise ValueError(f"{path} is not text in UTF-8") from None
    if not isinstance(entries, dict):
        raise ValueError(f"{path} must map each tenant's name to its keys and limits")
    tenants = Tenants({}, {})
    for name, fields in entries.items():
        if not NAME.fullmatch(name):
            rule = "1 to 64 letters, digits, dots, hyphens and underscores"
            raise ValueError(f"{path}: the tenant's name {name!r:.80} must be {rule}")
        try:
            _add(tenants, name, _Entry.model_validate({} if fields is None else fields))
        except ValidationError as error:
            first = error.errors()[0]
            where = ".".join(map(str, [name, *first["loc"]]))
            cause = (
                first["msg"].removeprefix("Value error, ").removesuffix(" or instance of _Entry")
            )
            raise ValueError(f"{path}: {where}: {cause}") from None
        except ValueError as error:
            raise ValueError(f"{path}: {error}") from None
    return tenants


def _add(tenants: Tenants, name: str, entry: _Entry) -> None:
    limits = entry.model_dump(exclude={"api_keys", "admin_keys"})
    tenant = tenants.by_name[name] = Tenant(name, **limits)
    for digest in entry.api_keys + entry.admin_keys:
        if (known := tenants.by_key.get(digest)) and known.tenant is not tenant:
            raise ValueError(f"{known.tenant.name} and {name} have the same key")
        tenants.by_key[digest] = TenantKey(tenant, digest in entry.admin_keys)
