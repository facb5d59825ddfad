"""Fits that are killed, shared between processes, or read from disk as they go."""

import os
import subprocess
import sys

import numpy as np
import pytest

import cdeite
from cdeite.training import checkpoints, loop

WORLD = cdeite.datasets.feedback(40)
QUICK = {"horizon": 4, "epochs": 3, "networks": 2}


def forecast(model):
    return model.predict(WORLD.cohort, at=8, after=[1, 4], plans=WORLD.plans)


@pytest.mark.parametrize("estimator", [cdeite.GCDE, cdeite.SCIPNet])
def test_a_killed_fit_carries_on_to_the_same_model(estimator, tmp_path, monkeypatch):
    step, steps, fatal = loop._step, [], None

    def counted(*arguments):
        if len(steps) == fatal:
            raise KeyboardInterrupt
        steps.append(norm := step(*arguments))
        return norm

    monkeypatch.setattr(loop, "_step", counted)
    monkeypatch.setattr(checkpoints, "INTERVAL", 0)
    whole = estimator(**QUICK).fit(WORLD.cohort)
    needed, fatal = len(steps), len(steps) * 7 // 4
    with pytest.raises(KeyboardInterrupt):
        estimator(**QUICK).fit(WORLD.cohort, checkpoint=tmp_path)
    fatal = None
    assert forecast(estimator(**QUICK).fit(WORLD.cohort, checkpoint=tmp_path)).identical(forecast(whole))
    assert len(steps) == 2 * needed  # No update was done twice.

    estimator(**QUICK).fit(WORLD.cohort.subset(range(39)), checkpoint=tmp_path)
    assert len(steps) > 2.5 * needed  # Another cohort starts afresh.


def test_damaged_checkpoints_and_a_full_disk_cost_only_time(tmp_path, full_disk):
    def fit():
        return forecast(cdeite.GCDE(**QUICK, linear=False).fit(WORLD.cohort, checkpoint=tmp_path))

    whole = fit()
    first, second = tmp_path.iterdir()
    first.write_bytes(first.read_bytes()[:-100])
    second.write_bytes(second.read_bytes()[:-999] + b"x" + second.read_bytes()[-998:])
    with pytest.warns(UserWarning, match="starts again|The fit goes on") as caught, full_disk():
        again = fit()
    assert len(caught) == 4
    assert again.identical(whole)


def test_a_mapped_cohort_gives_the_same_model(tmp_path):
    WORLD.cohort.save(tmp_path / "cohort")
    mapped = cdeite.load_cohort(tmp_path / "cohort", mapped=True)
    assert not mapped.time.flags.owndata
    assert forecast(cdeite.GCDE(**QUICK).fit(mapped)).identical(forecast(cdeite.GCDE(**QUICK).fit(WORLD.cohort)))


SCRIPT = """
import os
import cdeite
from cdeite.models.data import TrainingData

rank, select, sizes = os.environ["RANK"], TrainingData.select, []
TrainingData.select = lambda data, subjects: sizes.append(len(subjects)) or select(data, subjects)
cohort = cdeite.datasets.feedback(320).cohort
cdeite.GCDE(horizon=4, epochs=12, networks=2, linear=False).fit(cohort).save(f"{rank}.cdeite")
assert sorted(sizes)[len(sizes) // 2] <= 16, "each process should take half of a batch"
try:
    cdeite.GCDE(horizon=4, seed=int(rank)).fit(cohort)
except cdeite.DataError as error:
    print(error)
"""


def test_two_processes_reach_the_accuracy_of_one(tmp_path):
    (tmp_path / "fit.py").write_text(SCRIPT)
    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
    ]
    environment = {**os.environ, "OMP_NUM_THREADS": "1"}
    run = subprocess.run(
        [*torchrun, "fit.py"], cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=240
    )
    assert run.returncode == 0, run.stderr
    assert run.stdout.count("different cohorts or settings") == 2

    first, second = (forecast(cdeite.load(tmp_path / f"{rank}.cdeite")) for rank in range(2))
    np.testing.assert_array_equal(first["mean"], second["mean"])
    alone = forecast(
        cdeite.GCDE(horizon=4, epochs=12, networks=2, linear=False).fit(cdeite.datasets.feedback(320).cohort)
    )
    truth = WORLD.predict(at=8, after=[1, 4])
    assert cdeite.metrics.rmse(first, truth) < 1.05 * cdeite.metrics.rmse(alone, truth) < 0.5 * truth["mean"].std()
