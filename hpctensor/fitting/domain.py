"""Refuses data that a loss, or the floating-point type, cannot take."""

from collections.abc import Mapping

import numpy as np

from hpctensor.errors import InputError
from hpctensor.objective.data import PackedTensor
from hpctensor.objective.loss import Loss


def check_data(tensor: PackedTensor, loss: Loss, labels: Mapping[str, np.ndarray], dtype: np.dtype) -> None:
    """Judges by totals that every process has, so all of them raise alike."""
    subject, totals = f"Tensor {tensor.name}", tensor.totals
    if tensor.outside_domain is not None:
        cell, value = tensor.outside_domain
        where = ", ".join(
            f"{mode} = {labels[mode][row]}" for mode, row in zip(tensor.modes, cell, strict=True) if mode in labels
        )
        cause = "" if value or tensor.absent == "missing" else ", since it is not listed"
        raise InputError(
            f"{subject}: the value at {where} is {value:g}{cause}, but under the {loss.name} loss "
            f"a value must be {loss.domain}. {advice(loss, value)}"
        )
    if not totals.listed or not totals.largest:
        raise InputError(f"{subject} is empty: its values are all missing, or add up to zero. Check the input.")
    limit = largest_value(dtype)
    if not 1 / limit < totals.largest < limit:
        remedy = "Change its units" + (", or use dtype: float64." if dtype == np.float32 else ".")
        raise InputError(
            f"{subject}: its largest value, {totals.largest:g}, is outside "
            f"{1 / limit:.0e} to {limit:.0e}, the range for {dtype}. {remedy}"
        )


def largest_value(dtype: np.dtype) -> float:
    """Squares of gradients have to be representable too."""
    return float(np.finfo(dtype).max) ** 0.25


def advice(loss: Loss, value: float) -> str:
    if value < 0:
        return "For signed data, use loss: gaussian or huber."
    if value == 0:
        return "If such cells are unknown, leave them out and set absent: missing. For true zeros, use loss: beta."
    if loss.name.startswith("bernoulli"):
        return "For counts, use loss: poisson; or turn a table's counts into yes or no with value: any."
    return "For amounts that are not whole, use loss: poisson or beta."
