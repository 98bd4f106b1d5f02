import os

import pytest

from fake_machines import alder_lake, big_little, host, single_cores, two_sockets
from tierbench import InputError
from tierbench.measure import backends
from tierbench.measure.backends import chosen_host, cpu_set, is_default_placement, placement
from tierbench.measure.roof_cases import cpu_sets_to_measure, split_by_memory


def stops(facts, threads=()):
    return [
        (purpose, each.threads, placement(each.cpus, facts.topology))
        for each, purpose in cpu_sets_to_measure(facts, threads).items()
    ]


@pytest.mark.parametrize(
    ("files", "cpus", "label", "usual"),
    [
        (single_cores(capacities=[1024] * 4), [2, 3], None, True),
        (alder_lake(), [6], "1 P-core", True),
        (alder_lake(), [8], "1 E-core", False),
        (alder_lake(), [0, 1], "1 P-core", False),
        (alder_lake(), range(12), "4 P-cores, 4 E-cores", True),
        (two_sockets(), [2, 3], "node 0", True),
        (two_sockets(), [3, 4], "nodes 0-1", False),
        (two_sockets(), [4, 5, 12, 13], "2 cores, node 1", False),
        (two_sockets(), None, None, True),
    ],
)
def test_a_placement_says_what_the_thread_count_does_not(tmp_path, files, cpus, label, usual):
    topology = host(tmp_path, files).topology
    assert (placement(cpus, topology), is_default_placement(cpus, topology)) == (label, usual)


def test_naming_a_sets_cpus_gives_the_same_threads_the_same_cpus(tmp_path):
    facts = host(tmp_path, alder_lake())
    for threads in range(1, 13):
        first = cpu_set(facts, threads)
        assert cpu_set(host(tmp_path, alder_lake(), sorted(first.cpus)), threads) == first


@pytest.mark.parametrize(
    ("cpus", "threads", "message"),
    [
        ("2-5,9", [], "4-5,9 is offline or outside .* choose from 0-3"),
        ([0, 1], [1, "all", 3], "--threads 3 .* --cpus 0-1 gives 2"),
        ("3-1", [], "'3-1' is neither"),
        ("0,,1", [], "'' is neither"),
        ("0-99999999999", [], "is neither"),
        ([-1], [], "'-1' is neither"),
        ([], [], "at least one"),
    ],
)
def test_a_bad_choice_of_cpus_says_what_to_do(monkeypatch, cpus, threads, message):
    monkeypatch.setattr(backends, "allowed_cpus", lambda: [0, 1, 2, 3])
    monkeypatch.setattr(backends, "can_pin", lambda: True)
    with pytest.raises(InputError, match=message):
        chosen_host(cpus, threads)


def test_cpus_are_refused_where_nothing_can_be_pinned(monkeypatch):
    monkeypatch.delattr(os, "sched_setaffinity", raising=False)
    with pytest.raises(InputError, match="only Linux"):
        chosen_host("0", [])


def test_a_large_server_gets_full_roofs_on_four_sets_and_a_curve_through_its_bends(tmp_path):
    assert stops(host(tmp_path, two_sockets(48))) == [
        ("asked", 1, "node 0"),
        ("asked", 192, "96 cores, nodes 0-1"),
        ("part", 96, "48 cores, node 0"),
        ("node", 96, "48 cores, node 1"),
        *(("scaling", threads, "node 0") for threads in (2, 4, 8, 16, 32, 48)),
        ("scaling", 64, "nodes 0-1"),
        ("scaling", 96, "nodes 0-1"),
        ("scaling", 128, "96 cores, nodes 0-1"),
    ]


def test_each_core_type_gets_one_thread_and_all_of_its_own(tmp_path):
    assert stops(host(tmp_path, big_little())) == [
        ("asked", 1, "1 big core"),
        ("asked", 6, "2 big cores, 4 little cores"),
        ("part", 2, "2 big cores"),
        ("part", 1, "1 little core"),
        ("part", 4, "4 little cores"),
        ("scaling", 4, "2 big cores, 2 little cores"),
    ]


def test_given_counts_go_wherever_they_fit_and_no_others_are_added(tmp_path):
    assert stops(host(tmp_path, big_little()), [3]) == [
        ("asked", 3, "2 big cores, 1 little core"),
        ("part", 3, "3 little cores"),
    ]


def test_no_set_exceeds_a_cgroup_quota(tmp_path):
    facts = host(tmp_path, two_sockets(48) | {"sys/fs/cgroup/cpu.max": "300000 100000"})
    assert sorted(threads for _, threads, _ in stops(facts)) == [1, 2, 3, 3]


def test_without_sys_there_is_still_a_curve(tmp_path):
    assert [threads for _, threads, _ in stops(host(tmp_path, {}, range(6)))] == [1, 6, 2, 4]


def test_shifts_keep_their_order_and_their_budget():
    assert split_by_memory({"a": 1, "b": 7, "c": 3, "d": 2, "e": 1}, 5) == [["a"], ["b"], ["c", "d"], ["e"]]
