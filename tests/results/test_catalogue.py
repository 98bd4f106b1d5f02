import math
import re

import pytest

from tierbench.errors import InputError
from tierbench.results.catalogue import catalogue, find_device, names_datasheet, plain_name

MINE = 'name = "Mine"\nbandwidth = "25.6 GB/s"\non_chip = "4 MiB"\n[peak]\nint8 = "4 TOP/s"\n'


def read(tmp_path, text, encoding="utf-8"):
    path = tmp_path / "my.toml"
    path.write_bytes(text.encode(encoding))
    return find_device(path)


def test_every_shipped_figure_has_a_source_of_its_own():
    assert len(catalogue()) >= 24
    assert {sheet.kind for sheet in catalogue()} == {"cpu", "gpu", "fpga", "accelerator"}
    for sheet in catalogue():
        for fact in filter(
            None, (*sheet.peaks.values(), sheet.bandwidth, sheet.memory, sheet.on_chip, sheet.power)
        ):
            assert all(len(part) > 15 and not part.endswith(".toml") for part in fact.source.split("; ")), (
                sheet.name
            )


def test_no_spelling_names_two_devices():
    for sheet in catalogue():
        assert all(find_device(name) is sheet for name in (sheet.name, sheet.title, *sheet.aliases))


def test_derived_peaks_follow_from_their_arithmetic():
    notes = [
        (peak, re.search(r"(\d+) cores x ([\d.]+) GHz x ([\d.]+) a cycle", peak.note or ""))
        for sheet in catalogue()
        for peak in sheet.peaks.values()
    ]
    derived = [(peak.value, math.prod(map(float, match.groups())) * 1e9) for peak, match in notes if match]
    assert len(derived) >= 8
    assert all(value == pytest.approx(product, rel=1e-3) for value, product in derived)


def test_each_mode_of_the_tx2_has_its_own_power_budget():
    assert [find_device(name).power.value for name in ("tx2-maxq", "tx2-maxp")] == [7.5, 15]


def test_names_are_forgiving():
    assert find_device("TX2 - MaxN").name == "tx2-maxn"
    assert plain_name("U96_Quadcore A53") == "u96quadcorea53"
    with pytest.raises(InputError, match="did you mean tx2-maxn or tx2-maxp or tx2-maxq"):
        find_device("tx2")
    with pytest.raises(InputError, match="did you mean mi300x"):
        find_device("mi30x")
    with pytest.raises(InputError, match="or one of a100"):
        find_device("zzzzzz")


def test_a_results_file_is_not_taken_for_a_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "profile").write_text("{}")
    assert all(map(names_datasheet, ("h100", "typo", "absent.TOML")))
    assert not any(map(names_datasheet, ("profile", "absent.json", "some/where")))


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (MINE, "utf-8-sig"),
        (MINE.replace("\n", "\r\n"), "utf-16"),
        ("# für mich\n" + MINE, "utf-8"),
        ('Name="Mine"\nBandwidth="204.8 Gbit/s"\nOn-Chip="4096KiB"\n[Peaks]\nINT8="2000 GMAC/s"', "utf-8"),
        (MINE.replace("TOP/s", "tops").replace("GB/s", "GBps"), "utf-8"),
    ],
)
def test_a_file_as_people_save_it(tmp_path, text, encoding):
    sheet = read(tmp_path, text, encoding)
    assert (sheet.name, sheet.peaks["int8"].value, sheet.on_chip.value) == ("Mine", 4e12, 2**22)
    assert sheet.bandwidth.value == pytest.approx(25.6e9)
    assert sheet.memory is None
    assert sheet.bandwidth.source == "my.toml"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (MINE.replace("bandwidth", "bandwith"), "did you mean bandwidth"),
        (MINE + 'memory = "1 GB"', "move it above"),
        (MINE.replace("[peak]\n", ""), r"move it under a line \[peak\]"),
        (MINE.replace("int8", "double"), "choose from fp32"),
        (MINE.replace('"25.6 GB/s"', "25.6"), "its unit"),
        (MINE.replace("25.6 GB/s", "25.6 GB"), "its unit"),
        (MINE.replace("25.6", "1,555"), "no commas"),
        (MINE.replace("4 MiB", "38 Mb"), "bits or bytes"),
        (MINE.replace("4 TOP", "0 TOP"), "out of range"),
        (MINE.replace('"25.6 GB/s"', "25.6 GB/s"), "not valid TOML.*line 2"),
        (MINE + 'INT8 = "1 TOPS"', "given twice"),
        ('dataflow = "yes"\n' + MINE, "true or false"),
        ('kind = "toaster"\n' + MINE, "kind.*toaster.*cpu"),
        ("", "is empty"),
        pytest.param("#" * 2**19, "the limit", id="large"),
    ],
)
def test_a_bad_file_says_what_to_do(tmp_path, text, message):
    with pytest.raises(InputError, match=f"my.toml.*{message}"):
        read(tmp_path, text)
