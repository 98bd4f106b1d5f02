"""Fleets on a real Dask cluster, whose scheduler and worker processes these tests start on 127.0.0.1."""

import contextlib
import fcntl
import json
import os
import signal
import socket
import subprocess
import sys
import time

import numpy as np
import onnx
import psutil
import pytest
from onnx import TensorProto, helper, numpy_helper

import fake_backend
import tierbench
from tierbench import InputError
from tierbench.cli import main
from tierbench.features.fleet import dispatch
from tierbench.features.fleet.document import Fleet
from tierbench.results import read_results

distributed = pytest.importorskip("distributed", reason="needs the fleet extra")

CURSED = f"{fake_backend.CURSED_M}x8x8"
FAKE = {"backends": ["fake:fleet"], "precisions": ["fp32"], "threads": [1], "budget_seconds": 0.3}
FLAGS = ["--backend", "fake:fleet", "--precision", "fp32", "--threads", "1", "--budget", "0.3"]


def eventually(condition):
    deadline = time.monotonic() + 120
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return found


def empty_cluster():
    quiet = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    return distributed.LocalCluster(
        n_workers=0, host="127.0.0.1", scheduler_port=0, dashboard_address=None, scheduler_kwargs=quiet
    )


def start_worker(address, name, folder):
    flags = "--host 127.0.0.1 --no-dashboard --dashboard-address 127.0.0.1:0 --no-nanny --nthreads 1"
    command = [sys.executable, "-m", "distributed.cli.dask_worker", address, *flags.split()]
    path = os.pathsep.join(map(os.path.abspath, sys.path))
    return subprocess.Popen(
        [*command, "--death-timeout", "60", "--local-directory", str(folder)],
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        env=os.environ | {"TIERBENCH_HOST": name, "PYTHONPATH": path},
    )


class Site:
    """Host `a` has two workers, and `b` and `slow` one each."""

    def __init__(self, cluster, folder, diary):
        self.cluster, self.address, self.folder, self.diary = (
            cluster,
            cluster.scheduler_address,
            folder,
            diary,
        )
        self.processes = []

    def add(self, *hosts):
        wanted = len(self.cluster.scheduler.workers) + len(hosts)
        self.processes += [start_worker(self.address, host, self.folder) for host in hosts]
        eventually(lambda: len(self.cluster.scheduler.workers) == wanted)
        return self.processes[-1]

    def kill(self, process):
        wanted = len(self.cluster.scheduler.workers) - 1
        process.kill()
        process.wait()
        eventually(lambda: len(self.cluster.scheduler.workers) == wanted)

    def jobs(self):
        """Their processes and those of their measuring workers, known by where they run."""
        found = []
        for process in psutil.process_iter(["cwd", "status"]):
            if (process.info["cwd"] or "").startswith(str(self.folder / "tierbench-fleet-")):
                found.append(process)
        return found

    def assert_nothing_is_left(self):
        eventually(lambda: not self.jobs() and not list(self.folder.glob("tierbench-fleet-*")))


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    with pytest.MonkeyPatch.context() as patch, empty_cluster() as cluster:
        site = Site(cluster, folder, fake_backend.install(folder, patch))
        patch.setenv("TMPDIR", str(folder))
        patch.setattr(dispatch, "_POLL_SECONDS", 0.1)
        try:
            site.add("a", "a", "b", "slow")
            yield site
        finally:
            for process in site.processes:
                process.kill()
                process.wait()


@contextlib.contextmanager
def stuck_host_that_dies(site, output, monkeypatch):
    """Its worker is killed once a round of it is on disk here. Gives the list that those results go in."""
    worker, seen, save = site.add("stuck"), [], dispatch.Tracker.save_results

    def save_then_kill(tracker, attempt, results):
        save(tracker, attempt, results)
        if attempt.member.name == "stuck" and attempt.results and not seen:
            seen.append(read_results(output / "hosts" / "stuck.json"))
            assert site.jobs()
            site.kill(worker)

    monkeypatch.setattr(dispatch.Tracker, "save_results", save_then_kill)
    yield seen
    site.assert_nothing_is_left()


def test_each_host_measures_alone_and_only_the_slow_one_is_named(site, tmp_path):
    scheduler_file = tmp_path / "scheduler.json"
    scheduler_file.write_text(json.dumps({"type": "Scheduler", "address": site.address}))
    shapes = tmp_path / "shapes.csv"
    shapes.write_text("name,m,n,k\n[bold]fine,4,8,8\n")
    at_once = set()

    fleet = tierbench.fleet(
        "kernels",
        gemms=[CURSED],
        shapes=[shapes],
        scheduler=scheduler_file,
        output=tmp_path / "out",
        progress=lambda _: at_once.add(len(list(site.folder.glob("tierbench-fleet-*")))),
        **FAKE,
    )

    assert max(at_once) == 1
    assert [(host.name, len(host.workers), host.status) for host in fleet.fleet] == [
        ("a", 2, "done"),
        ("b", 1, "done"),
        ("slow", 1, "done"),
    ]
    assert {each.host: len(each.slow) for each in fleet.standings} == {"a": 0, "b": 0, "slow": 1}
    (outlier,) = fleet.outliers
    assert outlier.host == "slow" and outlier.slow[0].case.startswith(CURSED)
    assert outlier.slow[0].ratio == pytest.approx(fake_backend.SLOW_HOST_RATIO)
    assert Fleet.model_validate_json((tmp_path / "out" / "summary.json").read_text()) == fleet
    for host in fleet.fleet:
        results = read_results(tmp_path / "out" / host.file)
        assert results.complete
        assert {(each.name, each.host_name) for each in results.records} == {
            (CURSED, host.name),
            ("[bold]fine", host.name),
        }
    site.assert_nothing_is_left()


def test_a_killed_worker_loses_no_finished_record_and_is_named(site, tmp_path, monkeypatch, capsys):
    words = ["fleet", "--scheduler", site.address, "--host", "b,stuck", "--gemm", "4x8x8,5x8x8", *FLAGS]
    with stuck_host_that_dies(site, tmp_path, monkeypatch) as seen:
        assert main([*words, "-o", str(tmp_path)]) == 1

    kept = read_results(tmp_path / "hosts" / "stuck.json")
    assert kept == seen[0] and not kept.complete
    assert [record.status for record in kept.records] == ["ok", "ok"]
    assert read_results(tmp_path / "hosts" / "b.json").complete
    fleet = Fleet.model_validate_json((tmp_path / "summary.json").read_text())
    assert [host.status for host in fleet.fleet] == ["done", "lost"] and not fleet.complete
    printed = " ".join(capsys.readouterr().out.split())
    assert "Missing: kernels 4x8x8, 5x8x8; in fp32 on stuck: its Dask worker" in printed
    assert "Kept the finished rounds of 2 cases" in printed and "Too few hosts to tell" in printed


def test_a_dead_hosts_shard_goes_to_another(site, tmp_path, monkeypatch):
    gemms = ["4x8x8", "5x8x8", "6x8x8"]
    with stuck_host_that_dies(site, tmp_path, monkeypatch):
        fleet = tierbench.fleet(
            gemms=gemms, scheduler=site.address, hosts=["b", "st*"], shard=True, output=tmp_path, **FAKE
        )

    assert fleet.complete and not fleet.missing and [host.name for host in fleet.troubled] == ["stuck"]
    whole = read_results(tmp_path / fleet.merged_file)
    assert whole.complete
    assert sorted((each.name, each.host_name) for each in whole.records) == [(name, "b") for name in gemms]
    assert [each.name for each in read_results(tmp_path / "hosts" / "stuck.json").records] == ["5x8x8"]


def test_a_model_travels_with_its_weights_and_data(site, tmp_path):
    weights = numpy_helper.from_array(np.eye(64, dtype=np.float32), "w")
    ends = [[helper.make_tensor_value_info(name, TensorProto.FLOAT, [1, 64])] for name in "xy"]
    graph = helper.make_graph([helper.make_node("MatMul", ["x", "w"], ["y"])], "net", *ends, [weights])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    onnx.save(model, tmp_path / "my net.onnx", save_as_external_data=True, location="w.bin", size_threshold=0)
    np.savez(tmp_path / "test.npz", x=np.eye(64, dtype=np.float32)[:4], y=np.array([0, 1, 2, 9]))

    tierbench.fleet(
        "network",
        tmp_path / "my net.onnx",
        data=tmp_path / "test.npz",
        scheduler=site.address,
        hosts=["a"],
        output=tmp_path,
        **FAKE | {"backends": ["fake:private"], "precisions": []},
    )

    (record,) = read_results(tmp_path / "hosts" / "a.json").records
    assert (record.name, record.status, record.top1) == ("my net", "ok", 0.75)
    assert "model-1/my net.onnx" in record.command


def test_a_host_that_another_fleet_holds_is_waited_for_and_given_up(site, tmp_path):
    opened = site.diary("open")
    with (site.folder / "tierbench-fleet.lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        fleet = tierbench.fleet(scheduler=site.address, hosts=["b"], stall_seconds=2, output=tmp_path, **FAKE)
        site.assert_nothing_is_left()

    assert fleet.fleet[0].status == "hung" and "raise --stall" in fleet.missing[0].reason
    assert site.diary("open") == opened


def test_hosts_that_cannot_measure_say_why(site, tmp_path):
    others, worker = set(site.cluster.scheduler.workers), site.add("odd")
    (address,) = site.cluster.scheduler.workers.keys() - others
    ask = {"scheduler": site.address, "output": tmp_path, **FAKE}
    with distributed.Client(site.address, set_as_default=False) as client:
        older = "import tierbench.measure.records.gather as gather; gather.version = lambda: '0.0.1'"
        client.run(exec, older, {}, workers=[address])
        with pytest.raises(InputError, match=r"odd: it has tierbench 0\.0\.1; install tierbench"):
            tierbench.fleet(hosts=["odd"], **ask)
        absent = "import sys; sys.modules['tierbench.features.fleet.agent'] = None"
        client.run(exec, absent, {}, workers=[address])
        client.run(exec, "import platform; platform.node = lambda: 'odd'", {}, workers=[address])
        with pytest.raises(InputError, match=r"odd: it has no tierbench .*; install tierbench"):
            tierbench.fleet(hosts=["odd"], **ask)
    worker.send_signal(signal.SIGSTOP)
    with pytest.raises(InputError, match=r"127\.0\.0\.1_\d+: no answer in 2 s"):
        tierbench.fleet(hosts=["127*"], patience_seconds=2, **ask)
    site.kill(worker)
    with pytest.raises(InputError, match="--host c: matches no host; the cluster has a, b, slow"):
        tierbench.fleet(hosts=["c"], **ask)


def test_what_every_host_refuses_is_bad_input(site, tmp_path):
    with pytest.raises(InputError, match=r"^b: .*nonesuch"):
        tierbench.fleet("roofs", backends=["nonesuch"], scheduler=site.address, hosts=["b"], output=tmp_path)
    assert not list(tmp_path.iterdir())


def test_a_scheduler_without_workers(tmp_path):
    with empty_cluster() as cluster, pytest.raises(InputError, match=r"has no workers after 1 s"):
        tierbench.fleet(scheduler=cluster.scheduler_address, patience_seconds=1, output=tmp_path)


@pytest.mark.parametrize("listens", [False, True])
def test_a_scheduler_that_refuses_or_says_nothing(listens, tmp_path):
    with socket.socket() as own:
        own.bind(("127.0.0.1", 0))
        if listens:
            own.listen()
        with pytest.raises(InputError, match="cannot be reached"):
            tierbench.fleet(
                scheduler=f"127.0.0.1:{own.getsockname()[1]}", patience_seconds=0.3, output=tmp_path
            )


def test_a_local_cluster_opens_no_port_and_ctrl_c_ends_all_of_it(site, tmp_path):
    words = ["fleet", "roofs", "--local", "2", *FLAGS, "--budget", "600", "-o", str(tmp_path)]
    command = [sys.executable, "-m", "tierbench", *words]
    with subprocess.Popen(
        command,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job ignores it
    ) as run:
        try:
            eventually(lambda: (tmp_path / "hosts" / "local-1.json").exists())
            family = [psutil.Process(run.pid), *psutil.Process(run.pid).children(recursive=True)]
            sockets = [each for process in family for each in process.net_connections()]
            os.killpg(run.pid, signal.SIGINT)
            said = run.communicate(timeout=60)[1]
        finally:
            run.kill()

    assert not sockets
    assert run.returncode == 130 and "interrupted" in said and "Traceback" not in said
    assert len(family) >= 3
    eventually(lambda: not psutil.wait_procs(family, timeout=0)[1])
    fleet = Fleet.model_validate_json((tmp_path / "summary.json").read_text())
    assert [(each.hosts, each.kept > 0) for each in fleet.missing] == [
        (["local-1"], True),
        (["local-2"], False),
    ]
    assert "local-1, local-2 are one machine" in fleet.warnings[0]
    site.assert_nothing_is_left()
