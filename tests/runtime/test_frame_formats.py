"""`Translator` and `Stream` on frames in other formats than 8-bit RGB."""

import numpy as np
import pytest
import torch
from PIL import Image
from support import compute_max_abs_error
from yuv_reference import (
    MAX_ROUNDING_ERROR,
    YUV_FORMATS,
    decode_yuv,
    encode_yuv,
    make_random_yuv,
    pack_planes,
)

from i2i import PictureError, Translator


@pytest.fixture(scope="module")
def translate(model_path):
    return Translator(model_path, threads=1)


def pad_rows(plane):
    padded = np.full((len(plane), plane.shape[1] + 5, *plane.shape[2:]), 7, plane.dtype)
    padded[:, :-5] = plane
    return padded[:, :-5]


def stack_planes(planes):
    return np.concatenate([plane.ravel() for plane in planes]).reshape(-1, planes[0].shape[1])


@pytest.mark.parametrize("pixel_format", YUV_FORMATS)
def test_yuv_planes_translate_as_their_rgb(translate, pixel_format):
    yuv, color_space = make_random_yuv(13, 19), ("bt709", True)
    options = {"pixel_format": pixel_format, "yuv_matrix": "bt709", "full_range": True}
    rgb = np.rint(decode_yuv(*yuv, *color_space)).astype(np.uint8)
    expected = pack_planes(pixel_format, *encode_yuv(translate(rgb), *color_space))
    planes = [pad_rows(plane) for plane in pack_planes(pixel_format, *yuv)]
    actual = translate(planes, **options)
    assert max(map(compute_max_abs_error, actual, expected)) < MAX_ROUNDING_ERROR
    assert all(map(np.array_equal, translate.stream(**options)(planes), actual))
    assert translate(planes, out=planes, **options) is planes
    assert all(map(np.array_equal, planes, actual))
    assert all((plane.base[:, -5:] == 7).all() for plane in planes)


@pytest.mark.parametrize("pixel_format", YUV_FORMATS)
def test_stacked_yuv_array_matches_its_planes(translate, pixel_format):
    planes = pack_planes(pixel_format, *make_random_yuv(10, 18))  # I420's V starts in mid-row
    expected = stack_planes(translate(planes, pixel_format=pixel_format))
    for stacked in (stack_planes(planes), pad_rows(stack_planes(planes))):
        assert np.array_equal(translate(stacked, pixel_format=pixel_format), expected)
        assert translate(stacked, pixel_format=pixel_format, out=stacked) is stacked
        assert np.array_equal(stacked, expected)


def test_yuv_planes_may_have_any_strides(translate):
    """Android's YUV_420_888 gives U and V as views of one interleaved plane."""
    y, u, v = make_random_yuv(8, 20)
    expected, chroma = translate((y, u, v), pixel_format="i420"), np.dstack([v, u])
    planes = (y[::-1].copy()[::-1], chroma[..., 1], chroma[..., 0])
    translate(planes, pixel_format="i420", out=planes)
    assert all(map(np.array_equal, planes, expected))


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
@pytest.mark.parametrize("size", [(9, 21), (2, 9, 21), (0, 9, 21)])
def test_four_channels_keep_their_alpha(translate, dtype, size):
    rgba = np.random.default_rng(0).integers(0, np.iinfo(dtype).max, (*size, 4), dtype)
    rgba[..., :3, :, 3] = 0  # screen captures leave the fourth byte zero
    expected = np.concatenate([translate(rgba[..., :3]), rgba[..., 3:]], -1)
    assert np.array_equal(translate(rgba), expected)
    order = [2, 1, 0, 3]
    bgra = rgba[..., order].copy()
    assert np.array_equal(translate(bgra, bgr=True), expected[..., order])
    assert translate(bgra, pixel_format="bgra", out=bgra) is bgra
    assert np.array_equal(bgra, expected[..., order])


def test_out_may_partly_overlap_an_image_with_alpha(translate):
    canvas = np.random.default_rng(0).integers(0, 256, (11, 21, 4), np.uint8)
    expected = translate(canvas[:-2])
    assert np.array_equal(translate(canvas[:-2], out=canvas[2:]), expected)


def test_gray_comes_back_as_luma(translate, make_random_image):
    gray = make_random_image(9, 21)[..., 0]
    expected = Image.fromarray(translate(np.dstack([gray] * 3))).convert("L")
    actual = translate(gray)
    assert compute_max_abs_error(actual, expected) <= 1
    assert np.array_equal(translate(gray[None, ..., None]), actual[None, ..., None])
    assert np.array_equal(translate.stream()(gray), actual)
    assert compute_max_abs_error(translate(gray.astype(np.uint16) * 257) / 257, actual) <= 1


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_floats_keep_their_type_and_precision(translate, dtype):
    rgba = np.random.default_rng(0).random((9, 21, 4)).astype(dtype)
    expected = translate(np.rint(rgba[..., :3].astype(float) * 65535).astype(np.uint16)) / 65535
    actual = translate(rgba)
    assert actual.dtype == dtype and np.array_equal(actual[..., 3], rgba[..., 3])
    assert np.array_equal(translate(rgba[..., :3]), actual[..., :3])
    assert compute_max_abs_error(actual[..., :3], expected) < max(np.finfo(dtype).eps, 1e-4)


def test_floats_are_clipped_near_their_range_and_rejected_beyond(translate):
    values = np.random.default_rng(0).random((9, 21, 3), np.float32)
    overshooting = values * 1.2 - 0.1
    assert np.array_equal(translate(overshooting), translate(overshooting.clip(0, 1)))
    for invalid in (values * 255, values * 2 - 1, np.where(values > 0.9, np.nan, values)):
        with pytest.raises(PictureError, match="scale them to 0 to 1"):
            translate(invalid)


class DlpackOnlyTensor:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def test_dlpack_tensors_are_read_and_written_in_place(translate, make_random_image):
    rgb = make_random_image(9, 21)
    expected = translate(rgb)
    assert np.array_equal(translate(DlpackOnlyTensor(rgb)), expected)
    channels_first = torch.from_numpy(rgb).permute(2, 0, 1).contiguous()
    view = channels_first.permute(1, 2, 0)
    assert translate(view, out=view) is view
    assert np.array_equal(channels_first.permute(1, 2, 0), expected)
    with pytest.raises(PictureError, match="through DLPack"):
        translate(torch.zeros(4, 4, 3, requires_grad=True))


Y, U, V = make_random_yuv(6, 8)


@pytest.mark.parametrize(
    ("frame", "options", "message"),
    [
        (Y, {"pixel_format": "yuy2"}, "use one of rgb, bgr"),
        (Y, {"pixel_format": "nv12", "yuv_matrix": "bt2020"}, "use one of bt601, bt709"),
        (Y, {"pixel_format": "nv12", "full_range": "limited"}, "True or False"),
        (Y, {"pixel_format": "nv12", "bgr": True}, "only pixel_format"),
        (Y, {"yuv_matrix": "bt709"}, "only to YUV frames"),
        (Y, {"pixel_format": "rgba"}, "has 1 channel"),
        (Y[:5], {"pixel_format": "nv12"}, "tuple of planes"),
        (Y[:, :7], {"pixel_format": "i420"}, "tuple of planes"),
        (Y.astype(np.uint16), {"pixel_format": "nv12"}, "give uint8"),
        ((), {"pixel_format": "nv12"}, "give uint8"),
        ((Y, U, V), {}, "pixel_format for the planes"),
        ((Y, U, V), {"pixel_format": "nv12"}, r"\(6, 8\) and \(3, 4, 2\)"),
        ((Y, U, V), {"pixel_format": "i420", "out": (Y, U)}, "out has 2 plane"),
        ((Y, U, V), {"pixel_format": "i420", "out": (Y, U, Y)}, "cannot write to out"),
        (Image.new("L", (4, 4)), {"pixel_format": "gray"}, "for arrays"),
        (np.broadcast_to(Y[0, 0], (10**6, 10**6)), {}, "GB of memory"),
    ],
)
def test_mismatched_frame_and_options_are_rejected(translate, frame, options, message):
    with pytest.raises(PictureError, match=message):
        translate(frame, **options)
