"""`sweep` as a user types it, on invented resources."""

import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

import tierbench
from fpga_support import needs_verilator
from tierbench.cli import main
from tierbench.features.report.command import read_document
from tierbench.features.sweep import command as sweeping
from tierbench.measure.models import load_models
from tierbench.roofline.overlay import shared_engine, workload
from tierbench_kernels.backend import UnavailableError
from tierbench_kernels.backends.fpga.cells import Usage
from tierbench_kernels.backends.fpga.selector import parse_selector
from tierbench_kernels.backends.fpga.synthesis import Yosys

CNN = "fashion-cnn-32-fp32"


def invented(designs, family, yosys, **_):
    return {
        each: Usage(each.pe * each.simd * 10, 99, each.pe, each.pe * 8 * ("int8" in each.precisions))
        for each in designs
    }


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.setattr(sweeping, "find_yosys", lambda _: Yosys("", "Yosys 0.0"))
    monkeypatch.setattr(sweeping, "synthesise", invented)


@pytest.fixture
def printed(capfd):
    def printed(line):
        assert main(shlex.split(line)) == 0
        out = capfd.readouterr().out
        return json.loads(out) if "--json" in line else " ".join(out.split())

    return printed


def test_it_opens_with_the_fastest_design_that_fits(printed):
    out = printed(
        f"sweep {CNN} --board PYNQ_Z2 --pe 1,2,4 --simd 32 --precision binary,int8 --luts 700 --dsps 7"
    )
    assert out.startswith(
        f"{CNN} on pynq-z2, batch 1, 200 MHz binary (retyped, for timing only): 2x32 is the"
    )
    for words in (
        "int8 (retyped, for timing only): nothing fits. The nearest, 1x32, needs 8 DSPs of 7.",
        "--backend fpga:binary-2x32.toml --precision binary",
        "board=pynq-z2 mhz=200 pe=2 simd=32",
        "700 LUTs (yours), 140 block RAMs, 7 DSPs (yours)",
        "no timing",
        "not Vivado's",
        "leave out the DMA",
    ):
        assert words in out


def test_its_toml_is_the_design_that_was_timed():
    model = "fashion-cnn-32-binary"
    [found] = tierbench.sweep(
        model, pes=[8], simds=[128], precisions=["binary"], clock_mhz=187.5, batch=4
    ).designs
    Path("chosen.toml").write_text(found.toml)
    overlay = parse_selector("chosen.toml")
    design, platform = overlay.design, overlay.platform
    assert (design.pe, design.simd, design.precisions) == (8, 128, ("binary", "int8"))  # the first layer's
    assert (platform.clock_hz, found.retyped) == (187.5e6, False)
    [loaded] = load_models([model], batches=[4])
    seconds = shared_engine(workload(loaded.graph, design), design, platform).seconds
    assert (found.seconds, found.inputs_per_second) == (seconds, 4 / seconds)


@needs_verilator
@pytest.mark.parametrize(("flags", "seconds"), [("", 46.5e-6), ("--batch 2 --clock 187.5", None)])
def test_the_printed_design_simulates_at_the_time_that_was_priced(printed, flags, seconds):
    """The roof probes run first, and leave their weights in a memory that has just enough room."""
    model = "fashion-cnn-64-binary"
    out = printed(f"sweep {model} --board pynq-z2 --precision binary --pe 16 --simd 64 {flags} -o s.json")
    [design] = read_document("s.json").designs
    Path("binary-16x64.toml").write_text(design.toml)
    advised = re.search(r"simulate it with (.*?\S): ", out)[1]
    [record] = printed(f"network {model} {advised} --limit 1 --json")["records"]
    assert record["seconds"] == pytest.approx(seconds or design.seconds, rel=0.005)
    assert record["inputs_per_second"] == pytest.approx(design.inputs_per_second, rel=0.005)
    assert f"mhz={187.5 if flags else 200} " in design.vivado


def test_the_memory_is_the_least_that_costs_no_speed_within_the_budget():
    def swept(**keywords):
        return tierbench.sweep(
            "fashion-mlp-256-fp32", pes=[16], simds=[64], precisions=["int8"], **keywords
        ).designs

    [sized], [starved] = swept(), swept(brams=32)
    [halved] = swept(weight_words=[sized.weight_words // 2])
    assert (sized.resident, halved.resident, starved.weight_words) == (True, False, 512)
    assert halved.seconds > 1.02 * sized.seconds


def test_it_is_saved_and_drawn(printed):
    line = f"sweep {CNN} --pe 4,64 --simd 64,512 --precision binary,int8"
    found = printed(f"{line} --json -o s.json")
    assert [each["exceeds"] for each in found["designs"]] == [[], [], [], ["luts"]] * 2
    assert read_document("s.json").model_dump() == found
    printed("report s.json -o s.html")
    page = Path("s.html").read_text()
    assert page.index("is the fastest that fits") < page.index("limit 230,400") < page.index("no: LUTs")
    printed(f"{line} -o s.png")
    assert Path("s.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ("--board zcu999", "kv260"),
        ("--pe 12", "--pe: pe must be a power of two"),
        ("--simd 4096", "--simd"),
        ("--weight-words 999999999", "--weight-words"),
        ("--precision fp32", "binary"),
        ("--clock 200000000", "MHz"),
        ("--clock nan", "--clock"),
        ("--luts -1", "--luts"),
        ("--brams nan", "--brams"),
        ("--batch 0", "--batch"),
        ("--timeout 0", "--timeout"),
        ("-o plot.pdf", ".svg"),
    ],
)
def test_bad_input_gets_one_line_before_any_synthesis(flags, named, capfd, monkeypatch):
    monkeypatch.delattr(sweeping, "synthesise")
    assert main(shlex.split(f"sweep {CNN} {flags}")) == 2
    out, err = capfd.readouterr()
    assert (out, len(err.splitlines())) == ("", 1)
    assert named in err


@pytest.mark.parametrize(
    ("error", "named"), [(UnavailableError("no Yosys"), "no Yosys"), (TimeoutError(), "cached")]
)
def test_trouble_with_yosys_is_one_line(error, named, monkeypatch):
    def fail(*_, **__):
        raise error

    monkeypatch.setattr(sweeping, "synthesise", fail)
    with pytest.raises(tierbench.InputError, match=named):
        tierbench.sweep(CNN, pes=[4], simds=[64], precisions=["binary"])


def test_the_command_that_builds_a_design_finds_its_script_without_a_full_path(monkeypatch):
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    command = tierbench.sweep(CNN, pes=1, simds=32, precisions="binary").designs[0].vivado
    words = subprocess.check_output(["/bin/sh", "-c", f"printf '%s\\n' {command}"], text=True).splitlines()
    script = Path(words[words.index("-source") + 1])
    assert script.is_file() and str(script.parent) not in command
