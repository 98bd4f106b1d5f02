import dataclasses
import os
import signal

import psutil
import pytest

import fake_backend
import fake_sessions
from tierbench.host.facts import read_host
from tierbench.measure.jobs import KernelJob, Target, Task
from tierbench.measure.worker.pool import WorkerPool
from tierbench.measure.worker.server import Server
from tierbench_kernels.problem import GemmProblem

JOB = KernelJob(GemmProblem(m=8, n=8, k=8))


@pytest.fixture
def diary(tmp_path, monkeypatch):
    return fake_backend.install(tmp_path, monkeypatch)


def test_no_other_workers_pool_can_run_during_a_sample(diary):
    """So a backend takes the same time straight after another as it does alone."""
    with WorkerPool() as pool:
        for _ in range(2):
            pool.visit(Task(Target("numpy", threads=2), JOB))
            pool.visit(Task(Target("fake:watch"), JOB))
        workers = psutil.Process().children()
    assert {tuple(entry["states"]) for entry in diary("others")} == {(psutil.STATUS_STOPPED,)}
    assert not any(worker.is_running() for worker in workers if worker.pid == diary("open")[0]["pid"])


def test_a_worker_gets_its_threads_and_cpus(diary, monkeypatch):
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "7")
    cpu = read_host().cpus[-1]
    with WorkerPool() as pool:
        pool.open(Target("fake", 1, (cpu,)))
    (opened,) = diary("open")
    assert opened["blas_threads"] == "1"
    assert opened["cpus"] == ([cpu] if hasattr(os, "sched_getaffinity") else None)


@pytest.mark.skipif(
    not hasattr(os, "sched_getaffinity") or len(os.sched_getaffinity(0)) < 2,
    reason="hardware: two CPUs to pin",
)
def test_onnx_runtime_is_imported_before_its_worker_is_pinned(tmp_path, monkeypatch):
    """Imported on a single CPU, it leaves AMX unused."""
    noted = tmp_path / "cpus"
    (tmp_path / "sitecustomize.py").write_text(f"""
import os, pathlib, sys

class Watch:
    def find_spec(self, name, path=None, target=None):
        if name == "onnxruntime.capi":
            pathlib.Path({str(noted)!r}).write_text(str(os.sched_getaffinity(0)))

sys.meta_path.insert(0, Watch())
""")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    cpu, others = read_host().cpus[-1], psutil.Process().children()
    with WorkerPool() as pool:
        pool.open(Target("onnxruntime", 1, (cpu,)))
        (worker,) = (
            each for each in psutil.Process().children() if each not in others and "python" in each.name()
        )
        assert all(os.sched_getaffinity(thread.id) == {cpu} for thread in worker.threads())
    assert noted.read_text() == str(os.sched_getaffinity(0))


def test_a_worker_killed_in_its_sleep_is_replaced_and_no_case_is_blamed(diary):
    with WorkerPool() as pool:
        first = pool.visit(Task(Target("fake"), JOB))
        pool.pause()
        pid = diary("open")[0]["pid"]
        os.kill(pid, signal.SIGKILL)
        while psutil.Process(pid).status() != psutil.STATUS_ZOMBIE or psutil.Process(pid).num_threads() > 1:
            pass
        assert pool.visit(Task(Target("fake"), JOB)).samples == first.samples
    assert len(diary("open")) == 2


def test_an_output_that_is_wrong_only_as_a_replacement_loads_it_is_reported(tmp_path, monkeypatch):
    fake_sessions.install(tmp_path, monkeypatch)
    task, load = Task(Target("fake"), JOB), Server.load
    with WorkerPool() as pool:
        assert pool.check(task) is None
        pool.kill_worker(task.target)
        monkeypatch.setattr(Server, "load", lambda *given: dataclasses.replace(load(*given), mismatch="bad"))
        pool.visit(task)
        assert pool.check(task) == "bad"


def test_cold_copies_have_weights_of_their_own_and_are_few(diary):
    job = KernelJob(JOB.problem, cache="cold")
    with WorkerPool() as pool:
        pool.visit(Task(Target("fake:diary"), job))
    warming, timed = (entry["steps"] for entry in diary("time")[-2:])
    assert warming == [1]
    assert timed == [2, 3, 4, 5, 6]  # five calls of 20 microseconds fill a sample
    assert len(diary("pack")) == 6
