"""Reads a TFLite file by translating it to ONNX, so that one reader counts it and every runtime can run it.

`file` parses and checks the flatbuffer, `operators` has a rule for each operator, and `builder` gives those
rules their operands, dequantized and in the layout that they ask for.
"""

from pathlib import Path

from tierbench.errors import InputError
from tierbench.models.onnx.source import Source
from tierbench.models.onnx.tensors import one_line
from tierbench.models.tflite.builder import Builder
from tierbench.models.tflite.file import MALFORMED, damaged, read_file
from tierbench.models.tflite.operators import translate


def read_tflite(path: Path) -> Source:
    file = read_file(path)
    if not file.operators:
        raise InputError(f"{path}: the graph is empty; convert the model again")
    builder, subject = Builder(file), "an input"
    try:
        inputs = [builder.declare_input(tensor) for tensor in file.inputs]
        for index, operator in enumerate(file.operators):
            subject = f"operator {index}, {operator.name},"
            translate(builder, operator)
        subject = "an output"
        model = builder.finish(inputs)
    except MALFORMED as error:
        raise damaged(path, f"{subject} is not valid: {one_line(error)}") from None
    return Source(path.stem, str(path), model, file.digest, lambda _: builder.read, tuple(builder.notes))
