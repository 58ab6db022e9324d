"""The live translation as a web page and an MJPEG stream, for boards without a screen."""

import functools
import ipaddress
import logging
import secrets
import socket
import sys
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qsl, urlsplit

from i2i.errors import CameraError
from i2i.images import ImageArray
from i2i.pipelines.live.inference import TranslatedFrame
from i2i.pipelines.live.outputs import FrameSink
from i2i.runtime.opencv import cv2

log = logging.getLogger(__name__)

_PAGE = Path(__file__).with_name("page.html").read_bytes()
_LONG_POLL_SECONDS = 4  # under the page's request timeout


@dataclass(frozen=True)
class _PublishedFrame:
    rgb: ImageArray
    id: str  # random, so that a restarted server repeats none
    publish_time: float  # from time.monotonic

    @functools.cached_property
    def jpeg(self) -> bytes:
        bgr = cv2.cvtColor(self.rgb, cv2.COLOR_RGB2BGR)
        return cv2.imencode(".jpg", bgr, [cv2.IMWRITE_JPEG_QUALITY, 85])[1].tobytes()


class _FrameServer(ThreadingHTTPServer):
    # On Windows, SO_REUSEADDR lets a second server bind a port that is in use.
    allow_reuse_address = sys.platform != "win32"

    def __init__(self, host: str, port: int) -> None:
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        super().__init__((host, port), _RequestHandler)
        hostname = socket.gethostname().lower()
        self.allowed_hosts = {"localhost", host.lower(), hostname, f"{hostname}.local"}
        self.changed = threading.Condition()
        self.newest_frame: _PublishedFrame | None = None
        self.is_closing = False

    def publish_frame(self, frame: TranslatedFrame) -> None:
        with self.changed:
            self.newest_frame = _PublishedFrame(frame.rgb, secrets.token_hex(8), time.monotonic())
            self.changed.notify_all()

    def wait_for_frame(self, previous_id: str, timeout: float | None) -> _PublishedFrame | None:
        """The newest frame, once it is not `previous_id`. None at the timeout or at shutdown."""

        def can_return() -> bool:
            frame = self.newest_frame
            return self.is_closing or (frame is not None and frame.id != previous_id)

        with self.changed:
            is_ready = self.changed.wait_for(can_return, timeout) and not self.is_closing
            return self.newest_frame if is_ready else None


class _RequestHandler(BaseHTTPRequestHandler):
    server: _FrameServer
    timeout = 10
    protocol_version = "HTTP/1.1"  # the page's requests share a connection
    disable_nagle_algorithm = True

    def handle(self) -> None:
        with suppress(OSError):  # a viewer may disconnect at any time
            super().handle()

    def do_GET(self) -> None:
        path, _, query = self.path.partition("?")
        if not self._is_allowed_host():
            self.send_error(HTTPStatus.FORBIDDEN, "Use this machine's address or name")
        elif path == "/":
            self._send_body(_PAGE, {"Content-Type": "text/html"})
        elif path == "/frame":
            self._send_frame(dict(parse_qsl(query)).get("after", ""))
        elif path == "/stream":
            self._send_stream()
        else:
            self.send_error(HTTPStatus.NOT_FOUND)

    def _is_allowed_host(self) -> bool:
        """Blocks DNS rebinding, by which another web site could read the camera's frames."""
        try:
            name = urlsplit(f"//{self.headers['Host']}").hostname or ""
            return name in self.server.allowed_hosts or bool(ipaddress.ip_address(name))
        except ValueError:
            return False

    def _send_headers(self, headers: Mapping[str, object], status: int = HTTPStatus.OK) -> None:
        self.send_response(status)
        self.send_header("Cache-Control", "no-store")
        self.send_header("Cross-Origin-Resource-Policy", "same-origin")
        for name, value in headers.items():
            self.send_header(name, str(value))
        self.end_headers()

    def _send_body(self, body: bytes, headers: Mapping[str, object]) -> None:
        self._send_headers({**headers, "Content-Length": len(body)})
        self.wfile.write(body)

    def _send_frame(self, previous_id: str) -> None:
        if frame := self.server.wait_for_frame(previous_id, _LONG_POLL_SECONDS):
            age_ms = round(1000 * (time.monotonic() - frame.publish_time))
            headers = {"X-Frame-Id": frame.id, "X-Frame-Age-Ms": age_ms}
            self._send_body(frame.jpeg, {"Content-Type": "image/jpeg", **headers})
        elif self.server.is_closing:
            self.send_error(HTTPStatus.SERVICE_UNAVAILABLE)
        else:
            self._send_headers({}, HTTPStatus.NO_CONTENT)

    def _send_stream(self) -> None:
        # A small buffer makes a slow viewer skip frames, where a large one would delay them.
        self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 2**16)
        content_type = "multipart/x-mixed-replace; boundary=frame"
        self._send_headers({"Content-Type": content_type, "Connection": "close"})
        previous_id = ""
        while frame := self.server.wait_for_frame(previous_id, None):
            previous_id, jpeg = frame.id, frame.jpeg
            part_header = f"Content-Type: image/jpeg\r\nContent-Length: {len(jpeg)}\r\n"
            self.wfile.write(b"--frame\r\n%b\r\n%b\r\n" % (part_header.encode(), jpeg))

    def log_message(self, *_: object) -> None:
        pass


@contextmanager
def serve_frames(address: str) -> Iterator[FrameSink]:
    """`address` is PORT, which only this machine can reach, or HOST:PORT."""
    host, _, port = address.rpartition(":")
    host = host.strip("[]") or "127.0.0.1"
    try:
        server = _FrameServer(host, int(port))
    except (OSError, ValueError, OverflowError) as error:
        raise CameraError(
            f"cannot serve on {address} ({error})", "give a free PORT or HOST:PORT"
        ) from None
    with server:
        threading.Thread(target=server.serve_forever, args=(0.1,), daemon=True).start()
        log.info("watch at http://%s:%d/", f"[{host}]" if ":" in host else host, server.server_port)
        try:
            yield server.publish_frame
        finally:
            with server.changed:
                server.is_closing = True
                server.changed.notify_all()
            server.shutdown()
