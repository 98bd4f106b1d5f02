"""Runs a TFLite file in LiteRT's interpreter, with the XNNPACK delegate that it applies by default."""

import time
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType

from tierbench.graph import Layer
from tierbench.models.feeds import feeds, generated_inputs
from tierbench.models.onnx.editing import errors_as_unsupported
from tierbench.models.spec import ModelSpec, TfliteModel
from tierbench.models.tflite.file import read_file, with_batch
from tierbench.runtimes.attribution import precision_notes
from tierbench.runtimes.session import Model, Runtime, Session, SessionFacts
from tierbench.runtimes.steps import StepFacts
from tierbench_kernels.backend import Options
from tierbench_kernels.precision import FORMATS, Array


class LiteRt(Runtime):
    def __init__(self, options: Options) -> None:
        if options.selector:
            raise ValueError(f"litert takes no selector, and {options.selector!r} was given")
        super().__init__(options)

    def open(self, model: Model) -> Session:
        spec = model.spec
        if not isinstance(spec.format, TfliteModel):
            raise NotImplementedError("it runs only .tflite files; convert the model, or use onnxruntime")
        if spec.retyped:
            raise NotImplementedError(f"it runs a file as it is; convert the model to {spec.retyped}")
        start = time.perf_counter()
        session = LiteRtSession(spec, self.options.threads)
        compile_seconds = time.perf_counter() - start
        with errors_as_unsupported("litert"):
            session.run(generated_inputs(spec, model.seed))
            delegated, others = session.placement()
        steps = tuple(
            StepFacts(layer.name, layer.kind, (layer.name,), "", precision=_precision(layer))
            for layer in model.graph.layers
            if layer.macs
        )
        notes = precision_notes(model.graph, steps)
        if delegated and others:
            notes += (f"XNNPACK left {', '.join(others)} to LiteRT's own kernels",)
        session.facts = SessionFacts(
            variant="xnnpack" if delegated else "builtin",
            steps=steps,
            compile_seconds=compile_seconds,
            notes=notes,
            times_steps=False,
        )
        return session

    def versions(self) -> dict[str, str]:
        return {"litert": version("ai-edge-litert")}


create = LiteRt


def _precision(product: Layer) -> str:
    """Returns what LiteRT multiplies in. Weights that meet float activations are widened when it loads."""
    return product.precision if FORMATS[product.precision].activations.name == "int8" else "fp32"


class LiteRtSession(Session):
    def __init__(self, spec: ModelSpec, threads: int = 1, xnnpack: bool = True) -> None:
        file, inputs = read_file(Path(spec.model)), feeds(spec)
        by_name = {tensor.name: tensor for tensor in file.inputs}
        resized = [feed for feed in inputs if feed.shape != by_name[feed.name].shape]
        batch = next(
            (each.shape[0] for each in resized if each.shape[0] != by_name[each.name].shape[0]), None
        )
        resolver = OpResolverType.AUTO if xnnpack else OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
        with errors_as_unsupported("litert"):
            source = {"model_content": with_batch(file, batch)} if batch else {"model_path": spec.model}
            interpreter = Interpreter(**source, num_threads=threads, experimental_op_resolver_type=resolver)
            for feed in resized:
                interpreter.resize_tensor_input(by_name[feed.name].index, feed.shape)
            interpreter.allocate_tensors()
        self._interpreter: Any = interpreter
        self._inputs = [by_name[feed.name].index for feed in inputs]
        self._outputs = [tensor.index for tensor in dict.fromkeys(file.outputs)]
        self._is_stateful = any(tensor.stored is None and not tensor.is_plain for tensor in file.tensors)

    def load(self, inputs: Sequence[Array]) -> None:
        if self._is_stateful:  # so that the same inputs give the same outputs
            self._interpreter.reset_all_variables()
        for index, values in zip(self._inputs, inputs, strict=True):
            self._interpreter.set_tensor(index, values)

    def compute(self) -> None:
        self._interpreter.invoke()

    def fetch(self) -> list[Array]:
        return [np.asarray(self._interpreter.get_tensor(index)) for index in self._outputs]

    def placement(self) -> tuple[bool, list[str]]:
        """Returns whether XNNPACK took any operators, and the names of those that it did not take."""
        nodes = self._interpreter._get_ops_details()  # the file's operators, and then the delegate's parts
        parts = [node for node in nodes if node["op_name"] == "DELEGATE"]
        writers = {index: node for node in nodes[: len(nodes) - len(parts)] for index in node["outputs"]}
        for part in parts:
            pending, boundary = list(part["outputs"]), set(part["inputs"])
            while pending:
                if (index := pending.pop()) not in boundary and index in writers:
                    node = writers[index]
                    pending += list(node["inputs"])
                    for output in node["outputs"]:
                        del writers[output]
        # XNNPACK widens constant weights itself, though they lie outside its parts.
        return bool(parts), sorted({node["op_name"] for node in writers.values()} - {"DEQUANTIZE"})
