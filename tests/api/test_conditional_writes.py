"""Exclusive creates through the real s3fs, on servers that refuse as AWS and as MinIO do."""

import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import s3fs

from cluster.state.storage import Bucket, StateError

# A status, and the inside of the XML error.
PRECONDITION = "<Code>PreconditionFailed</Code><Message>A condition did not hold</Message>"
AWS_EXISTS = 412, f"{PRECONDITION}<Condition>If-None-Match</Condition>"
MINIO_EXISTS = 412, f"{PRECONDITION}<Key>a</Key><BucketName>state</BucketName>"
AWS_CONFLICT = 409, "<Code>ConditionalRequestConflict</Code><Message>Try again</Message>"
DENIED = 403, "<Code>AccessDenied</Code><Message>Access Denied</Message>"
CREATED = 200, ""


class Puts(BaseHTTPRequestHandler):
    """Answers each PUT with the next of the server's `answers`, and then repeats the last."""

    protocol_version = "HTTP/1.1"

    def do_PUT(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        conditions, answers = self.server.conditions, self.server.answers
        status, error = answers[min(len(conditions), len(answers) - 1)]
        conditions.append(self.headers["If-None-Match"])
        body = f"<Error>{error}</Error>".encode() if error else b""
        self.send_response(status)
        self.send_header("Content-Length", len(body))
        self.send_header("Connection", "close")
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Puts) as server:
        server.conditions = []
        for name, value in {
            "ENDPOINT_URL": f"http://127.0.0.1:{server.server_port}", "ACCESS_KEY_ID": "test",
            "SECRET_ACCESS_KEY": "test", "DEFAULT_REGION": "us-east-1",
            "EC2_METADATA_DISABLED": "true",
        }.items():  # fmt: skip
            monkeypatch.setenv(f"AWS_{name}", value)
        monkeypatch.setattr("cluster.state.storage.CREATE_DELAYS_S", (0, 0.001, 0.002, 0.003))
        s3fs.S3FileSystem.clear_instance_cache()
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()
        s3fs.S3FileSystem.clear_instance_cache()


@pytest.mark.parametrize(
    ("answers", "error", "puts"),
    [
        ([AWS_EXISTS], FileExistsError, 1), ([MINIO_EXISTS], FileExistsError, 1),
        ([AWS_CONFLICT, AWS_EXISTS], FileExistsError, 2), ([AWS_CONFLICT], StateError, 4),
        ([DENIED], StateError, 1),
    ],
)  # fmt: skip
def test_only_a_lost_race_means_that_the_file_exists(server, answers, error, puts):
    server.answers = answers
    with pytest.raises(error):
        Bucket("s3://state/dir").create("a", b"data")
    assert server.conditions == ["*"] * puts


def test_a_write_succeeds_after_its_rival_has_failed(server):
    server.answers = [AWS_CONFLICT, AWS_CONFLICT, CREATED]
    Bucket("s3://state/dir").create("a", b"data")
    assert server.conditions == ["*"] * 3
