"""Rank 0's port at start-up, on loopback."""

import socket
from concurrent.futures import ThreadPoolExecutor

from worker.distributed import link
from worker.distributed.link import RankListener, connect


def test_a_stranger_is_dropped_and_holds_up_nobody(monkeypatch):
    monkeypatch.setattr(link, "HANDSHAKE_TIMEOUT_S", 1)
    listener = RankListener("127.0.0.1")
    place = listener.address.host, listener.address.port
    with ThreadPoolExecutor(1) as thread:
        admitting = thread.submit(listener.admit, 1)
        socket.create_connection(place).close()
        with socket.create_connection(place, 60) as silent, socket.create_connection(place) as web:
            web.sendall(b"GET / HTTP/1.1\r\n\r\n")
            client = connect(listener.address, "client")
            follower = connect(listener.address, "follower")
            ours, (theirs,) = admitting.result(60)
            while silent.recv(4096):  # until it is dropped
                pass
    client.send("to rank 0")
    follower.send("from rank 1")
    assert (ours.recv(), theirs.recv()) == ("to rank 0", "from rank 1")
