"""How one outcome's forecasts compare with what was then measured."""

import numpy as np
import pandas as pd

from cdeite.plotting.style import FAINT, INK, colour
from cdeite.reporting.backtest import rms
from cdeite.reporting.page import Block, legend, number, panels

SIMPLE = ["last value", "smoothed value"]


def errors(blind: pd.DataFrame, name: str, time: str) -> Block:
    """`blind` holds forecasts that saw no future doses, beside the simple forecasts."""
    residuals = blind[["mean", *SIMPLE]].sub(blind["value"], axis=0).rename(columns={"mean": "model"})
    after, groups = blind.groupby("window")["after"].mean(), residuals.groupby(blind["window"])
    squared, absolute = groups.agg(rms), groups.agg(lambda residual: np.abs(residual.to_numpy()).mean())
    figure, row = panels((time, "Root mean squared error"), (time, "Mean absolute error"))
    for axes, scores in zip(row, (squared, absolute), strict=True):
        for method, tint in zip(scores, (colour(0), FAINT, INK), strict=True):
            axes.plot(after, scores[method], "o-", color=tint, label=method)
        axes.set_ylim(0, 1.15 * axes.get_ylim()[1])
    legend(row[0])
    overall = residuals.agg(rms)
    text = (
        f"Over {len(blind):,} measurements of {blind['subject'].nunique():,} subjects, the model's root mean squared "
        f"error is {number(overall['model'])}, against {number(overall[SIMPLE[0]])} for the last value and "
        f"{number(overall[SIMPLE[1]])} for the smoothed value."
    )
    if not overall["model"] < overall[SIMPLE].min():
        text += " The model does not beat the simple forecasts here."
    text += _censoring(blind)
    table = pd.concat([after.rename(time), groups.size().rename("Measurements"), squared.add_prefix("RMSE, ")], axis=1)
    return Block(text, figure, table, name)


def calibration(replays: dict[float, pd.DataFrame], name: str, time: str) -> Block:
    """`replays` holds, for each level, forecasts under the doses really given."""
    figure, (axes,) = panels((time, "Measurements inside, %"))
    shares = []
    for index, (level, rows) in enumerate(replays.items()):
        inside = rows["value"].between(rows["lower"], rows["upper"])
        by_window = rows.assign(inside=100 * inside).groupby("window")[["after", "inside"]].mean()
        axes.axhline(100 * level, color=colour(index), linestyle="--", linewidth=0.8)
        axes.plot(by_window["after"], by_window["inside"], "o-", color=colour(index), label=f"{level:.0%} interval")
        shares.append(f"the {level:.0%} interval holds {inside.mean():.0%}")
    axes.set_ylim(0, 102)
    legend(axes)
    return Block(f"Of these measurements, {' and '.join(shares)}.{_censoring(rows)}", figure, title=name)


def course(replay: pd.DataFrame, name: str, time: str) -> Block:
    means = replay.groupby("window")[["after", "value", "mean"]].mean()
    # A subject's errors go together, so the standard error is clustered on subjects.
    residuals = replay["mean"] - replay["value"]
    centred = residuals - residuals.groupby(replay["window"]).transform("mean")
    totals = centred.groupby([replay["window"], replay["subject"]]).sum()
    error = np.sqrt(np.square(totals).groupby("window").sum()) / replay.groupby("window").size()
    figure, (axes,) = panels((time, f"Average {name}"))
    axes.errorbar(means["after"], means["value"], 2 * error, fmt="o", color=INK, capsize=3, label="measured")
    axes.plot(means["after"], means["mean"], "s-", color=colour(0), markersize=4, label="simulated")
    axes.margins(y=0.3)
    legend(axes)
    bias = float(residuals.to_numpy().mean())
    text = f"The simulated course averages {number(abs(bias))} {'above' if bias > 0 else 'below'} the measured one."
    text += _censoring(replay)
    return Block(text, figure, title=name)


def selection(blind: pd.DataFrame, name: str) -> Block:
    figure, (axes,) = panels(("Forecasts kept, %", "Root mean squared error"))
    squares, kept = np.square(blind["mean"] - blind["value"]).to_numpy(), np.arange(1, len(blind) + 1)
    uncertainties = {
        "narrowest intervals first": blind["upper"] - blind["lower"],
        "best supported first": -blind["support"],
    }
    curves = {
        label: np.sqrt(squares[uncertainty.to_numpy().argsort(kind="stable")].cumsum() / kept)
        for label, uncertainty in uncertainties.items()
    }
    for index, (label, curve) in enumerate(curves.items()):
        axes.plot(100 * kept[len(kept) // 10 :] / len(kept), curve[len(kept) // 10 :], color=colour(index), label=label)
    axes.set_ylim(0, 1.15 * axes.get_ylim()[1])
    legend(axes)
    narrowest = curves["narrowest intervals first"]
    text = (
        f"The error is {number(narrowest[(len(kept) - 1) // 2])} on the half with the narrowest intervals, "
        f"and {number(narrowest[-1])} on all."
    )
    return Block(text + _censoring(blind), figure, title=name)


def _censoring(targets: pd.DataFrame) -> str:
    if not (count := np.count_nonzero(targets["side"])):
        return ""
    return (
        f" Of the measurements, {count:,} are censored and shown at their limits. A forecast or an interval that "
        "reaches beyond such a limit counts as right, so this figure is only a guide."
    )
