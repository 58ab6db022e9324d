import imagecodecs
import numpy as np
import pytest
from support import save_image

from i2i.errors import DataError
from i2i.images.dataset import find_domains

IMAGE = np.zeros((4, 4, 3), np.uint8)


@pytest.mark.parametrize("swap", [False, True])
@pytest.mark.parametrize("is_linked", [False, True])
def test_find_domains_excludes_nested_domain(tmp_path, swap, is_linked):
    paintings = tmp_path / ("paintings" if is_linked else "photos/paintings")
    for path in (tmp_path / "photos/a.png", tmp_path / "photos/2020/b.png", paintings / "x/c.png"):
        save_image(path, IMAGE)
    if is_linked:
        (tmp_path / "photos/paintings").symlink_to(paintings)
    domains = find_domains([tmp_path / "photos", tmp_path / "photos/paintings"], "train", swap)
    actual = [sorted(path.stem for path in domain.paths) for domain in domains]
    assert actual == [["a", "b"], ["c"]][:: -1 if swap else 1]


def test_find_domains_rejects_domain_with_only_nested_images(tmp_path):
    save_image(tmp_path / "photos/paintings/a.png", IMAGE)
    with pytest.raises(DataError, match="no images outside"):
        find_domains([tmp_path / "photos", tmp_path / "photos/paintings"], "train")


def test_read_array_keeps_16_bits_and_composites_on_white(tmp_path):
    rgba = np.random.default_rng(0).integers(0, 65536, (4, 6, 4), np.uint16)
    rgba[..., 3], rgba[0, 0, 3] = 65535, 0
    (tmp_path / "a.png").write_bytes(imagecodecs.png_encode(rgba))
    domain, _ = find_domains([tmp_path, tmp_path], "train")
    expected = rgba[..., :3].copy()
    expected[0, 0] = 65535
    np.testing.assert_array_equal(domain.read_array(0, 4), expected, strict=True)
