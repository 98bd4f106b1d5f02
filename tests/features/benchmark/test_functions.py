import subprocess
import sys

import pytest

import tierbench
from fake_results import results
from tierbench.results import to_json


def python(tmp_path, source):
    (tmp_path / "script.py").write_text(source)
    return subprocess.run(
        [sys.executable, tmp_path / "script.py"], capture_output=True, text=True, check=True
    ).stdout


def test_a_script_needs_no_main_guard_and_a_library_gets_natives_roofs(tmp_path):
    source = """
import tierbench
print("ran")
results = tierbench.kernels(gemms=["32x32x32"], backends=["numpy"], precisions=["fp32"], budget_seconds=0.01)
(record,) = results.records
probed = {roof.backend for roof in results.roofs if roof.source == "probe"}
print(record.status, record.bound_seconds > 0, probed)
"""
    assert python(tmp_path, source) == "ran\nok True {'native'}\n"


def test_help_imports_nothing_heavy_and_inspect_draws_nothing(tmp_path):
    source = """
import sys
from tierbench.cli import main
def loaded(): print("loaded", [name for name in ("numpy", "pydantic", "matplotlib") if name in sys.modules])
main(["--help"]); loaded()
main(["inspect", "mlp"]); loaded()
"""
    lines = [line for line in python(tmp_path, source).splitlines() if line.startswith("loaded")]
    assert lines == ["loaded []", "loaded ['numpy', 'pydantic']"]


def test_a_forced_instruction_set_does_not_lower_a_librarys_roofs(monkeypatch):
    monkeypatch.delenv("TIERBENCH_ISA", raising=False)
    widest = next(entry.isa for entry in tierbench.backends().backends if entry.spec == "native")
    monkeypatch.setenv("TIERBENCH_ISA", "portable")
    measured = tierbench.kernels(gemms=["8x8x8"], precisions=["fp32"], threads=[1], budget_seconds=0.01)
    assert "--backend native:portable" in measured.records[0].command
    assert {roof.isa for roof in measured.roofs} == {"portable", widest}


@pytest.mark.parametrize("backend", ["native", "cython"])
def test_a_records_command_carries_a_forced_instruction_set(monkeypatch, backend):
    case = {"gemms": ["8x8x8"], "precisions": ["fp32"], "backends": [backend], "threads": [1]}
    monkeypatch.setenv("TIERBENCH_ISA", "portable")
    (record,) = tierbench.kernels(**case, budget_seconds=0.01).records
    assert (record.isa, record.status) == ("portable", "ok")
    assert f"--backend {backend}:portable " in record.command
    monkeypatch.setenv("TIERBENCH_ISA", "sse9")
    with pytest.raises(tierbench.InputError, match=r"^TIERBENCH_ISA=sse9: no such instruction set"):
        tierbench.kernels(**case)


def test_a_report_never_replaces_its_own_input(tmp_path):
    path = tmp_path / "r.json"
    path.write_text(to_json(results()))
    with pytest.raises(tierbench.InputError, match="another name"):
        tierbench.report(path, output=path)
    assert "Invented CPU" in tierbench.report(path, output=tmp_path / "r.html").read_text()


def test_a_default_run_times_the_peers_in_fp32_on_the_shape_that_compares_precisions(tmp_path, monkeypatch):
    def stop(command, request, *_):
        raise InterruptedError(request)

    monkeypatch.setattr("tierbench.features.benchmark.command.measure", stop)
    with pytest.raises(InterruptedError) as stopped:
        tierbench.run("mlp", output=tmp_path)
    (request,) = stopped.value.args
    assert {"onnxruntime", "numpy"} <= {*request.backends, *request.gemm_only}
    assert {"fp32", "binary"} <= {each.problem.precision for each in request.subjects}


def test_a_misspelt_instruction_set_is_named_once():
    with pytest.raises(tierbench.InputError, match=r"^--backend native:avx3: no such instruction set; this"):
        tierbench.kernels(gemms=["8x8x8"], backends=["native:avx3"], threads=[1])
