"""Times this kit's networks, saves their outputs, and fills in timings.csv and about.csv.

It needs Python 3.8, NumPy and one SDK. To use another SDK, fill in the class YourSdk, and give --sdk yours.
"""

from __future__ import annotations

import argparse
import csv
import importlib.util
import itertools
import json
import multiprocessing
import os
import random
import signal
import sys
import time
from pathlib import Path
from typing import Any, Iterator  # noqa: UP035

import numpy as np

KIT = Path(__file__).resolve().parent
SAMPLE_SECONDS = 0.0005  # a quicker call is repeated to fill one sample
FEWEST_ROUNDS = 3


# ------------------------------------------- PUT YOUR SDK HERE -------------------------------------------
class YourSdk:
    transfers_timed = False  # True if run() also copies the inputs to the device and the outputs back

    def __init__(self, model: Path, inputs: dict[str, Any], threads: int) -> None:
        """Compile the ONNX file, and hand it the inputs, which are NumPy arrays by name. Not timed."""
        self.sdk = "name and version"
        self.device = "the device's name"
        self.precision = "fp32"  # what it really multiplies in: fp32, tf32, fp16, bf16 or int8
        raise NotImplementedError("fill in the class YourSdk in time_kit.py")

    def run(self) -> None:
        """Run the network once, and wait until the device has finished. Only this is timed."""

    def output(self, name: str) -> Any:
        """Return the named output of the last run: a NumPy array of real values in the ONNX file's layout."""


# ---------------------------------------------------------------------------------------------------------


class OpenVino:
    transfers_timed = False

    def __init__(self, model: Path, inputs: dict[str, Any], threads: int) -> None:
        sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]  # or it reports each import
        import openvino

        core = openvino.Core()
        settings = {
            "PERFORMANCE_HINT": "LATENCY",
            "NUM_STREAMS": 1,
            "INFERENCE_NUM_THREADS": threads,
            "ENABLE_CPU_PINNING": False,
            "INFERENCE_PRECISION_HINT": "f32",  # the default is bf16 wherever the processor has it
        }
        compiled = core.compile_model(core.read_model(model.read_bytes()), "CPU", settings)
        used = compiled.get_property("INFERENCE_PRECISION_HINT").get_type_name()
        self.sdk = f"OpenVINO {openvino.__version__.partition('-')[0]}"
        self.device = core.get_property("CPU", "FULL_DEVICE_NAME").strip()
        self.precision = {"f32": "fp32", "f16": "fp16"}.get(used, used)
        self.request = compiled.create_infer_request()
        for name, values in inputs.items():
            np.copyto(self.request.get_tensor(name).data, values)

    def run(self) -> None:
        self.request.infer(share_outputs=True)

    def output(self, name: str) -> Any:
        return self.request.get_tensor(name).data


class OnnxRuntime:
    transfers_timed = True

    def __init__(self, model: Path, inputs: dict[str, Any], threads: int) -> None:
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        options.add_session_config_entry("session.force_spinning_stop", "1")  # idle sessions must not spin
        self.session = onnxruntime.InferenceSession(str(model), options, ["CPUExecutionProvider"])
        self.sdk, self.device, self.precision = f"ONNXRuntime {onnxruntime.__version__}", "CPU", "fp32"
        self.inputs = inputs

    def run(self) -> None:
        self.outputs = self.session.run(None, self.inputs)

    def output(self, name: str) -> Any:
        return self.outputs[[each.name for each in self.session.get_outputs()].index(name)]


SDKS: dict[str, Any] = {"openvino": OpenVino, "onnxruntime": OnnxRuntime, "yours": YourSdk}


def sample(network: Any, calls: int) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        network.run()
    return (time.perf_counter() - start) / calls


def visit(case: dict[str, Any], networks: dict[str, Any], sdk: str, threads: int) -> dict[str, Any]:
    """Loads the network if needed, warms it up, since others have run in between, and takes two samples.

    The first visit also saves its outputs.
    """
    name = case["name"]
    is_first = name not in networks
    if is_first:
        inputs = {key: np.load(KIT / "inputs" / f"{name}.{n}.npy") for n, key in enumerate(case["inputs"])}
        networks[name] = SDKS[sdk](KIT / "models" / f"{name}.onnx", inputs, threads)
        networks[name].run()
    network = networks[name]
    calls = 1 + int(SAMPLE_SECONDS / max(sample(network, 1), 1e-6))
    samples = [sample(network, calls) for _ in range(2)]
    for number, key in enumerate(case["outputs"] if is_first else ()):
        np.save(KIT / "outputs" / f"{name}.{number}.npy", network.output(key), allow_pickle=False)
    facts = {key: getattr(network, key) for key in ("sdk", "device", "precision", "transfers_timed")}
    return {"samples": samples, **facts}


def serve(pipe: Any, sdk: str, threads: int) -> None:
    networks: dict[str, Any] = {}
    for case in iter(pipe.recv, None):
        try:
            pipe.send(visit(case, networks, sdk, threads))
        except Exception as error:
            networks.pop(case["name"], None)
            text = f"{type(error).__name__}: {error}".replace(f"{KIT}{os.sep}", "")  # the CSV gets shared
            pipe.send({"failure": " ".join(text.replace(os.path.expanduser("~/"), "~/").split())[:300]})  # noqa: PTH111


class Worker:
    """Runs the SDK in a separate process, so that a crash or a hang fails only one case."""

    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
        self.process: Any = None

    def visit(self, case: dict[str, Any]) -> Any:
        if self.process is None:
            context = multiprocessing.get_context("spawn")
            self.pipe, child_pipe = context.Pipe()
            self.process = context.Process(
                target=serve, args=(child_pipe, self.options.sdk, self.options.threads)
            )
            handler = signal.signal(signal.SIGINT, signal.SIG_IGN)  # so that the child ignores Ctrl-C
            try:
                self.process.start()
            finally:
                signal.signal(signal.SIGINT, handler)
            child_pipe.close()
        try:
            self.pipe.send(case)
            if self.pipe.poll(self.options.timeout):
                return self.pipe.recv()
            failure = f"no answer in {self.options.timeout:g} s; raise --timeout"
        except (EOFError, OSError):
            failure = "the SDK crashed"
        self.stop()
        return {"failure": failure}

    def stop(self) -> None:
        if self.process is not None:
            self.process.kill()
            self.process.join()
            self.process = None


def groups(cases: list[Any], limit_bytes: float) -> Iterator[list[Any]]:
    """Splits the cases into groups that fit in memory together."""
    group: list[Any] = []
    for case in cases:
        if group and sum(each["memory_bytes"] for each in (*group, case)) > limit_bytes:
            yield group
            group = []
        group.append(case)
    yield group


def time_group(group: list[Any], seconds: float, worker: Worker, results: dict[str, Any]) -> None:
    """Times the cases in shuffled rounds, so that one slow period cannot affect all of a case's samples."""
    deadline = float("inf")
    for number in itertools.count(1):
        live = [case for case in group if "failure" not in results[case["name"]]]
        if not live or (number > FEWEST_ROUNDS and time.monotonic() > deadline):
            return
        for case in random.sample(live, len(live)):
            answer, result = worker.visit(case), results[case["name"]]
            result.update(answer, samples=result["samples"] + answer.get("samples", []))
            if "failure" in answer:
                print(f"{case['name']} failed: {answer['failure']}", file=sys.stderr)
        deadline = min(deadline, time.monotonic() + seconds)  # the first round also compiles


def write_sheets(results: dict[str, Any], options: argparse.Namespace) -> int:
    """Writes timings.csv and about.csv, and returns the number of timed cases.

    A case's time is the 10th percentile of its samples, as other work only ever adds time.
    """
    timed = {name: each for name, each in results.items() if each["samples"] and "failure" not in each}
    if not timed:
        return 0
    rows = [["case", "latency_ms", "precision", "note"]]
    for name, each in results.items():
        latency = f"{1000 * np.quantile(each['samples'], 0.1):.6f}" if name in timed else ""
        rows.append([name, latency, each.get("precision", ""), each.get("failure", "")])
    first = next(iter(timed.values()))
    transfers = "yes" if first["transfers_timed"] else "no"
    about = [options.device or first["device"], first["sdk"], options.threads, transfers]
    sheets = {"timings.csv": rows, "about.csv": [["device", "sdk", "threads", "transfers_timed"], about]}
    for name, sheet in sheets.items():
        path = KIT / name
        if path.exists():  # keep the old file, which someone may have filled in by hand
            backups = (path.with_suffix(f".{number}.csv") for number in itertools.count(1))
            path.rename(next(each for each in backups if not each.exists()))
        with path.open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows(sheet)
    return len(timed)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sdk", choices=SDKS, required=True)
    parser.add_argument("--threads", type=int, default=1, help="by default 1")
    parser.add_argument(
        "--seconds", type=float, default=120, help="of timing, without compiling; by default 120"
    )
    parser.add_argument("--memory-mb", type=float, default=4000, help="for open networks; by default 4000")
    parser.add_argument("--timeout", type=float, default=300, help="seconds for one case; by default 300")
    parser.add_argument("--device", help="the device's name, for about.csv")
    options = parser.parse_args()
    if not all(
        0 < value < 1e6 for value in (options.threads, options.memory_mb, options.timeout, options.seconds)
    ):
        parser.error("--threads, --seconds, --memory-mb and --timeout must be above 0, and under a million")
    if options.sdk != "yours" and importlib.util.find_spec(options.sdk) is None:
        parser.error(f"{options.sdk} is not installed; run `pip install {options.sdk}`")

    cases = json.loads((KIT / "kit.json").read_bytes())["cases"]
    results: dict[str, Any] = {case["name"]: {"samples": []} for case in cases}
    (KIT / "outputs").mkdir(exist_ok=True)
    worker, done_cases = Worker(options), 0
    try:
        for group in groups(random.sample(cases, len(cases)), options.memory_mb * 1e6):
            print(f"timing cases {done_cases + 1} to {done_cases + len(group)} of {len(cases)}", flush=True)
            time_group(group, options.seconds * len(group) / len(cases), worker, results)
            worker.stop()  # ending the process frees all of its memory
            done_cases += len(group)
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
    finally:
        worker.stop()
    timed = write_sheets(results, options)
    print(f"timed {timed} of {len(cases)} cases" + "; README.md says what to send back" * bool(timed))
    return 0 if timed else 1


if __name__ == "__main__":
    sys.exit(main())
