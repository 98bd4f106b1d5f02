"""Every reader gives the clean file's result for a file as people save it, or says what is ambiguous."""

import re
import unicodedata

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from reader_samples import NOW, SAMPLES, TABLES, TEXTS
from tierbench import table
from tierbench.errors import InputError
from tierbench.features.calibrate.kit_import import read_about
from tierbench.host.sensors.log import read_log

ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
LINE_ENDS = ["\n", "\r\n", "\r"]


@pytest.mark.parametrize("name", TEXTS)
def test_any_encoding_and_line_end(tmp_path, name):
    sample = TEXTS[name]
    clean = sample.result(tmp_path, sample.clean)
    for encoding in ENCODINGS:
        for end in LINE_ENDS:
            assert sample.result(tmp_path, sample.clean.replace("\n", end).encode(encoding)) == clean


def named(*names):
    return "name,m,n,k\n" + "".join(f"{name},1,4096,{depth}\n" for depth, name in enumerate(names, 1))


@pytest.mark.parametrize(
    ("encoding", "names"),
    [
        ("cp1252", ["Eingangsschicht für größere Bilder", "Größte Faltung", "Ausgabe für zwölf Blätter"]),
        ("cp1250", ["warstwa wejściowa", "mnożenie główne", "część środkowa", "warstwa wyjściowa"]),
        ("cp1251", ["входной слой", "первая свёртка", "выходной слой"]),
        ("cp932", ["入力層", "最初の畳み込み", "全結合層"]),
        ("cp949", ["입력 계층", "첫 번째 합성곱", "출력 계층"]),
    ],
)
def test_names_in_a_windows_code_page(tmp_path, encoding, names):
    shapes = SAMPLES["gemms"].result(tmp_path, named(*names).encode(encoding))
    assert [shape.name for shape in shapes] == names


SHORT_NAMES = {
    "cp1252": [
        "Größe",
        "niño",
        "naïve",
        "déjà vu",
        "Noël",
        "città",
        "m²",
        "µs",
        "°C",
        "£20",
        "Core™",
        "Søren",
    ],
    "cp1250": ["Łódź", "Győr", "Plzeň", "Dvořák", "płyta"],
    "cp1251": ["слой", "Київ", "кошка"],
    "cp932": ["東京", "犬", "テスト"],
}


@pytest.mark.parametrize("encoding", SHORT_NAMES)
def test_a_short_name_is_read_right_or_refused_and_is_always_right_in_unicode(tmp_path, encoding):
    for name in SHORT_NAMES[encoding]:
        for unicode in ENCODINGS:
            assert SAMPLES["gemms"].result(tmp_path, named(name).encode(unicode))[0].name == name
        try:
            assert SAMPLES["gemms"].result(tmp_path, named(name).encode(encoding))[0].name == name
        except InputError as error:
            assert "save the file as UTF-8" in str(error)


@st.composite
def saved(draw, clean):
    def one(*choices):
        return draw(st.sampled_from(choices))

    header, *rows = (line.split(",") for line in clean.splitlines())
    separator = one(",", ";", "\t")
    if separator != "," and draw(st.booleans()):
        rows = [[re.sub(r"^(\d+)\.(\d+)$", r"\1,\2", cell) for cell in row] for row in rows]
    order = draw(st.permutations(range(len(header))))
    cell, letters = one("{}", '"{}"', " {} ", ' "{}"'), one(str, str.upper, str.lower)
    margin, empty = one("", separator), one([], [""], [separator * len(header)], ["  "])
    lines = [*one([], ["Measured in March"], [f"sep={separator}", "# as of today"]), *empty]
    for row in [list(map(letters, header)), *rows]:
        lines += [margin + separator.join(cell.format(row[column]) for column in order) + margin, *empty]
    end = one(*LINE_ENDS)
    return (end.join(lines) + one("", end)).encode(one(*ENCODINGS))


@pytest.mark.parametrize("name", TABLES)
@settings(max_examples=25)
@given(data=st.data())
def test_a_table_saved_in_any_mixture_of_ways(tmp_path, name, data):
    sample = TABLES[name]
    content = data.draw(saved(sample.clean))
    assert sample.result(tmp_path, content) == sample.result(tmp_path, sample.clean)


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("gemms", "café", unicodedata.normalize("NFD", "café")),
        ("gemms", "32\n", "32\n\x1a"),
        ("labels", "1207", "1.207E+03"),
        ("gemms", "up,", "\ufeffup\u200b,"),
        ("meter", "power (W)\n", "power\n-,[W]\n"),
        ("imported", "latency_ms,power_w\n", "latency,power\n-,,,,,,(ms),W\n"),
        ("device", "25.6", "25,6"),
        ("device", "name =", "```toml\nname\u00a0="),
        ("criteria", "[weights]\ndefault", "[Weights]\nDEFAULT"),
        ("overlay", "[design]", "# für mich\n[Design]"),
    ],
)
def test_another_spelling(tmp_path, name, old, new):
    sample = SAMPLES[name]
    assert old in sample.clean
    assert sample.result(tmp_path, sample.clean.replace(old, new)) == sample.result(tmp_path, sample.clean)


def test_a_row_of_units_scales_the_figures(tmp_path):
    (row,) = SAMPLES["imported"].result(tmp_path, "model,precision,macs,latency\n,,M,µs\nnet,int8,569,250")
    assert (row.ops, row.seconds) == pytest.approx((2 * 569e6, 250e-6))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("gemms", 'm,n,k,name\n1,2,3,"a\n4,5,6,b\n', "line 2: .*quote that is not closed"),
        ("gemms", 'm,n,k,name\n1,2,3,a\n4,5,6,"\n7,8,9,"\n', "line 3: .*quote that is not closed"),
        ("gemms", 'name,m,n,k\n"a,1,2,3\nb,4,5,6\n"c,7,8,9\n', "line 2: .*quote that is not closed"),
        (
            "named labels",
            "label\ndog\ncat\nDog\n",
            "line 4: 'Dog' and line 2's 'dog' may be one class or two",
        ),
        ("named labels", "label\ndog\ndog.\n", "line 3: .* one class or two"),
        ("device", 'bandwidth = "1,555 GB/s"\n[peak]\nint8 = "4 TOPS"', "line 1: .* may be 1.555 or 1555"),
        ("device", '# 38 Mb\nmemory = "38 Mb"\n[peak]\nint8 = "4 TOPS"', "line 2: .* bits or bytes"),
        ("device", 'bandwidth = "100 gbps"\n[peak]\nint8 = "4 TOPS"', "line 1: .* bits or bytes"),
        ("criteria", "[weights]\n\nprise = 2", "line 3: .*'prise'"),
        ("config", '{\n"a": 1\n"b": 2}', "line 3: not valid JSON"),
    ],
    ids=range(10),
)
def test_a_doubt_names_its_line(tmp_path, name, content, message):
    with pytest.raises(InputError, match=message):
        SAMPLES[name].result(tmp_path, content)


def test_a_quoted_cell_may_span_lines_and_letters_may_be_classes(tmp_path):
    assert SAMPLES["gemms"].result(tmp_path, 'm,n,k,name\n1,2,3,"a\nb"')[0].name == "a b"
    assert len(SAMPLES["gemms"].result(tmp_path, 'm,n,k,name\n1,2,3,"layers 1, 2\nand 3, 4"\n4,5,6,b')) == 2
    assert SAMPLES["labels"].result(tmp_path, "label\na\nA\n") == ([1, 0], None, ("A", "a"))


def test_a_sheet_whose_name_comes_back_in_capitals(tmp_path):
    (tmp_path / "ABOUT.CSV").write_text(SAMPLES["about"].clean)
    assert read_about(tmp_path).threads == 4


@pytest.mark.parametrize(("limit", "most"), [("MAX_ROWS", 10), ("MAX_FILE_BYTES", 150)])
def test_a_long_log_gives_its_newest_rows_under_their_own_lines(tmp_path, monkeypatch, limit, most):
    monkeypatch.setattr(table, limit, most)
    text = "time,watts\n" + "".join(f"{NOW + n},{n}\n" for n in range(100))
    (path := tmp_path / "meter.csv").write_text(text)
    assert read_log(path, NOW).readings[-8:] == [(NOW + n, n) for n in range(91, 99)]
    assert len(read_log(path, NOW).readings) < 10
    path.write_text(text.replace(",95\n", ",OL\n"))
    with pytest.raises(InputError, match="line 97: "):
        read_log(path, NOW)
