import pytest

from cdpm import Embedder
from cdpm.runtime import threads

V1_FILES = {"cpu.cfs_quota_us": "250000\n", "cpu.cfs_period_us": "100000\n"}


@pytest.fixture
def write_cgroups(tmp_path, monkeypatch):
    def write_files(membership, files):
        for name, text in {"membership": membership, **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)

    monkeypatch.setattr(threads, "CGROUP_MEMBERSHIP_PATH", tmp_path / "membership")
    monkeypatch.setattr(threads, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(threads, "_get_affinity_count", lambda: 64)
    return write_files


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/\n", {"cpu.max": "200000 100000\n"}, 2),
        ("0::/\n", {"cpu.max": "50000 100000\n"}, 1),
        ("0::/\n", {"cpu.max": "max 100000\n"}, 64),
        ("0::/\n", {"cpu.max": "9900000 100000\n"}, 64),
        ("0::/pod/app\n", {"pod/cpu.max": "400000 100000", "pod/app/cpu.max": "max 100000"}, 4),
        # Docker with version 1 mounts the container's cgroup as the controller's root.
        ("4:cpu,cpuacct:/docker/1f\n", {f"cpu,cpuacct/{k}": v for k, v in V1_FILES.items()}, 3),
        ("1:cpu:/\n", {"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 64),
        ("3:cpuset:/\n", {f"cpuset/{k}": v for k, v in V1_FILES.items()}, 64),
    ],
)
def test_cpu_count_follows_the_cgroup_quota(write_cgroups, membership, files, expected):
    write_cgroups(membership, files)
    assert threads.get_cpu_count() == expected


@pytest.mark.parametrize("backend", ["openvino", "onnxruntime"])
def test_quota_of_one_cpu_gives_one_session(bundle, write_cgroups, backend):
    pytest.importorskip(backend)
    write_cgroups("0::/\n", {"cpu.max": "100000 100000\n"})
    embedder = Embedder(bundle, backend=backend, precision="fp32")
    assert embedder._runners[None].engine.throughput_pool is None
