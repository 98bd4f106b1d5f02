"""Computes a network's accuracy, with confidence intervals, and its agreement with the reference.

Tied scores go to the lowest class index, as with argmax, so a tie is never settled in the model's favour.
That matters, as low-bit networks tie often.
"""

import dataclasses
import math
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from tierbench.graph import Graph
from tierbench.measure.cases import Run
from tierbench.measure.jobs import JobError, Target
from tierbench.measure.models import Model, Scoring
from tierbench.measure.worker.pool import WorkerPool
from tierbench.models.spec import ModelSpec
from tierbench.results.schema import Evaluation
from tierbench_kernels.precision import Array

_Z_95 = NormalDist().inv_cdf(0.975)


def wilson_interval(hits: int, count: int) -> tuple[float, float]:
    """Returns the 95% Wilson score interval of a proportion. It holds for few inputs and near 0 and 1."""
    centre = hits + _Z_95**2 / 2
    spread = _Z_95 * math.sqrt(hits * (1 - hits / count) + _Z_95**2 / 4)
    low, high = ((centre + side * spread) / (count + _Z_95**2) for side in (-1, 1))
    return 0.0 if hits == 0 else low, 1.0 if hits == count else high


def top_hits(outputs: Array, labels: Array, top: int = 1) -> int:
    """Counts the rows of scores whose label is among the `top` highest. A row with a NaN is a miss."""
    count, classes = outputs.shape
    if labels.shape != (count,) or not count or labels.min() < 0 or labels.max() >= classes:
        raise ValueError(f"{count} rows of {classes} scores need as many labels, each below {classes}")
    label_scores = outputs[np.arange(count), labels, np.newaxis]
    above, tied = (outputs > label_scores).sum(1), outputs == label_scores
    rank = above + (tied & (np.arange(classes) < labels[:, np.newaxis])).sum(1)
    return int((_rows_without_nan(outputs) & (rank < top)).sum())


def agreement(outputs: Array, reference: Array) -> float:
    """Returns the share of rows whose top class is the reference's. A row with a NaN never agrees."""
    if outputs.shape != reference.shape or not outputs.size:
        raise ValueError(f"outputs of shape {outputs.shape} cannot be compared with {reference.shape}")
    return float(
        (
            _rows_without_nan(outputs)
            & _rows_without_nan(reference)
            & (outputs.argmax(1) == reference.argmax(1))
        ).mean()
    )


def accuracy(
    outputs: Array, labels: Array | None, top: int
) -> tuple[float, tuple[float, float]] | tuple[None, None]:
    """Returns the top-1 or top-5 accuracy and its interval. With five classes or fewer, top-5 is None."""
    if labels is None or (top > 1 and outputs.shape[1] <= top):
        return None, None
    hits = top_hits(outputs, labels, top)
    return hits / len(labels), wilson_interval(hits, len(labels))


def _rows_without_nan(outputs: Array) -> Array:
    return np.asarray(~np.isnan(outputs).any(1))


class Score(NamedTuple):
    top1: float | None
    top5: float | None
    evaluation: Evaluation
    notes: list[str]


class Scorer:
    """Scores a model once on each backend, whatever its batch sizes, threads and streams."""

    def __init__(self, pool: WorkerPool) -> None:
        self._pool = pool
        self._scores: dict[tuple[ModelSpec, str], Score] = {}
        self._reference: tuple[ModelSpec, Array] | None = None  # cached, as a model's cases are consecutive

    def score(self, run: Run) -> Score | None:
        if (scoring := run.model.scoring) is None:
            return None
        key = scoring.spec, run.backend.target.spec
        if key not in self._scores:
            self._scores[key] = self._evaluate(run, scoring)
        return self._scores[key]

    def _evaluate(self, run: Run, scoring: Scoring) -> Score:
        dataset = scoring.dataset
        outputs = self._outputs(run.backend.target, run, run.model)
        source = run.model.quantized_from or run.model  # an int8 copy is compared with its original
        assert source.scoring
        if self._reference is None or self._reference[0] != source.scoring.spec:
            self._reference = source.scoring.spec, self._outputs(None, run, source)
        top1, top1_interval = accuracy(outputs, dataset.labels, 1)
        top5, top5_interval = accuracy(outputs, dataset.labels, 5)
        notes = []
        if top1 is None:
            notes.append("The data has no labels, so there is no accuracy; give --labels.")
        if source.spec.format.random_weights:
            notes.append("Its weights are random, so its accuracy is that of chance.")
        if source is not run.model:
            notes.append(f"It was calibrated on {run.model.calibration_inputs} other inputs of the data.")
        if top1 is not None and (invalid := int((~_rows_without_nan(outputs)).sum())):
            notes.append(f"{invalid} inputs gave outputs that are not numbers; check --preprocess.")
        evaluation = Evaluation(
            dataset=dataset.name,
            digest=dataset.digest,
            preprocessing=scoring.preprocessing,
            inputs=dataset.count,
            top1_interval=top1_interval,
            top5_interval=top5_interval,
            agreement=agreement(outputs, self._reference[1]),
        )
        return Score(top1, top5, evaluation, notes)

    def _outputs(self, target: Target | None, run: Run, model: Model) -> Array:
        """Runs the data at the scoring batch size, or at the timed one if the runtime refuses that."""
        scoring = model.scoring
        assert scoring

        def evaluate(spec: ModelSpec, graph: Graph) -> Array:
            scoring_job = dataclasses.replace(run.job, spec=spec, ops=2 * graph.macs)
            return self._pool.evaluate(
                target, scoring_job, scoring.data, math.ceil(scoring.dataset.count / graph.batch)
            )

        try:
            return evaluate(scoring.spec, scoring.graph)
        except JobError as error:
            if error.status != "unsupported":
                raise
            return evaluate(model.spec, model.graph)
