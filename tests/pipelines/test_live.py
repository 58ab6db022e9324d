"""The live path, through OpenCV's real capture."""

import http.client
import io
import itertools
import json
import logging
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from unittest.mock import ANY

import av
import cv2
import numpy as np
import psutil
import pytest
from cli_runner import call_cli
from PIL import Image, ImageGrab
from support import (
    assert_cli_error,
    build_cli_command,
    compute_max_abs_error,
    run_cli,
    run_cli_without,
    wait_until,
)

from i2i import Translator
from i2i.errors import CameraError
from i2i.pipelines.live.application import dispatch_frames
from i2i.pipelines.live.camera import Camera, CapturedFrame
from i2i.pipelines.live.inference import InferenceWorker, ResolutionController, TranslatedFrame
from i2i.pipelines.live.outputs import open_recording, open_virtual_camera
from i2i.pipelines.live.server import serve_frames
from i2i.pipelines.live.sources import CameraMode, CameraSource, redact_address
from i2i.runtime.frame_processor import FrameProcessor

ORANGE = (230, 120, 20)
FRAME = np.full((240, 320, 3), ORANGE, np.uint8)
JPEG = cv2.imencode(".jpg", FRAME[..., ::-1])[1].tobytes()
TRANSLATED_FRAME = TranslatedFrame(CapturedFrame(FRAME, 0, 0), FRAME, (320, 240))


def write_clip(path, rgb_frames, fps=30):
    size = rgb_frames[0].shape[1::-1]
    writer = cv2.VideoWriter(str(path), cv2.VideoWriter.fourcc(*"MJPG"), fps, size)
    for frame in rgb_frames:
        writer.write(np.ascontiguousarray(frame[..., ::-1]))
    writer.release()
    return str(path)


def read_clip(path):
    with av.open(str(path)) as container:
        return list(container.decode(video=0))


def run_camera(camera, translate, sinks=(), controller=None, max_frame_count=None):
    with camera:
        processor = FrameProcessor(translate, use_temporal_filter=False)
        worker = InferenceWorker(camera, processor, controller)
        return dispatch_frames(worker, sinks, max_frame_count=max_frame_count)


def test_camera_plays_a_file_in_real_time(tmp_path):
    camera = Camera(CameraSource(write_clip(tmp_path / "clip.avi", [FRAME] * 10, fps=10)))
    start_time = time.monotonic()
    report = run_camera(camera, lambda rgb: rgb)
    assert time.monotonic() - start_time >= 0.9
    assert report.frame_count + report.dropped_count == 10


def test_slow_model_receives_the_newest_frame(tmp_path, monkeypatch):
    """The rest of the clip plays while the model translates the first frame."""
    ramp = [np.full((16, 16, 3), 8 * n, np.uint8) for n in range(20)]
    frame_indices = []

    class GatedCapture:
        def __init__(self, *arguments, capture=cv2.VideoCapture):
            self.capture = capture(*arguments)

        def __getattr__(self, name):
            return getattr(self.capture, name)

        def read(self):
            wait_until(lambda: frame_indices or not self.get(cv2.CAP_PROP_POS_FRAMES))
            return self.capture.read()

    def translate_slowly(rgb):
        frame_indices.append(round(rgb.mean() / 8))
        wait_until(lambda: camera.has_ended)
        return rgb

    monkeypatch.setattr(cv2, "VideoCapture", GatedCapture)
    camera = Camera(CameraSource(write_clip(tmp_path / "clip.avi", ramp)))
    report = run_camera(camera, translate_slowly)
    assert frame_indices == [0, 19]
    assert (report.frame_count, report.dropped_count) == (2, 18)


def test_resolution_controller_follows_the_load_and_logs_changes(caplog):
    caplog.set_level(logging.INFO, "i2i")
    controller = ResolutionController(target_fps=30)

    def simulate_frames(seconds_at_full_size):
        for _ in range(60):
            width, height = controller.get_working_size(640, 480)
            controller.record_frame_time(
                seconds := seconds_at_full_size * width * height / (640 * 480), 640, 480
            )
        return seconds

    assert simulate_frames(0.02) == 0.02 and not caplog.messages
    assert 1 / 60 < simulate_frames(0.1) < 1 / 30
    assert caplog.messages == ["working at 320x240 to hold 30 FPS"]
    assert simulate_frames(0.02) == 0.02
    simulate_frames(50)
    assert controller.get_working_size(640, 480) == (160, 120)


def test_recording_keeps_capture_times_full_size_and_rgb_order(tmp_path):
    def keep_red_slowly(rgb):
        time.sleep(0.06)
        return rgb * np.array([1, 0, 0], np.uint8)

    camera, translated_frames = (
        Camera(CameraSource(write_clip(tmp_path / "clip.avi", [FRAME] * 900))),
        [],
    )
    with open_recording(tmp_path / "out.mp4", camera.mode.fps, None) as record_frame:
        report = run_camera(
            camera,
            keep_red_slowly,
            [record_frame, translated_frames.append],
            ResolutionController(30),
            max_frame_count=20,
        )
    frames = read_clip(tmp_path / "out.mp4")
    capture_times = np.array([frame.source.capture_time for frame in translated_frames])
    assert len(frames) == report.frame_count == 20 and report.dropped_count > 0
    assert [frame.time for frame in frames] == pytest.approx(
        capture_times - capture_times[0], abs=2e-3
    )
    assert report.last_frame.working_size[0] < frames[-1].width == 320
    assert (
        compute_max_abs_error(frames[-1].to_ndarray(format="rgb24")[100, 100], (ORANGE[0], 0, 0))
        <= 6
    )


def test_live_run_translates_a_stream_and_reports_json(tmp_path, identity_path):
    os.mkfifo(pipe := tmp_path / "camera")

    def write_frames():
        with suppress(BrokenPipeError), pipe.open("wb", buffering=0) as stream:
            while stream.write(JPEG):
                time.sleep(1 / 60)

    threading.Thread(target=write_frames, daemon=True).start()
    options = ("--frames", 12, "--no-window", "--json", "-m", identity_path, "-o", "last.png")
    result = run_cli("run", "--webcam", "--camera", pipe, *options, cwd=tmp_path, check=True)
    report = json.loads(result.stdout)
    assert report.keys() == {
        *("model", "engine", "frames", "dropped", "fps", "latency_p50_ms", "latency_p95_ms"),
        *("width", "height", "working_width", "working_height"),
    }
    assert (report["frames"], report["width"], report["height"]) == (12, 320, 240)
    assert report["fps"] > 0 and report["dropped"] >= 0
    assert 0 < report["latency_p50_ms"] <= report["latency_p95_ms"]
    assert compute_max_abs_error(Image.open(tmp_path / "last.png").getpixel((80, 60)), ORANGE) <= 4


@contextmanager
def serve_fake_camera(connection_count):
    """An MJPEG camera that sends 30 frames on each of `connection_count` connections."""
    connection_indices = itertools.count()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            if next(connection_indices) >= connection_count:
                return self.send_error(503)
            self.send_response(200)
            self.send_header("Content-Type", "multipart/x-mixed-replace; boundary=frame")
            self.end_headers()
            for _ in range(30):
                self.wfile.write(b"--frame\r\nContent-Type: image/jpeg\r\n")
                self.wfile.write(b"Content-Length: %d\r\n\r\n%b\r\n" % (len(JPEG), JPEG))
                time.sleep(1 / 30)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://me:secret@127.0.0.1:{server.server_port}/live?key={'secret' * 50}"
        server.shutdown()


def test_lost_stream_reconnects_then_ends_with_a_complete_recording(tmp_path):
    options = ("--no-window", "--reconnect", 2, "--json", "-o", tmp_path / "out.mp4")
    with serve_fake_camera(connection_count=2) as url:
        result = run_cli("run", "--webcam", "--camera", url, *options)
    assert result.returncode == 1 and "stopped sending frames" in result.stderr.splitlines()[-1]
    report = json.loads(result.stdout)
    assert report["frames"] + report["dropped"] > 50
    assert len(read_clip(tmp_path / "out.mp4")) == report["frames"]
    assert "secret" not in result.stdout + result.stderr


class FakeDevice:
    """Like a driver, it accepts any request, and then delivers its only mode."""

    def __init__(self, index):
        self.index, self.requested = index, {}

    def isOpened(self):
        return self.index == 2

    def set(self, name, value):
        self.requested[name] = value

    def get(self, name):
        return {
            cv2.CAP_PROP_FRAME_WIDTH: 640,
            cv2.CAP_PROP_FRAME_HEIGHT: 480,
            cv2.CAP_PROP_FPS: 15,
        }.get(name, 0)

    def release(self):
        pass


def test_devices_are_listed_and_their_mode_is_read_back(monkeypatch, caplog):
    caplog.set_level(logging.INFO, "i2i")
    monkeypatch.setattr(cv2, "VideoCapture", FakeDevice)
    (row,) = json.loads(call_cli("run", "--list-cameras", "--json").stdout)["cameras"]
    assert row == {"index": 2, "name": ANY, "width": 640, "height": 480, "fps": 15}
    source = CameraSource("2", (1280, 720), 60)
    assert (
        source.open().requested.items()
        >= {cv2.CAP_PROP_FRAME_WIDTH: 1280, cv2.CAP_PROP_FPS: 60}.items()
    )
    assert Camera(source).mode == CameraMode(640, 480, 15)
    assert "it gives 640x480 at 15 FPS" in caplog.text


def test_server_streams_on_loopback_to_allowed_hosts_only(caplog):
    caplog.set_level(logging.INFO, "i2i")
    with serve_frames("0") as publish_frame:
        port = int(re.search(r"http://127\.0\.0\.1:(\d+)/", caplog.text)[1])

        def request_path(path, **headers):
            connection = http.client.HTTPConnection("127.0.0.1", port, timeout=20)
            connection.request("GET", path, headers=headers)
            return connection.getresponse()

        publish_frame(TRANSLATED_FRAME)
        assert b"<img" in request_path("/?x=1").read()
        assert request_path("/stream", Host="elsewhere.example").status == 403
        stream = request_path("/stream")
        assert stream.readline() == b"--frame\r\n"
        jpeg = stream.read(int(http.client.parse_headers(stream)["Content-Length"]))
        assert compute_max_abs_error(Image.open(io.BytesIO(jpeg)), FRAME) <= 3
        with pytest.raises(CameraError, match="cannot serve"), serve_frames(str(port)):
            pass
        with socket.socket() as other_address:  # free only if the server bound only 127.0.0.1
            other_address.bind(("127.0.0.2", port))


def test_virtual_camera_receives_rgb_at_its_size(monkeypatch):
    pyvirtualcam, sent = pytest.importorskip("pyvirtualcam"), []

    class Backend:
        def __init__(self, **_):
            self.send, self.close, self.device = sent.append, list, str

    monkeypatch.setattr(pyvirtualcam.camera, "BACKENDS", {"test": Backend})
    with open_virtual_camera(CameraMode(160, 120, 30)) as send:
        send(TRANSLATED_FRAME)
    assert np.array_equal(np.reshape(sent, (120, 160, 3)), FRAME[:120, :160])


def test_ctrl_c_leaves_a_playable_recording(tmp_path):
    clip = write_clip(tmp_path / "clip.avi", [FRAME] * 900)
    command = build_cli_command(
        "run", "--webcam", "--camera", clip, "--no-window", "-o", tmp_path / "out.mp4"
    )
    with subprocess.Popen(command) as process:
        wait_until((tmp_path / "out.mp4").exists)
        process.send_signal(signal.SIGINT)
    assert process.returncode == 0
    assert 0 < len(read_clip(tmp_path / "out.mp4")) < 900
    assert not list(tmp_path.glob(".partial*"))


@pytest.fixture
def display():
    if not (shutil.which("Xvfb") and shutil.which("xdotool")):
        pytest.skip("needs Xvfb and xdotool")
    # -r: a key that a busy xdotool is slow to release must not repeat.
    command = "Xvfb -displayfd 1 -screen 0 800x600x24 -nolisten tcp -noreset -r"
    with subprocess.Popen(command.split(), stdout=subprocess.PIPE, text=True) as server:
        yield f":{server.stdout.readline().strip()}"
        server.terminate()


def capture_screen(display):
    """OpenCV's Qt at times misses a new window's first exposure, and stays blank until another."""
    screen = np.asarray(ImageGrab.grab(xdisplay=display)).astype(int)
    if not screen.any():
        expose = "xdotool search --onlyvisible --name ^i2i$ windowunmap --sync windowmap --sync"
        subprocess.run(expose.split(), env={**os.environ, "DISPLAY": display})
    return screen


def test_window_shows_frames_and_caption_and_handles_keys(tmp_path, display, identity_path):
    clip = write_clip(tmp_path / "clip.avi", [FRAME] * 3600)
    env = {**os.environ, "DISPLAY": display}

    def locate_frames(expected_frame_count):
        screen = capture_screen(display)
        rows, columns = np.nonzero(np.abs(screen - ORANGE).max(2) <= 6)
        if round(len(rows) / (240 * 320)) != expected_frame_count:
            return None
        corner = screen[rows.min() :, columns.min() :][2:12, 4:80]
        has_text = 20 < (corner.min(2) > 100).sum() < corner[..., 0].size / 2
        return has_text and (str(int(columns.mean())), str(int(rows.mean())))

    command = build_cli_command(
        "run", "--webcam", "--camera", clip, "-m", identity_path, "-m", "cartoon", "--json"
    )
    with subprocess.Popen(command, env=env, cwd=tmp_path, stdout=subprocess.PIPE) as process:
        try:
            center = wait_until(lambda: locate_frames(1))
            for key, has_effect in [
                ("b", lambda: locate_frames(2)),
                ("s", lambda: list(tmp_path.glob("i2i-*.png"))),
                ("r", lambda: list(tmp_path.glob("i2i-*.mp4"))),
                ("r", lambda: ".mp4" not in str(psutil.Process(process.pid).open_files())),
                ("n", lambda: locate_frames(1)),  # only the half that shows the camera stays orange
                ("q", lambda: process.poll() is not None),
            ]:
                subprocess.run(["xdotool", "mousemove", *center, "key", key], env=env, check=True)
                wait_until(has_effect)
            report = json.load(process.stdout)
        finally:
            process.kill()
    assert (process.returncode, report["model"]) == (0, "cartoon")
    assert compute_max_abs_error(Image.open(next(tmp_path.glob("i2i-*.png"))), FRAME) <= 4
    assert read_clip(next(tmp_path.glob("i2i-*.mp4")))


def test_opencv_example_shows_the_translation(tmp_path, display):
    clip = write_clip(tmp_path / "clip.avi", [FRAME] * 3600)
    env = {**os.environ, "DISPLAY": display}
    expected_color = Translator()(cv2.VideoCapture(clip).read()[1][..., ::-1])[120, 160]
    assert compute_max_abs_error(expected_color, ORANGE) > 5

    def count_translated_pixels():
        return (np.abs(capture_screen(display) - expected_color).max(2) <= 2).sum()

    script = Path(__file__).parents[2] / "examples" / "opencv_loop.py"
    with subprocess.Popen([sys.executable, script, clip], env=env) as process:
        try:
            wait_until(lambda: count_translated_pixels() > 5000)
            subprocess.run(["xdotool", "mousemove", "160", "160", "key", "q"], env=env, check=True)
            assert process.wait(60) == 0
        finally:
            process.kill()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--camera 97", "cannot open camera 97"),
        ("--camera absent.mp4", "cannot open camera absent.mp4"),
        ("--camera clip.avi", "--no-window"),
        ("--camera clip.avi --no-window -o clip.avi", "overwrite"),
        ("--camera clip.avi --no-window -o out.xyz", "cannot record"),
        ("--camera clip.avi --no-window --strength 3", "give 0 to 1"),
        ("--camera clip.avi --no-window --serve page", "cannot serve"),
        ("--camera clip.avi --no-window -m cartoon -m absent", "no model file"),
    ],
)
def test_live_run_reports_an_error_in_one_line(tmp_path, arguments, cause):
    write_clip(tmp_path / "clip.avi", [FRAME] * 3)
    assert_cli_error(run_cli("run", "--webcam", *arguments.split(), cwd=tmp_path), cause)


def test_list_cameras_works_without_a_camera():
    result = run_cli("run", "--list-cameras", "--json", check=True)
    assert json.loads(result.stdout).keys() == {"cameras"}


def test_live_run_reports_a_missing_package_in_one_line(tmp_path):
    arguments = ("run", "--camera", write_clip(tmp_path / "clip.avi", [FRAME]), "--no-window")
    assert_cli_error(
        run_cli_without(["pyvirtualcam"], *arguments, "--virtual-camera"), "'virtual-camera' extra"
    )
    assert_cli_error(run_cli_without(["cv2"], *arguments), "OpenCV")


def test_live_run_keeps_a_password_out_of_messages():
    with serve_fake_camera(connection_count=0) as url:
        result = run_cli("run", "--webcam", "--camera", url, "--no-window")
    assert_cli_error(result, "127.0.0.1")
    assert "secret" not in result.stdout + result.stderr


@pytest.mark.parametrize(
    "url",
    [
        "rtsp://a:se/cret@cam/x",
        "rtsp://a:se@cret@cam",
        "http://cam/?p=se@cret",
        "rtmp://cam/cret",
        "a:secret@cam",
    ],
)
def test_redact_address_removes_secrets_from_unusual_urls(url):
    assert "cret" not in redact_address(url)
