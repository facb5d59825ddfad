"""Time an epoch of TECDE and of SCIPNet on one core, beside the same model on torchcde.

python benchmarks/epoch.py [--device cuda] [--world FOLDER]

An epoch is one pass of one network over the training subjects; for SCIPNet, of its two treatment models as well. It is
the mean time of some updates, on the same batches for both solvers, times the updates in an epoch.
"""

import argparse
import json
from dataclasses import replace
from functools import partial
from itertools import count
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import torch
import torchcde
from measure import seconds
from torch import Tensor

import cdeite
from cdeite.estimators.fitting import Method, learnable
from cdeite.heads.combination import Combination
from cdeite.likelihoods.instants import treatments
from cdeite.likelihoods.point_process import Process
from cdeite.models.data import Job, TrainingData
from cdeite.models.filter import FusedFilter
from cdeite.models.treatment import TreatmentModel
from cdeite.training.loop import Loop
from irregular_data.layout import Layout
from solvers import engine, windows
from solvers.problem import Problem, Trajectory
from solvers.schemes import SCHEMES

WARM_UP, UPDATES = 1, 8
LONG = 1000  # Epochs, so many that no check on held-out subjects falls among the timed updates.


def one_call(solver: cdeite.Solver, problem: Problem, z0: Tensor) -> Trajectory:
    """torchcde at its quickest: one call for a whole padded batch, no adjoint, and one library step per step.

    `Solver(backend="torchcde")` calls the library for each step, which would flatter the comparison.
    """
    control, steps, predictions = problem.control, count(-1), []  # Call -1 is the library's check of shapes.
    position = torch.arange(control.steps, device=z0.device) - control.offsets[control.lane]

    def padded(rows: Tensor, fill: float = 0.0) -> Tensor:
        blank = rows.new_full((control.longest, len(control), rows.shape[1]), fill)
        return blank.index_put((position, control.lane), rows)

    dx, readings = padded(control.moves.dense(control.channels)), control.readings
    given, seen = padded(control.inputs), padded(readings.dense(control.variables, torch.nan), torch.nan)
    given = torch.cat([given, control.static.expand(len(given), -1, -1)], 2)

    def change(_: Tensor, z: Tensor, speed: Tensor) -> Tensor:
        step = next(steps)
        moved = engine.explicit_step(
            SCHEMES[solver.method], problem.field, z, engine.Step(speed, given[step], speed[:, :1], None)
        )
        if len(readings):
            moved, prediction = problem.jump(moved, seen[step], control.static, False)
            predictions.append(prediction)
        return moved - z

    path = torchcde.LinearInterpolation(torch.cat([torch.zeros_like(dx[:1]), dx.cumsum(0)]).transpose(0, 1))
    settings = {"adjoint": False, "method": "euler", "options": {"perturb": True}}
    z = torchcde.cdeint(path, SimpleNamespace(prod=change), z0, path.grid_points, **settings)
    expected = z0.new_zeros(0, 2)
    if predictions:
        expected = torch.stack(predictions[1:])
        expected = expected[position[readings.step], control.lane[readings.step], readings.channel]
    return Trajectory(z[:, -1], z[control.lane, position + 1], expected)


def epoch_seconds(job: Job) -> float:
    done = [next(job) for _ in range(WARM_UP)]
    elapsed = seconds(lambda: done.extend(next(job) for _ in range(UPDATES)))
    return elapsed / (done[-1] - done[WARM_UP - 1]) / LONG


def measure(method: Method, data: TrainingData) -> tuple[float, Tensor]:
    """The seconds that an epoch takes, and the untrained network's forecasts for a few records."""
    torch.manual_seed(0)
    network = method.member(method.encoder.build(data.layout, data.solver, 0), data.device)
    with torch.no_grad():
        batch = network.batch(data, data.train[:8], np.random.default_rng(0), 0.0, True)
    jobs = [network.learn(data, Combination(method.heads, network, data))]
    if any(isinstance(head, cdeite.heads.TreatmentWeights) for head in method.heads):
        process = Process.of(treatments, data.layout, data.select(data.sample))
        models = [TreatmentModel(FusedFilter(data.layout, data.solver, 0), process, blind) for blind in (False, True)]
        jobs += [model.learn(data, "treatment") for model in models]
    return sum(map(epoch_seconds, jobs)), batch.windows.expected


def compare(name: str, cohort: cdeite.Cohort, horizon: float, device: torch.device) -> None:
    cohort, scaling = learnable(cohort, horizon, ())
    for kind in (cdeite.TECDE, cdeite.SCIPNet):
        method, span = kind(horizon, device=device).method, horizon / scaling.time_scale
        brief = TrainingData(cohort, Layout(scaling), span, method.solver, device, 0, Loop(epochs=1))
        for head in method.heads:
            head.prepare(brief)
        data = replace(brief, trainer=Loop(epochs=LONG))
        ours, expected = measure(method, data)
        # Counting as fused, torchcde has no step recomputed to save memory or to look for a blow-up.
        with patch.multiple(windows, engine_for=lambda solver, *_: partial(one_call, solver), fuses=lambda *_: True):
            theirs, found = measure(method, data)
        torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-3)
        print(f"| {name} | {kind.__name__} | {ours:.2f} | {theirs:.2f} | {theirs / ours:.1f} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--world", type=Path, help="a folder with train.csv.gz and task.json; by default, datasets.icu")
    args = parser.parse_args()
    torch.set_num_threads(1)
    print("| Cohort | Model | cdeite, s | torchcde, s | Ratio |\n|---|---|---|---|---|")
    compare("tumour", cdeite.datasets.tumour(1000).cohort, 5, args.device)
    if args.world is None:
        compare("icu", cdeite.datasets.icu(2000).cohort, 6, args.device)
    else:
        task = json.loads((args.world / "task.json").read_text())
        roles = {"outcomes": [task["outcome"]], "treatments": task["treatments"], "time_unit": task["unit"]}
        cohort = cdeite.read_events(args.world / "train.csv.gz", **roles)
        compare(args.world.name, cohort, max(task["after"]), args.device)
