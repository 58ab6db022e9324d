"""The disk cache."""

import os

import pytest

from i2i.cache import DiskCache

CACHE = DiskCache("test", max_bytes=3500)  # three entries of 1000 bytes, with their checksums


@pytest.fixture(autouse=True)
def use_empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("I2I_CACHE_DIR", str(tmp_path / "cache"))


def test_cache_returns_data_by_key():
    CACHE.write(("a", 1), b"data")
    assert (CACHE.read(("a", 1)), CACHE.read(("a", 2))) == (b"data", None)


@pytest.mark.parametrize("length", [0, 10, 32, -1])
def test_cache_ignores_truncated_entry(length):
    CACHE.write("key", b"data")
    path = CACHE.get_path("key")
    path.write_bytes(path.read_bytes()[:length])
    assert CACHE.read("key") is None


def test_cache_evicts_least_recently_used_entry():
    for timestamp, key in enumerate("abc"):
        CACHE.write(key, bytes(1000))
        os.utime(CACHE.get_path(key), (timestamp, timestamp))
    CACHE.read("a")
    CACHE.write("d", bytes(1000))
    assert [key for key in "abcd" if CACHE.read(key)] == ["a", "c", "d"]


def test_cache_keeps_oversized_newest_entry_and_unrelated_files():
    CACHE.write("old", b"data")
    unrelated_path = CACHE.get_path("old").with_name("notes.txt")
    unrelated_path.write_text("not an entry")
    CACHE.write("new", bytes(5000))
    assert set(unrelated_path.parent.iterdir()) == {unrelated_path, CACHE.get_path("new")}


def test_unwritable_cache_warns_once(tmp_path, caplog):
    (tmp_path / "cache").touch()
    for key in "ab":
        CACHE.write(key, b"data")
        assert CACHE.read(key) is None
    assert caplog.text.count("set I2I_CACHE_DIR") == 1
