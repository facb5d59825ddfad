"""What a live patient costs: an update, the forecast after it, and torchcde encoding the whole record again.

    python benchmarks/streaming.py

An update files its event, and the next forecast steps through it, so the two are also timed together.
"""

import argparse
from collections.abc import Callable, Iterator
from itertools import count
from typing import Any

import numpy as np
import pandas as pd
import torch
import torchcde
from measure import median_seconds

import cdeite
from irregular_data.cohort import Cohort

GAP, AFTER = 0.35, [0.5, 1, 2, 4, 6]  # In hours. Events are as frequent as in the simulated stays.
ROLES = {"outcomes": ["map"], "treatments": {"norepinephrine": "rate", "fluid": "bolus"}, "time_unit": "hour"}
USUAL = {"map": 75, "heart_rate": 95, "lactate": 2, "norepinephrine": 0.1, "fluid": 450}


def arrivals() -> Iterator[tuple[int, float, str, float]]:
    random = np.random.default_rng(0)
    names = random.choice(list(USUAL), 997, p=[0.4, 0.4, 0.08, 0.08, 0.04]).tolist()
    for index in count():
        yield 1, index * GAP, (name := names[index % len(names)]), USUAL[name] * (1 + index % 7 / 50)


def frame(rows: list[tuple]) -> pd.DataFrame:
    return pd.DataFrame(rows, columns=["subject", "time", "variable", "value"])


def encoder(cohort: Cohort, hidden: int = 32) -> Callable[[], Any]:
    """One network as wide as each of GCDE's four, a midpoint step per event, and the path's values ready-made."""
    values = cohort.to_frame().pivot(index="time", columns="variable", values="value").ffill().fillna(0).reset_index()
    path = torch.tensor((values / values.std()).to_numpy(), dtype=torch.float32)[None]
    layers = [torch.nn.Linear(hidden, hidden), torch.nn.SiLU(), torch.nn.Linear(hidden, hidden * path.shape[2])]
    field = torch.nn.Sequential(*layers, torch.nn.Tanh(), torch.nn.Unflatten(1, (hidden, -1)))

    @torch.no_grad()
    def encode() -> torch.Tensor:
        control = torchcde.LinearInterpolation(torchcde.linear_interpolation_coeffs(path))
        settings = {"adjoint": False, "method": "midpoint", "options": {"step_size": 1}}
        return torchcde.cdeint(control, lambda _, z: field(z), torch.zeros(1, hidden), control.interval, **settings)

    return encode


def measure(model: cdeite.Estimator, plans: dict[str, cdeite.Plan], length: int) -> dict[str, float]:
    def fresh() -> tuple[Any, Iterator[tuple]]:
        rows = arrivals()
        live = model.stream(cdeite.read_events(frame([next(rows) for _ in range(length)]), **ROLES))
        live.predict(after=AFTER, plans=plans)
        return live, rows

    def then_forecast(live: Any, row: tuple) -> None:
        live.update(row)
        live.predict(after=AFTER, plans=plans)

    def late(row: tuple) -> tuple:
        return row[0], row[1] - min(100, length) * GAP + GAP / 2, *row[2:]

    def timed(action: Callable[[Any, tuple], Any], budget: float) -> float:
        live, rows = fresh()
        return median_seconds(lambda: action(live, next(rows)), budget)

    rows = arrivals()
    cohort = cdeite.read_events(frame([next(rows) for _ in range(length)]), **ROLES)
    return {
        "update, a tuple": timed(lambda live, row: live.update(row), 0.002),
        "update, a one-row frame": timed(lambda live, row: live.update(frame([row])), 0.1),
        "update and four-plan forecast": timed(then_forecast, 1),
        "the same, for an event 100 events late": timed(
            lambda live, row: (live.update(row), then_forecast(live, late(row))), 1
        ),
        "`predict` on the whole record": median_seconds(lambda: model.predict(cohort, after=AFTER, plans=plans)),
        "torchcde, encoding only": median_seconds(encoder(cohort)),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("lengths", nargs="*", type=int, default=[100, 1000, 10_000], help="events in the record")
    lengths = parser.parse_args().lengths
    simulation = cdeite.datasets.icu(100)
    model = cdeite.GCDE(horizon=6, epochs=3).fit(simulation.cohort)
    plans = {name: simulation.plans[name] for name in ("none", "low", "high", "fluid")}
    results = [measure(model, plans, length) for length in lengths]
    print("| milliseconds | " + " | ".join(f"{length:,} events" for length in lengths) + " |")
    print("|---|" + "---:|" * len(lengths))
    for name in results[0]:
        print(f"| {name} | " + " | ".join(f"{1e3 * result[name]:.4g}" for result in results) + " |")


if __name__ == "__main__":
    main()
