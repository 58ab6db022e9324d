import tracemalloc

import numpy as np
import pytest
import tifffile
import torch
from support import save_image, write_domains

from i2i.errors import DataError
from i2i.images.dataset import find_domains
from i2i.train import data
from i2i.train.data import CropSampler, StreamedCrops, load_resident_crops
from i2i.train.methods import make_config

CPU = torch.device("cpu")


def make_flat_image(value, height=40, width=40):
    return np.full((height, width, 3), value, np.uint8)


def make_sampler(*directories, swap=False, **settings):
    config = make_config({"size": 32, "batch": 16, **settings})
    return CropSampler(find_domains(directories, "train", swap), config)


def to_8_bit_values(crops):
    return (crops * 255).round()


def test_crops_load_from_gray_mixed_and_corrupt_files(tmp_path, caplog):
    for directory, value in (("one/photos", 50), ("two/photos", 200)):
        save_image(tmp_path / directory / "same.png", make_flat_image(value, 90, 50)[..., 0])
        save_image(tmp_path / directory / "nested/same.png", make_flat_image(value, 3, 5))
    (tmp_path / "one/photos/corrupt.png").write_text("not an image")
    crops = StreamedCrops(make_sampler(tmp_path / "one/photos", tmp_path / "two/photos"))
    for a, b in map(to_8_bit_values, (crops[0], crops[1])):
        assert a.shape == b.shape == (16, 32, 32, 3)
        assert (a == 50).all() and (b == 200).all()
    assert caplog.text.count("corrupt.png") == 1


@pytest.mark.parametrize(("swap", "expected"), [(False, [50, 200]), (True, [200, 50])])
def test_side_by_side_pairs_are_split(tmp_path, swap, expected):
    save_image(tmp_path / "train/pair.png", np.hstack([make_flat_image(50), make_flat_image(200)]))
    crops = to_8_bit_values(StreamedCrops(make_sampler(tmp_path, swap=swap))[0])
    assert [domain.unique().item() for domain in crops] == expected


def test_plain_photos_are_not_split_as_pairs(tmp_path, caplog):
    save_image(tmp_path / "train/photo.png", make_flat_image(50, 90, 160))
    with pytest.raises(DataError, match="can be read"):
        StreamedCrops(make_sampler(tmp_path))[0]
    assert "not a side-by-side pair" in caplog.text


def test_crops_do_not_depend_on_cache_size(request, monkeypatch):
    sampler = make_sampler(request.getfixturevalue("data"))
    expected = StreamedCrops(sampler)[3]
    monkeypatch.setattr(data, "CACHE_BYTES", 2 * 40 * 48 * 3)
    crops = StreamedCrops(sampler)
    assert torch.equal(crops[3], expected) and len(crops._cache) == 2


def test_crops_cover_every_offset_and_both_orientations(tmp_path):
    image = make_flat_image(0, 34, 35)
    image[..., 0], image[..., 1] = np.indices((34, 35))
    crops = StreamedCrops(make_sampler(write_domains(tmp_path, [image], [image]), batch=256))[0]
    actual = set(map(tuple, to_8_bit_values(crops[:, :, 0, 0, :2]).flatten(0, 1).tolist()))
    assert actual == {(y, x) for y in range(3) for x in (0, 1, 2, 3, 31, 32, 33, 34)}


def test_low_light_augmentation_dims_both_domains(tmp_path):
    write_domains(tmp_path, [make_flat_image(160)], [make_flat_image(160)])
    sampler = make_sampler(tmp_path, batch=64, poor_light=0.5)
    for crops in to_8_bit_values(StreamedCrops(sampler)[0]):
        assert 20 < (crops == 160).all((1, 2, 3)).sum() < 44 and crops.mean((1, 2, 3)).min() < 60


@pytest.mark.parametrize("has_16_bit_image", [False, True])
def test_resident_crops_equal_streamed_crops(tmp_path, make_random_image, has_16_bit_image):
    write_domains(
        tmp_path,
        [make_random_image(33, 50), make_random_image(20, 9)],
        [make_random_image(90, 70), make_random_image(32, 32), make_random_image(41, 37)],
    )
    if has_16_bit_image:
        tifffile.imwrite(tmp_path / "trainA/16_bit.tif", make_random_image(40, 40) * np.uint16(251))
    sampler = make_sampler(tmp_path, poor_light=0.3)
    resident, streamed = load_resident_crops(sampler, CPU, 10**6), StreamedCrops(sampler)
    for step in range(3):
        torch.testing.assert_close(resident[step], streamed[step], rtol=0, atol=1e-6)
    assert load_resident_crops(sampler, CPU, 10**4) is None


def test_crops_keep_16_bit_values(tmp_path):
    ramp = np.arange(30000, 31024, dtype=np.uint16).reshape(32, 32, 1).repeat(3, 2)
    for name in ("trainA", "trainB"):
        (tmp_path / name).mkdir()
        tifffile.imwrite(tmp_path / name / "ramp.tif", ramp)
    crop = StreamedCrops(make_sampler(tmp_path, flip=False))[0][0, 0]
    np.testing.assert_array_equal((crop * 65535).round(), ramp)


def test_elongated_image_is_cropped_before_it_is_enlarged(tmp_path):
    write_domains(tmp_path, [make_flat_image(70, 1, 50000)], [make_flat_image(90, 5000, 3)])
    sampler = make_sampler(tmp_path, batch=2)
    tracemalloc.start()
    crops = StreamedCrops(sampler)[0]
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert [domain.unique().item() for domain in to_8_bit_values(crops)] == [70, 90]
    assert peak_bytes < 32 * 32 * 50000  # a third of the enlarged image
    assert load_resident_crops(sampler, CPU, 10**9) is None
