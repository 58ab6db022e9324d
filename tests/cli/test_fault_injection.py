"""Each command that writes is killed, and runs out of disk space, with its outputs half written.

A file size limit simulates a full disk: one write is partial, and the next one fails.
"""

import errno
import os
import resource
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from fractions import Fraction
from importlib.util import find_spec

import av
import numpy as np
import pytest
from cli_runner import call_cli
from support import (
    GRAPH_ENGINE,
    assert_cli_error,
    build_cli_command,
    needs_fused,
    run_cli,
    save_image,
    wait_until,
)

from i2i.errors import I2IError, PictureError, VideoError
from i2i.filesystem import atomic_write, check_named_output
from i2i.images import DecodedImage, ImageSequence, write_image_sequence
from i2i.images.file_formats import FORMATS
from i2i.network.checkpoint import load_checkpoint
from i2i.pipelines.video.frames import ColorMetadata, VideoFrame
from i2i.pipelines.video.recording import VideoRecording
from i2i.pipelines.video.translate import translate_video
from i2i.pipelines.video.writer import write_video
from i2i.runtime.frame_processor import FrameProcessor

VIDEO_NAMES = ["out.mp4", "out.mov", "out.mkv", "out.webm"]
# Runs a command, and sends it SIGKILL just before it renames an output into place.
KILL_SCRIPT = """
import importlib, os, signal, sys

def kill_before_rename(event, arguments):
    if event == "os.rename" and os.path.abspath(arguments[1]).startswith(os.getcwd()):
        os.kill(os.getpid(), signal.SIGKILL)

sys.addaudithook(kill_before_rename)
importlib.import_module(f"i2i.cli.{sys.argv.pop(1)}").main()
"""


@contextmanager
def limit_file_size(max_bytes):
    """The limit applies to child processes too."""
    previous_limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, previous_limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, previous_limits)


def read_visible_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("[!.]*") if path.is_file()}


def make_frames(images):
    return (VideoFrame(rgb, index, 1, ColorMetadata()) for index, rgb in enumerate(images))


def count_frames(path):
    with av.open(path) as container:
        return sum(1 for _ in container.decode(video=0))


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
@pytest.mark.parametrize("image_format", FORMATS, ids=lambda image_format: image_format.name)
def test_image_writer_reports_a_full_disk_at_any_offset(
    tmp_path, make_random_image, image_format, dtype
):
    path = tmp_path / f"out{image_format.suffixes[0]}"
    sequence = ImageSequence(
        [DecodedImage(make_random_image(64, 64).astype(dtype) * dtype(np.iinfo(dtype).max // 255))]
    )
    write_image_sequence(path, sequence)
    expected = path.read_bytes()
    for max_bytes in (0, len(expected) // 2, len(expected) - 1):
        with pytest.raises(PictureError, match="disk space"), limit_file_size(max_bytes):
            write_image_sequence(path, sequence)
        assert [path.read_bytes() for path in tmp_path.iterdir()] == [expected]


@pytest.mark.parametrize("name", VIDEO_NAMES)
def test_video_writer_reports_a_full_disk_at_any_offset(tmp_path, make_random_image, name):
    source, path, processor = (
        tmp_path / "in.mp4",
        tmp_path / name,
        FrameProcessor(np.copy, use_temporal_filter=False),
    )
    write_video(source, make_frames(make_random_image(10, 48, 64)), Fraction(25))
    translate_video(source, path, processor)
    expected = path.read_bytes()
    for max_bytes in (0, len(expected) // 2, len(expected) - 1):
        with pytest.raises(VideoError, match="free space"), limit_file_size(max_bytes):
            translate_video(source, path, processor)
        assert path.read_bytes() == expected and len(list(tmp_path.iterdir())) == 2


def test_atomic_write_raises_an_error_that_the_writer_swallowed(tmp_path):
    with (
        pytest.raises(OSError, match=r"out\.bin") as caught,
        limit_file_size(10),
        atomic_write(tmp_path / "out.bin") as file,
        suppress(OSError),
    ):
        file.write(bytes(2**20))
    assert caught.value.errno == errno.EFBIG and not list(tmp_path.iterdir())


def record_frames(path, images):
    frames = make_frames(images)
    recording = VideoRecording(path, next(frames), Fraction(10), Fraction(1, 10), None)
    for frame in frames:
        recording.write_frame(frame)
    return recording


@pytest.mark.parametrize("name", VIDEO_NAMES)
def test_open_recording_plays_up_to_its_last_second(tmp_path, make_random_image, name):
    recording = record_frames(tmp_path / name, make_random_image(34, 48, 64))
    assert count_frames(tmp_path / name) >= 34 - 10
    translate_video(
        tmp_path / name,
        tmp_path / "translated.mp4",
        FrameProcessor(np.copy, use_temporal_filter=False),
    )
    recording.close()
    assert count_frames(tmp_path / name) == 34
    check_named_output(tmp_path / "translated.mp4", [], overwrite=False)
    with pytest.raises(I2IError, match="is a recording"):
        check_named_output(tmp_path / name, [], overwrite=False)


@pytest.mark.parametrize("name", VIDEO_NAMES)
def test_recording_on_a_full_disk_keeps_complete_fragments(tmp_path, make_random_image, name):
    path, images = tmp_path / name, make_random_image(60, 48, 64)
    record_frames(path, images).close()
    with av.open(path) as container:
        frame_offsets = [packet.pos for packet in container.demux() if packet.size]
    for max_bytes, min_count in ((frame_offsets[33] + 9, 23), (path.stat().st_size - 1, 50)):
        path.unlink()
        with pytest.raises(VideoError, match="frames are kept"), limit_file_size(max_bytes):
            record_frames(path, images).close()
        assert count_frames(path) >= min_count
    for max_bytes in (0, frame_offsets[1]):
        with pytest.raises(VideoError, match="nothing was recorded"), limit_file_size(max_bytes):
            record_frames(tmp_path / f"empty{path.suffix}", images).close()
        assert list(tmp_path.iterdir()) == [path]


@pytest.fixture
def camera_arguments(tmp_path, make_random_image):
    write_video(tmp_path / "camera.mp4", make_frames(make_random_image(1800, 32, 32)), Fraction(30))
    return ("--camera", tmp_path / "camera.mp4", "--no-window", "--engine", GRAPH_ENGINE)


@pytest.mark.parametrize("signal_number", [signal.SIGHUP, signal.SIGKILL])
def test_recording_survives_a_signal_and_is_never_replaced(
    tmp_path, camera_arguments, signal_number
):
    path = tmp_path / "out.mp4"
    with subprocess.Popen(build_cli_command("run", *camera_arguments, "-o", path)) as process:
        wait_until(lambda: path.exists() and path.stat().st_size > 20_000)
        process.send_signal(signal_number)
    assert process.returncode == (0 if signal_number == signal.SIGHUP else -signal.SIGKILL)
    assert count_frames(path) >= 10 and len(list(tmp_path.iterdir())) == 2
    expected = path.read_bytes()
    for arguments in (camera_arguments, [tmp_path / "camera.mp4"]):
        assert_cli_error(call_cli("run", *arguments, "-o", path), "--overwrite")
    assert path.read_bytes() == expected
    call_cli("run", *camera_arguments, "-o", path, "--frames", 3, "--overwrite", check=True)
    assert count_frames(path) == 3


@pytest.mark.parametrize("name", ["out.mkv", "last.png", "frames"])
def test_camera_run_reports_a_full_disk(tmp_path, camera_arguments, name):
    with limit_file_size(600):
        result = run_cli("run", *camera_arguments, "-o", tmp_path / name, "--frames", 5)
    assert result.returncode == 1 and result.stderr.splitlines()[-1].startswith("error: cannot")
    assert [path.name for path in tmp_path.rglob("*") if path.is_file()] == ["camera.mp4"]


def test_frame_directory_is_replaced_whole_and_only_on_request(
    tmp_path, camera_arguments, make_random_image
):
    for name in ("frame-0009999.jpg", "frame-of-user.jpg"):
        save_image(tmp_path / "frames" / name, make_random_image(4, 4))
    arguments = ("run", *camera_arguments, "-o", tmp_path / "frames", "--frames", 2)
    assert_cli_error(call_cli(*arguments), "--overwrite")
    call_cli(*arguments, "--overwrite", check=True)
    names = {path.name for path in (tmp_path / "frames").iterdir()}
    assert len(names) == 3 and "frame-of-user.jpg" in names and "frame-0009999.jpg" not in names


def skip_unless(condition, reason):
    return pytest.mark.skipif(not condition, reason=reason)


@pytest.mark.parametrize(
    ("arguments", "max_bytes"),
    [
        (f"run trainA/0.png -o out.jpg --engine {GRAPH_ENGINE}", 1000),
        (f"run trainA -o out --format bmp --engine {GRAPH_ENGINE}", 4000),
        (f"run clip.mp4 -o out --engine {GRAPH_ENGINE}", 1000),
        ("export onnx vangogh", 100_000),
        ("eval vangogh trainA trainB --features random --dino none --sheet sheet.jpg", 2000),
        pytest.param(
            "export web vangogh",
            20_000_000,  # every file but the largest fits
            marks=skip_unless("I2I_WEB_RUNTIME" in os.environ, "needs I2I_WEB_RUNTIME"),
        ),
        pytest.param("export native vangogh", 100_000, marks=needs_fused),
        pytest.param(
            "export tensorrt vangogh --max-size 640x480",
            100_000,
            marks=skip_unless(find_spec("tensorrt_rtx"), "needs tensorrt-rtx"),
        ),
    ],
)
def test_command_loses_nothing_when_killed_or_out_of_space(
    tmp_path, data, make_random_image, arguments, max_bytes
):
    shutil.copytree(data, tmp_path, dirs_exist_ok=True)
    write_video(tmp_path / "clip.mp4", make_frames(make_random_image(3, 48, 64)), Fraction(25))
    inputs, arguments = read_visible_files(tmp_path), arguments.split()

    killed = subprocess.run([sys.executable, "-c", KILL_SCRIPT, *arguments], cwd=tmp_path)
    assert killed.returncode == -signal.SIGKILL and list(tmp_path.rglob(".partial-*"))
    assert read_visible_files(tmp_path) == inputs

    rerun = run_cli(*arguments, cwd=tmp_path, check=True)
    expected = read_visible_files(tmp_path)
    assert inputs.items() < expected.items() and "done before" not in rerun.stderr
    assert not list(tmp_path.rglob(".partial-*"))

    for path in inputs:
        path.touch()  # makes the outputs out of date
    for _ in range(2 if arguments[0] == "run" else 1):  # a failure must not count as done
        with limit_file_size(max_bytes):
            result = run_cli(*arguments, cwd=tmp_path)
        assert result.returncode == 1 and "Traceback" not in result.stderr
        assert result.stderr.splitlines()[-1].startswith("error: ")
    assert read_visible_files(tmp_path) == expected and not list(tmp_path.rglob(".partial-*"))


def test_training_survives_hangup_kill_and_full_disk(tmp_path, data):
    options = ("--features", "none", "--width", 8, "--size", 32, "--steps", 100_000)
    checkpoint_path, resume = tmp_path / "run/ckpt.pt", ("train", "--resume", "run")

    def stop_after_first_step(command, max_bytes=resource.RLIM_INFINITY):
        with limit_file_size(max_bytes):
            process = subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE, text=True)
        with process:
            stderr = ""
            while "left" not in stderr and (text := process.stderr.readline()):  # the progress bar
                stderr += text
            process.send_signal(signal.SIGHUP)
            stderr += process.stderr.read()
        return process.returncode, stderr

    stop_after_first_step(build_cli_command("train", data, "--out", "run", *options))
    first_step, expected = load_checkpoint(checkpoint_path)["step"], checkpoint_path.read_bytes()
    assert first_step > 0

    for max_bytes in (50, len(expected) // 2):
        status, stderr = stop_after_first_step(build_cli_command(*resume), max_bytes)
        assert status == 1 and "Traceback" not in stderr
        assert stderr.splitlines()[-1].startswith("error: ")
    status, _ = stop_after_first_step([sys.executable, "-c", KILL_SCRIPT, *resume])
    assert status == -signal.SIGKILL and checkpoint_path.read_bytes() == expected

    stop_after_first_step(build_cli_command(*resume))
    assert load_checkpoint(checkpoint_path)["step"] > first_step
    assert not list(tmp_path.rglob(".partial-*"))
