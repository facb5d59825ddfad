"""Average effects, how easily hidden confounding could explain them, and example patients."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from cdeite.plotting import plot
from cdeite.reporting.backtest import GRID, Backtest
from cdeite.reporting.page import Block, number
from irregular_data.cohort import Cohort
from irregular_data.plan import Plan
from irregular_data.privacy import HANDFUL, pool_rare
from irregular_data.variables import RARE

MOST_CONTRASTS = 8

Contrasts = Mapping[str, tuple[Plan, Plan]]


def usual_contrasts(cohort: Cohort) -> Contrasts:
    """Each treatment's median dose against none, or each category against the commonest. The most used come first."""
    cohort, found = pool_rare(cohort), []
    for index, variable in enumerate(cohort.variables):
        name, own = variable.name, cohort.variable == index
        given = own & (cohort.value != 0)
        if variable.kind == "choice":
            counts = np.bincount(cohort.value[own].astype(int), minlength=len(variable.categories))
            counts *= np.array(variable.categories) != RARE
            for code in np.setdiff1d(counts.nonzero(), counts.argmax()):
                new, usual = variable.categories[code], variable.categories[counts.argmax()]
                plans = (Plan().choice(name, new), Plan().choice(name, usual))
                found.append((counts[code], f"{name}: {new} against {usual}", plans))
        elif variable.role == "treatment" and len(set(cohort.persons[cohort.owner[given]])) >= HANDFUL:
            doses = cohort.value[given]
            # Doses of both signs would have a median near 0, so the commoner sign speaks for them.
            dose = float(f"{np.median(max(doses[doses > 0], doses[doses < 0], key=len)):.2g}")
            order = Plan().rate if variable.holds else Plan().bolus
            amount = f"{number(dose)} {variable.unit or ''}".strip()
            found.append((len(doses), f"{name}: {amount} against none", (order(name, dose), order(name, 0))))
    return {label: plans for _, label, plans in sorted(found, key=lambda entry: -entry[0])[:MOST_CONTRASTS]}


def e_value(ratio: float) -> float:
    """The least risk ratio with both treatment and outcome that lets a confounder explain this risk ratio."""
    ratio = max(ratio, 1 / ratio)
    return float(ratio + np.sqrt(ratio * (ratio - 1)))


def sensitivity(backtest: Backtest, contrasts: Contrasts) -> list[Block]:
    model, cohort, rows = backtest.model, backtest.cohort, defaultdict(list)
    query = {"at": backtest.times[0], "after": backtest.windows.max() * np.array([0.25, 1])}
    for label, (plan, versus) in contrasts.items():
        average = model.average_effect(cohort, plan, versus=versus, **query).drop_dims("event", errors="ignore")
        for (outcome, after), row in average.to_dataframe(["outcome", "after"]).iterrows():
            values = backtest.targets["value"][backtest.targets["outcome"] == outcome]
            # The end of the interval that is nearest to no effect.
            effects = np.array([row["mean"], np.clip(0, row["lower"], row["upper"])])
            with np.errstate(all="ignore"):
                if values.isin((0, 1)).all():
                    base = model.predict(cohort, at=query["at"], after=[after], plans={"versus": versus})["mean"]
                    ratios = np.maximum(1 + effects / base.sel(outcome=outcome).values.mean(), 0)
                else:
                    # The usual conversion of a standardised mean difference to a risk ratio.
                    ratios = np.exp(0.91 * effects / np.float64(values.std()))
                of_mean, of_interval = map(e_value, ratios)
            interval = f"{number(row['mean'])} ({number(row['lower'])} to {number(row['upper'])})"
            rows[outcome].append(
                {
                    "Comparison": label,
                    f"{cohort.time_unit.capitalize()}s on": after,
                    "Subjects": row["subjects"],
                    "Average effect (90% interval)": interval,
                    "E-value": of_mean,
                    "For the interval": of_interval,
                    "Flag": row["reason"] if row["flagged"] else "",
                }
            )
    text = "Flagged subjects count only in a flagged average."
    return [Block(text, table=pd.DataFrame(table), title=outcome) for outcome, table in rows.items()]


def examples(backtest: Backtest, blind: pd.DataFrame, contrasts: Contrasts) -> list[Block]:
    """Chosen by rule from one outcome's forecasts, so that they are not the best cases."""
    cases = blind.assign(miss=(blind["mean"] - blind["value"]).abs()).groupby(["round", "subject"])
    cases = cases.agg(miss=("miss", "mean"), support=("support", "min")).sort_values("miss")
    chosen: dict[Any, str] = {}
    for case, title in (
        (cases.index[len(cases) // 2], "A typical error"),
        (cases.index[-1], "The largest error"),
        (cases["support"].idxmin(), "The least support"),
    ):
        chosen.setdefault(case, title)
    plans = {"no change": Plan()} | {
        label.split(" against ")[0]: plan for label, (plan, _) in list(contrasts.items())[:2]
    }
    blocks, after = [], np.linspace(0, backtest.windows.max(), GRID + 1)
    for (index, subject), title in chosen.items():
        at = {subject: backtest.times[index][subject]}
        forecast = backtest.model.predict(backtest.cohort, at=at, after=after, plans=plans)
        figure = plot(backtest.cohort, forecast, outcome=blind["outcome"].iloc[0])
        figure.suptitle("")
        text = f"With no future doses shown, the forecast missed by {number(cases['miss'][index, subject])} on average."
        blocks.append(Block(text, figure, title=f"{title}: subject {subject}"))
    return blocks
