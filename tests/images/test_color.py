"""Inputs are encoded here with Little CMS and the standards' formulas, and must decode to sRGB."""

import io
import struct
import zlib
from fractions import Fraction

import av
import imagecodecs
import numpy as np
import pillow_heif
import pytest
import tifffile
from cli_runner import call_cli
from PIL import Image, ImageCms, PngImagePlugin
from PIL.ExifTags import IFD
from support import compute_max_abs_error, save_image

from i2i import Translator
from i2i.images import read_image, read_image_sequence, write_image_sequence
from i2i.images.decode import convert_pil_image
from i2i.pipelines.live.camera import Camera
from i2i.pipelines.live.sources import CameraSource
from i2i.pipelines.video.translate import translate_video
from i2i.runtime.frame_processor import FrameProcessor

# All are below the knee of the HDR roll-off.
COLORS = np.array([(200, 60, 50), (70, 150, 70), (60, 80, 180), (224, 172, 140), (32, 32, 32)])
PATCHES = np.tile(COLORS.repeat(32, 0), (64, 1, 1))
D65 = (0.3127, 0.329, 1)
PRIMARIES = {
    1: ((0.64, 0.33), (0.3, 0.6), (0.15, 0.06)),
    5: ((0.64, 0.33), (0.29, 0.6), (0.15, 0.06)),
    9: ((0.708, 0.292), (0.17, 0.797), (0.131, 0.046)),
    11: ((0.68, 0.32), (0.265, 0.69), (0.15, 0.06)),
    12: ((0.68, 0.32), (0.265, 0.69), (0.15, 0.06)),
    "adobe": ((0.64, 0.33), (0.21, 0.71), (0.15, 0.06)),
}
BT2020_LUMA = np.array([0.2627, 0.678, 0.0593])
CODES = [(12, 13), (9, 13), (11, 4), (5, 13), (1, 8), (9, 16), (12, 16), (1, 16), (9, 18)]


def make_linear_profile(primaries):
    white = (0.314, 0.351, 1) if primaries == 11 else D65
    xy_y = [value for xy in PRIMARIES[primaries] for value in (*xy, 1)]
    return imagecodecs.cms_profile("rgb", whitepoint=white, primaries=xy_y, gamma=1.0)


def to_linear(srgb, primaries):
    profiles = imagecodecs.cms_profile("srgb"), make_linear_profile(primaries)
    signal = (srgb / 255).astype(np.float32)
    linear = imagecodecs.cms_transform(signal, *profiles, colorspace="rgb", intent=1)
    return linear.astype(float).clip(1e-9)


def encode_signal(linear, transfer):
    if transfer == 16:
        power = (linear * 203 / 10_000) ** 0.1593017578125
        return ((0.8359375 + 18.8515625 * power) / (1 + 18.6875 * power)) ** 78.84375
    if transfer == 18:
        display = linear * 203 / 1000
        scene = display * (display @ BT2020_LUMA)[..., None] ** (1 / 1.2 - 1)
        upper = 0.17883277 * np.log(np.maximum(12 * scene - 0.28466892, 1e-9)) + 0.55991073
        return np.where(scene <= 1 / 12, np.sqrt(3 * scene), upper)
    if transfer == 13:
        return np.where(linear < 0.0031308, 12.92 * linear, 1.055 * linear ** (1 / 2.4) - 0.055)
    return linear ** {4: 1 / 2.2, 8: 1}[transfer]


def quantize(signal, bit_depth):
    return np.rint(signal.clip(0, 1) * (2**bit_depth - 1)).astype("u1" if bit_depth == 8 else "u2")


def write_png(path, samples, cicp):
    data, chunk = imagecodecs.png_encode(samples), b"cICP" + bytes(cicp)
    chunk = struct.pack(">I", 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
    path.write_bytes(data[:33] + chunk + data[33:])
    return path


def write_avif(path, signal, primaries, transfer, bit_depth=10):
    codes = {"primaries": primaries, "transfer": transfer, "bitspersample": bit_depth}
    path.write_bytes(imagecodecs.avif_encode(quantize(signal, bit_depth), 100, speed=10, **codes))
    return path


def get_patch_colors(rgb):
    return np.asarray(rgb)[32, 16::32, :3]


@pytest.mark.parametrize("suffix", [".png", ".avif", ".heic"])
@pytest.mark.parametrize(("primaries", "transfer"), CODES)
def test_color_codes_are_converted_to_srgb(tmp_path, suffix, primaries, transfer):
    path, signal = tmp_path / f"in{suffix}", encode_signal(to_linear(PATCHES, primaries), transfer)
    if suffix == ".png":
        write_png(path, quantize(signal, 16), (primaries, transfer, 0, 1))
    elif suffix == ".avif":
        write_avif(path, signal, primaries, transfer)
    else:
        heif = pillow_heif.from_bytes("RGB;16", (160, 64), quantize(signal, 16).tobytes())
        codes = {"color_primaries": primaries, "transfer_characteristics": transfer}
        heif.save(path, quality=-1, chroma=444, matrix_coefficients=0, **codes)
    assert compute_max_abs_error(get_patch_colors(read_image(path).rgb), COLORS) <= 2
    if suffix != ".heic":  # Pillow decodes to 8 bits, which leaves PQ and linear codes coarse
        for source in (path, io.BytesIO(path.read_bytes())):
            with Image.open(source) as image:
                actual = convert_pil_image(image).to_8_bits().rgb
            assert np.abs(get_patch_colors(actual).astype(int) - COLORS).mean() < 3


@pytest.mark.parametrize("bit_depth", [8, 12])
def test_avif_color_codes_apply_at_each_bit_depth_with_alpha(tmp_path, bit_depth):
    signal = np.dstack([encode_signal(to_linear(PATCHES, 12), 13), np.full((64, 160), 0.2)])
    image = read_image(write_avif(tmp_path / "in.avif", signal, 12, 13, bit_depth))
    assert (
        compute_max_abs_error(get_patch_colors(image.rgb), COLORS) <= 2
        and (image.alpha == 51).all()
    )


def test_narrow_range_png_is_expanded(tmp_path):
    samples = np.rint(16 + 219 * PATCHES / 255).astype(np.uint8)
    path = write_png(tmp_path / "in.png", samples, (1, 13, 0, 0))
    assert compute_max_abs_error(get_patch_colors(read_image(path).rgb), COLORS) <= 1


def test_hdr_white_stays_near_white_and_highlights_stay_distinct(tmp_path):
    linear = np.array([0.871, 1, 2, 5, 49])[None, :, None].repeat(3, 2)  # the first is sRGB's 240
    path = write_png(tmp_path / "in.png", quantize(encode_signal(linear, 16), 16), (9, 16, 0, 1))
    actual = read_image_sequence(path).frames[0].rgb[0, :, 0] / 257
    assert 236 < actual[0] <= 240 < actual[1] and (np.diff(actual) > 0).all() and actual[-1] > 254


@pytest.mark.parametrize("is_full_range", [False, True])
@pytest.mark.parametrize("transfer", [13, 16, 18])
def test_hdr_video_is_converted_to_srgb(tmp_path, transfer, is_full_range):
    signal = encode_signal(to_linear(PATCHES, 9), transfer)
    luma = signal @ BT2020_LUMA
    chroma = np.array([(signal[..., 2] - luma) / 1.8814, (signal[..., 0] - luma) / 1.4746])
    planes = [64 + 876 * luma, *(512 + 896 * chroma)]
    if is_full_range:
        planes = [1023 * luma, *(512 + 1023 * chroma)]
    frame = av.VideoFrame(160, 64, "yuv444p10le")
    for plane, values in zip(frame.planes, planes, strict=True):
        np.frombuffer(plane, np.uint16).reshape(64, -1)[:, :160] = np.rint(values)
    with av.open(tmp_path / "in.mkv", "w") as output:
        stream = output.add_stream("ffv1", Fraction(25))
        context = stream.codec_context
        context.width, context.height, context.pix_fmt = 160, 64, frame.format.name
        context.color_primaries, context.color_trc = 9, transfer
        context.colorspace, context.color_range = 9, 1 + is_full_range
        output.mux([*stream.encode(frame), *stream.encode(None)])
    translate_video(tmp_path / "in.mkv", tmp_path / "out.mp4", FrameProcessor(np.copy), quality=100)
    with av.open(tmp_path / "out.mp4") as result:
        actual = next(result.decode(video=0)).to_ndarray(format="rgb24")
    assert compute_max_abs_error(get_patch_colors(actual), COLORS) <= 1
    with Camera(CameraSource(str(tmp_path / "in.mkv"))) as camera:
        assert (
            compute_max_abs_error(get_patch_colors(camera.take_frame(60).bgr[..., ::-1]), COLORS)
            <= 1
        )


def test_icc_profile_is_identified_by_content_not_by_name(tmp_path):
    profile = make_linear_profile(1)
    old_name, new_name = (text.encode("utf-16-be") for text in ("RGB built-in", "sRGB IEC6196"))
    assert old_name in profile
    samples = quantize(to_linear(PATCHES, 1), 16)
    tifffile.imwrite(tmp_path / "in.tif", samples, iccprofile=profile.replace(old_name, new_name))
    assert compute_max_abs_error(get_patch_colors(read_image(tmp_path / "in.tif").rgb), COLORS) <= 1


def test_srgb_profile_changes_no_sample(tmp_path):
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    expected = np.random.default_rng(0).integers(0, 65536, (8, 8, 3), np.uint16)
    tifffile.imwrite(tmp_path / "in.tif", expected, iccprofile=profile)
    assert np.array_equal(read_image_sequence(tmp_path / "in.tif").frames[0].rgb, expected)


def test_png_calibration_is_applied_for_other_formats(tmp_path):
    chunks = PngImagePlugin.PngInfo()
    chunks.add(b"gAMA", struct.pack(">I", 100_000))
    chromaticities = np.rint(100_000 * np.array([D65[:2], *PRIMARIES[9]]))
    chunks.add(b"cHRM", chromaticities.astype(">u4").tobytes())
    source = save_image(tmp_path / "in.png", quantize(to_linear(PATCHES, 9), 8), pnginfo=chunks)
    for name in ("out.bmp", "out.png"):
        write_image_sequence(tmp_path / name, read_image_sequence(source))
        assert compute_max_abs_error(get_patch_colors(read_image(tmp_path / name).rgb), COLORS) <= 3


def test_adobe_rgb_named_in_exif_is_converted(tmp_path):
    exif = Image.Exif()
    exif[IFD.Exif] = {0xA001: 0xFFFF, IFD.Interop: {1: "R03"}}
    samples = quantize(to_linear(PATCHES, "adobe") ** (256 / 563), 8)
    path = save_image(tmp_path / "in.jpg", samples, exif=exif, quality=100, subsampling=0)
    assert compute_max_abs_error(get_patch_colors(read_image(path).rgb), COLORS) <= 3


def make_cutout(rgb, hidden_value):
    is_visible = np.hypot(*np.ogrid[-20:21, -25:26])[..., None] < 17
    return np.dstack([np.where(is_visible, rgb, hidden_value), 255 * is_visible]).astype(np.uint8)


@pytest.mark.parametrize("options", [(), ("--format", "webp"), ("--max-size", 30)])
def test_color_under_alpha_zero_does_not_reach_visible_pixels(tmp_path, make_random_image, options):
    rgb = make_random_image(41, 51)
    for hidden_value in (0, 255):
        save_image(tmp_path / f"in/{hidden_value}.png", make_cutout(rgb, hidden_value))
    call_cli("run", "in", "-o", "out", *options, cwd=tmp_path, check=True)
    first, second = (np.asarray(Image.open(path)) for path in tmp_path.glob("out/[!.]*"))
    assert np.array_equal(first[first[..., 3] > 0], second[first[..., 3] > 0])


def test_translator_ignores_color_under_alpha_zero(make_random_image):
    rgb, translate = make_random_image(41, 51), Translator()
    images = [Image.fromarray(make_cutout(rgb, hidden_value)) for hidden_value in (0, 255)]
    first, second = (np.asarray(translate(image)) for image in images)
    assert np.array_equal(first[first[..., 3] > 0], second[first[..., 3] > 0])
