"""Clips are encoded here with the standards' formulas, and decoded with them."""

import signal
import subprocess
from fractions import Fraction
from functools import partial

import av
import numpy as np
import pytest
from cli_runner import call_cli
from support import assert_cli_error, build_cli_command, compute_max_abs_error, run_cli, wait_until

from i2i.errors import VideoError
from i2i.pipelines.video.translate import translate_video
from i2i.runtime.frame_processor import FrameProcessor

BARS = np.array(
    [(200, 40, 40), (30, 200, 60), (40, 60, 210), (230, 220, 30), (20, 20, 20), (240, 240, 240)]
)
BT709, UNTAGGED, BT601 = 1, 2, 6
LUMA_WEIGHTS = {BT709: (0.2126, 0.0722), BT601: (0.299, 0.114)}
IDENTITY = FrameProcessor(lambda rgb: rgb)


def build_ycbcr_transform(matrix, full_range):
    red, blue = LUMA_WEIGHTS[matrix]
    luma = np.array([red, 1 - red - blue, blue])
    rows = [luma, (np.eye(3)[2] - luma) / (2 - 2 * blue), (np.eye(3)[0] - luma) / (2 - 2 * red)]
    scale = np.ones(3) if full_range else np.array([219, 224, 224]) / 255
    return np.array(rows) * scale[:, None], np.array([0 if full_range else 16, 128, 128])


def make_color_bars(height=32, bar_width=16):
    return np.tile(BARS.repeat(bar_width, 0), (height, 1, 1))


def write_clip(
    path,
    rgb=None,
    times_ms=(0, 40, 80),
    *,
    matrix=BT709,
    full_range=False,
    audio_codec=None,
    tags=(),
    rotation=None,
):
    rgb = make_color_bars() if rgb is None else rgb
    forward, offset = build_ycbcr_transform(matrix, full_range)
    planes = np.rint(rgb @ forward.T + offset).astype(np.uint8).transpose(2, 0, 1).copy()
    with av.open(str(path), "w") as output:
        output.metadata["location"] = "+48.8577+002.2950/"
        audio = audio_codec and output.add_stream(audio_codec, 48000, layout="mono")
        video = output.add_stream("libx264", 25, {"qp": "0", "preset": "ultrafast"})
        context = video.codec_context
        context.height, context.width = rgb.shape[:2]
        context.pix_fmt, context.time_base = "yuv444p", Fraction(1, 1000)
        context.colorspace, context.color_range = matrix, 2 if full_range else 1
        for name, value in dict(tags).items():
            setattr(context, name, value)
        if rotation:
            video.set_display_rotation(*rotation)
        for time_ms in times_ms:
            frame = av.VideoFrame.from_ndarray(planes, "yuv444p")
            frame.pts, frame.time_base = time_ms, context.time_base
            output.mux(video.encode(frame))
        output.mux(video.encode(None))
        if audio:  # silence, with a tone from 0.5 s
            samples = np.sin(np.arange(48000) / 8) * (np.arange(48000) >= 24000) * 20000
            frame = av.AudioFrame.from_ndarray(samples.astype(np.int16)[None], "s16", "mono")
            frame.sample_rate, frame.pts = 48000, 0
            output.mux([*audio.encode(frame), *audio.encode(None)])
    return path


def decode_frames(path):
    with av.open(str(path)) as container:
        return list(container.decode(video=0))


def sample_bar_colors(frame, matrix=None):
    """Convert to RGB by the frame's tags, or by `matrix`."""
    planes = frame.reformat(format="yuv444p").to_ndarray().transpose(1, 2, 0)
    forward, offset = build_ycbcr_transform(matrix or frame.colorspace, frame.color_range == 2)
    centers = planes[frame.height // 2, frame.width // 12 :: frame.width // 6]
    return (centers - offset) @ np.linalg.inv(forward).T


def translate_clip(source, name="out.mp4", processor=IDENTITY, **options):
    translate_video(source, source.with_name(name), processor, **options)
    return source.with_name(name)


@pytest.mark.parametrize("name", ["out.mp4", "out.webm"])
@pytest.mark.parametrize("full_range", [False, True])
@pytest.mark.parametrize("matrix", [BT601, BT709])
def test_translate_video_converts_and_tags_color(tmp_path, matrix, full_range, name):
    inputs = []
    processor = FrameProcessor(lambda rgb: inputs.append(rgb) or rgb)
    source = write_clip(tmp_path / "in.mp4", matrix=matrix, full_range=full_range)
    frame = decode_frames(translate_clip(source, name, processor))[0]
    assert compute_max_abs_error(inputs[0], make_color_bars()) <= 1
    assert (frame.colorspace, frame.color_range, frame.format.name) == (BT709, 1, "yuv420p")
    assert compute_max_abs_error(sample_bar_colors(frame), BARS) <= 3


@pytest.mark.parametrize(
    ("bar_width", "assumed", "tag"), [(16, BT601, BT709), (224, BT709, UNTAGGED)]
)
def test_translate_video_interprets_untagged_color_as_players_do(tmp_path, bar_width, assumed, tag):
    source = write_clip(
        tmp_path / "in.mp4",
        make_color_bars(32, bar_width),
        matrix=assumed,
        tags={"colorspace": UNTAGGED},
    )
    frame = decode_frames(translate_clip(source))[0]
    assert (
        frame.colorspace == tag
        and compute_max_abs_error(sample_bar_colors(frame, BT709), BARS) <= 3
    )


@pytest.mark.parametrize(
    ("transfer", "reference_white"), [(16, 0.58), (18, 0.75)], ids=["PQ", "HLG"]
)
def test_translate_video_tone_maps_hdr(tmp_path, transfer, reference_white):
    ramp = np.tile(np.linspace(0, 255, 96)[:, None], (32, 1, 3))
    tags = {"color_trc": transfer, "color_primaries": 9}
    source = write_clip(tmp_path / "in.mp4", ramp, tags=tags)
    frame = decode_frames(translate_clip(source, quality=100))[0]
    grays = frame.to_ndarray(format="rgb24")[0, :, 1].astype(int)
    assert (frame.color_trc, frame.color_primaries) == (BT709, BT709)
    assert np.diff(grays).min() >= -1 and grays[0] < 10 and grays[-1] > 245
    assert (
        235 < grays[round(95 * reference_white)] < 250
    )  # near white, with headroom for highlights
    assert compute_max_abs_error(grays, ramp[0, :, 0]) > 15


@pytest.mark.parametrize("is_mirrored", [False, True])
@pytest.mark.parametrize("quarter_turns", range(4))
def test_translate_video_applies_rotation_once(tmp_path, quarter_turns, is_mirrored):
    rgb = make_color_bars()
    rgb[:8] = 128
    source = write_clip(tmp_path / "in.mp4", rgb, rotation=(90 * quarter_turns, is_mirrored))
    frame = decode_frames(translate_clip(source, quality=100))[0]
    expected = np.rot90(rgb, quarter_turns)[:, :: -1 if is_mirrored else 1]
    assert (
        frame.rotation == 0
        and compute_max_abs_error(frame.to_ndarray(format="rgb24"), expected) <= 1
    )


@pytest.mark.parametrize("name", ["out.mp4", "out.mkv", "out.mov", "out.webm"])
def test_translate_video_keeps_variable_frame_times_and_odd_sizes(tmp_path, name):
    times = (0, 45, 55, 110, 250, 261, 900)
    frames = decode_frames(
        translate_clip(write_clip(tmp_path / "in.mp4", make_color_bars()[:31, :65], times), name)
    )
    assert [round(1000 * frame.time) for frame in frames] == list(times)
    assert (frames[0].width, frames[0].height) == (65, 31)


@pytest.mark.parametrize("name", ["out.mp4", "out.mkv", "out.mov", "out.webm"])
def test_translate_video_is_lossless_at_quality_100(tmp_path, make_random_image, name):
    pixels = make_random_image(32, 96)
    processor = FrameProcessor(lambda rgb: pixels, use_temporal_filter=False)
    result = translate_clip(write_clip(tmp_path / "in.mp4"), name, processor, quality=100)
    assert np.array_equal(decode_frames(result)[-1].to_ndarray(format="rgb24"), pixels)


def test_translate_video_limits_size_and_keeps_pixel_aspect(tmp_path):
    source = write_clip(tmp_path / "in.mp4", tags={"sample_aspect_ratio": Fraction(4, 3)})
    with av.open(str(translate_clip(source, max_size=50))) as result:
        video = result.streams.video[0]
        assert (video.codec_context.width, video.codec_context.height) == (50, 16)
        assert float(video.sample_aspect_ratio) == pytest.approx(4 / 3)


def read_audio_packets(path):
    with av.open(str(path)) as container:
        return [bytes(packet) for packet in container.demux(audio=0) if packet.size]


def find_tone_start_seconds(path):
    """In seconds after the first frame."""
    with av.open(str(path)) as container:
        for frame in container.decode(audio=0):
            samples = frame.to_ndarray()[0]
            if (is_loud := np.abs(samples) > (0.2 if samples.dtype.kind == "f" else 6000)).any():
                return (
                    frame.time + is_loud.argmax() / frame.sample_rate - decode_frames(path)[0].time
                )


@pytest.mark.parametrize(
    ("codec", "source", "name", "is_copied"),
    [
        ("aac", "in.mp4", "out.mp4", True),
        ("aac", "in.mp4", "out.mkv", True),
        ("aac", "in.mp4", "out.webm", False),
        ("flac", "in.mkv", "out.mkv", True),
        ("flac", "in.mkv", "out.mp4", True),
        ("flac", "in.mkv", "out.mov", False),
        ("pcm_s16le", "in.mov", "out.mkv", True),
        ("pcm_s16le", "in.mov", "out.mp4", False),
        ("pcm_s16le", "in.mkv", "out.mp4", False),
        ("ac3", "in.mts", "out.mp4", True),
    ],
)
def test_translate_video_keeps_audio_in_sync(tmp_path, codec, source, name, is_copied):
    clip = write_clip(tmp_path / source, times_ms=(0, 30, 100, 480, 520, 960), audio_codec=codec)
    result = translate_clip(clip, name)
    assert (read_audio_packets(result) == read_audio_packets(clip)) == is_copied
    assert find_tone_start_seconds(result) == pytest.approx(0.5, abs=0.025)
    assert b"48.85" not in result.read_bytes() and "location" not in av.open(str(result)).metadata


def test_translate_video_joins_discontinuous_timestamps(tmp_path):
    part = write_clip(tmp_path / "part.mts", times_ms=range(5000, 5400, 40)).read_bytes()
    (tmp_path / "in.mts").write_bytes(part + part)
    times = [frame.time for frame in decode_frames(translate_clip(tmp_path / "in.mts"))]
    assert times == pytest.approx(np.arange(20) * 0.04, abs=0.002)


def test_translate_video_rejects_a_file_without_its_last_bytes(tmp_path, make_random_image):
    source = translate_clip(write_clip(tmp_path / "clip.mp4", make_random_image(64, 64)), "in.mp4")
    source.write_bytes(source.read_bytes()[:-5])
    with pytest.raises(VideoError, match="stops at"):
        translate_clip(source)


def test_translate_video_keeps_the_timing_of_an_avi_with_b_frames(tmp_path):
    with av.open(str(tmp_path / "in.avi"), "w") as output:
        video = output.add_stream("mpeg4", 25, {"bf": "2"}, width=32, height=32)
        for value in range(12):
            output.mux(
                video.encode(av.VideoFrame.from_ndarray(np.full((32, 32, 3), 20 * value, "u1")))
            )
        output.mux(video.encode(None))
    frames = decode_frames(translate_clip(tmp_path / "in.avi"))
    assert np.diff([frame.time for frame in frames]) == pytest.approx([0.04] * 11)
    assert np.all(np.diff([frame.to_ndarray(format="rgb24").mean() for frame in frames]) > 10)


def test_translate_video_deinterlaces(tmp_path):
    with av.open(str(tmp_path / "in.mts"), "w") as output:
        options = {"flags": "+ildct+ilme", "crf": "5"}
        video = output.add_stream("libx264", 25, options, width=128, height=64)
        for n in range(6):
            rgb = np.zeros((64, 128, 3), np.uint8)
            rgb[0::2, : 16 * n + 8] = rgb[1::2, : 16 * n + 16] = 255
            output.mux(video.encode(av.VideoFrame.from_ndarray(rgb)))
        output.mux(video.encode(None))
    frames = decode_frames(translate_clip(tmp_path / "in.mts"))
    assert np.diff([frame.time for frame in frames]) == pytest.approx([0.04] * 5)
    assert np.abs(np.diff(frames[3].to_ndarray(format="gray")[8:-8].astype(int), axis=0)).mean() < 3


@pytest.mark.parametrize("suffix", [".mp4", ".mkv"])
def test_translate_video_writes_nothing_for_a_truncated_file(tmp_path, suffix, make_random_image):
    source = write_clip(tmp_path / f"in{suffix}", make_random_image(32, 32), range(0, 20_000, 40))
    source.write_bytes(source.read_bytes()[: source.stat().st_size * 3 // 4])
    with pytest.raises(VideoError, match=r"in\.m"):
        translate_clip(source)
    assert list(tmp_path.iterdir()) == [source]


def test_run_rejects_a_playlist_with_a_video_suffix(tmp_path):
    write_clip(tmp_path / "private.mp4")
    (tmp_path / "in.mp4").write_text("ffconcat version 1.0\nfile private.mp4\n")
    assert_cli_error(run_cli("run", "in.mp4", "-o", "out.mp4", cwd=tmp_path), "in.mp4")


def test_run_translates_the_videos_in_a_directory(tmp_path):
    (tmp_path / "in").mkdir()
    for name in ("a.MOV", "b: 100%.mts"):
        write_clip(tmp_path / "in" / name)
    call_cli("run", "in", "-o", "out", cwd=tmp_path, check=True)
    for name in ("a.MOV", "b: 100%.mp4"):
        frames = decode_frames(tmp_path / "out" / name)
        assert len(frames) == 3 and compute_max_abs_error(sample_bar_colors(frames[0]), BARS) > 10


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_interrupted_run_leaves_no_partial_file(tmp_path, signal_number):
    source = write_clip(tmp_path / "in.mp4", make_color_bars(240, 48), range(0, 80_000, 40))
    command = build_cli_command("run", source, "-o", tmp_path / "out.mp4")
    restore_sigint = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # `pytest &` ignores it
    with subprocess.Popen(
        command, stderr=subprocess.PIPE, text=True, preexec_fn=restore_sigint
    ) as process:
        wait_until(lambda: list(tmp_path.glob(".partial*")))
        process.send_signal(signal_number)
        assert "Traceback" not in process.stderr.read()
    assert process.returncode == 130 and list(tmp_path.iterdir()) == [source]
