"""The fast paths between decoded frames and RGB, against the general ones."""

from fractions import Fraction

import av
import numpy as np
import pytest
from support import compute_max_abs_error
from yuv_reference import MAX_ROUNDING_ERROR, decode_yuv, make_random_yuv

from i2i.images.color_space import HLG, PQ, ColorSpace, convert_to_srgb
from i2i.pipelines.video.frames import RgbConverter, view_plane_rows
from i2i.pipelines.video.reader import VideoReader
from i2i.runtime.tone_mapping import convert_frame_to_srgb


@pytest.mark.parametrize("size", [(1, 3), (2, 4), (67, 131)])
@pytest.mark.parametrize(("primaries", "transfer"), [(9, PQ), (9, HLG), (12, 13), (9, 14)])
def test_tone_mapping_kernel_matches_numpy(primaries, transfer, size):
    rgb = np.random.default_rng(0).integers(0, 65536, (*size, 3), np.uint16)
    rgb[0, :2] = (0, 0, 0), (65535,) * 3
    space = ColorSpace.from_codes(primaries, transfer)
    expected = convert_to_srgb(rgb, space, np.uint8)
    actual = convert_frame_to_srgb(rgb, space)
    assert compute_max_abs_error(actual, expected) <= 1 and np.mean(actual != expected) < 0.01


@pytest.mark.parametrize(
    ("pixel_format", "colorspace", "color_range", "matrix"),
    [("yuv420p", 1, 1, "bt709"), ("yuv420p", 6, 2, "bt601"), ("yuvj420p", 5, 2, "bt601")],
)
def test_converter_reads_i420_by_its_tags(pixel_format, colorspace, color_range, matrix):
    planes, frame = make_random_yuv(19, 35), av.VideoFrame(35, 19, pixel_format)
    for rows, plane in zip(view_plane_rows(frame), planes, strict=True):
        rows[...] = plane
    frame.colorspace, frame.color_range, frame.pts = colorspace, color_range, 0
    (result,) = RgbConverter(frame, Fraction(1), None, False).convert_frame(frame, Fraction(1))
    expected = decode_yuv(*planes, matrix, color_range == 2)
    assert compute_max_abs_error(result.rgb, expected) < MAX_ROUNDING_ERROR


@pytest.mark.parametrize("is_mirrored", [False, True])
@pytest.mark.parametrize("quarter_turns", range(4))
def test_reader_orients_i420(tmp_path, quarter_turns, is_mirrored):
    planes, frame = make_random_yuv(20, 36), av.VideoFrame(36, 20, "yuv420p")
    for rows, plane in zip(view_plane_rows(frame), planes, strict=True):
        rows[...] = plane
    with av.open(tmp_path / "in.mp4", "w") as output:
        stream = output.add_stream("libx264", 25, {"qp": "0"}, width=36, height=20)
        stream.set_display_rotation(90 * quarter_turns, is_mirrored)
        output.mux([*stream.encode(frame), *stream.encode(None)])
    with VideoReader(tmp_path / "in.mp4", None) as reader:
        (result,) = reader.read_items()
    expected = np.rot90(decode_yuv(*planes), quarter_turns)[:, :: -1 if is_mirrored else 1]
    assert compute_max_abs_error(result.rgb, expected) < MAX_ROUNDING_ERROR
