"""The preview window's keys for strength, mirror and full screen. OpenCV's window is replaced."""

import time
from types import SimpleNamespace
from unittest import mock

import cv2
import numpy as np
import pytest

from i2i.pipelines.live.camera import CapturedFrame
from i2i.pipelines.live.inference import InferenceWorker, TranslatedFrame
from i2i.pipelines.live.preview import PreviewWindow
from i2i.runtime.frame_processor import FrameProcessor

X11_LEFT_ARROW, GTK_NUM_LOCK = 0xFF51, 1 << 20


@pytest.fixture
def window():
    names = ("namedWindow", "destroyWindow", "resizeWindow", "imshow", "pollKey")
    names += ("getWindowProperty", "setWindowProperty")
    with (
        mock.patch.multiple(cv2, **dict.fromkeys(names, mock.DEFAULT)),
        PreviewWindow(30, worker := SimpleNamespace(strength=1.0), lambda: None) as preview,
    ):

        def press_keys(*keys):
            codes = [ord(key) if isinstance(key, str) else key for key in keys]
            cv2.pollKey.side_effect = codes
            return all(preview.handle_events() for _ in codes)

        yield SimpleNamespace(show_frame=preview.show_frame, press_keys=press_keys, worker=worker)


@pytest.mark.parametrize(
    ("keys", "expected"), [("---", 0.7), ("+", 1), ("-" * 12, 0), ("-" * 12 + "+=", 0.2)]
)
def test_strength_keys_step_within_range(window, keys, expected):
    assert window.press_keys(*keys)
    assert window.worker.strength == expected


def test_mirror_key_flips_each_panel_of_preview_only(window, make_random_image):
    bgr, rgb = make_random_image(2, 200, 80)
    frame = TranslatedFrame(CapturedFrame(bgr.copy(), 0, 0), rgb.copy(), (80, 200))
    for keys, expected in (
        ("", rgb[..., ::-1]),
        ("m", rgb[:, ::-1, ::-1]),
        ("b", np.hstack([bgr[:, ::-1], rgb[:, ::-1, ::-1]])),
        ("M", np.hstack([bgr, rgb[..., ::-1]])),
    ):
        window.press_keys(*keys)
        window.show_frame(frame, "")
        assert np.array_equal(cv2.imshow.call_args.args[1][100:], expected[100:])
        assert np.array_equal(frame.rgb, rgb) and np.array_equal(frame.source.bgr, bgr)


def test_escape_leaves_full_screen_before_quitting(window):
    assert window.press_keys("f", "\x1b")
    modes = [call.args[2] for call in cv2.setWindowProperty.call_args_list]
    assert modes == [cv2.WINDOW_FULLSCREEN, cv2.WINDOW_NORMAL]
    assert not window.press_keys("\x1b")


def test_arrow_key_does_not_quit(window):
    assert window.press_keys(-1, X11_LEFT_ARROW)
    assert not window.press_keys(GTK_NUM_LOCK | ord("q"))


def test_worker_keeps_changed_strength_across_models():
    def take_frame(timeout_seconds):
        return CapturedFrame(np.zeros((8, 8, 3), np.uint8), 0, 0)

    def make_processor(value):
        return FrameProcessor(lambda rgb: np.full_like(rgb, value), use_temporal_filter=False)

    def wait_for_value(expected):
        deadline = time.monotonic() + 60
        while not ((frame := worker.take_frame()) and (frame.rgb == expected).all()):
            assert time.monotonic() < deadline

    camera = SimpleNamespace(is_exhausted=False, take_frame=take_frame)
    with InferenceWorker(camera, make_processor(200), None) as worker:
        wait_for_value(200)
        worker.strength = 0.3
        wait_for_value(60)
        worker.switch_processor(lambda: make_processor(100))
        wait_for_value(30)
