"""Real processes and real signals. Each wait is for a state, so a loaded machine only makes them slower."""

import json
import resource
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

import fake_backend
from fake_backend import CURSED_M
from tierbench.cli import main
from tierbench.results import Output, read_results

ENDLESS = "--precision fp32 --threads 1 --budget 600 -o r.json"
KERNELS = "kernels --gemm 8x8x8 --threads 1"


@pytest.fixture(autouse=True)
def diary(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "temporary").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "temporary"))
    return fake_backend.install(tmp_path, monkeypatch)


@pytest.fixture
def start():
    commands = []

    def start(words, most_file_bytes=None):
        def prepare():
            signal.signal(signal.SIGINT, signal.SIG_DFL)  # a background job ignores it
            if most_file_bytes:
                resource.setrlimit(resource.RLIMIT_FSIZE, (most_file_bytes, most_file_bytes))

        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        words = [sys.executable, "-B", "-m", "tierbench", *shlex.split(words)]
        commands.append(subprocess.Popen(words, preexec_fn=prepare, **pipes))
        return commands[-1]

    yield start
    for command in commands:
        with command:
            command.kill()


def wait_until(holds, command=None, seconds=100):
    deadline = time.monotonic() + seconds
    while not holds():
        assert time.monotonic() < deadline
        assert command is None or command.poll() is None, command.stderr.read()
        time.sleep(0.05)


def has_rounds():
    return Path("r.json").exists() and read_results("r.json").rounds > 0


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def end(command, number):
    """Gives its last line, once nothing that it started is left."""
    family = [each.pid for each in psutil.Process(command.pid).children(recursive=True)]
    command.send_signal(number)
    said = command.communicate()[1]
    wait_until(lambda: all(map(is_gone, family)))
    assert family and "Traceback" not in said
    return said.splitlines()[-1:]


@pytest.mark.parametrize(
    ("number", "status", "words"),
    [
        (signal.SIGINT, 130, "kernels --gemm 8x8x8 --backend fake:compiling,fake:compiling-too"),
        (signal.SIGTERM, 143, "network generic-tiny-0 --backend fake:private"),
        (signal.SIGKILL, -9, "roofs --backend fake:compiling,fake:compiling-too"),
    ],
)
def test_a_signal_leaves_readable_results_and_no_process(start, number, status, words):
    command = start(f"{words} {ENDLESS}")
    wait_until(has_rounds, command)
    said, saved = end(command, number), read_results("r.json")
    assert (command.returncode, saved.complete) == (status, False)
    assert all(each.samples for each in (*saved.records, *saved.roofs))
    if number != signal.SIGKILL:
        assert said == [
            "tierbench: interrupted; the finished rounds are in r.json, and --resume carries on from them"
        ]
        assert not list(Path("temporary").iterdir())


def test_a_kill_before_any_round_ends_a_busy_workers_children_and_leaves_a_file(start, diary):
    command = start(f"kernels --gemm {CURSED_M}x8x8 --backend fake:hang --timeout 600 {ENDLESS}")
    wait_until(lambda: diary("hang"), command)
    end(command, signal.SIGKILL)
    assert is_gone(diary("compiler")[0]["child"])
    assert "the run ended before" in read_results("r.json").records[0].reason


@pytest.mark.parametrize(
    ("fault", "timeout", "cause"), [("segfault", 100, "crashed: signal 11"), ("hang", 2, "hung")]
)
def test_a_worker_that_fails_takes_its_children_with_it(diary, capfd, fault, timeout, cause):
    words = f"{KERNELS} --gemm {CURSED_M}x8x8 --backend fake:{fault} --timeout {timeout} --budget 0.01"
    assert main([*words.split(), "--precision", "fp32", "-o", "r.json"]) == 1
    healthy, cursed = read_results("r.json").records
    assert (healthy.status, cursed.status) == ("ok", "failed")
    assert cause in cursed.reason and cause in capfd.readouterr().err
    wait_until(lambda: is_gone(diary("compiler")[0]["child"]))


def test_a_run_that_fills_the_disk_prints_its_results_and_can_be_resumed(start, monkeypatch):
    words = f"{KERNELS} --backend fake --precision fp32 --budget 2 --json -o"
    saves, write = [], Output.write
    monkeypatch.setattr(Output, "write", lambda self, text: (saves.append(text), write(self, text)))
    assert main([*words.split(), "roomy.json"]) == 0
    room_bytes = len(saves[0]) + 100  # enough for the save before the first round
    command = start(f"{words} r.json", room_bytes)
    printed, said = command.communicate()
    assert command.returncode == 2 and "Traceback" not in said
    assert "r.json: cannot be written: File too large; free some space" in said.splitlines()[-1]
    assert json.loads(printed)["records"][0]["status"] == "ok"
    assert not read_results("r.json").complete
    assert not [*Path().glob(".*"), *Path("temporary").iterdir()]

    assert main([*words.split(), "r.json", "--resume"]) == 0
    assert read_results("r.json").complete and not Path("r.1.json").exists()


def python(script):
    def prepare():
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # a background job ignores it

    return subprocess.run([sys.executable, "-c", script], preexec_fn=prepare, capture_output=True, text=True)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_signal_during_quantization_leaves_no_copy_of_the_model(number):
    run = python(f"""
import glob, os, shutil, sys, tierbench, onnx

save = onnx.save_model

def save_and_stop(*arguments, **keywords):
    save(*arguments, **keywords)
    print(len(glob.glob("temporary/**/*.onnx", recursive=True)), file=sys.__stdout__, flush=True)
    shutil.rmtree = stop  # as when Ctrl-C is pressed again
    stop()

def stop(*_, **__):
    os.kill(os.getpid(), {number})

onnx.save_model = save_and_stop
tierbench.network("fashion-mlp-64-fp32", backends="fake:private", quantize=True, limit=4)
""")
    assert run.returncode == -number and int(run.stdout) > 0
    wait_until(lambda: not list(Path("temporary").iterdir()), seconds=10)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_worker_that_is_killed_leaves_no_temporary_file(start, diary, number):
    command = start(f"kernels --gemm {CURSED_M}x8x8 --backend fake:hang --timeout 600 {ENDLESS}")
    wait_until(lambda: diary("hang"), command)
    worker = psutil.Process(diary("compiler")[0]["child"]).parent()
    Path(worker.environ()["TMPDIR"], "model.onnx").write_text("as a library would leave it")
    end(command, number)
    wait_until(lambda: not list(Path("temporary").iterdir()), seconds=10)


@pytest.mark.parametrize(
    ("number", "module", "how"),
    [
        (signal.SIGINT, "typer", "stop()"),
        (signal.SIGTERM, "typer", "stop()"),
        (signal.SIGINT, "numpy", "fail()"),
        (signal.SIGINT, "numpy", "weakref.finalize(Stop(), stop), time.sleep(20)"),
    ],
)
def test_a_signal_at_start_up_prints_no_traceback(number, module, how):
    run = python(f"""
import signal, sys, time, weakref

def stop(*_):
    signal.raise_signal({number})

def fail():
    try:
        stop()
    except KeyboardInterrupt as error:
        raise ImportError("as an extension module words it") from error

class Stop:
    def find_spec(self, name, path=None, target=None):
        if name == "{module}":
            {how}

sys.meta_path.insert(0, Stop())
from tierbench.cli import main
sys.exit(main(["devices"]))
""")
    assert (run.returncode, run.stdout) == (128 + number, "") and "Traceback" not in run.stderr
