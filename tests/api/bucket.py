"""An S3 server on loopback."""

import subprocess
import sys
from contextlib import contextmanager, suppress
from http.client import HTTPConnection

from tests.e2e.live import eventually, free_port


@contextmanager
def s3_server():
    """Yields its process, and the variables that reach its one bucket, `s3://state`."""
    port = free_port()

    def make_bucket():
        with suppress(OSError):
            connection = HTTPConnection("127.0.0.1", port, timeout=30)
            connection.request("PUT", "/state")
            return connection.getresponse().status == 200

    command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as server:
        try:
            eventually(make_bucket)
            yield server, {
                "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
                "AWS_ACCESS_KEY_ID": "test",
                "AWS_SECRET_ACCESS_KEY": "test",
                "AWS_DEFAULT_REGION": "us-east-1",
                "AWS_EC2_METADATA_DISABLED": "true",
            }  # fmt: skip
        finally:
            server.kill()
