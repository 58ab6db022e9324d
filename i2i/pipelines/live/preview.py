"""The preview window and its keyboard commands."""

import itertools
import logging
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Self, cast

from i2i.errors import CameraError
from i2i.images import ImageArray
from i2i.pipelines.live.inference import InferenceWorker, TranslatedFrame
from i2i.pipelines.live.outputs import FrameSink, open_recording, write_snapshot
from i2i.runtime.opencv import cv2

log = logging.getLogger(__name__)

_TITLE = "i2i"
_KEYS_HELP = (
    "N next model   + - strength   B before   M mirror",
    "F full screen   S snapshot   R record   Q quit",
)
_STRENGTH_STEPS = {"+": 0.1, "=": 0.1, "-": -0.1}  # on many keyboards, + is Shift and =
_ESCAPE_KEY, _WHITE = "\x1b", (255, 255, 255)
# The script first removes the working directory from the import path.
_PROBE = "import sys; sys.path = [p for p in sys.path if p]; import cv2; cv2.namedWindow('probe')"


def check_display() -> None:
    """Without a usable display Qt aborts the whole process, so a child process probes first."""
    command = [sys.executable, "-c", _PROBE]
    if sys.platform == "linux" and subprocess.run(command, capture_output=True).returncode:
        raise CameraError(
            "cannot open a window: there is no usable display",
            "add --no-window, with -o OUT or --serve PORT",
        )


def _choose_unused_path(suffix: str) -> Path:
    stem = time.strftime("i2i-%Y%m%d-%H%M%S")
    stems = itertools.chain([stem], (f"{stem}-{index}" for index in itertools.count(1)))
    return next(path for name in stems if not (path := Path(name + suffix)).exists())


def _draw_caption(canvas: ImageArray, caption: str) -> None:
    font, top = cv2.FONT_HERSHEY_SIMPLEX, 0
    for index, line in enumerate((caption, *_KEYS_HELP)):
        scale = (0.8 if index else 1) * canvas.shape[0] / 900
        (width, height), baseline = cv2.getTextSize(line, font, scale, 1)
        bottom = top + height + baseline + 6
        canvas[top:bottom, : width + 12] //= 4
        cv2.putText(canvas, line, (6, top + height + 3), font, scale, _WHITE, 1, cv2.LINE_AA)
        top = bottom


class PreviewWindow:
    """Leaving its `with` block also finishes a recording that the R key started."""

    def __init__(
        self, fps: float, worker: InferenceWorker, switch_model: Callable[[], None]
    ) -> None:
        self._fps, self._worker, self._switch_model = fps, worker, switch_model
        self._is_side_by_side = self._is_mirrored = self._is_full_screen = False
        self._shape: tuple[int, ...] = ()
        self._last_frame: TranslatedFrame | None = None
        self._record_frame: FrameSink | None = None
        self._recording_stack = ExitStack()

    def __enter__(self) -> Self:
        cv2.namedWindow(_TITLE, cv2.WINDOW_NORMAL | cv2.WINDOW_KEEPRATIO | cv2.WINDOW_GUI_NORMAL)
        return self

    def __exit__(self, *_: object) -> None:
        with self._recording_stack, suppress(cv2.error):  # the user may have closed the window
            cv2.destroyWindow(_TITLE)

    def show_frame(self, frame: TranslatedFrame, caption: str) -> None:
        self._last_frame = frame
        if self._worker.strength != 1:
            caption += f"   strength {self._worker.strength:.0%}"
        if self._record_frame:
            self._record_frame(frame)
            caption += "   REC"
        panels = [frame.source.bgr] if self._is_side_by_side else []
        panels.append(cast(ImageArray, cv2.cvtColor(frame.rgb, cv2.COLOR_RGB2BGR)))
        # Only the preview is mirrored, so that text reads correctly in every output.
        canvas = cv2.hconcat([cv2.flip(x, 1) for x in panels] if self._is_mirrored else panels)
        _draw_caption(cast(ImageArray, canvas), caption)
        if canvas.shape != self._shape and not self._is_full_screen:
            cv2.resizeWindow(_TITLE, canvas.shape[1], canvas.shape[0])
            self._shape = canvas.shape
        cv2.imshow(_TITLE, canvas)

    def handle_events(self) -> bool:
        """Let the window redraw, and run the command of any key. False if the user has quit."""
        # The higher bits hold modifiers. In its lowest byte alone, X11's left arrow would be Q.
        key = chr(cv2.pollKey() & 0xFFFF).lower()
        if self._is_closed():
            return False
        if key == _ESCAPE_KEY:
            key = "f" if self._is_full_screen else "q"
        if key == "b":
            self._is_side_by_side = not self._is_side_by_side
        elif key == "m":
            self._is_mirrored = not self._is_mirrored
        elif key == "f":
            self._is_full_screen = not self._is_full_screen
            mode = cv2.WINDOW_FULLSCREEN if self._is_full_screen else cv2.WINDOW_NORMAL
            cv2.setWindowProperty(_TITLE, cv2.WND_PROP_FULLSCREEN, mode)
        elif key in _STRENGTH_STEPS:
            strength = round(self._worker.strength + _STRENGTH_STEPS[key], 2)
            self._worker.strength = min(1.0, max(0.0, strength))
        elif key == "n":
            self._switch_model()
        elif key == "s" and self._last_frame:
            write_snapshot(path := _choose_unused_path(".png"), self._last_frame)
            log.info("saved %s", path)
        elif key == "r" and self._record_frame:
            self._record_frame = None
            self._recording_stack.close()
        elif key == "r":
            recording = open_recording(path := _choose_unused_path(".mp4"), self._fps)
            self._record_frame = self._recording_stack.enter_context(recording)
            log.info("recording to %s", path)
        return key != "q"

    def _is_closed(self) -> bool:
        with suppress(cv2.error):
            is_hidden = self._shape and cv2.getWindowProperty(_TITLE, cv2.WND_PROP_VISIBLE) == 0
            # On macOS the window has no close button, and is not visible while minimized.
            return bool(is_hidden) and sys.platform != "darwin"
        return True
