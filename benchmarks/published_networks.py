"""Published networks as PyTorch exports them and ONNX Runtime quantizes them.

tierbench has no part in the files. They come from Hugging Face, and the CNNs need `pip install timm`.
"""

import shutil
import warnings
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from tierbench.models.spec import ModelSpec
from tierbench_kernels.problem import Shape

_IMAGE = (1, 3, 224, 224)
_CALIBRATION_INPUTS = 4
MINILM = "Xenova/all-MiniLM-L6-v2"
MINILM_DIMS = {"batch_size": 1, "sequence_length": 128}


class Published(NamedTuple):
    repository: str
    load: Callable[[str], Any]
    shape: Shape
    convolutional: bool = False


def _transformer(repository: str) -> Any:
    import transformers

    model = transformers.AutoModel.from_pretrained(repository)
    return model.encoder if model.config.is_encoder_decoder else model


def _timm(repository: str) -> Any:
    import timm

    return timm.create_model(f"hf-hub:{repository}", pretrained=True)


NETWORKS = {
    "vit-b16": Published("google/vit-base-patch16-224", _transformer, _IMAGE),
    "whisper-tiny-encoder": Published("openai/whisper-tiny", _transformer, (1, 80, 3000)),
    "dinov2-small": Published("facebook/dinov2-small", _transformer, _IMAGE),
    "mobilenet-v3": Published("timm/mobilenetv3_large_100.ra_in1k", _timm, _IMAGE, convolutional=True),
    "efficientnet-b0": Published("timm/efficientnet_b0.ra_in1k", _timm, _IMAGE, convolutional=True),
}
_DETECTOR = "yolo-n"  # built in, so its int8 copy is a retyped one
NAMES = ("minilm", *NETWORKS, _DETECTOR)


def spec_of(name: str, precision: str, folder: Path) -> ModelSpec:
    """Returns one of NAMES in fp32 or int8, and makes its file unless the folder holds it."""
    if name == _DETECTOR:
        return ModelSpec(name, retyped=None if precision == "fp32" else precision)
    if name == "minilm":
        return ModelSpec.of(minilm(folder, precision), dims=MINILM_DIMS)
    return ModelSpec.of(exported(name, folder) if precision == "fp32" else quantized(name, folder))


def minilm(folder: Path, precision: str) -> Path:
    """Returns its publisher's own file in fp32 or int8."""
    path = folder / f"minilm.{precision}.onnx"
    if not path.exists():
        from huggingface_hub import hf_hub_download

        name = "model_quantized" if precision == "int8" else "model"
        shutil.copyfile(hf_hub_download(MINILM, f"onnx/{name}.onnx"), path)
    return path


def exported(name: str, folder: Path, dynamo: bool = True) -> Path:
    """Returns the fp32 file from one of PyTorch's two exporters. One that the folder holds is reused."""
    path = folder / f"{name}.{'fp32' if dynamo else 'torchscript'}.onnx"
    if not path.exists():
        import torch

        network = NETWORKS[name]
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            torch.onnx.export(
                network.load(network.repository).eval(),
                (torch.randn(network.shape),),
                path,
                input_names=["input"],
                dynamo=dynamo,
                external_data=False,
                opset_version=None if dynamo else 17,
                verbose=False,
            )
    return path


def quantized(name: str, folder: Path) -> Path:
    """Returns an int8 file as ONNX Runtime advises: static for a CNN, dynamic for a transformer."""
    path, network = folder / f"{name}.int8.onnx", NETWORKS[name]
    if not path.exists():
        from onnxruntime import quantization

        source = exported(name, folder)
        if network.convolutional:
            rng = np.random.default_rng(0)
            feeds = (
                {"input": rng.standard_normal(network.shape, np.float32)} for _ in range(_CALIBRATION_INPUTS)
            )
            reader = SimpleNamespace(get_next=lambda: next(feeds, None))
            unsigned = quantization.QuantType.QUInt8
            quantization.quantize_static(source, path, reader, per_channel=True, activation_type=unsigned)
        else:
            quantization.quantize_dynamic(source, path, op_types_to_quantize=["MatMul"])
    return path
