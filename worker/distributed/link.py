"""The authenticated sockets that join rank 0 to its followers and to its client."""

import secrets
import socket
import struct
import threading
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing import AuthenticationError
from multiprocessing.connection import Client, Connection, answer_challenge, deliver_challenge
from queue import SimpleQueue
from typing import Literal

Role = Literal["client", "follower"]

HANDSHAKE_TIMEOUT_S = 30


@dataclass(frozen=True)
class Address:
    host: str
    port: int
    key: bytes


class RankListener:
    """Rank 0's end. It is open only until everyone is in."""

    def __init__(self, host: str) -> None:
        self._listener = socket.create_server((host, 0), backlog=128)
        self.address = Address(host, self._listener.getsockname()[1], secrets.token_bytes(32))
        self._admitted: SimpleQueue[tuple[Role, Connection]] = SimpleQueue()

    def admit(self, followers: int) -> tuple[Connection, list[Connection]]:
        """Wait for the client and the followers. A peer without the key delays none of them."""
        links: dict[Role, list[Connection]] = {"client": [], "follower": []}
        threading.Thread(target=self._accept, daemon=True).start()
        for _ in range(followers + 1):
            role, link = self._admitted.get()
            links[role].append(link)
        self._listener.shutdown(socket.SHUT_RDWR)  # which ends `_accept`
        return links["client"][0], links["follower"]

    def _accept(self) -> None:
        with self._listener, suppress(OSError):
            while True:
                with suppress(ConnectionAbortedError):
                    peer, _ = self._listener.accept()
                    threading.Thread(target=self._greet, args=[peer], daemon=True).start()

    def _greet(self, peer: socket.socket) -> None:
        # `Connection` reads the descriptor itself, so only the kernel's own time-out applies.
        def limit_reads(seconds: int) -> None:
            peer.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", seconds, 0))

        with peer:
            link = Connection(peer.dup().detach())
            try:
                limit_reads(HANDSHAKE_TIMEOUT_S)
                deliver_challenge(link, self.address.key)
                answer_challenge(link, self.address.key)
                role = link.recv()
                limit_reads(0)
            except (AuthenticationError, EOFError, OSError):
                link.close()
            else:
                self._admitted.put((role, _undelayed(link)))


def connect(address: Address, role: Role) -> Connection:
    link = _undelayed(Client((address.host, address.port), authkey=address.key))
    link.send(role)
    return link


def _undelayed(link: Connection) -> Connection:
    """Switch off Nagle's algorithm, which would hold a step's small message back."""
    with socket.fromfd(link.fileno(), socket.AF_INET, socket.SOCK_STREAM) as duplicate:
        duplicate.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    return link
