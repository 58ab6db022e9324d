"""Y4M on standard input and output. Debian's FFmpeg, not PyAV's, writes and reads the streams."""

import io
import json
import os
import shutil
import signal
import subprocess
import threading
from functools import partial

import av
import numpy as np
import pytest
from cli_runner import call_cli
from PIL import Image
from support import assert_cli_error, build_cli_command, compute_max_abs_error, run_cli

from i2i.errors import VideoError
from i2i.pipelines.video.pipe import translate_y4m
from i2i.runtime.frame_processor import FrameProcessor

needs_ffmpeg = pytest.mark.skipif(not shutil.which("ffmpeg"), reason="needs the ffmpeg command")
INVERT = FrameProcessor(np.invert, use_temporal_filter=False)
COLORS = np.uint8([(200, 40, 40), (30, 200, 60), (40, 60, 210), (0, 0, 0), (255, 255, 255)])
HEADER = b"YUV4MPEG2 W6 H4 F30:1 Ip A1:1 C420jpeg\n"
FRAME = b"FRAME\n" + bytes([100] * 24 + [128] * 12)


def run_ffmpeg(arguments, data):
    command = ["ffmpeg", "-v", "error", *arguments.split(), "-"]
    result = subprocess.run(command, input=data, capture_output=True, check=True)
    assert not result.stderr
    return result.stdout


def filter_bytes(data, processor=INVERT, **options):
    output = io.BytesIO()
    translate_y4m(io.BytesIO(data), output, processor, **options)
    return output.getvalue()


def get_header_words(data):
    words = data.partition(b"\n")[0].decode().split()
    return {word for word in words if not word.startswith("XYSCSS")}


@needs_ffmpeg
@pytest.mark.parametrize(
    ("pixel_format", "color_range", "width", "height"),
    [
        ("yuv420p", "tv", 32, 16),
        ("yuv420p", "pc", 33, 17),
        ("yuv420p", "tv", 1281, 9),
        ("yuv411p", "tv", 34, 16),
        ("yuv422p", "pc", 33, 17),
        ("yuv444p", "tv", 1280, 3),
        ("yuv420p10le", "tv", 32, 17),
        ("yuv444p16le", "pc", 33, 17),
        ("yuva444p", "tv", 33, 17),
    ],
)
def test_pipe_keeps_format_and_translates_true_colors(pixel_format, color_range, width, height):
    matrix = "bt709" if width >= 1280 else "bt601"
    frames = np.broadcast_to(COLORS[:, None, None], (5, height, width, 3))
    flags = "flags=accurate_rnd+full_chroma_int"
    source = run_ffmpeg(
        f"-f rawvideo -pix_fmt rgb24 -s {width}x{height} -r 30000/1001 -i - -strict -1 "
        f"-vf scale=out_range={color_range}:out_color_matrix={matrix}:{flags},format=yuv444p,"
        f"scale=in_range={color_range}:out_range={color_range},setsar=4/3 "
        f"-pix_fmt {pixel_format} -f yuv4mpegpipe",
        frames.tobytes(),
    )
    result = filter_bytes(source)
    assert get_header_words(result) == get_header_words(source)
    decoded = run_ffmpeg(
        f"-i - -vf scale=in_color_matrix={matrix}:{flags} -pix_fmt rgb24 -f rawvideo", result
    )
    assert compute_max_abs_error(np.frombuffer(decoded, np.uint8), ~frames.ravel()) <= 3


@needs_ffmpeg
def test_run_filters_every_frame_between_two_ffmpegs():
    """The model's strength is 0, so each frame's value identifies it."""
    writer = "ffmpeg -v error -f lavfi -i color=s=162x90,geq=20+2*N:128:128 -frames:v 100"
    command = subprocess.list2cmdline(build_cli_command("run", "-", "-o", "-", "--strength", 0))
    reader = "ffmpeg -v error -i - -f rawvideo -"
    script = f"set -o pipefail; {writer} -f yuv4mpegpipe - | {command} | {reader}"
    result = subprocess.run(["bash", "-c", script], capture_output=True, check=True)
    luma = np.frombuffer(result.stdout, np.uint8).reshape(100, -1)[:, : 162 * 90]
    assert (luma == 20 + 2 * np.arange(100)[:, None]).all() and b"100 frame(s)" in result.stderr


@pytest.mark.parametrize(
    ("is_gray_model", "expected"), [(True, {"Cmono"}), (False, {"C420jpeg", "XCOLORRANGE=LIMITED"})]
)
def test_pipe_keeps_mono_only_for_a_gray_model(is_gray_model, expected):
    source = b"YUV4MPEG2 W3 H3 F25:1 Cmono XCOLORRANGE=FULL\nFRAME\n" + bytes([55] * 9)
    result = filter_bytes(source, is_gray_model=is_gray_model)
    assert expected <= get_header_words(result)
    with av.open(io.BytesIO(result)) as container:
        rgb = next(container.decode()).to_ndarray(format="rgb24")
    assert compute_max_abs_error(rgb, np.full((3, 3, 3), 200)) <= 1


@pytest.mark.parametrize(
    ("fields", "black", "white"),
    [
        (b"Cmono", b"\0", b"\xff"),
        (b"Cmono XCOLORRANGE=LIMITED", b"\x10", b"\xeb"),
        (b"Cmono10 XCOLORRANGE=LIMITED", b"\x40\0", b"\xac\x03"),
    ],
)
def test_pipe_follows_the_range_of_mono(fields, black, white):
    source = b"YUV4MPEG2 W3 H3 %b\nFRAME\n%b" % (fields, 9 * black)
    brighten = FrameProcessor(lambda rgb: 255 * np.uint8(rgb == 0), use_temporal_filter=False)
    assert filter_bytes(source, brighten, is_gray_model=True).endswith(b"FRAME\n" + 9 * white)


def test_pipe_deinterlaces_and_limits_size():
    combed = np.tile(np.uint8([[40], [200]]), (16, 64)).tobytes()
    frames = [b"FRAME\n" + luma + b"\x80" * 1024 for luma in (b"\x28" * 2048, combed) * 2]
    source = b"YUV4MPEG2 W64 H32 F25:1 It\n" + b"".join(frames)
    with av.open(io.BytesIO(filter_bytes(source))) as container:
        results = [frame.to_ndarray()[4:28].astype(int) for frame in container.decode()]
    assert len(results) == 4 and np.abs(np.diff(results[1], axis=0)).mean() < 3
    assert {"W32", "H16", "Ip"} <= get_header_words(filter_bytes(source, max_size=32))


@pytest.mark.parametrize("byte_count", [1, 5, 6, 7, len(FRAME) - 1])
def test_pipe_writes_the_complete_frames_of_a_truncated_stream(byte_count):
    output = io.BytesIO()
    with pytest.raises(VideoError, match="truncated after 2 frame"):
        translate_y4m(io.BytesIO(HEADER + 2 * FRAME + FRAME[:byte_count]), output, INVERT)
    assert output.getvalue() == filter_bytes(HEADER + 2 * FRAME)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "is empty"),
        (b"\0\0\0\x20ftypisom", "not a Y4M stream"),
        (HEADER, "no frames"),
        (HEADER[:20], "truncated"),
        (HEADER + FRAME + b"junk\n", "no FRAME marker after 1"),
        (b"YUV4MPEG2 " + b"X" * 2000, "over 1024 bytes"),
        (b"YUV4MPEG2 W6\n", "H=''"),
        (b"YUV4MPEG2 W0 H4\n", "W='0'"),
        (b"YUV4MPEG2 W\xc2\xb2 H4\n", "W="),
        (b"YUV4MPEG2 W30000 H30000\n", "over 250 megapixels"),
        (b"YUV4MPEG2 W6 H4 C\x1b[2J\n", r"C='\\x1b"),
        (b"YUV4MPEG2 W6 H4 Im\n", "I='m'"),
        (b"YUV4MPEG2 W6 H4 F-1:1\n", "F="),
    ],
)
def test_pipe_rejects_an_invalid_stream(data, cause):
    with pytest.raises(VideoError, match=cause):
        filter_bytes(data)


def test_pipe_works_on_non_blocking_pipes():
    source = b"YUV4MPEG2 W400 H400 C444\n" + 3 * (b"FRAME Xtag\n" + b"\x80" * 480_000)
    pipes = [(io.FileIO(r), io.FileIO(w, "w")) for r, w in (os.pipe(), os.pipe())]
    (source_end, feed_end), (drain_end, output_end) = pipes
    for file in (source_end, output_end):
        os.set_blocking(file.fileno(), False)

    def run_filter():
        with source_end, output_end:
            translate_y4m(source_end, output_end, INVERT)

    def feed_source():
        with io.BufferedWriter(feed_end) as file:
            file.write(source)

    for target in (run_filter, feed_source):
        threading.Thread(target=target, daemon=True).start()
    with drain_end:
        assert drain_end.readall() == filter_bytes(source)


def test_pipe_writes_a_video_file(tmp_path):
    assert translate_y4m(io.BytesIO(HEADER + 5 * FRAME), tmp_path / "out.mp4", INVERT) == 5
    with av.open(tmp_path / "out.mp4") as container:
        assert [round(30 * frame.time) for frame in container.decode()] == list(range(5))


@pytest.mark.parametrize("event", ["closed_output", "interrupt"])
def test_run_delivers_each_frame_at_once_and_ends_without_a_traceback(event):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    restore_sigint = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # `pytest &` ignores it
    command = build_cli_command("run", "-", "-o", "-", "--no-steady")
    with subprocess.Popen(command, bufsize=0, preexec_fn=restore_sigint, **pipes) as process:
        process.stdin.write(HEADER + FRAME)
        assert process.stdout.readline() == HEADER and process.stdout.readline() == b"FRAME\n"
        if event == "interrupt":
            process.send_signal(signal.SIGINT)
        else:
            process.stdout.close()
            process.stdin.write(FRAME)
        result = subprocess.CompletedProcess(command, process.wait(60), "", "")
        result.stderr = process.stderr.read().decode()
    if event == "interrupt":
        assert result.returncode == 130 and "Traceback" not in result.stderr
    else:
        assert_cli_error(result, "standard output was closed after 1 frame(s)")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [("- a.png -o -", "only input"), ("a.mp4 -o -", "only input"), ("- -o - --json", "--json")],
)
def test_run_rejects_other_uses_of_a_dash(tmp_path, arguments, cause):
    assert_cli_error(call_cli("run", *arguments.split(), cwd=tmp_path), cause)


@pytest.mark.skipif(not shutil.which("gst-launch-1.0"), reason="needs GStreamer")
def test_live_run_takes_a_gstreamer_pipeline_as_its_camera(tmp_path):
    pipeline = (
        "videotestsrc is-live=true pattern=solid-color foreground-color=0xffe67814 ! "
        "video/x-raw,width=160,height=120,framerate=30/1 ! videoconvert ! "
        "video/x-raw,format=I420,colorimetry=bt601 ! y4menc ! fdsink"
    )
    options = ("--no-window", "--frames", 5, "--strength", 0, "--json", "-o", tmp_path / "last.png")
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(["gst-launch-1.0", "-q", *pipeline.split()], **pipes) as camera:
        result = run_cli("run", "--camera", "-", *options, stdin=camera.stdout)
        camera.terminate()
    assert result.returncode == 0 and json.loads(result.stdout)["frames"] == 5, result.stderr
    actual = Image.open(tmp_path / "last.png").getpixel((80, 60))
    assert compute_max_abs_error(actual, (230, 120, 20)) <= 3
