import struct
import zlib
from dataclasses import replace

import cv2
import numpy as np
import pillow_heif
import pytest
import tifffile
from PIL import Image, ImageCms, PngImagePlugin
from support import compute_max_abs_error, save_image

from i2i import PictureError
from i2i.images import (
    DecodedImage,
    ImageSequence,
    read_image,
    read_image_sequence,
    write_image,
    write_image_sequence,
)
from i2i.images.file_formats import FORMATS

# How the stored pixels look for each EXIF orientation, given the displayed image.
STORE_BY_ORIENTATION = {
    1: lambda rgb: rgb,
    2: np.fliplr,
    3: lambda rgb: np.rot90(rgb, 2),
    4: np.flipud,
    5: lambda rgb: rgb.swapaxes(0, 1),
    6: np.rot90,
    7: lambda rgb: np.rot90(rgb, 2).swapaxes(0, 1),
    8: lambda rgb: np.rot90(rgb, -1),
}


@pytest.mark.parametrize("suffix", [".png", ".tif"])
@pytest.mark.parametrize("orientation", STORE_BY_ORIENTATION)
def test_read_image_applies_orientation_once(tmp_path, make_random_image, orientation, suffix):
    expected, exif = make_random_image(6, 9), Image.Exif()
    exif[0x0112] = orientation
    image = read_image(
        save_image(tmp_path / f"in{suffix}", STORE_BY_ORIENTATION[orientation](expected), exif=exif)
    )
    assert np.array_equal(image.rgb, expected)
    write_image(tmp_path / "out.png", image)
    assert not Image.open(tmp_path / "out.png").getexif()


@pytest.mark.parametrize("suffix", [".png", ".tif"])
def test_read_image_scales_16_bit_gray(tmp_path, suffix):
    ramp = np.arange(256, dtype=np.uint16)[None]
    rgb = read_image(save_image(tmp_path / f"ramp{suffix}", ramp * 257)).rgb
    assert np.array_equal(rgb, np.dstack([ramp] * 3))


def make_swapped_profile():
    """sRGB's profile with its red and blue primaries swapped, which must swap those channels."""
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    return srgb.replace(b"rXYZ", b"????").replace(b"bXYZ", b"rXYZ").replace(b"????", b"bXYZ")


@pytest.mark.parametrize(
    ("max_value", "options"),
    [(4095, {"bitspersample": 12}), (65535, {"photometric": "miniswhite"})],
)
def test_read_image_uses_the_black_and_white_points_of_a_gray_tiff(tmp_path, max_value, options):
    ramp = np.linspace(0, 1, 64).reshape(8, 8)
    stored = 1 - ramp if "photometric" in options else ramp
    tifffile.imwrite(tmp_path / "in.tif", np.rint(stored * max_value).astype(np.uint16), **options)
    assert compute_max_abs_error(read_image(tmp_path / "in.tif").rgb[..., 0], 255 * ramp) < 0.6


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".webp"])
def test_read_image_tolerates_corrupt_exif(tmp_path, make_random_image, suffix):
    orientation_tag = struct.pack(">HHIHH", 0x0112, 3, 1, 6, 0)
    resolution_as_text = struct.pack(">HHI4s", 0x011A, 2, 3, b"72")
    mistyped = b"MM\0*\0\0\0\x08\0\x02" + orientation_tag + resolution_as_text + bytes(4)
    for exif, size in ((mistyped, (6, 9)), (b"no tags at all", (9, 6))):
        path = save_image(
            tmp_path / f"in{suffix}", make_random_image(6, 9), exif=b"Exif\0\0" + exif
        )
        assert read_image(path).size == size


def test_read_image_applies_an_icc_profile(tmp_path):
    pixels = np.full((2, 2, 3), (200, 90, 30), np.uint8)
    path = save_image(tmp_path / "in.png", pixels, icc_profile=make_swapped_profile())
    assert compute_max_abs_error(read_image(path).rgb[0, 0], (30, 90, 200)) <= 1


def test_round_trip_keeps_palette_transparency(tmp_path):
    image = Image.fromarray(np.array([[0, 1]], np.uint8))
    image.putpalette([255, 0, 0, 0, 0, 255])
    image.save(tmp_path / "in.png", transparency=0)
    write_image(tmp_path / "out.png", read_image(tmp_path / "in.png"))
    assert np.array_equal(Image.open(tmp_path / "out.png"), [[[255, 0, 0, 0], [0, 0, 255, 255]]])


def test_write_image_rejects_a_format_without_alpha(tmp_path, make_random_image):
    with pytest.raises(PictureError, match="transparency"):
        write_image(
            tmp_path / "out.jpg",
            DecodedImage(make_random_image(2, 2), make_random_image(2, 2)[..., 0]),
        )


def test_write_sequence_rejects_a_format_without_frames(tmp_path, make_random_image):
    other_frames = [Image.fromarray(make_random_image(4, 4))]
    sequence = read_image_sequence(
        save_image(
            tmp_path / "in.gif", make_random_image(4, 4), save_all=True, append_images=other_frames
        )
    )
    with pytest.raises(PictureError, match="lose its frames"):
        write_image_sequence(tmp_path / "out.jpg", sequence)


@pytest.mark.parametrize("source", [".gif", ".webp", ".png"])
@pytest.mark.parametrize("target", [".gif", ".webp", ".png"])
def test_round_trip_keeps_animation_frames_timing_and_alpha(tmp_path, source, target):
    frames = np.zeros((3, 8, 12, 4), np.uint8)
    for index, frame in enumerate(frames):
        frame[2:6, 3 * index : 3 * index + 4] = (200, 40 * index, 90, 255)
    options = {"append_images": [Image.fromarray(frame) for frame in frames[1:]], "save_all": True}
    options |= {"duration": [40, 250, 70], "loop": 0, "lossless": True}
    options |= {"disposal": 2} if source == ".gif" else {}
    sequence = read_image_sequence(save_image(tmp_path / f"in{source}", frames[0], **options))
    write_image_sequence(tmp_path / f"out{target}", sequence, quality=100)
    output = Image.open(tmp_path / f"out{target}")
    assert (output.n_frames, output.info["loop"]) == (3, 0)
    for index, duration in enumerate(options["duration"]):
        output.seek(index)
        actual = np.asarray(output.convert("RGBA"))
        assert np.array_equal(actual * (actual[..., 3:] > 0), frames[index])
        assert output.info["duration"] == duration


def test_round_trip_keeps_tiff_pages(tmp_path, make_random_image):
    pages = [make_random_image(5, 7), make_random_image(9, 4)]
    options = {"save_all": True, "append_images": [Image.fromarray(pages[1])], "dpi": (300, 300)}
    write_image_sequence(
        tmp_path / "out.tif",
        read_image_sequence(save_image(tmp_path / "in.tif", pages[0], **options)),
    )
    np.testing.assert_equal(
        cv2.imreadmulti(str(tmp_path / "out.tif"))[1], [rgb[..., ::-1] for rgb in pages]
    )
    assert Image.open(tmp_path / "out.tif").info["dpi"] == (300, 300)


@pytest.mark.parametrize("suffix", [".png", ".tif"])
@pytest.mark.parametrize("channels", [3, 4])
def test_round_trip_keeps_16_bit_color(tmp_path, suffix, channels):
    bgr = np.random.default_rng(0).integers(0, 65536, (6, 9, channels), np.uint16)
    cv2.imwrite(str(source := tmp_path / f"in{suffix}"), bgr)
    assert compute_max_abs_error(read_image(source).rgb, bgr[..., 2::-1] / 257) <= 0.5
    for target in (tmp_path / "out.png", tmp_path / "out.tif"):
        write_image_sequence(target, read_image_sequence(source))
        assert np.array_equal(cv2.imread(str(target), cv2.IMREAD_UNCHANGED), bgr)


def test_read_sequence_keeps_16_bits_of_an_interlaced_png(tmp_path):
    """With one pixel, interlacing changes nothing but the header's flag."""
    pixel = np.array([[[1000, 30001, 65000]]], np.uint16)
    data = bytearray(cv2.imencode(".png", pixel[..., ::-1])[1])
    data[28] = 1
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    (tmp_path / "in.png").write_bytes(data)
    assert np.array_equal(read_image_sequence(tmp_path / "in.png").frames[0].rgb, pixel)


@pytest.mark.parametrize("orientation", STORE_BY_ORIENTATION)
def test_read_sequence_orients_a_16_bit_tiff_and_applies_its_profile(tmp_path, orientation):
    expected = np.random.default_rng(0).integers(9000, 60000, (4, 6, 3), np.uint16)
    tags = {"extratags": [(274, "H", 1, orientation)], "iccprofile": make_swapped_profile()}
    tifffile.imwrite(
        tmp_path / "in.tif", STORE_BY_ORIENTATION[orientation](expected), photometric="rgb", **tags
    )
    actual = read_image_sequence(tmp_path / "in.tif").frames[0].rgb
    assert compute_max_abs_error(actual, expected[..., ::-1]) < 100


def test_round_trip_orients_a_heic(tmp_path, make_random_image):
    expected, exif = make_random_image(64, 96), Image.Exif()
    exif[0x0112] = 6
    lossless = {"quality": -1, "chroma": 444, "matrix_coefficients": 0}
    heif = pillow_heif.from_pillow(Image.fromarray(STORE_BY_ORIENTATION[6](expected)))
    heif.save(tmp_path / "in.HEIC", exif=exif.tobytes(), **lossless)
    write_image_sequence(
        tmp_path / "out.heic", read_image_sequence(tmp_path / "in.HEIC"), quality=100
    )
    assert np.array_equal(pillow_heif.open_heif(tmp_path / "out.heic"), expected)


def test_read_sequence_converts_a_10_bit_display_p3_heic_to_srgb(tmp_path):
    """sRGB's (200, 90, 30) is (187, 97, 48) in Display P3."""
    p3 = np.full((64, 64, 3), (187, 97, 48), np.uint16) * 257
    codes = {"color_primaries": 12, "transfer_characteristics": 13}
    pillow_heif.from_bytes("RGB;16", (64, 64), p3.tobytes()).save(
        tmp_path / "in.heic", quality=95, **codes
    )
    sequence = read_image_sequence(tmp_path / "in.heic")
    assert compute_max_abs_error(sequence.frames[0].rgb[32, 32] / 257, (200, 90, 30)) < 4
    write_image_sequence(tmp_path / "out.heic", sequence)
    assert pillow_heif.open_heif(tmp_path / "out.heic").info["bit_depth"] == 10


@pytest.mark.parametrize(("mode", "options"), [("CMYK", {}), ("RGB", {"progressive": True})])
def test_read_image_decodes_cmyk_and_progressive_jpeg(tmp_path, mode, options):
    Image.new("RGB", (16, 16), (200, 90, 30)).convert(mode).save(tmp_path / "in.jpg", **options)
    assert compute_max_abs_error(read_image(tmp_path / "in.jpg").rgb[8, 8], (200, 90, 30)) <= 2


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".webp", ".avif", ".tif", ".heic"])
def test_round_trip_drops_the_location(tmp_path, make_random_image, suffix):
    exif = Image.Exif()
    exif.get_ifd(0x8825)[18] = "NEAR-HOME"
    source = save_image(
        tmp_path / "in.jpg",
        make_random_image(64, 64),
        exif=exif,
        xmp=b"NEAR-HOME",
        comment="NEAR-HOME",
    )
    write_image_sequence(tmp_path / f"out{suffix}", read_image_sequence(source))
    assert b"NEAR-HOME" in source.read_bytes()
    assert b"NEAR-HOME" not in (tmp_path / f"out{suffix}").read_bytes()


def test_round_trip_keeps_png_gamma(tmp_path, make_random_image):
    chunks = PngImagePlugin.PngInfo()
    chunks.add(b"gAMA", struct.pack(">I", 100_000))
    pixels = make_random_image(3, 3)
    write_image_sequence(
        tmp_path / "out.png",
        read_image_sequence(save_image(tmp_path / "in.png", pixels, pnginfo=chunks)),
    )
    output = Image.open(tmp_path / "out.png")
    assert output.info["gamma"] == 1 and np.array_equal(output, pixels)


def test_resize_does_not_bleed_hidden_colors():
    rgb, alpha = np.full((8, 8, 3), (0, 255, 0), np.uint8), np.zeros((8, 8), np.uint8)
    rgb[:, :3], alpha[:, :3] = (200, 0, 0), 255
    actual = DecodedImage(rgb, alpha).resize(4, 4)
    assert not actual.rgb[actual.alpha > 0][:, 1].any()


def test_read_sequence_rejects_too_many_pixels_before_decoding(tmp_path):
    frame = b"\x2c" + struct.pack("<4HB", 0, 0, 1, 1, 0) + b"\x02\x02\x44\x01\x00"
    screen = b"GIF89a" + struct.pack("<2H3B", 5000, 5000, 0x80, 0, 0) + bytes(6)
    (tmp_path / "in.gif").write_bytes(screen + frame * 100 + b";")
    with pytest.raises(PictureError, match="megapixels in total"):
        read_image_sequence(tmp_path / "in.gif")


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".webp", ".tif", ".bmp", ".gif", ".avif"])
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_read_image_rejects_a_truncated_file(tmp_path, make_random_image, suffix):
    path = save_image(tmp_path / f"in{suffix}", make_random_image(64, 64))
    data = path.read_bytes()
    for fraction in (0, 0.001, 0.01, 0.3, 0.9):
        path.write_bytes(data[: int(len(data) * fraction)])
        with pytest.raises(PictureError, match="corrupt"):
            read_image(path)


def test_read_image_rejects_a_huge_image_by_its_header(tmp_path, make_random_image):
    data = bytearray(save_image(tmp_path / "in.png", make_random_image(1, 1)).read_bytes())
    data[16:24] = struct.pack(">II", 50_000, 50_000)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    (tmp_path / "in.png").write_bytes(data)
    with pytest.raises(PictureError, match="megapixels"):
        read_image(tmp_path / "in.png")


def test_write_image_keeps_the_old_file_on_failure(tmp_path):
    (tmp_path / "out.webp").write_text("old")
    with pytest.raises(PictureError, match="cannot write"):
        write_image(tmp_path / "out.webp", DecodedImage(np.zeros((1, 20_000, 3), np.uint8)))
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


@pytest.mark.parametrize("size", [(1, 1), (33, 70)])
@pytest.mark.parametrize("image_format", FORMATS, ids=lambda image_format: image_format.name)
def test_round_trip_keeps_what_each_format_declares(tmp_path, image_format, size):
    dtype, max_value = (np.uint16, 65535) if image_format.has_16_bits else (np.uint8, 255)
    colors = [(0.8, 0.3, 0.1), (0.1, 0.5, 0.9)][: 2 if image_format.sequence_kind else 1]
    alpha = np.full(size, max_value, dtype) if image_format.has_alpha else None
    for sample_dtype in {dtype, np.uint8}:
        frames = [
            DecodedImage(np.full((*size, 3), np.multiply(color, max_value), dtype), alpha)
            for color in colors
        ]
        frames = frames if sample_dtype == dtype else [frame.to_8_bits() for frame in frames]
        if image_format.sequence_kind == "animation":
            frames = [replace(frame, duration_ms=50).to_8_bits() for frame in frames]
        write_image_sequence(
            path := tmp_path / f"out{image_format.suffixes[0]}", ImageSequence(frames)
        )
        for expected, actual in zip(frames, read_image_sequence(path).frames, strict=True):
            assert (actual.rgb.dtype, actual.duration_ms) == (
                expected.rgb.dtype,
                expected.duration_ms,
            )
            assert compute_max_abs_error(actual.to_8_bits().rgb, expected.to_8_bits().rgb) <= 4


@pytest.mark.parametrize("is_16_bit", [False, True])
@pytest.mark.parametrize("image_format", FORMATS, ids=lambda image_format: image_format.name)
@pytest.mark.filterwarnings("ignore")
def test_read_sequence_decodes_corrupt_bytes_or_raises_picture_error(
    tmp_path, make_random_image, image_format, is_16_bit
):
    random, path = np.random.default_rng(0), tmp_path / f"in{image_format.suffixes[0]}"
    images = [
        make_random_image(16, 24) * np.uint16(257) if is_16_bit else make_random_image(16, 24)
        for _ in range(2)
    ]
    duration = 50 if image_format.sequence_kind == "animation" else None
    frames = [DecodedImage(rgb, None, duration) for rgb in images]
    frame_count = 2 if image_format.sequence_kind and not is_16_bit else 1
    write_image_sequence(path, ImageSequence(frames[:frame_count]))
    original, error_count = np.frombuffer(path.read_bytes(), np.uint8), 0
    for _ in range(60):
        corrupt = original.copy()
        corrupt[random.integers(min(len(original), 300), size=4)] = random.integers(256, size=4)
        path.write_bytes(corrupt.tobytes())
        try:
            assert all(frame.rgb.shape[2] == 3 for frame in read_image_sequence(path).frames)
        except PictureError:
            error_count += 1
    assert error_count
