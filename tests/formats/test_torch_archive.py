"""The torch-free reader, against what torch.save wrote."""

import io
import os
import pickle
import zipfile

import numpy as np
import pytest
import torch

from i2i import ModelError
from i2i.formats.restricted_pickle import Opaque
from i2i.formats.torch_archive import read_torch_archive
from i2i.network.pretrained import read_weights

LEGACY_HEADER = b"".join(pickle.dumps(value, 2) for value in (0x1950A86A20F9469CFC6C, 1001, {}))
both_formats = pytest.mark.parametrize("is_zip", [True, False], ids=["zip", "legacy"])


def save_archive(path, contents, is_zip=True, **options):
    torch.save(contents, path, _use_new_zipfile_serialization=is_zip, **options)
    return path


def write_legacy_pickle(path, opcodes):
    path.write_bytes(LEGACY_HEADER + b"\x80\x02" + opcodes + b"." + pickle.dumps([], 2))
    return path


@both_formats
@pytest.mark.parametrize("protocol", [2, 5])
def test_reader_restores_dtypes_views_and_plain_data(is_zip, protocol, tmp_path):
    base = torch.arange(120.0).reshape(2, 3, 4, 5)
    dtypes = ["float64", "float16", "int64", "int32", "int16", "int8", "uint8", "bool"]
    tensors = [
        *(base.to(getattr(torch, name)) for name in dtypes),
        base.contiguous(memory_format=torch.channels_last),
        base[1, :, 1::2].mT,
        base[0, 0, 0].expand(3, 5),
        torch.tensor(2e-4),
        torch.empty(0, 3),
        torch.nn.Parameter(base),
    ]
    plain = {0: (1.5, None, True), "é": [-(2**100), 2**31, {}], (1, "a"): list(range(2500))}
    contents = [tensors, plain, base.bfloat16()]
    path = save_archive(tmp_path / "a.pt", contents, is_zip, pickle_protocol=protocol)
    actual_tensors, actual_plain, widened = read_torch_archive(path, torch.from_numpy)
    torch.testing.assert_close(actual_tensors, tensors, rtol=0, atol=0, check_stride=True)
    assert actual_plain == plain and torch.equal(widened, base)


def test_reader_takes_python_2_opcodes_and_storage_views(tmp_path):
    """As torch 0.3 wrote: byte strings, OrderedDict from a list, and a view into a CUDA storage."""
    storage = b"(U\x07storagectorch.cuda\nFloatStorage\nU\x017U\x06cuda:0K\x04(U\x018K\x01K\x03ttQ"
    tensor = b"ctorch._utils\n_rebuild_tensor\n(" + storage + b"K\x01K\x02\x85K\x01\x85tR"
    state = b"\x80\x02ccollections\nOrderedDict\n]](U\x01w" + tensor + b"ea\x85R."
    data = (4).to_bytes(8, "little") + np.arange(4, dtype="<f4").tobytes()
    (path := tmp_path / "old.pth").write_bytes(
        LEGACY_HEADER + state + pickle.dumps(["7"], 2) + data
    )
    np.testing.assert_equal(read_torch_archive(path), {"w": np.array([2, 3])})


def test_pretrained_weights_load_from_the_legacy_format(tmp_path):
    expected = {"conv1.weight": torch.rand(2, 3)}
    torch.testing.assert_close(
        read_weights(save_archive(tmp_path / "a.pth", expected, is_zip=False)), expected
    )


class DirectoryCreator:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@both_formats
def test_reader_runs_no_code(is_zip, tmp_path):
    path = save_archive(tmp_path / "a.pt", {"x": DirectoryCreator(tmp_path / "ran")}, is_zip)
    assert read_torch_archive(path) == {"x": Opaque(f"{os.name}.mkdir")}
    assert not (tmp_path / "ran").exists()


def test_reader_rejects_every_flipped_bit_that_changes_the_contents(tmp_path):
    expected = {"weight": np.arange(8, dtype=np.float32), "step": 7}
    path = save_archive(tmp_path / "a.pt", {"weight": torch.arange(8.0), "step": 7})
    data, rejected_count = path.read_bytes(), 0
    for offset, byte in enumerate(data):
        path.write_bytes(data[:offset] + bytes([byte ^ 1 << offset % 8]) + data[offset + 1 :])
        try:
            np.testing.assert_equal(read_torch_archive(path), expected)
        except ModelError:
            rejected_count += 1
    assert rejected_count > 200


def test_reader_takes_a_zip_saved_without_checksums(tmp_path):
    torch.serialization.set_crc32_options(False)
    try:
        path = save_archive(tmp_path / "a.pt", torch.ones(3))
    finally:
        torch.serialization.set_crc32_options(True)
    assert read_torch_archive(path).tolist() == [1, 1, 1]


@both_formats
def test_reader_rejects_every_truncation(is_zip, tmp_path):
    data = save_archive(path := tmp_path / "a.pt", {"w": torch.ones(5)}, is_zip).read_bytes()
    for length in range(len(data)):
        path.write_bytes(data[:length])
        with pytest.raises(ModelError, match="truncated"):
            read_torch_archive(path)


DOUBLING = b"K\x01" + b"q\x00h\x00\x86" * 30  # a tuple of 2**30 leaves


@pytest.mark.parametrize(
    ("opcodes", "cause"),
    [
        pytest.param(DOUBLING, "times the size", id="shared containers"),
        pytest.param(b"}" + DOUBLING + b"Ns", "key is not a scalar", id="shared key"),
        pytest.param(b"N" + b"\x85" * 100_000, "nested over", id="deep nesting"),
        pytest.param(b"]q\x00h\x00a", "nested over", id="cycle"),
        pytest.param(b"\x8e" + (2**60).to_bytes(8, "little"), "expected", id="huge string"),
    ],
)
def test_reader_rejects_pickles_that_would_exhaust_memory_or_time(opcodes, cause, tmp_path):
    with pytest.raises(ModelError, match=cause):
        read_torch_archive(write_legacy_pickle(tmp_path / "a.pth", opcodes))


def test_reader_allocates_nothing_for_a_huge_memo_index(tmp_path):
    path = write_legacy_pickle(tmp_path / "a.pth", b"K\x05r\xff\xff\xff\xff")
    assert read_torch_archive(path) == 5


def test_reader_rejects_tensors_much_larger_than_the_file(tmp_path):
    with pytest.raises(ModelError, match="times the size"):
        read_torch_archive(save_archive(tmp_path / "a.pt", torch.ones(1).expand(2**20, 2**20)))


@pytest.mark.parametrize(
    ("storage_bytes", "cause"), [(2**26, "times the size"), (36, "past its storage")]
)
def test_reader_checks_the_size_of_a_storage(storage_bytes, cause, tmp_path):
    torch.save(torch.ones(10), original := io.BytesIO())
    with (
        zipfile.ZipFile(original) as source,
        zipfile.ZipFile(path := tmp_path / "a.pt", "w", zipfile.ZIP_DEFLATED) as target,
    ):
        for name in source.namelist():
            target.writestr(name, bytes(storage_bytes) if "data/0" in name else source.read(name))
    with pytest.raises(ModelError, match=cause):
        read_torch_archive(path)
