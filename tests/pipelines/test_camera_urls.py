"""Cameras behind a password, on servers that the tests start on the loopback interface."""

import base64
import io
import json
import subprocess
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from cli_runner import call_cli
from PIL import Image
from support import assert_cli_error, compute_max_abs_error, run_cli

from i2i.pipelines.live.sources import redact_address

ORANGE = (230, 120, 20)
USER, PASSWORD, ENCODED_PASSWORD = "operator", "p@ss/secret", "p%40ss%2Fsecret"
# Debian's python3-gi and gir1.2-gst-rtsp-server-1.0 are for the system's interpreter.
RTSP_SERVER = """
import gi
gi.require_version("GstRtspServer", "1.0")
from gi.repository import GLib, Gst, GstRtsp, GstRtspServer as Rtsp
Gst.init(None)
factory, auth, token = Rtsp.RTSPMediaFactory(), Rtsp.RTSPAuth(), Rtsp.RTSPToken()
factory.set_launch("videotestsrc is-live=true pattern=solid-color foreground-color=0xffe67814 "
    "! video/x-raw,width=160,height=120,format=RGB ! videoconvert "
    "! video/x-raw,format=I420,colorimetry=1:4:0:0 ! jpegenc ! rtpjpegpay name=pay0")
permissions = Rtsp.RTSPPermissions()
for name in ("media.factory.access", "media.factory.construct"):
    permissions.add_permission_for_role("viewer", name, True)
factory.set_permissions(permissions)
token.set_string("media.factory.role", "viewer")
auth.set_supported_methods(GstRtsp.RTSPAuthMethod.DIGEST)
auth.add_digest(%r, %r, token)
server = Rtsp.RTSPServer(address="127.0.0.1", service="0")
server.set_auth(auth)
server.get_mount_points().add_factory("/secret-path", factory)
server.attach(None)
print(server.get_bound_port(), flush=True)
GLib.MainLoop().run()
"""


class MjpegHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        expected = "Basic " + base64.b64encode(f"{USER}:{PASSWORD}".encode()).decode()
        is_authorized = self.headers["Authorization"] == expected
        self.send_response(200 if is_authorized else 401)
        self.send_header("WWW-Authenticate", 'Basic realm="camera"')
        self.send_header("Content-Type", "multipart/x-mixed-replace; boundary=frame")
        self.end_headers()
        Image.new("RGB", (160, 120), ORANGE).save(jpeg := io.BytesIO(), "JPEG")
        with suppress(OSError):
            while is_authorized:
                self.wfile.write(b"--frame\r\nContent-Type: image/jpeg\r\n")
                self.wfile.write(
                    b"Content-Length: %d\r\n\r\n%b\r\n" % (jpeg.tell(), jpeg.getvalue())
                )
                time.sleep(1 / 30)


@pytest.fixture(params=["http", "rtsp"])
def url_template(request):
    template = f"{request.param}://{USER}:{{}}@127.0.0.1:%d/secret-path"
    if request.param == "http":
        with ThreadingHTTPServer(("127.0.0.1", 0), MjpegHandler) as server:
            threading.Thread(target=server.serve_forever, daemon=True).start()
            yield template % server.server_port
            server.shutdown()
        return
    command = ["env", "/usr/bin/python3", "-I", "-c", RTSP_SERVER % (USER, PASSWORD)]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        try:
            yield template % int(process.stdout.readline() or pytest.skip("needs gst-rtsp-server"))
        finally:
            process.terminate()


def test_live_run_authenticates_and_leaks_no_credentials(tmp_path, url_template):
    options = ("--no-window", "--frames", 4, "--strength", 0, "--json")
    outputs = ("-o", "last.png", "--record-input", "input.mp4")
    url = url_template.format(ENCODED_PASSWORD)
    result = run_cli("run", "--camera", url, *options, *outputs, cwd=tmp_path, check=True)
    assert json.loads(result.stdout)["frames"] == 4
    assert compute_max_abs_error(Image.open(tmp_path / "last.png").getpixel((80, 60)), ORANGE) <= 4
    rejected = run_cli("run", "--camera", url_template.format("wrong-secret"), *options)
    assert_cli_error(rejected, "://127.0.0.1:")
    texts = [result.stdout, result.stderr, rejected.stdout, rejected.stderr]
    texts += [path.read_text("latin-1") for path in tmp_path.iterdir()]
    assert len(texts) == 6 and not any("secret" in text or USER in text for text in texts)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["rtsp://a:secret@127.0.0.1/x", "-o", "out.mp4"], "not rtsp:// URLs"),
        (["--sample", "-o", "rtmp://127.0.0.1/secret"], "not rtmp:// URLs"),
        (["--camera", "-", "--record-input", "srt://127.0.0.1/secret"], "not srt:// URLs"),
        (["--camera", "videotestsrc name=secret ! appsink"], "GStreamer pipeline"),
    ],
)
def test_run_rejects_a_misplaced_address_without_repeating_it(tmp_path, arguments, cause):
    result = call_cli("run", *arguments, cwd=tmp_path)
    assert_cli_error(result, cause)
    assert "secret" not in result.stderr and not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "address", ["cam/live?key=secret", "rtsp://cam;key=secret", "rtmp://c secret"]
)
def test_redact_address_removes_parameters(address):
    assert "secret" not in redact_address(address)
