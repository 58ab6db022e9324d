"""A live run survives faults of its camera, and its page shows when frames stop."""

import logging
import re
import sys
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
from browser import CHROMIUM, launch_chromium
from playwright.sync_api import expect
from support import wait_until

from i2i.errors import CameraError
from i2i.pipelines.live.camera import Camera, CapturedFrame
from i2i.pipelines.live.inference import TranslatedFrame
from i2i.pipelines.live.preview import PreviewWindow
from i2i.pipelines.live.server import serve_frames
from i2i.pipelines.live.sources import CameraSource


def make_translated_frame(width):
    rgb = np.zeros((48, width, 3), np.uint8)
    return TranslatedFrame(CapturedFrame(rgb, 0, 0), rgb, (width, 48))


@pytest.mark.skipif(not CHROMIUM, reason="needs Chromium")
def test_page_marks_a_stalled_stream_and_reconnects_after_a_restart(caplog):
    caplog.set_level(logging.INFO, "i2i")

    def publish_until_shown(publish_frame, width):
        def is_shown():
            publish_frame(make_translated_frame(width))
            return page.evaluate("document.images[0].naturalWidth") == width and status.is_hidden()

        wait_until(is_shown)

    with launch_chromium() as browser:
        page = browser.new_page()
        status = page.get_by_role("status", include_hidden=True)
        with serve_frames("0") as publish_frame:
            url, port = re.search(r"http://127\.0\.0\.1:(\d+)/", caplog.text).group(0, 1)
            page.goto(f"{url}?x=1")
            expect(status).to_contain_text("Waiting")
            publish_until_shown(publish_frame, 64)
            expect(status).to_be_visible(timeout=60_000)
            page.reload()  # a new viewer must not take the old frame for a live one
            expect(status).to_contain_text("No new frame", timeout=60_000)
            assert status.is_visible()
            publish_until_shown(publish_frame, 80)
        expect(status).to_be_visible(timeout=60_000)
        with serve_frames(port) as publish_frame:
            publish_until_shown(publish_frame, 96)


class FakeCapture:
    """A device that delivers one frame, and then raises as if it were unplugged."""

    def __init__(self, is_open=True):
        self._is_open, self._frames = is_open, [np.zeros((4, 4, 3), np.uint8)]

    def isOpened(self):
        return self._is_open

    def read(self):
        if not self._frames:
            raise cv2.error("the device is gone")
        return True, self._frames.pop()

    def get(self, *_):
        return 0

    set = release = get


def test_camera_reconnects_after_opencv_errors(monkeypatch):
    captures = [FakeCapture(), None, FakeCapture()]

    def open_capture(_):
        if captures and (capture := captures.pop()):
            return capture
        raise cv2.error("the device is not ready")

    monkeypatch.setattr(cv2, "VideoCapture", open_capture)
    with Camera(CameraSource("0"), reconnect_seconds=60) as camera:
        wait_until(lambda: (frame := camera.take_frame(1)) and frame.index == 1)


def test_camera_waits_for_permission_on_macos(monkeypatch):
    captures = [FakeCapture(is_open) for is_open in (False, True, False)]
    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.setattr(cv2, "VideoCapture", lambda _: captures.pop())
    Camera(CameraSource("0"), reconnect_seconds=60)
    with pytest.raises(CameraError, match="Privacy & Security"):
        Camera(CameraSource("0"))


@pytest.mark.parametrize(("platform", "expected_open"), [("linux", False), ("darwin", True)])
def test_invisible_window_quits_except_on_macos(monkeypatch, platform, expected_open):
    for name in ("resizeWindow", "imshow", "pollKey", "getWindowProperty"):
        monkeypatch.setattr(cv2, name, lambda *_: 0)
    monkeypatch.setattr(sys, "platform", platform)
    window = PreviewWindow(30, SimpleNamespace(strength=1), switch_model=lambda: None)
    window.show_frame(make_translated_frame(64), "caption")
    assert window.handle_events() == expected_open
