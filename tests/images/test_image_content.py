"""The content of an image file is kept, or a warning names it, or the file is rejected."""

import imagecodecs
import numpy as np
import pillow_heif
import pytest
import tifffile
from PIL import Image
from PIL.ExifTags import IFD
from PIL.ExifTags import Base as Tag
from support import compute_max_abs_error, save_image

from i2i import PictureError
from i2i.images import DecodedImage, ImageSequence, read_image_sequence, write_image_sequence

DATE_TAGS = {Tag.DateTimeOriginal: "2019:06:15 14:30:00", Tag.OffsetTimeOriginal: "+02:00"}
LOSSLESS_HEIF = {"quality": -1, "chroma": 444, "matrix_coefficients": 0}


@pytest.mark.parametrize("is_planar", [False, True])
@pytest.mark.parametrize("channel_count", [1, 2, 3, 4])
@pytest.mark.parametrize("dtype", ["uint16", "uint32", "float16", "float32", "float64"])
def test_tiff_sample_formats_decode_to_16_bits(tmp_path, dtype, channel_count, is_planar):
    if (dtype, channel_count) == ("uint32", 1):
        dtype = "float32"  # Pillow opens that one, and its range is taken as unknown
    signal = np.random.default_rng(0).random((6, 9, channel_count))
    stored = (signal * (np.iinfo(dtype).max if dtype[0] == "u" else 1)).astype(dtype)
    is_planar = is_planar and channel_count > 1
    tifffile.imwrite(
        tmp_path / "in.tif",
        np.moveaxis(np.rot90(stored), -1, 0) if is_planar else np.rot90(stored).squeeze(),
        photometric="rgb" if channel_count > 2 else "minisblack",
        extrasamples=["unassalpha"] * (channel_count in (2, 4)),
        planarconfig="separate" if is_planar else None,
        extratags=[(Tag.Orientation, "H", 1, 6)],
        resolution=(300, 300),
    )
    sequence = read_image_sequence(tmp_path / "in.tif")
    channels = {1: [0, 0, 0], 2: [0, 0, 0, 1], 3: [0, 1, 2], 4: [0, 1, 2, 3]}[channel_count]
    assert compute_max_abs_error(sequence.frames[0].samples / 65535, signal[..., channels]) < 5e-4
    assert sequence.dpi == (300, 300)


def test_tiff_with_mixed_sample_formats_keeps_every_page(tmp_path, make_random_image):
    rgb = make_random_image(5, 7)
    with tifffile.TiffWriter(tmp_path / "in.tif") as tiff:
        for page in (rgb, (rgb / 255).astype(np.float32)):
            tiff.write(page, photometric="rgb")
    actual = [frame.to_8_bits().rgb for frame in read_image_sequence(tmp_path / "in.tif").frames]
    assert np.array_equal(actual, [rgb, rgb])


@pytest.mark.parametrize("value", [40.0, np.nan])
def test_float_tiff_outside_unit_range_is_rejected(tmp_path, value):
    tifffile.imwrite(tmp_path / "in.tif", np.full((5, 7, 3), value, "f4"), photometric="rgb")
    with pytest.raises(PictureError, match="range is unknown"):
        read_image_sequence(tmp_path / "in.tif")


@pytest.mark.filterwarnings("ignore")
def test_corrupt_float_tiff_decodes_or_raises_picture_error(tmp_path):
    random, path = np.random.default_rng(0), tmp_path / "in.tif"
    tifffile.imwrite(path, random.random((5, 7, 3), np.float32), photometric="rgb")
    original, error_count = np.frombuffer(path.read_bytes(), np.uint8), 0
    for _ in range(300):
        corrupt = original.copy()
        corrupt[random.integers(4, 250, 3)] = random.integers(256, size=3)
        path.write_bytes(corrupt.tobytes())
        try:
            assert read_image_sequence(path).frames[0].rgb.shape[2] == 3
        except PictureError:
            error_count += 1
    assert error_count


def test_heif_keeps_every_image_or_names_the_omission(tmp_path, make_random_image, caplog):
    images, heif = (
        [make_random_image(64, 64), make_random_image(64, 96), make_random_image(96, 64)],
        pillow_heif.HeifFile(),
    )
    for rgb in images:
        heif.add_from_pillow(Image.fromarray(rgb)).info.update(LOSSLESS_HEIF)
    heif.save(tmp_path / "in.heic", primary_index=1, **LOSSLESS_HEIF)
    write_image_sequence(
        tmp_path / "out.heic", read_image_sequence(tmp_path / "in.heic"), quality=100
    )
    actual = pillow_heif.open_heif(tmp_path / "out.heic")
    np.testing.assert_equal(list(map(np.asarray, actual)), [images[1], images[0], images[2]])
    assert actual.primary_index == 0 and not caplog.text
    write_image_sequence(tmp_path / "out.png", read_image_sequence(tmp_path / "in.heic"))
    assert np.array_equal(Image.open(tmp_path / "out.png"), images[1])
    assert "leaves out 2 more" in caplog.text


@pytest.mark.parametrize(("mp_type", "expected_count"), [(0x020002, 2), (0x010001, 1), (0, 1)])
def test_jpeg_keeps_a_stereo_view_but_no_thumbnail(
    tmp_path, make_random_image, mp_type, expected_count
):
    options = {
        "save_all": True,
        "append_images": [Image.fromarray(make_random_image(8, 8))],
        "format": "MPO",
    }
    data = bytearray(
        save_image(path := tmp_path / "in.jpg", make_random_image(8, 8), **options).read_bytes()
    )
    second_entry = data.index((0x030000).to_bytes(4, "little"), data.index(b"MPF") + 50) + 16
    data[second_entry : second_entry + 4] = mp_type.to_bytes(4, "little")
    path.write_bytes(data)
    assert len(read_image_sequence(path).frames) == expected_count


def test_motion_photo_names_its_omitted_video(tmp_path, make_random_image, caplog):
    read_image_sequence(
        save_image(
            tmp_path / "in.jpg", make_random_image(8, 8), xmp=b'<x GCamera:MotionPhoto="1"/>'
        )
    )
    assert "embedded video is left out" in caplog.text


def read_exif_date(path):
    image = pillow_heif.HeifImageFile(path) if path.suffix == ".heic" else Image.open(path)
    exif = image.getexif()
    return {tag: {**exif, **exif.get_ifd(IFD.Exif)}.get(tag) for tag in DATE_TAGS}


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
@pytest.mark.parametrize("suffix", [".jpg", ".png", ".webp", ".avif", ".tif", ".heic"])
def test_capture_date_is_kept(tmp_path, make_random_image, suffix, dtype):
    exif, path = Image.Exif(), tmp_path / f"out{suffix}"
    exif[IFD.Exif] = {**DATE_TAGS, Tag.SubsecTimeOriginal: "48.85N 2.29E"}
    sequence = read_image_sequence(
        save_image(tmp_path / "in.jpg", make_random_image(64, 64), exif=exif)
    )
    write_image_sequence(
        path,
        ImageSequence(
            [DecodedImage(make_random_image(64, 64).astype(dtype))], date_tags=sequence.date_tags
        ),
    )
    assert read_exif_date(path) == read_image_sequence(path).date_tags == DATE_TAGS


def test_capture_date_is_read_from_a_tiff_exif_directory(tmp_path, make_random_image):
    exif = Image.Exif()
    exif[IFD.Exif] = dict(DATE_TAGS)
    source = save_image(tmp_path / "in.tif", make_random_image(8, 8), exif=exif.tobytes())
    assert read_image_sequence(source).date_tags == DATE_TAGS


def test_high_bit_depth_avif_is_rotated(tmp_path):
    """The encoder cannot write an `irot` property, so one is patched over the `pixi` property."""
    samples = np.random.default_rng(0).integers(0, 1024, (8, 12, 3), np.uint16)
    data = imagecodecs.avif_encode(samples, 100, bitspersample=10)
    start = data.index(b"pixi")
    data = data[:start] + b"irot\x01" + data[start + 5 :]
    association = data.index(b"\x01\x02\x83", data.index(b"ipma"))
    data = data[: association + 1] + b"\x82" + data[association + 2 :]  # it must be essential
    (tmp_path / "in.avif").write_bytes(data)
    actual = read_image_sequence(tmp_path / "in.avif").frames[0].rgb
    assert compute_max_abs_error(actual / 65535, np.rot90(samples) / 1023) < 1e-4
