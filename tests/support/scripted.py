"""A loopback server over a folder, with scripted delay, throttling and faults.

It serves plain HTTP, as much of GCS and Azure as reading needs, and S3 for writing too: there, the first folder
is the bucket. It checks no signature.
"""

import collections
import contextlib
import os
import re
import socket
import threading
import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from email.message import Message
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any, Self
from urllib.parse import parse_qs, unquote, urlsplit
from xml.sax.saxutils import escape

DATE = "Mon, 01 Jan 2024 00:00:00 GMT"


@dataclass
class Request:
    number: int
    method: str
    path: str
    query: str
    headers: Message
    sent: int = 0
    """The bytes of body that went out."""


Reply = tuple[int, dict[str, str], bytes]
Fault = Reply | int | str | None
"""A whole reply, a status, or "cut", "stall", "drop" or "flip"; None serves the request. A write with any of these
words but "drop" is carried out, and its answer lost."""
NO_SUCH_KEY = 404, {}, b"<Error><Code>NoSuchKey</Code></Error>"
UPLOAD_PIECE = 1 << 16


def tag_of(path: Path) -> str:
    found = path.stat()
    return f'"{found.st_mtime_ns}-{found.st_ino}"'


class Scripted(ThreadingHTTPServer):
    request_queue_size = 1024
    daemon_threads = True

    def __init__(self, folder: Path, port: int = 0) -> None:
        super().__init__(("127.0.0.1", port), _Handler)
        self.folder, self.url = folder, f"http://127.0.0.1:{self.server_port}"
        self.script: Callable[[Request], Fault] = lambda request: None
        self.delay_s = 0.0
        self.bytes_per_s: float | None = None
        self.link_bytes_per_s: float | None = None
        """For all connections together, in both directions."""
        self._link_is_free_at = 0.0
        self.ranges = True
        self.page_size = 1000
        self.conditions = True
        """Whether a write's If-Match and If-None-Match count."""
        self.tag: Callable[[Path], str] = tag_of
        self.uploads: dict[str, dict[int, bytes]] = {}
        self.requests: list[Request] = []
        self.lock, self.closing = threading.Lock(), threading.Event()
        self.connections: set[socket.socket] = set()

    def sent(self, suffix: str = "", *, since: int = 0, retries: int = 0) -> int:
        """Bytes of body from request `since` on, less those of up to `retries` exact repeats. A busy machine
        makes this server straggle, and the client rightly asks again."""
        sizes = collections.defaultdict(list)
        for request in self.requests[since:]:
            if request.path.endswith(suffix):
                sizes[request.path, request.headers["Range"]].append(request.sent)
        repeats = sorted((size for same in sizes.values() for size in sorted(same)[:-1]), reverse=True)
        return sum(map(sum, sizes.values())) - sum(repeats[:retries])

    def cross_link(self, count: int) -> None:
        """Waits until so many bytes have had their turn. Connections thus share the link evenly."""
        if self.link_bytes_per_s:
            with self.lock:
                start = max(self._link_is_free_at, time.monotonic())
                self._link_is_free_at = end = start + count / self.link_bytes_per_s
            time.sleep(max(0.0, end - time.monotonic()))

    def handle_error(self, request: Any, client_address: Any) -> None:
        """Clients hang up whenever they like."""

    def __enter__(self) -> Self:
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self.closing.is_set():
            self.closing.set()
            self.shutdown()
            self.server_close()
            for connection in list(self.connections):
                with contextlib.suppress(OSError):
                    connection.shutdown(socket.SHUT_RDWR)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: Scripted

    def log_message(self, *_: Any) -> None:
        pass

    def handle(self) -> None:
        self.server.connections.add(self.connection)
        try:
            super().handle()
        finally:
            self.server.connections.discard(self.connection)

    def do_GET(self) -> None:
        server, url = self.server, urlsplit(self.path)
        body = self._receive()
        with server.lock:
            query = url.query or body[:4096].decode(errors="replace")
            request = Request(len(server.requests), self.command, unquote(url.path), query, self.headers)
            server.requests.append(request)
        fault = server.script(request)
        time.sleep(server.delay_s)
        if fault == "drop":
            self.close_connection = True
        elif isinstance(fault, int | tuple):
            self._reply(*((fault, {}, b"") if isinstance(fault, int) else fault))
        elif self.command == "HEAD":
            self._reply(501, {})
        elif self.command != "GET":
            with server.lock:
                reply = self._write(request, body)
            self.close_connection = bool(fault)
            if not fault:
                self._reply(*reply)
        elif "list-type" in url.query or "comp=list" in url.query:
            self._list(request)
        else:
            self._file(request, fault)

    do_PUT = do_POST = do_DELETE = do_HEAD = do_GET

    def _receive(self) -> bytes:
        length, rate = int(self.headers.get("Content-Length", 0)), self.server.bytes_per_s
        pieces = []
        for at in range(0, length, UPLOAD_PIECE):
            pieces.append(self.rfile.read(min(UPLOAD_PIECE, length - at)))
            time.sleep(len(pieces[-1]) / rate if rate else 0)
            self.server.cross_link(len(pieces[-1]))
        if sum(map(len, pieces)) < length:
            raise ConnectionError("the client hung up")
        return b"".join(pieces)

    def _write(self, request: Request, body: bytes) -> Reply:
        server, query = self.server, parse_qs(urlsplit(self.path).query, keep_blank_values=True)
        path = server.folder / request.path.lstrip("/")
        if ".." in path.parts or "delete" in query:
            return 501, {}, b"<Error><Code>NotImplemented</Code></Error>"
        if query.get("comp") == ["batch"]:
            return self._delete_blobs(body)
        if "uploads" in query or "uploadId" in query:
            return self._multipart(path, query, body)
        if self.command == "DELETE":
            path.unlink(missing_ok=True)
            return 204, {}, b""
        present = server.tag(path) if path.is_file() else None
        if server.conditions and "If-Match" in self.headers and self.headers["If-Match"] != present:
            return (412, {}, b"") if present else NO_SUCH_KEY
        if server.conditions and self.headers["If-None-Match"] == "*" and present:
            return 412, {}, b""
        if source := self.headers["x-amz-copy-source"]:
            if not (original := server.folder / unquote(source).lstrip("/")).is_file():
                return NO_SUCH_KEY
            body = original.read_bytes()
        return 200, {"ETag": self._store(path, body)}, b""

    def _delete_blobs(self, body: bytes) -> Reply:
        """Answers Azure's Blob Batch, which has a subrequest for each blob."""
        answers = []
        for number, url in enumerate(re.findall(r"DELETE (\S+) HTTP", body.decode())):
            (self.server.folder / unquote(urlsplit(url).path).lstrip("/")).unlink(missing_ok=True)
            head = f"--answer\r\nContent-Type: application/http\r\nContent-ID: {number}\r\n\r\n"
            answers.append(f"{head}HTTP/1.1 202 Accepted\r\nx-ms-delete-type-permanent: true\r\n\r\n")
        kind = {"Content-Type": "multipart/mixed; boundary=answer"}
        return 202, kind, "".join([*answers, "--answer--\r\n"]).encode()

    def _multipart(self, path: Path, query: dict[str, list[str]], body: bytes) -> Reply:
        uploads = self.server.uploads
        if "uploads" in query:
            uploads[name := uuid.uuid4().hex] = {}
            answer = (
                f"<InitiateMultipartUploadResult><UploadId>{name}</UploadId></InitiateMultipartUploadResult>"
            )
            return 200, {}, answer.encode()
        if (name := query["uploadId"][0]) not in uploads:
            return 404, {}, b"<Error><Code>NoSuchUpload</Code></Error>"
        if self.command == "PUT":
            uploads[name][int(query["partNumber"][0])] = body
            return 200, {"ETag": '"part"'}, b""
        parts = uploads.pop(name)
        if self.command == "DELETE":
            return 204, {}, b""
        tag = self._store(path, b"".join(part for _, part in sorted(parts.items())))
        return (
            200,
            {},
            f"<CompleteMultipartUploadResult><ETag>{tag}</ETag></CompleteMultipartUploadResult>".encode(),
        )

    def _store(self, path: Path, body: bytes) -> str:
        path.parent.mkdir(parents=True, exist_ok=True)
        (written := self.server.folder / "upload").write_bytes(body)
        # The file system's own times are too coarse to tell two versions apart.
        os.utime(written, ns=(time.time_ns(),) * 2)
        written.replace(path)
        return self.server.tag(path)

    def _reply(
        self, status: int, headers: dict[str, str], body: bytes = b"", length: int | None = None
    ) -> None:
        lines = [
            f"{name}: {value}\r\n"
            for name, value in {"Content-Length": length or len(body), **headers}.items()
            if value is not None
        ]
        self.wfile.write(f"HTTP/1.1 {status} -\r\n{''.join(lines)}\r\n".encode() + body)

    def _list(self, request: Request) -> None:
        query, bucket = parse_qs(request.query), self.server.folder / request.path.strip("/")
        folder = bucket / query.get("prefix", [""])[0]
        with self.server.lock:
            found = sorted(folder.glob("*" if "delimiter" in query else "**/*"))
            files = [(str(it.relative_to(bucket)), it.stat().st_size) for it in found if it.is_file()]
        if "comp" in query:
            whole = "<EnumerationResults><Blobs>{}</Blobs></EnumerationResults>"
            each = (
                "<Blob><Name>{}</Name><Properties><Last-Modified>"
                + DATE
                + "</Last-Modified><Content-Length>{}"
            )
            each += "</Content-Length><Content-Type>x</Content-Type></Properties></Blob>"
        else:
            start = int(query.get("continuation-token", [0])[0])
            end = start + self.server.page_size
            more = f"<NextContinuationToken>{end}</NextContinuationToken>" if end < len(files) else ""
            files, whole = files[start:end], "<ListBucketResult>{}" + more + "</ListBucketResult>"
            each = "<Contents><Key>{}</Key><Size>{}</Size><LastModified>2024-01-01T00:00:00Z</LastModified></Contents>"
        listed = "".join(each.format(escape(name), size) for name, size in files)
        self._reply(200, {}, whole.format(listed).encode())

    def _file(self, request: Request, fault: str | None) -> None:
        path = self.server.folder / request.path.lstrip("/")
        with self.server.lock:
            if ".." in path.parts or not path.is_file():
                return self._reply(*NO_SUCH_KEY)
            file, found = path.open("rb"), path.stat()
            headers = {"ETag": self.server.tag(path), "Last-Modified": DATE}
        with file:
            if self.headers.get("If-Match", headers["ETag"]) != headers["ETag"]:
                return self._reply(412, {})
            start, end = 0, found.st_size
            if wanted := self.server.ranges and re.fullmatch(
                r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")
            ):
                start, end = int(wanted[1]), min(int(wanted[2]) + 1, end)
                if start >= end:
                    return self._reply(416, {})
                headers["Content-Range"] = f"bytes {start}-{end - 1}/{found.st_size}"
            self._reply(206 if wanted else 200, headers, length=end - start)
            if fault == "flip":
                file.seek(start)
                self.wfile.write(bytes(byte ^ 1 for byte in file.read(end - start)))
                return
            self._body(request, file, start, (start + end) // 2 if fault else end)
        if fault == "stall":
            # It ends when the client hangs up, or the server shuts the connection.
            self.connection.recv(1)
        self.close_connection = bool(fault)

    def _body(self, request: Request, file: Any, start: int, end: int) -> None:
        began, rate = time.monotonic(), self.server.bytes_per_s
        step = int(max(1024, min(rate / 50, 1 << 20))) if rate else 1 << 30
        step = UPLOAD_PIECE if self.server.link_bytes_per_s else step
        for at in range(start, end, step):
            count = min(step, end - at)
            if rate:
                time.sleep(max(0.0, began + (at + count - start) / rate - time.monotonic()))
            self.server.cross_link(count)
            request.sent += count
            self.connection.sendfile(file, at, count)
