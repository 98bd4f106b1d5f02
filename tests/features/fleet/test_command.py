"""What a fleet works out without a cluster: its jobs, its hosts' names, its outliers and its refusals."""

import json
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

import fake_results
from tierbench import InputError
from tierbench.cli import main
from tierbench.features.fleet import cluster, command, dispatch
from tierbench.features.fleet.cluster import HostError, Member, _uniquely_named, require_identical_hosts
from tierbench.features.fleet.dispatch import Task, Tracker
from tierbench.features.fleet.jobs import job_of, shards, unpack_request
from tierbench.features.fleet.output import OutputFolder, from_host, merged
from tierbench.features.fleet.summary import host_speeds
from tierbench.results import read_results


def hosts(*slowdowns):
    def roofs(slowdown):
        return [fake_results.roof("DRAM", 2e10 / slowdown, samples=[5e-8 * slowdown] * 5)]

    return {f"h{n}": fake_results.results(records=[], roofs=roofs(each)) for n, each in enumerate(slowdowns)}


@pytest.mark.parametrize(
    ("slowdowns", "named"),
    [
        ((1, 1.02, 1.3), ["h2"]),
        ((1, 1, 1.09), []),
        ((0.5, 1, 1), []),  # a fast host does not make the others slow
        ((1, 1.01, 0.99, 1.3, 9), ["h3", "h4"]),  # nor does a very slow one hide another
        ((0.8, 0.9, 1, 1.12, 1.2), []),  # these differ by that much anyway
    ],
)
def test_outliers(slowdowns, named):
    found = host_speeds(hosts(*slowdowns), 1.1)
    assert len(found) == len(slowdowns)
    assert [each.host for each in found if each.outlier] == named


def test_a_slow_case_in_too_short_a_run_is_only_in_doubt():
    def run(slowdown):
        samples = [slowdown * seconds for seconds in (4e-5, 5e-5, 6e-5)]
        return fake_results.results(rounds=3, records=[fake_results.record(samples=samples, rounds=3)])

    found = host_speeds({"a": run(1), "b": run(1.001), "c": run(1.12)}, 1.1)
    assert [(each.unsure, each.outlier) for each in found] == [(0, False), (0, False), (1, False)]


def test_two_hosts_are_too_few():
    assert host_speeds(hosts(1, 5), 1.1) == []


@given(st.integers(2, 150), st.integers(1, 9))
def test_shards_hold_each_case_once_and_a_shapes_precisions_together(count, host_count):
    job = job_of("kernels", [], {"gemms": [f"{m + 1}x8x8" for m in range(count)]})
    parts = [unpack_request(part.request)[2]["problems"] for part in shards(job, host_count)]
    assert sorted(map(repr, (each for part in parts for each in part))) == sorted(map(repr, job.problems))
    shapes = [len({each.name for each in part}) for part in parts]
    assert sum(shapes) == count and max(shapes) <= min(64, min(shapes) + 1)
    assert len(parts) >= min(count, host_count)


def test_a_network_is_split_by_its_longest_list():
    job = job_of("network", ["fashion-mlp-64-fp32"], {"batches": [1, 2, 4]})
    assert [part.keywords["batches"] for part in shards(job, 2)] == [[1, 4], [2]]


def test_merging_prefers_finished_records_and_the_highest_roof():
    cut, whole = (from_host(each, name) for name, each in hosts(1, 2).items())
    cut = cut.model_copy(update={"complete": False, "records": [fake_results.record(seconds=1)]})
    found = merged([cut, whole.model_copy(update={"records": [fake_results.record(seconds=2)]})])
    assert [record.seconds for record in found.records] == [2]
    assert [(roof.work_per_second, roof.host_name) for roof in found.roofs] == [(2e10, "h0")]
    assert (found.complete, found.host_name, found.measured_seconds) == (False, None, 2)


def test_a_sharded_calibration_keeps_each_shards_cost_model():
    first = fake_results.profile()
    other = first.cost_models[0].model_copy(update={"precision": "int8"})
    found = merged([first, fake_results.profile(cost_models=[other]), first])
    assert [model.precision for model in found.cost_models] == ["fp32", "int8"]


def test_hosts_get_names_of_their_own_that_can_name_files():
    answers = [("Node", "m1"), ("node", "m2"), ("node", "m2"), ("../x y", "m3"), ("", "m4")]
    members = _uniquely_named(Member(name, (str(n),), at) for n, (name, at) in enumerate(answers))
    assert {each.name: len(each.workers) for each in members} == {
        "host": 1,
        "_._x_y": 1,
        "Node": 1,
        "node_2": 2,
    }


def test_unlike_hosts_cannot_share_a_sweep():
    with pytest.raises(InputError, match=r"a, c \(x\); b \(y\); choose one kind with --host"):
        require_identical_hosts(Member(name, (), name, kind) for name, kind in zip("abc", "xyx", strict=True))


def test_a_shard_that_kills_its_hosts_is_given_up(tmp_path):
    tracker = Tracker([Task(job_of("roofs", [], {}), None, [])], OutputFolder(tmp_path))
    for name in "abc":
        tracker.close(tracker.assign(Member(name, (), name)), HostError("lost", "it died"))
    assert not tracker.may_need(Member("d", (), "d"))


def test_a_damaged_report_fails_its_host():
    with pytest.raises(HostError, match=r"damaged report: results\.format"):
        dispatch._parse_report(json.dumps({"progress": None, "outcome": None, "results": "{}"}))


def test_an_earlier_run_is_kept_apart(tmp_path):
    for name in ("old", "new"):
        OutputFolder(tmp_path).save(f"hosts/{name}.json", fake_results.results())
    assert [path.name for path in (tmp_path / "hosts").iterdir()] == ["new.json"]
    assert read_results(tmp_path / "earlier.1" / "hosts" / "old.json").records


def pretend_hosts(monkeypatch, results, meanwhile=lambda: None):
    """Each job gives these results at once."""

    def attempt(self, attempt):
        self._tracker.save_results(attempt, results)
        meanwhile()

    monkeypatch.setattr(dispatch.Dispatcher, "_attempt", attempt)


def test_a_second_fleet_leaves_a_running_ones_folder_alone(tmp_path, monkeypatch):
    def second():
        pretend_hosts(monkeypatch, fake_results.results())
        with pytest.raises(InputError, match="another fleet is writing there"):
            command.fleet("roofs", local=1, output=tmp_path)

    pretend_hosts(monkeypatch, fake_results.results(), second)
    command.fleet("roofs", local=1, output=tmp_path)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["hosts", "summary.json"]
    assert command.fleet("roofs", local=1, output=tmp_path).complete


def test_hosts_that_were_too_busy_ask_for_another_run(tmp_path, monkeypatch):
    roof = fake_results.roof("DRAM", 1e9).model_copy(update={"status": "disturbed", "work_per_second": None})
    pretend_hosts(monkeypatch, fake_results.results(records=[], roofs=[roof]))
    assert main(["fleet", "roofs", "--local", "1", "-o", str(tmp_path)]) == 3


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("", "give either --scheduler"),
        ("--local 2 --scheduler file", "give either --scheduler"),
        ("--local 0", "--local must be from 1"),
        ("--scheduler absent.json", "no such file"),
        ("--scheduler empty.json", "has no address"),
        ("--scheduler tcp://", "with a host and a port"),
        ("resnet50 --local 1", "'resnet50' is not a suite"),
        ("roofs resnet50 --local 1", "takes no MODEL"),
        ("roofs --local 1 --gemm 1x1x1", "--gemm: `roofs` has no such flag"),
        ("network --local 1", "name at least one MODEL"),
        ("network absent.onnx --local 1", "no such file"),
        ("roofs --local 1 --shard", "nothing to split"),
        ("--local 1 --budget 0", "--budget must be"),
        ("--local 1 --patience nan", "--patience must be"),
        ("--local 1 -o empty.json", "cannot be written"),
    ],
)
def test_bad_input_is_refused_before_any_cluster_is_reached(words, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for name in ("require_dask", "connected", "LocalCluster"):
        monkeypatch.setattr(cluster, name, lambda *_: None)
    (tmp_path / "empty.json").write_text("{}")
    assert main(["fleet", *words.split()]) == 2
    assert message in capsys.readouterr().err


def test_without_the_extra(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "distributed", None)
    assert main(["fleet", "--scheduler", "scheduler.json"]) == 2
    assert "pip install 'tierbench[fleet]'" in capsys.readouterr().err
