"""Test models as files, which is how a ModelSpec takes them."""

import numpy as np
import onnx

from onnx_text import model
from tierbench.models.onnx.weights import runnable_model
from tierbench.models.spec import ModelSpec
from tierbench.runtimes.onnx_models import standard_model


def saved(proto, folder, name="model", **binding):
    path = folder / f"{name}.onnx"
    onnx.save(proto, path)
    return ModelSpec(str(path), **binding)


def drawn(*shape, seed=0, mean=0.0, deviation=1.0):
    return np.random.default_rng([seed, *shape]).normal(mean, deviation, shape).astype(np.float32)


def residual_network(batch="batch"):
    """Two convolutions with a norm and a residual sum, and a dense head with a norm of its own."""
    return model(
        f"""(float[{batch},16,8,8] x) => (float[{batch},10] y) {{
            c1 = Conv<pads=[1,1,1,1]>(x, w1)
            n1 = BatchNormalization(c1, gain, shift, shift, gain)
            r1 = Relu(n1)
            c2 = Conv<pads=[1,1,1,1]>(r1, w2)
            sum = Add(c2, r1)
            r2 = Relu(sum)
            pool = MaxPool<kernel_shape=[4,4], strides=[4,4]>(r2)
            flat = Flatten(pool)
            dense = Gemm<alpha=0.5>(flat, w3, bias)
            y = BatchNormalization(dense, last, bias, bias, last)
        }}""",
        w1=drawn(16, 16, 3, 3, deviation=0.1),
        w2=drawn(16, 16, 3, 3, seed=1, deviation=0.1),
        w3=drawn(64, 10, deviation=0.2),
        gain=drawn(16, mean=1, deviation=0.1),
        shift=drawn(16, seed=1, deviation=0.1),
        last=drawn(10, mean=2, deviation=0.1),
        bias=drawn(10, seed=1),
    )


def model_with_values(spec, seed=0):
    return runnable_model(spec.format.outline(), seed).whole()


def library_model(spec, seed=0):
    return standard_model(spec, seed).whole()
