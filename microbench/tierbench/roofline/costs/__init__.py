"""Fits a cost model to a calibration, and estimates any network from it. Nothing is run."""

from tierbench.roofline.costs.estimating import ceilings_of, estimate
from tierbench.roofline.costs.fitting import fit
from tierbench.roofline.costs.kit_fitting import fit_kit
from tierbench.roofline.costs.observations import Observation

__all__ = ["Observation", "ceilings_of", "estimate", "fit", "fit_kit"]
