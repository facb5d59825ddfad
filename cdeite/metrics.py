"""Scores for forecasts and effects against the truth.

Each takes results (Datasets) or DataArrays, and matches them by label in any order. It returns a float,
or a DataArray over the dimensions named in `keep`. A NaN in the truth is a missing target and is left
out; a NaN in the prediction makes the score NaN. The truth is taken as exact, so score a censored measurement
only after clipping both sides to its limit.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Literal

import numpy as np
import pandas as pd
import xarray as xr
from sklearn.metrics import average_precision_score, roc_auc_score

from irregular_data.errors import DataError, require_known

__all__ = [
    "auprc",
    "auroc",
    "calibration_error",
    "coverage",
    "normalised_rmse",
    "regret",
    "rmse",
    "root_pehe",
    "timing_accuracy",
    "treatment_accuracy",
]

Result = xr.Dataset | xr.DataArray
Score = float | xr.DataArray
Keep = str | Sequence[str]
Best = Literal["lowest", "highest"]
Options = Mapping[str, Sequence[str]]


def rmse(predicted: Result, truth: Result, *, keep: Keep = ()) -> Score:
    """The root mean squared error.

    Args:
        predicted, truth: Results with the same labels, whose `mean` is compared, or DataArrays.
        keep: Dimensions to score separately, such as "after". By default, none.

    Returns:
        The error in the outcome's unit, or a DataArray of them over `keep`.

    Example:
        >>> truth = cdeite.datasets.feedback(20).predict(at=8, after=[2, 4])
        >>> round(cdeite.metrics.rmse(truth + 2, truth), 6)
        2.0
    """
    estimate, target = _aligned(predicted, truth)
    return _average((estimate - target) ** 2, target.notnull(), keep) ** 0.5


def normalised_rmse(predicted: Result, truth: Result, *, scale: float, keep: Keep = ()) -> Score:
    """The root mean squared error, in per cent of a scale.

    Args:
        predicted, truth: Results with the same labels, whose `mean` is compared, or DataArrays.
        scale: Such as the outcome's range. Tumour studies use `datasets.MAX_VOLUME`.
        keep: Dimensions to score separately, such as "after". By default, none.

    Returns:
        A percentage, or a DataArray of them over `keep`.

    Example:
        >>> truth = cdeite.datasets.feedback(20).predict(at=8, after=[2, 4])
        >>> round(cdeite.metrics.normalised_rmse(truth + 2, truth, scale=10), 6)
        20.0
    """
    if not 0 < scale < np.inf:
        raise DataError(f"scale={scale!r} must be a positive number, such as the outcome's range.")
    return 100 * rmse(predicted, truth, keep=keep) / scale


def root_pehe(predicted: Result, truth: Result, *, keep: Keep = ()) -> Score:
    """The root of the precision in estimating heterogeneous effects: the `rmse` of individual effects.

    Args:
        predicted, truth: Results of `effect`, with the same labels.
        keep: Dimensions to score separately, such as "after". By default, none.

    Returns:
        The error in the outcome's unit, or a DataArray of them over `keep`.

    Example:
        >>> truth = cdeite.datasets.feedback(20).effect(Plan().bolus("dose", 1), versus=Plan(), at=8, after=2)
        >>> round(cdeite.metrics.root_pehe(0 * truth, truth), 2)
        0.26
    """
    if "plan" in predicted.dims:
        raise DataError("root_pehe scores effects, but this has a 'plan' dimension. Pass the results of `effect`.")
    return rmse(predicted, truth, keep=keep)


def regret(predicted: Result, truth: Result, *, best: Best, keep: Keep = ()) -> Score:
    """How much worse the plan predicted to be best truly is than the best plan.

    Args:
        predicted, truth: Results of `predict`, with the same labels.
        best: Whether the "lowest" or the "highest" outcome is best.
        keep: Dimensions to score separately, such as "after". By default, none.

    Returns:
        The mean shortfall in the outcome's unit, or a DataArray of them over `keep`.

    Example:
        >>> truth = cdeite.datasets.feedback(20).predict(at=8, after=[2, 4])
        >>> cdeite.metrics.regret(truth + 2, truth, best="lowest")
        0.0
    """
    estimate, cost = _costs(predicted, truth, best)
    return _average(_chosen(estimate, cost) - cost.min("plan"), cost.notnull().all("plan"), keep)


def treatment_accuracy(
    predicted: Result,
    truth: Result,
    *,
    best: Best,
    options: Options | None = None,
    tolerance: float = 0,
    keep: Keep = (),
) -> Score:
    """How often the treatment predicted to be best is truly within `tolerance` of the best.

    Args:
        predicted, truth: Results of `predict`, with the same labels.
        best: Whether the "lowest" or the "highest" outcome is best.
        options: Maps each treatment to the names of its plans, one for each timing. A treatment is as good as its
            best timing. By default each plan is a treatment.
        tolerance: The shortfall that still counts as right, in the outcome's unit.
        keep: Dimensions to score separately, such as "after". By default, none.

    Returns:
        A share, or a DataArray of them over `keep`.

    Example:
        >>> truth = cdeite.datasets.feedback(20).predict(at=8, after=[2, 4])
        >>> cdeite.metrics.treatment_accuracy(-truth, truth, best="lowest")
        0.0
    """
    estimate, cost = _costs(predicted, truth, best, options)
    gap = _chosen(estimate, _best_of_own_treatment(cost, options)) - cost.min("plan")
    return _share_within(gap, tolerance, cost, keep)


def timing_accuracy(
    predicted: Result,
    truth: Result,
    *,
    best: Best,
    options: Options | None = None,
    tolerance: float = 0,
    keep: Keep = (),
) -> Score:
    """How often the plan predicted to be best is truly within `tolerance` of the best timing of its own treatment.

    Args:
        predicted, truth: Results of `predict`, with the same labels.
        best: Whether the "lowest" or the "highest" outcome is best.
        options: Maps each treatment to the names of its plans. By default all plans are timings of one treatment.
        tolerance: The shortfall that still counts as right, in the outcome's unit.
        keep: Dimensions to score separately, such as "after". By default, none.

    Returns:
        A share, or a DataArray of them over `keep`.

    Example:
        >>> truth = cdeite.datasets.feedback(20).predict(at=8, after=[2, 4])
        >>> cdeite.metrics.timing_accuracy(truth, truth, best="lowest", options={"dose": ["once", "twice"]})
        1.0
    """
    estimate, cost = _costs(predicted, truth, best, options)
    own_best = _best_of_own_treatment(cost, options or {"treatment": cost["plan"].values.tolist()})
    return _share_within(_chosen(estimate, cost - own_best), tolerance, cost, keep)


def coverage(
    predicted: xr.Dataset, truth: Result, *, of: Literal["draw", "mean"] | None = None, keep: Keep = ()
) -> Score:
    """The share of true values inside their intervals.

    Args:
        predicted, truth: Results of `predict`, or of `effect`, with the same labels.
        of: For a forecast, "draw" (the default) checks `lower` and `upper` against `draw`, and "mean" checks
            `mean_lower` and `mean_upper` against `mean`. An effect's `lower` and `upper` are checked against `mean`.
        keep: Dimensions to score separately, such as "after". By default, none.

    Returns:
        A share, or a DataArray of them over `keep`.

    Example:
        >>> truth = cdeite.datasets.feedback(20).predict(at=8, after=[2, 4])
        >>> cdeite.metrics.coverage(truth.assign(lower=truth["mean"] - 9, upper=truth["mean"] + 9), truth)
        1.0
    """
    forecast = "plan" in predicted.coords
    of = of or ("draw" if forecast else "mean")
    require_known("target of these intervals", of, ["draw", "mean"] if forecast else ["mean"])
    prefix = "mean_" if forecast and of == "mean" else ""
    (lower, target), (upper, _) = (
        _aligned(_pick(predicted, prefix + end), _pick(truth, of)) for end in ("lower", "upper")
    )
    inside = ((lower <= target) & (target <= upper)).where(lower.notnull() & upper.notnull())
    return _average(inside, target.notnull(), keep)


def auroc(predicted: Result, truth: Result, *, keep: Keep = ()) -> Score:
    """The area under the ROC curve. NaN unless both classes occur.

    Args:
        predicted, truth: Results for one binary outcome. The predicted `mean` is scored against the true `draw`.
        keep: Dimensions to score separately, such as "after". By default, none.

    Returns:
        An area, or a DataArray of them over `keep`.

    Example:
        >>> truth = cdeite.datasets.icu(20, binary=True).predict(at=8, after=1).sel(outcome="oliguria")
        >>> cdeite.metrics.auroc(truth["draw"], truth)
        1.0
    """
    return _of_classes(roc_auc_score, predicted, truth, keep)


def auprc(predicted: Result, truth: Result, *, keep: Keep = ()) -> Score:
    """The area under the precision-recall curve: the average precision. NaN unless both classes occur.

    Args:
        predicted, truth: Results for one binary outcome. The predicted `mean` is scored against the true `draw`.
        keep: Dimensions to score separately, such as "after". By default, none.

    Returns:
        An area, or a DataArray of them over `keep`.

    Example:
        >>> truth = cdeite.datasets.icu(20, binary=True).predict(at=8, after=1).sel(outcome="oliguria")
        >>> cdeite.metrics.auprc(truth["draw"], truth)
        1.0
    """
    return _of_classes(average_precision_score, predicted, truth, keep)


def calibration_error(predicted: Result, truth: Result, *, keep: Keep = ()) -> Score:
    """The mean gap between the forecast probability and the share of ones, by tenths of the forecasts.

    NaN unless both classes occur.

    Args:
        predicted, truth: Results for one binary outcome. The predicted `mean` is scored against the true `draw`.
        keep: Dimensions to score separately, such as "after". By default, none.

    Returns:
        A difference in probability, or a DataArray of them over `keep`.

    Example:
        >>> truth = cdeite.datasets.icu(20, binary=True).predict(at=8, after=1).sel(outcome="oliguria")
        >>> cdeite.metrics.calibration_error(truth["draw"], truth)
        0.0
    """

    def gap(observed: np.ndarray, probability: np.ndarray) -> float:
        tenth = np.quantile(probability, np.arange(1, 10) / 10).searchsorted(probability)
        return abs(np.bincount(tenth, observed - probability)).sum() / len(observed)

    return _of_classes(gap, predicted, truth, keep)


def _of_classes(
    score: Callable[[np.ndarray, np.ndarray], float], predicted: Result, truth: Result, keep: Keep
) -> Score:
    estimate, target = _aligned(predicted, _pick(truth, "draw"))
    if len(others := np.setdiff1d(target.fillna(0), [0, 1])):
        raise DataError(f"The truth holds {others[0]:g}, but this scores 0 and 1. Select a binary outcome.")

    def one(observed: np.ndarray, probability: np.ndarray) -> float:
        observed, probability = observed[~np.isnan(observed)], probability[~np.isnan(observed)]
        return (
            score(observed, probability) if len(np.unique(observed)) == 2 and np.isfinite(probability).all() else np.nan
        )

    keep, over = _divided(estimate, keep)
    scores = xr.apply_ufunc(one, target.astype(float), estimate, input_core_dims=[over, over], vectorize=True)
    return scores.transpose(*keep).rename(None) if keep else float(scores)


def _pick(result: Result, name: str) -> xr.DataArray:
    if isinstance(result, xr.DataArray):
        return result
    require_known("variable of this result", name, list(result.data_vars))
    return result[name]


def _aligned(predicted: Result, truth: Result) -> tuple[xr.DataArray, xr.DataArray]:
    """xarray would quietly drop labels that only one side has, and broadcast such dimensions."""
    estimate, target = _pick(predicted, "mean"), _pick(truth, "mean")
    if set(estimate.dims) != set(target.dims):
        raise DataError(f"The prediction has dimensions {estimate.dims}, and the truth {target.dims}. Select to match.")
    # A label that both were selected by must match too.
    selected = [
        name for name in ("subject", "plan", "after", "outcome") if name in estimate.coords and name in target.coords
    ]
    for dimension in dict.fromkeys([*estimate.dims, *selected]):
        ours, theirs = (pd.Index(np.atleast_1d(array[dimension])) for array in (estimate, target))
        if ours.equals(theirs):
            continue
        if unmatched := ours.symmetric_difference(theirs, sort=False).tolist():
            raise DataError(f"Only one of prediction and truth has {dimension} {unmatched[:5]}. Ask both the same.")
        if not (ours.is_unique and theirs.is_unique):
            raise DataError(f"The labels of {dimension!r} repeat and differ in order. Give both the same order.")
        target = target.sel({dimension: ours})
    return estimate, target


def _divided(values: xr.DataArray, keep: Keep) -> tuple[list[str], list[Hashable]]:
    """The dimensions to keep, and the others."""
    keep = [keep] if isinstance(keep, str) else list(keep)
    for dimension in keep:
        require_known("dimension to keep", dimension, values.dims)
    return keep, [dimension for dimension in values.dims if dimension not in keep]


def _average(values: xr.DataArray, known: xr.DataArray, keep: Keep) -> Score:
    keep, over = _divided(values, keep)
    score = values.where(known, 0).sum(over, skipna=False) / known.sum(over)
    return score.transpose(*keep).rename(None) if keep else float(score)


def _costs(
    predicted: Result, truth: Result, best: Best, options: Options | None = None
) -> tuple[xr.DataArray, xr.DataArray]:
    """Predicted and true outcomes of the plans on offer, signed so that lower is better."""
    require_known("best", best, ["lowest", "highest"])
    estimate, target = _aligned(predicted, truth)
    if "plan" not in estimate.dims:
        raise DataError(f"Choosing needs a 'plan' dimension; got {estimate.dims}. Pass the results of `predict`.")
    names = estimate["plan"].values.tolist()
    offered = [plan for plans in options.values() for plan in plans] if options else names
    for plan in offered:
        require_known("plan", plan, names)
        if offered.count(plan) > 1:
            raise DataError(f"Plan {plan!r} is on offer twice. List it under one treatment.")
    sign = 1 if best == "lowest" else -1
    return sign * estimate.sel(plan=offered), sign * target.sel(plan=offered)


def _chosen(estimate: xr.DataArray, values: xr.DataArray) -> xr.DataArray:
    """`values` at the plan with the lowest estimate, the first if several tie."""
    choice = estimate.fillna(np.inf).argmin(["plan"])
    return values.isel(choice).drop_vars("plan").where(estimate.notnull().all("plan"))


def _best_of_own_treatment(cost: xr.DataArray, options: Options | None) -> xr.DataArray:
    lowest = cost.copy()
    for plans in (options or {}).values():
        lowest.loc[{"plan": list(plans)}] = cost.sel(plan=list(plans)).min("plan")
    return lowest


def _share_within(gap: xr.DataArray, tolerance: float, cost: xr.DataArray, keep: Keep) -> Score:
    return _average((gap <= tolerance).where(gap.notnull()), cost.notnull().all("plan"), keep)
