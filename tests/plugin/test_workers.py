"""How a run is shared among processes. No GPU is used: its memory and its trial calls are made up."""

from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from conformance.plugin import workers
from conformance.subjects import isolation
from conformance.subjects.shared_trials import SharedTrials

GIB = 1 << 30


@pytest.mark.parametrize(
    ("depth", "gpu_gib", "files", "count"),
    [
        ("quick", 78, {}, 8),
        ("full", 78, {"cpu.max": "max 100000", "memory.max": "max"}, 8),
        ("quick", 5, {}, 3),
        ("full", 8, {}, 2),
        ("quick", 0, {}, 1),
        ("quick", None, {}, 2),
        ("quick", 78, {"cpu.max": "250000 100000"}, 3),
        ("quick", 78, {"memory.max": str(7 * GIB)}, 2),
        ("quick", 78, {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 8),
        ("quick", 78, {"cpu/cpu.cfs_quota_us": "400000", "cpu/cpu.cfs_period_us": "100000"}, 4),
    ],
)
def test_the_number_follows_the_cores_the_container_and_the_gpu(depth, gpu_gib, files, count, tmp_path, monkeypatch):
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(workers, "_CGROUP", tmp_path)
    monkeypatch.setattr(
        workers, "free_gpu_bytes", lambda uuid: None if gpu_gib is None else gpu_gib * GIB * (uuid == "second")
    )
    monkeypatch.setattr(workers, "uuid_of", {"cuda:1": "second"}.get)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(16), raising=False)
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=128 * GIB))
    assert workers.worker_count(depth, "cuda:1") == count


def test_one_worker_makes_all_the_trials_and_ends_its_child(tmp_path, monkeypatch):
    made, names = [], ["rowwise", "grouped", "nvfp4"]
    monkeypatch.setattr(isolation, "end_the_child", lambda: made.append("ended"))

    def worker(number):
        def ask(name):
            return shared.answer(name, lambda: made.append(number) or ("refused" if name == "nvfp4" else None))

        shared = SharedTrials(tmp_path / "trials", lambda: list(map(ask, names)))
        return ask(names[number % 3])

    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(worker, range(6))) == [None, None, "refused"] * 2
    assert made == [made[0]] * 3 + ["ended"]
