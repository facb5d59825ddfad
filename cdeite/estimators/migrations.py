"""Rewrite the description and the arrays of an older model file as the present format has them."""

import re
from typing import Any

import numpy as np

from cdeite.estimators.catalogue import CATALOGUE
from cdeite.likelihoods import Bernoulli
from cdeite.likelihoods.visits import Visits
from cdeite.models.nonlinear import KINETIC_PACE
from cdeite.models.state_regression import StateRegression
from cdeite.parts import describe, setting_names
from cdeite.training.loop import HISTORY
from irregular_data.layout import Layout
from irregular_data.scaling import Scaling

Saved = dict[str, Any]
Arrays = dict[str, np.ndarray]

# Applied in turn to the names of format 3's arrays. A name that becomes empty is dropped.
RENAMED = {
    r"^ensemble\.registered\.(\d+)\.(network\.)?": r"ensemble.networks.\1.",
    r"^ensemble\.networks\.0\.visits\.": "ensemble.visits.",
    r"^ensemble\.(networks\.\d+|followers\.care\.network)\.(visits|adversary|decoder_adversary)\..*": "",
    r"^ensemble\.followers\.chart\.": "ensemble.regression.",
    r"^ensemble\.followers\.": "ensemble.",
    r"\.stride$": ".usual_change",
}
KINETICS = r"^ensemble\.nonlinear\.\d+\.kinetics$"
RENAMED_WITH_DECODER = {
    r"^(ensemble\.networks\.\d+\.)(initial|field|jump|branch)": r"\1encoder.\2",
    r"\.decoder\.(direct|learned)": r".readout.\1",
    r"\.decoder\.field": ".field",
}


def migrate(saved: Saved, arrays: Arrays) -> tuple[Saved, Arrays]:
    version, layout = saved["format"], Layout(Scaling.from_dict(saved["scaling"]))
    if version < 2:  # It had one set of widths, whether or not treatment changed.
        arrays["calibration"] = np.stack([arrays["calibration"]] * 2)
    if version < 3:  # It had not learned by when a choice is set, or an outcome first measured.
        arrays["support.chosen_by"] = np.full_like(arrays["support.latest"], np.inf)
        arrays["support.measured_by"] = np.full_like(arrays["support.values"][0], np.inf)
        arrays["support.has_baseline"] = np.array([True])
    if version < 4:
        saved = _description(saved, layout)
        arrays = _arrays(arrays, layout, has_regression=bool(saved["events"] or saved["likelihoods"]["mapping"]))
    if version < 5:  # Its visits ignored the chart.
        saved["monitoring"] = None
        arrays = _with_format_5_terms(arrays, layout)
    if version < 6:  # No static feature modified an effect in its regression, and it had not measured shared error.
        blank, weights = StateRegression(layout, [], {}).weights, arrays["ensemble.regression.weights"]
        arrays["ensemble.regression.weights"] = np.pad(weights, ((0, len(blank) - len(weights)), (0, 0), (0, 0)))
        arrays["shared_error"] = np.zeros(layout.outcomes)
    return saved, arrays


def _with_format_5_terms(old: Arrays, layout: Layout) -> Arrays:
    """Its regression had no bends in static features and no interactions, and its intervals were Gaussian."""
    arrays = {name: array / KINETIC_PACE if re.search(KINETICS, name) else array for name, array in old.items()}
    arrays |= {"ensemble.credence": old["ensemble.shares"], "ensemble.least_freedom": np.array([np.inf])}
    names = [f"ensemble.regression.{one}" for one in ("index", "weights")]
    bends = np.full(len(StateRegression(layout, [], {}).index) - len(old[names[0]]), len(old[names[0]]))
    return arrays | {name: np.insert(old[name], bends, 0, 0) for name in names}


def _description(old: Saved, layout: Layout) -> Saved:
    options, auxiliary = old["options"], old.get("followers", {})
    seeds = np.random.SeedSequence(options["seed"]).generate_state(options["networks"]).tolist()
    shapes = old.get("members") or [{"seed": seed} for seed in seeds]
    chart = dict(auxiliary.get("chart", {}))
    binary = [variable.name for variable in layout.scaling.variables if variable.kind == "binary" and chart]
    return {
        "estimator": _part({"class": old["estimator"], "settings": options | _parts(old)}),
        "scaling": old["scaling"],
        "horizon": options["horizon"],
        "unstated": old.get("unstated", []),
        "history": {column: [] for column in HISTORY},
        "checks": [],
        "members": [{"seed": shape.pop("seed"), "shape": shape} for shape in shapes],
        "nonlinear": [],
        "linear": old.get("linear"),
        "events": chart.pop("events", []),
        "likelihoods": describe(dict.fromkeys(binary, Bernoulli())),
        "chart": chart or None,
        "care": auxiliary.get("care"),
    }


def _parts(old: Saved) -> Saved:
    """The arguments that the encoder, the solver and the heads become. A preset's heads were its own settings."""
    if "heads" not in old:
        return {}
    encoder, names = _part(old["encoder"]), [head["class"] for head in old["heads"]]
    if encoder["class"] == "SDE":  # It had no prior.
        encoder["with"]["divergence"] = 0
    settings = {name: value for head in old["heads"] for name, value in head["settings"].items()}
    settings["training"] = "balancing" if "Balancing" in names else "gcomputation"
    own = {name: settings[name] for name in setting_names(CATALOGUE[old["estimator"]]) if name in settings}
    heads = [_part(head) for head in old["heads"] if old["estimator"] == "Estimator"]
    return own | {"encoder": encoder, "solver": {"solver": old["solver"]}, "heads": heads or describe(())}


def _part(old: Saved) -> Saved:
    return {"class": old["class"], "module": "cdeite", "with": old["settings"]}


def _arrays(old: Arrays, layout: Layout, has_regression: bool) -> Arrays:
    has_decoder, arrays = any(".decoder.field." in name for name in old), {}
    for name, array in old.items():
        for pattern, replacement in (RENAMED | (RENAMED_WITH_DECODER if has_decoder else {})).items():
            name = re.sub(pattern, replacement, name)
        arrays[name] = array
    # The baselines and INSITE had no model of visits and no linear model.
    blank = {f"ensemble.visits.{name}": part.numpy() for name, part in Visits(layout.readings).state_dict().items()}
    linear = arrays.pop("ensemble.linear_share", np.zeros(layout.outcomes))
    arrays["ensemble.shares"] = np.stack([1 - linear, 0 * linear, linear])
    if not has_regression:
        empty = StateRegression(layout, [], {}).state_dict()
        arrays |= {f"ensemble.regression.{name}": part.numpy() for name, part in empty.items()}
    return {name: array for name, array in (blank | arrays).items() if name}
