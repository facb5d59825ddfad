"""An estimator's settings, its history, and the files that hold users' own parts."""

import datetime
import json
import subprocess
import sys
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest
from safetensors import safe_open
from sklearn.base import clone

import cdeite
from cdeite import DataError, TrainingSettings, encoders, heads
from cdeite.estimators.catalogue import CATALOGUE

COHORT = cdeite.datasets.feedback(40).cohort
TINY = {"horizon": 4, "epochs": 2, "networks": 2}


@dataclass
class Shrink(heads.Head):
    strength: object = 1.0

    def loss(self, module, batch):
        return np.mean(self.strength) * batch.states.square().mean()


@dataclass(frozen=True)
class Small(encoders.CDE):
    hidden: int = 4


@pytest.mark.parametrize("name", CATALOGUE)
def test_a_clone_has_the_same_settings(name):
    model = CATALOGUE[name](horizon=datetime.timedelta(hours=4), seed=3, settings=TrainingSettings(patience=5))
    copy = clone(model)
    assert (type(copy), copy.get_params()) == (type(model), model.get_params())
    assert copy.get_params()["settings__patience"] == 5


def test_a_fit_changes_no_setting_and_a_new_setting_forgets_the_fit():
    model = cdeite.SCIPNet(**TINY | {"horizon": datetime.timedelta(days=4)})
    before = model.get_params()
    assert model.fit(COHORT).get_params() == before
    with pytest.raises(DataError, match="truncate=2"):
        model.set_params(seed=1, truncate=2)
    assert model.get_params() == before
    assert len(model.weights_)
    assert model.set_params(encoder__hidden=8, encoder=encoders.ODE()).encoder == encoders.ODE(hidden=8)
    with pytest.raises(DataError, match="not fitted"):
        model.predict(COHORT, after=1)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: cdeite.GCDE(4).set_params(sede=1), "Did you mean 'seed'"),
        (lambda: cdeite.GCDE(4).set_params(seed__x=1), "seed__x"),
        (lambda: TrainingSettings(learning_rat=1), "Did you mean 'learning_rate'"),
        (lambda: TrainingSettings(batch_size=0), "batch_size=0"),
        (lambda: cdeite.GCDE(4, settings={"learning_rate": 1}), "settings=TrainingSettings"),
        (lambda: cdeite.GCDE(4, encoder=encoders.CDE), "Give instances"),
        (lambda: encoders.PathCDE(interpolation="hermite"), "before it is measured"),
        (lambda: cdeite.TECDE(4, likelihoods={"y": cdeite.likelihoods.Bernoulli()}), "Use GCDE"),
        (lambda: cdeite.GCDE(4, likelihoods={"x": cdeite.likelihoods.Bernoulli()}).fit(COHORT), "outcome in likel"),
        (lambda: cdeite.baselines.GRU(4, heads=[heads.Epistemic()], bin_width=1).fit(COHORT), "Epistemic needs"),
        (lambda: cdeite.baselines.GRU(4, heads=[heads.GComputation()]), "GComputation"),
        (lambda: cdeite.GCDE(4, heads=[heads.GComputation(False)]), "GComputation"),
    ],
)
def test_bad_settings_are_named(build, message):
    with pytest.raises(DataError, match=message):
        build()


def test_the_history_has_every_networks_losses_and_follows_the_settings(tmp_path):
    def history(**settings):
        settings = TrainingSettings(checks=4, batch_size=10, **settings)
        return (model := cdeite.SCIPNet(4, epochs=4, networks=2, settings=settings).fit(COHORT)).history_, model

    (usual, model), (frozen, _) = history(), history(learning_rate=1e-9)
    assert usual.groupby(["model", "network"])["update"].agg(list).to_dict() == {
        key: [3, 6, 9, 12]
        for key in [("outcome", 0), ("outcome", 1), ("treatment", 0), ("treatment, without readings", 0)]
    }
    usual_fall, frozen_fall = (
        -one.query("model == 'outcome'")["held_out_loss"][:4].diff().sum() for one in (usual, frozen)
    )
    assert usual_fall > 100 * abs(frozen_fall)
    model.save(tmp_path / "model.cdeite")
    pd.testing.assert_frame_equal(cdeite.load(tmp_path / "model.cdeite").history_, usual)


def test_a_file_brings_back_a_users_parts_but_never_their_tables(tmp_path):
    cdeite.GCDE(encoder=Small(), heads=[Shrink(0.5), Shrink([0.123])], **TINY).fit(COHORT).save(path := tmp_path / "m")
    loaded = cdeite.load(path)
    assert (loaded.encoder, loaded.heads[0]) == (Small(), Shrink(0.5))
    assert "0.123" not in json.dumps(json.loads(safe_open(path, "np").metadata()["cdeite"])["estimator"])


def test_another_program_needs_the_encoders_class_and_not_the_heads(tmp_path):
    cdeite.Estimator(heads=[Shrink()], **TINY).fit(COHORT).save(tmp_path / "head")
    cdeite.Estimator(Small(), **TINY).fit(COHORT).save(tmp_path / "encoder")
    program = "import cdeite; print(cdeite.load('head')); cdeite.load('encoder')"
    run = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True)
    assert "AbsentHead(name='Shrink'" in run.stdout
    assert "uses the class Small" in run.stderr
