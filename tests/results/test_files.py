import json
import os

import pytest

import fake_results
from tierbench import InputError
from tierbench.results import Output, read_results, to_json


def test_results_survive_a_file(tmp_path):
    results = fake_results.results(networks=[fake_results.network("caf\u00e9 \udcff")])
    Output(tmp_path / "new" / "r.json").write(to_json(results))
    assert read_results(tmp_path / "new" / "r.json") == results


def changed(change):
    data = json.loads(to_json(fake_results.results()))
    change(data)
    return json.dumps(data).encode()


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        (b"", "is empty"),
        (changed(lambda data: None)[:200], "not valid JSON"),
        (b"\x80\x81binary", "not UTF-8"),
        (b"[" * 100_000, "levels of nesting"),
        (b"[1]", "no format number"),
        (changed(lambda data: data.pop("format")), "no format number"),
        (b'{"devices": []}', "output of `devices`"),
        (changed(lambda data: data.update(format=2)), "format 2 is newer"),
        (changed(lambda data: data.pop("host")), "damaged.*host"),
        (changed(lambda data: data["records"][0].update(seconds=-1)), "records.0.seconds"),
        (changed(lambda data: data["records"][0].update(seconds=float("nan"))), "records.0.seconds"),
        (changed(lambda data: data["records"][0].update(seconds=None)), "must have seconds"),
    ],
    ids=range(12),
)
def test_a_bad_file_gets_one_line_that_names_it(tmp_path, content, complaint):
    path = tmp_path / "bad.json"
    path.write_bytes(content)
    with pytest.raises(InputError, match=f"bad.json.*{complaint}") as caught:
        read_results(path)
    assert "\n" not in str(caught.value)


def test_earlier_files_are_kept_under_one_number_from_the_first_write(tmp_path, caplog):
    for name in ("r.json", "r.html", "r.1.html"):
        (tmp_path / name).write_text(f"old {name}")
    output = Output(tmp_path / "r.json", tmp_path / "r.html")
    assert (tmp_path / "r.json").read_text() == "old r.json"
    output.write("first")
    output.write("second")
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {
        "r.json": "second",
        "r.1.html": "old r.1.html",
        "r.2.json": "old r.json",
        "r.2.html": "old r.html",
    }
    assert "r.2.json" in caplog.text


def test_two_commands_that_write_one_name_both_keep_their_results(tmp_path, caplog):
    first, second = Output(tmp_path / "r.json"), Output(tmp_path / "r.json")
    for turn in range(3):
        first.write(f"first {turn}")
        second.write(f"second {turn}")
    found = {path.name: path.read_text() for path in tmp_path.iterdir()}
    assert found == {"r.1.json": "first 2", "r.json": "second 2"}
    assert "something else has written" in caplog.text


def test_a_file_that_appears_during_a_run_is_kept_too(tmp_path):
    output = Output(tmp_path / "r.json", tmp_path / "r.html")
    output.write("results")
    (tmp_path / "r.html").write_text("drawn meanwhile")
    output.write("page", index=1)
    assert (tmp_path / "r.1.html").read_text() == "drawn meanwhile"


def test_a_failed_write_leaves_the_last_one_whole(tmp_path, monkeypatch):
    output = Output(tmp_path / "r.json")
    output.write("whole")

    def fill_the_disk(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", fill_the_disk)
    with pytest.raises(InputError, match="No space left on device; free some space"):
        output.write("longer")
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"r.json": "whole"}


@pytest.mark.parametrize("name", [".", "file/r.json", "file/deeper/r.json", "pipe", "x" * 300])
def test_an_unwritable_path_is_refused_at_once(tmp_path, name):
    (tmp_path / "file").touch()
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(InputError, match="-o"):
        Output(tmp_path / name)
