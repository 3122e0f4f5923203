"""Authenticated TCP connections.

They connect rank 0 to its followers (the other ranks) and its client, and replicas to ingresses.
Messages are pickled, so each side first proves with an HMAC challenge that it has the key.
"""

import secrets
import socket
import struct
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge
from queue import SimpleQueue
from typing import Literal

Role = Literal["client", "follower"]

HANDSHAKE_TIMEOUT_S = 60


@dataclass(frozen=True)
class Address:
    """Where a `Listener` listens, and the secret key that a peer needs to connect."""

    host: str
    port: int
    key: bytes


def listen_on(host: str, port: int = 0) -> socket.socket:
    """A listening socket in the address family of `host`. Port 0 takes any free port."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    return socket.create_server((host, port), family=family, backlog=128)


class Listener:
    """Listens on a free port of `host`, and calls `on_connect` for each peer that has the key.

    Each handshake and callback runs on its own thread, so a peer without the key delays no other.
    """

    def __init__(self, host: str, on_connect: Callable[[Role, Connection], object]) -> None:
        self._socket, self._on_connect = listen_on(host), on_connect
        self.address = Address(host, self._socket.getsockname()[1], secrets.token_bytes(32))
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self) -> None:
        self._socket.shutdown(socket.SHUT_RDWR)  # unlike `close`, this interrupts `accept`

    def _accept(self) -> None:
        with self._socket, suppress(OSError):
            while True:
                with suppress(ConnectionAbortedError):
                    peer, _ = self._socket.accept()
                    threading.Thread(target=self._handshake, args=[peer], daemon=True).start()

    def _handshake(self, peer: socket.socket) -> None:
        with suppress(EOFError, OSError):
            link = _authenticate(peer, self.address.key, deliver_challenge, answer_challenge)
            self._on_connect(link.recv(), link)


class RankListener:
    """Rank 0's listening socket, which is open only until its group has connected."""

    def __init__(self, host: str) -> None:
        self._connected: SimpleQueue[tuple[Role, Connection]] = SimpleQueue()
        self._listener = Listener(host, lambda role, link: self._connected.put((role, link)))
        self.address = self._listener.address

    def admit(self, followers: int) -> tuple[Connection, list[Connection]]:
        """Block until the client and this many followers connect, and then stop listening.

        Returns the client's connection, and the followers' in the order in which they connected.
        """
        links: dict[Role, list[Connection]] = {"client": [], "follower": []}
        for _ in range(followers + 1):
            role, link = self._connected.get()
            links[role].append(link)
        self._listener.close()
        return links["client"][0], links["follower"]


def connect(address: Address, role: Role) -> Connection:
    """Connect to a `Listener`, authenticate, and announce `role`. This blocks.

    Raises `PermissionError` if the keys differ, and `OSError` or `EOFError` on other failures.
    """
    peer = socket.create_connection((address.host, address.port), HANDSHAKE_TIMEOUT_S)
    link = _authenticate(peer, address.key, answer_challenge, deliver_challenge)
    link.send(role)
    return link


def _authenticate(
    peer: socket.socket, key: bytes, *steps: Callable[[Connection, bytes], None]
) -> Connection:
    """Run the handshake's steps, and turn the socket into a `Connection`."""

    def limit_reads(seconds: int) -> None:
        # `Connection` reads the file descriptor directly and ignores `socket.settimeout`, so set
        # the timeout in the OS. 0 means no timeout.
        peer.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", seconds, 0))

    with peer:
        peer.setblocking(True)
        # Nagle's algorithm would delay the small message that each step sends.
        peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        link = Connection(peer.dup().detach())
        limit_reads(HANDSHAKE_TIMEOUT_S)
        try:
            for step in steps:
                step(link, key)
        except (AuthenticationError, AssertionError) as error:
            link.close()
            # Python 3.11 reports a malformed challenge with an `AssertionError`.
            raise PermissionError("the peer does not have the key") from error
        limit_reads(0)
    return link
