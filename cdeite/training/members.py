"""Train an ensemble: each network on a Bayesian bootstrap of the persons, and the linear path beside them."""

from collections.abc import Sequence

import numpy as np
import torch
from jaxtyping import Float
from scipy.special import softmax
from torch import Tensor, nn

from cdeite.heads.base import Head
from cdeite.models.batch import Batch, run_batch
from cdeite.models.data import Positions, TrainingData
from cdeite.models.ensemble import Ensemble
from cdeite.models.filter import Network
from cdeite.models.forecast import TAIL, log_spreads, surprise_loss
from cdeite.models.state_space import LinearStateSpace, Parameters
from cdeite.training.jobs import Job, run_jobs
from cdeite.training.loop import EPOCHS, RATE, train
from cdeite.training.natural_gradient import MOST_BATCH, LinearFit
from cdeite.training.weighting import Weighting

LINEAR_STEPS = 220
SHARES = np.linspace(0.0005, 0.9995, 1000)


def fit_ensemble(ensemble: Ensemble, heads: Sequence[Head], data: TrainingData) -> LinearFit | None:
    """Fit on the training subjects. Returns the linear path's fit, for `refine` to finish."""
    jobs = [
        _train_network(network, heads, nn.ModuleList(head.build(network) for head in heads), data)
        for network in ensemble.networks
    ]
    if ensemble.linear is None:
        run_jobs(jobs, "Fitting", data.device)
        return None
    fit = LinearFit(ensemble.linear, data.select, data.mean_events, data.seed)
    run_jobs([fit.descend(data.train, linear_steps(data)), *jobs], "Fitting", data.device)
    ensemble.linear_share.copy_(torch.tensor(_linear_shares(ensemble, ensemble.linear, data)))
    return fit


def refine(fit: LinearFit, data: TrainingData) -> Job:
    """Once the held-out subjects have served, the linear path learns from them too."""
    everyone = np.union1d(data.train, data.validation)
    yield from fit.descend(everyone, linear_steps(data) // 9 + 1, begin=0.8)
    fit.doubt(everyone, data.persons[everyone])


def linear_steps(data: TrainingData) -> int:
    """Fewer epochs shorten the linear path's fit too, but less so on a large cohort, whose epochs are long."""
    per_epoch = max(LINEAR_STEPS / EPOCHS, len(data.train) / MOST_BATCH)
    return int(min(per_epoch * (data.epochs or EPOCHS), LINEAR_STEPS))


def _train_network(network: Network, heads: Sequence[Head], modules: nn.ModuleList, data: TrainingData) -> Job:
    random = np.random.default_rng(network.seed)
    resampled = data.bootstrap(random)
    readings = max(len(data.select(data.sample).readings), 1) / len(data.sample)
    both = nn.ModuleList([network, modules]).to(data.device)
    wants_states = any(type(head).loss is not Head.loss for head in heads)
    survey = torch.no_grad()(lambda: run_batch(network, data, data.sample, np.random.default_rng(data.seed), 1.0, True))
    weighers = [(head, module) for head, module in zip(heads, modules, strict=True) if head.weighs]
    weighting = Weighting(weighers, data, survey()) if weighers else None

    def losses(
        subjects: Positions, random: np.random.Generator, progress: float
    ) -> tuple[Batch, Float[Tensor, " batch"]]:
        batch = run_batch(network, data, subjects, random, progress, wants_states)
        control, total = batch.control, batch.initial.new_zeros(len(subjects))
        each = surprise_loss(batch.expected, control.readings.value, log_spreads(data.layout, control.readings.channel))
        total = total.index_add(0, control.lane[control.readings.step], each) / readings
        if windows := batch.windows:
            each = surprise_loss(windows.expected, windows.value, log_spreads(data.layout, windows.outcome))
            each = each * (weighting(batch) if weighting else 1) * len(subjects) / max(len(each), 1)
            total = total.index_add(0, windows.lane[windows.window], each)
        return batch, total

    def objective(subjects: Positions, progress: float) -> Tensor:
        batch, total = losses(subjects, random, progress)
        extra = sum(head.loss(module, batch) for head, module in zip(heads, modules, strict=True))
        return (total * resampled[subjects]).mean() + extra

    def validate() -> Float[np.ndarray, " subjects"]:
        return losses(data.validation, np.random.default_rng(data.seed), 1.0)[1].cpu().numpy()

    rate = RATE * min((head.pace for head in heads), default=1)
    yield from train(both, objective, validate, data, random, rate=rate)
    if weighting and network.decoder:
        network.decoder.weights = weighting.table(survey())
    with torch.no_grad():
        batch = run_batch(network, data, data.sample, random, 1.0, False)
        mean, log_scale = batch.expected.unbind(1)
        if len(mean):
            network.visits.learn(batch.control.to("cpu"), (batch.control.readings.value - mean) / log_scale.exp())


@torch.no_grad()
def _linear_shares(ensemble: Ensemble, linear: LinearStateSpace, data: TrainingData) -> list[float]:
    """Stacking on held-out next measurements: the posterior mean of the best blend.

    The prior rises as the square of the linear path's share. Where data are too few to tell the two
    apart, they are also too few for a network to learn an effect in full.
    """
    control, random = data.select(data.validation), np.random.default_rng(data.seed)
    batches = [run_batch(network, data, data.validation, random, 1.0, False) for network in ensemble.networks]
    neural = torch.stack([batch.expected.cpu() for batch in batches]).mean(0)
    parameters = Parameters(linear.shapes, linear.points[0].expand(len(control), -1), control.static)
    shares = []
    for outcome in range(data.layout.outcomes):
        used, expected, _ = linear.filter(parameters, control, lead=outcome)
        own = control.readings.channel[used] == outcome
        used, rival = used[own], neural[used[own]]
        scale = torch.minimum(expected[own, 1], rival[:, 1]).exp()
        gap = ((expected[own, 0] - rival[:, 0]) / scale).double().numpy()
        miss = ((control.readings.value[used] - rival[:, 0]) / scale).double().numpy()
        # A reading far from both forecasts counts for less. One far from only one counts fully against it.
        weight = TAIL / np.maximum(np.minimum(abs(miss), abs(miss - gap)), TAIL)
        gap, miss = gap * weight, miss * weight
        person = data.persons[data.validation][control.lane[control.readings.step[used]].numpy()]
        power = gap @ gap + 1e-9
        best = gap @ miss / power
        # With few persons the clustered error can be small by luck, so the plain one is its floor.
        error = max(np.linalg.norm(np.bincount(person, gap * (miss - best * gap))) / power, power**-0.5)
        misfit = ((SHARES - best) / error) ** 2 / 2
        shares.append(float(np.nan_to_num(SHARES @ softmax(2 * np.log(SHARES) - misfit))))
    return shares
