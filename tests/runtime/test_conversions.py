"""The kernels and the NumPy conversions, against the standards and against other libraries."""

import av
import cv2
import numpy as np
import pytest
from guard_pages import allocate_guarded
from PIL import Image
from support import compute_max_abs_error, needs_fused
from yuv_reference import (
    COLOR_SPACES,
    MAX_ROUNDING_ERROR,
    YUV_FORMATS,
    decode_yuv,
    encode_yuv,
    make_random_yuv,
    pack_planes,
)

from i2i import PictureError
from i2i.images.pixel_formats import PIXEL_LAYOUTS, FrameFormat
from i2i.runtime import conversions
from i2i.runtime.conversions import convert_from_rgb, convert_to_rgb

SIZES = [(1, 1), (2, 2), (1, 16), (3, 15), (4, 17), (7, 33), (6, 46)]


@pytest.fixture(params=[pytest.param("kernels", marks=needs_fused), "numpy"], autouse=True)
def implementation(request, monkeypatch):
    if request.param == "numpy":
        monkeypatch.setattr(conversions, "_load_kernel", lambda layout, direction: None)
    else:
        assert conversions._load_kernel(PIXEL_LAYOUTS["bgr"], "to_rgb")


@pytest.mark.parametrize("pixel_format", YUV_FORMATS)
@pytest.mark.parametrize("color_space", COLOR_SPACES, ids=str)
def test_yuv_conversions_match_standard_equations(pixel_format, color_space, make_random_image):
    frame_format = FrameFormat(pixel_format, *color_space)
    for size in SIZES:
        yuv, rgb = make_random_yuv(*size), make_random_image(*size)
        actual = convert_to_rgb(pack_planes(pixel_format, *yuv), frame_format)
        assert compute_max_abs_error(actual, decode_yuv(*yuv, *color_space)) < MAX_ROUNDING_ERROR
        expected = pack_planes(pixel_format, *encode_yuv(rgb, *color_space))
        errors = map(compute_max_abs_error, convert_from_rgb(rgb, frame_format), expected)
        assert max(errors) < MAX_ROUNDING_ERROR


@pytest.mark.parametrize(("matrix", "full_range"), COLOR_SPACES)
def test_yuv_conversions_match_ffmpeg(matrix, full_range, make_random_image):
    """The colors are constant in 2x2 blocks, so FFmpeg's chroma filter has no effect."""
    colors = make_random_image(16, 32)
    frame_format = FrameFormat("i420", matrix, full_range)
    y, u, v = convert_from_rgb(colors.repeat(2, 0).repeat(2, 1), frame_format)
    space, value_range = f"ITU{matrix[2:]}", "JPEG" if full_range else "MPEG"
    encoded = av.VideoFrame.from_ndarray(colors, "rgb24").reformat(
        format="yuv444p", dst_colorspace=space, dst_color_range=value_range
    )
    samples = np.stack([y[::2, ::2], u, v])
    assert compute_max_abs_error(samples, encoded.to_ndarray()) <= 1
    decoded = av.VideoFrame.from_ndarray(samples, "yuv444p").reformat(
        format="rgb24", src_colorspace=space, src_color_range=value_range
    )
    actual = convert_to_rgb((y, u, v), frame_format)[::2, ::2]
    assert compute_max_abs_error(actual, decoded.to_ndarray()) <= 1


@pytest.mark.parametrize("pixel_format", ["nv12", "nv21"])
def test_chroma_order_matches_opencv(pixel_format):
    y, u, v = make_random_yuv(8, 20)
    y, chroma = y.clip(16, 235), np.dstack([u, v])
    expected = cv2.cvtColorTwoPlane(
        y, chroma, getattr(cv2, f"COLOR_YUV2RGB_{pixel_format.upper()}")
    )
    actual = convert_to_rgb((y, chroma), FrameFormat(pixel_format))
    assert compute_max_abs_error(actual, expected) <= 1


def test_gray_matches_pillow(make_random_image):
    rgb = make_random_image(9, 35)
    (gray,) = convert_from_rgb(rgb, FrameFormat("gray"))
    assert compute_max_abs_error(gray, Image.fromarray(rgb).convert("L")) <= 1
    ramp = np.arange(256, dtype=np.uint8)[None]
    replicated = convert_to_rgb([ramp], FrameFormat("gray"))
    assert np.array_equal(replicated, np.dstack([ramp] * 3))
    assert np.array_equal(convert_from_rgb(replicated, FrameFormat("gray"))[0], ramp)


@pytest.mark.parametrize("pixel_format", PIXEL_LAYOUTS)
@pytest.mark.parametrize("touches_end", [False, True])
def test_conversions_stay_within_their_planes(pixel_format, touches_end, make_random_image):
    def copy_to_guarded(array):
        guarded = allocate_guarded(array.size, touches_end).reshape(array.shape)
        guarded[...] = array
        return guarded

    frame_format = FrameFormat(pixel_format)
    for size in SIZES:
        rgb, alpha_source = make_random_image(*size), None
        if frame_format.layout.has_alpha:
            alpha_source = copy_to_guarded(np.dstack([rgb, rgb[..., 1]]))
        expected = convert_from_rgb(rgb, frame_format, None, alpha_source)
        planes = [copy_to_guarded(np.zeros_like(plane)) for plane in expected]
        convert_from_rgb(copy_to_guarded(rgb), frame_format, planes, alpha_source)
        assert all(map(np.array_equal, planes, expected))
        assert np.array_equal(*(convert_to_rgb(p, frame_format) for p in (planes, expected)))


def test_planes_of_wrong_shape_or_type_are_rejected():
    y, u, v = make_random_yuv(5, 7)
    for planes in ((y, u), (y, u, v, v), (y, u[:2], v[:2]), (y, u, v.astype(np.uint16))):
        with pytest.raises(PictureError, match=r"give uint8 as \(5, 7\) and \(3, 4\) and \(3, 4\)"):
            convert_to_rgb(planes, FrameFormat("i420"))
