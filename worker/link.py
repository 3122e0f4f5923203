"""The authenticated sockets that join rank 0 to its followers and to its client."""

import secrets
import socket
from dataclasses import dataclass
from multiprocessing.connection import Client, Connection, Listener
from typing import Literal

Role = Literal["client", "follower"]


@dataclass(frozen=True)
class Address:
    host: str
    port: int
    key: bytes


class Door:
    """Rank 0's end. It is open only until everyone is in."""

    def __init__(self, host: str) -> None:
        key = secrets.token_bytes(32)
        self._listener = Listener((host, 0), backlog=128, authkey=key)
        self.address = Address(host, int(self._listener.address[1]), key)

    def admit(self, followers: int) -> tuple[Connection, list[Connection]]:
        links: dict[Role, list[Connection]] = {"client": [], "follower": []}
        with self._listener:
            for _ in range(followers + 1):
                link = _undelayed(self._listener.accept())
                links[link.recv()].append(link)
        return links["client"][0], links["follower"]


def connect(address: Address, role: Role) -> Connection:
    link = _undelayed(Client((address.host, address.port), authkey=address.key))
    link.send(role)
    return link


def _undelayed(link: Connection) -> Connection:
    """Switch off Nagle's algorithm, which would hold a step's small message back."""
    with socket.fromfd(link.fileno(), socket.AF_INET, socket.SOCK_STREAM) as duplicate:
        duplicate.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    return link
