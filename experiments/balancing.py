"""Does balancing hide treatment from the state, and what does it do to the error?

    python experiments/balancing.py

Fresh probes learn each day's chemotherapy from the frozen state before it, on new subjects, by cross-validation.
"""

from functools import partial

import numpy as np
from seeds import TEST, Figures, over_seeds
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import cdeite

MODELS = {
    "head off": partial(cdeite.Estimator, encoder=cdeite.encoders.PathCDE()),
    "strength 1": cdeite.TECDE,
    "strength 10": partial(cdeite.TECDE, strength=10),
    "CDE, head off": cdeite.Estimator,
    "CDE, strength 1": partial(cdeite.TECDE, encoder=cdeite.encoders.CDE()),
}
PROBES = {
    "linear": make_pipeline(StandardScaler(), LogisticRegression(max_iter=1000)),
    "trees": HistGradientBoostingClassifier(max_iter=40, max_depth=3, random_state=0),
}


def study(seed: int, networks: int) -> Figures:
    tumour = partial(cdeite.datasets.tumour, confounding=8, days=30)
    train, test = tumour(600, seed=seed), tumour(3000, seed=TEST + seed)
    query = {"at": test.at, "after": [1, 2, 3, 4, 5], "plans": test.plans}
    truth, doses = test.predict(**query), test.events.query("variable == 'chemo'")
    given = set(zip(doses["subject"], doses["time"], strict=True))
    treated = np.array([decision in given for decision in test.at.items()])
    for name, kind in MODELS.items():
        model = kind(horizon=train.horizon, seed=seed, networks=networks).fit(train.cohort)
        states = model.states(test.cohort, at=test.at).sel(subject=list(test.at)).values
        for label, probe in PROBES.items():
            yield name, f"{label} probe, AUC", cross_val_score(probe, states, treated, cv=3, scoring="roc_auc").mean()
        forecast = model.predict(test.cohort, **query)
        yield name, "RMSE, %", cdeite.metrics.normalised_rmse(forecast, truth, scale=cdeite.datasets.MAX_VOLUME)


if __name__ == "__main__":
    over_seeds(study, __doc__)
