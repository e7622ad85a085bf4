import os

from cdpm.runtime.cache import Cache, compute_cache_key


def test_trimming_deletes_the_oldest_entries_and_no_other_files(fresh_cache):
    cache, keys = Cache("openvino", ".blob", 250), [compute_cache_key(i) for i in range(5)]
    foreign_paths = [
        cache.directory / name for name in ("model.blob", f"{keys[0]}.mine.blob", "a.xml")
    ]
    (cache.directory / "projects").mkdir(parents=True)
    for path in foreign_paths:
        path.write_bytes(bytes(1000))
        os.utime(path, (0, 0))
    for index, key in enumerate(keys, 1):
        os.utime(cache.store(key, bytes(100)), (index, index))
    assert [cache.load(key) is not None for key in keys] == [False, False, True, True, True]
    assert all(path.exists() for path in foreign_paths)


def test_damaged_entry_is_a_miss_and_is_replaced(fresh_cache):
    cache = Cache("tensorrt", ".engine")
    cache.store("key", b"first").write_bytes(b"damaged")
    assert cache.load("key") is None
    assert [cache.store("key", b"second")] == list(cache.directory.iterdir())
    assert cache.load("key") == b"second"
