"""Shape lists, and through them the table reader."""

import contextlib
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from support import shared_file
from tierbench import table
from tierbench.errors import InputError
from tierbench.models.shapes import NamedProblem, default_sweep, parse_gemm, read_shapes
from tierbench_kernels.problem import ConvProblem, GemmProblem

CLEAN = "name,m,n,k\ncafé,1,1024,4096\nsmall,8,16,32\n"
SHAPES = [
    NamedProblem("café", GemmProblem(m=1, n=1024, k=4096)),
    NamedProblem("small", GemmProblem(m=8, n=16, k=32)),
]
SEMICOLONS = CLEAN.replace(",", ";")


@pytest.fixture
def read(tmp_path):
    def read(content):
        (tmp_path / "shapes.csv").write_bytes(content.encode() if isinstance(content, str) else content)
        return read_shapes(tmp_path / "shapes.csv")

    return read


SAVED_AS = {
    "clean": CLEAN,
    **{name: CLEAN.encode(name) for name in ("utf-8-sig", "utf-16", "utf-16-be", "utf-32")},
    **{f"separator {mark!r}": CLEAN.replace(",", mark) for mark in (";", "\t", "|", "  ", " , ")},
    **{f"line end {end!r}": CLEAN.replace("\n", end) for end in ("\r\n", "\r", ",,\n", "\n\n,,,\n")},
    "upper case": CLEAN.replace("name,m,n,k", '"Name", M , N,K'),
    "title": "sep=;\nShapes, by size;;;\n\n" + SEMICOLONS,
    "comments": CLEAN.replace("small", "# m, n, k\nsmall"),
    "repeated header": CLEAN.replace("small", "name,m,n,k\nsmall"),
    "total": CLEAN + "Total,9,1040,4128\n",
    "other columns": "k,note,n,m,name\n4096,x,1024,1,café\n32,,16,8,small",
    **{
        text: CLEAN.replace("1024", text)
        for text in ("1024.0", '"1,024"', '"1,024.00"', "1.024E+03", "1_024")
    },
    **{text: SEMICOLONS.replace("1024", text) for text in ("1024,0", "1.024", "1\u00a0024", "1'024")},
}


@pytest.mark.parametrize("form", SAVED_AS)
def test_a_file_as_people_save_it_gives_the_clean_result(read, form):
    assert read(SAVED_AS[form]) == SHAPES


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("m,n,k\n\n1,2,many\n", "line 3: k is 'many'"),
        ("m,n,k\n1,2.5,3\n", "line 2: n is '2.5', which is not a whole number"),
        ("m;n;k\n1;2.000;3\n", "line 2: n is '2.000', which may be 2000 or 2"),
        ("m,n,k\n1,1,024,3\n", "line 2: more cells"),
        ("m,n,k\n1,2\n", "line 2: k is empty"),
        ("m,n,k\n1,0,3\n", "line 2: n is 0"),
        ("m,n,k\n1,1e30,3\n", "line 2: n is 1000"),
        ("m,n,k,M\n1,2,3,4\n", "line 1: column 'm' appears twice"),
        ("m,n,k\n", "no rows"),
        ("1,2,3\n", "no header row; it needs the columns m, n, k"),
        ("h,w,c,k,filter_h,filter_w,groups\n8,8,6,4,3,3,4\n", "line 2: conv: 4 groups"),
        ("h,w,c,k,filter_h,filter_w,stride\n8,8,6,4,3,3,2\n", "unknown column 'stride'"),
        ("h,w,c,k,filter_h,filter_w,pad_h,Padding H\n8,8,6,4,3,3,1,2\n", "both give pad_h"),
        ("h,w,c,k,filter_h,filter_w,n,batch\n8,8,6,4,3,3,1,2\n", "both give the batch"),
        (b"PK\x03\x04....", "save or unpack it as a CSV file"),
        (b"m,n,k\n1,\0,3", "not text"),
    ],
)
def test_errors_name_the_line_and_the_cause(read, content, message):
    with pytest.raises(InputError, match=r"shapes\.csv") as caught:
        read(content)
    assert message in str(caught.value)


def test_limits(read, monkeypatch):
    with pytest.raises(InputError, match="limit for a CSV file"):
        read(b" " * (table.MAX_FILE_BYTES + 1))
    with pytest.raises(InputError, match="100,000 rows"):
        read(CLEAN + "\n" * 2**21)
    monkeypatch.setattr(table, "MAX_ROWS", 1)
    with pytest.raises(InputError, match="line 3: the limit is 1 rows"):
        read(CLEAN)


def test_deepbench_swaps_m_and_n(read):
    (shape,) = read("set,m,n,k,a_transposed,b_transposed\ntraining,1760,16,512,0,0\n")
    assert shape.problem == GemmProblem(m=16, n=1760, k=512)


def test_convolution_columns_go_by_name(read):
    (shape,) = read("w,h,c,n,k,Filter W,Filter H,pad_w,pad_h,stride_w,stride_h\n70,16,3,4,32,5,1,2,0,3,1\n")
    window = {"kernel": (1, 5), "stride": (1, 3), "padding": (0, 2, 0, 2)}
    assert shape.problem == ConvProblem(batch=4, height=16, width=70, channels=3, filters=32, **window)


def test_other_spellings_of_the_optional_columns(read, caplog):
    (gemm,) = read("m,n,k,Batch Size\n1,2,3,8\n")
    (conv,) = read("H,W,C,K,FILTERH,FILTERW,STRIDEH,STRIDEW,padding_h,PaddingW\n8,8,4,4,3,3,2,3,1,2\n")
    assert gemm.problem == GemmProblem(m=1, n=2, k=3, batch=8)
    assert (conv.problem.stride, conv.problem.padding) == ((2, 3), (1, 2, 1, 2))
    assert not caplog.messages


def test_what_is_not_read_is_named(read, caplog):
    assert len(read("name,b,m,n,k,,dtype\nqk,8,1,2,3,,int8\nsum,8,4,5,6,,int8\n")) == 1
    assert caplog.messages[0].endswith("shapes.csv, line 3: left out, as a row of totals")
    assert caplog.messages[1].endswith("shapes.csv: these columns were not read: b, dtype")


@pytest.mark.parametrize(
    ("file", "count", "kind"),
    [
        ("shapes/gemm.csv", 12, "gemm"),
        ("shapes/conv.csv", 10, "conv"),
        ("deepbench/gemm.csv", 248, "gemm"),
        ("deepbench/conv.csv", 217, "conv"),
    ],
)
def test_published_lists_load_whole(file, count, kind):
    assert [shape.problem.kind for shape in read_shapes(shared_file(file))] == [kind] * count


@given(text=st.text('0123456789,;."\n\r\t e-#', max_size=40))
def test_any_text_gives_shapes_or_an_input_error(read, text):
    with contextlib.suppress(InputError):
        assert all(shape.problem.macs > 0 for shape in read("m,n,k\n" + text))


def test_parse_gemm():
    assert parse_gemm(" 1 X 20x300 ") == NamedProblem("1x20x300", GemmProblem(m=1, n=20, k=300))
    for text in ("", "4x4", "4x4x4x4", "0x4x4", "-1x4x4", "4x4xk", "1.5x4x4", f"{2**31}x1x1"):
        with pytest.raises(InputError, match="MxNxK"):
            parse_gemm(text)


def test_the_sweep_has_distinct_convolutions_gemms_and_a_gemv():
    problems = [shape.problem for shape in default_sweep()]
    assert len(set(problems)) == len(problems)
    assert {problem.kind for problem in problems} == {"gemm", "conv"}
    assert any(problem.kind == "gemm" and problem.m == 1 for problem in problems)


def test_shapes_and_plans_do_not_import_onnx():
    code = "import sys, tierbench.models.shapes, tierbench.plan; sys.exit('onnx' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
