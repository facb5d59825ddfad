"""LipCDE and LipSCDE. What every estimator promises is in test_contract.py."""

import copy
import math
from dataclasses import replace

import numpy as np
import pytest
import torch

import cdeite
from cdeite.models.lipcde.lipschitz import cap_norm
from cdeite.models.lipcde.network import Lipschitz
from cdeite.models.lipcde.substitute import TAPS, Branch
from solvers.choice import Solver

LIPSCHITZ = 0.5  # Below the starting weights' own, so that it binds.


@pytest.fixture(scope="module")
def cohort():
    return cdeite.datasets.hidden_confounder(12, missing=0.3).cohort


@pytest.fixture(scope="module")
def model(cohort):
    return cdeite.LipCDE(3, lipschitz=LIPSCHITZ, epochs=1).fit(cohort)


@pytest.fixture(scope="module")
def data(model, cohort, training_data):
    return replace(training_data(cohort, 3), layout=model.fitted.ensemble.layout)


@pytest.fixture(autouse=True)
def seeded():
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        yield


@pytest.mark.parametrize("diffusion", [False, True])
@torch.no_grad()
def test_later_inputs_change_no_earlier_state(data, diffusion):
    """Training reads whole records, so this is more than a forecast's ignoring of later rows."""
    network, control = Lipschitz(2, 4.0, diffusion).build(data.layout, Solver(), 0), data.select(np.arange(5))
    altered = data.select(np.arange(5))
    for part in (altered.readings, altered.moves):
        part.value[altered.clock[part.step] > 8] += 0.5
    start = network.start(control.static)
    usual, other = (network.integrate(start, one, 0, keep_states=True).states for one in (control, altered))
    torch.testing.assert_close(usual[control.clock <= 8], other[control.clock <= 8], rtol=0, atol=1e-7)
    assert (usual != other)[control.clock > 12].all()


def test_a_substitute_reads_its_own_history_alone(model, cohort):
    found = model.confounders(cohort, at=8)
    assert found.sizes == {"subject": 12, "unit": 2}
    assert (found.std("subject") > 0).all()
    alone = cohort.where(cohort.time <= 8).subset([7])
    np.testing.assert_allclose(model.confounders(alone, at=8), found.sel(subject=[7]), atol=1e-7)


def test_the_branch_keeps_its_bound_against_the_worst_change(data):
    branch = Branch(data.layout, 2, LIPSCHITZ).double()
    with torch.no_grad():  # Layers that all pass one direction, with no bias to flatten them, and little smoothing.
        for layer in (branch.bands, branch.middle, branch.last):
            layer.weight.fill_(5)
        branch.bands.weight.view(16, TAPS, 2, -1)[:, :, 0] = 0
        branch.bands.bias.zero_(), branch.middle.bias.zero_(), branch.log_rates.copy_(torch.tensor([-3, 5, 5]))
    branch.bound()
    features = torch.zeros(30, branch.bands.in_features // (2 * TAPS), dtype=torch.float64, requires_grad=True)
    last = branch.of_visits(features, torch.rand(30).double().cumsum(0), torch.tensor([0, 30]))[-1]
    (slopes,) = torch.autograd.grad(last.sum() / math.sqrt(2), features)
    assert LIPSCHITZ / 2 < slopes.norm(dim=1).sum() <= LIPSCHITZ


def test_a_fitted_model_keeps_its_bounds(model):
    for member in model.fitted.ensemble.members:
        network = member.encoder
        for layer in (network.branch.bands, network.branch.middle, network.branch.last):
            assert torch.linalg.matrix_norm(layer.weight, 2) <= 1 + 1e-5
        for part in (network.field, network.jump, member.field):
            norms = torch.linalg.matrix_norm(part.first, 2) * torch.linalg.matrix_norm(part.blocks, 2)
            assert 1.1 * norms.max() <= LIPSCHITZ * (1 + 1e-5)
        field, (near, far) = network.field, torch.randn(2, 500, network.field.hidden)
        given = torch.randn(500, field.inputs + field.static)
        one, other = field(near, given), field(far, given)
        assert torch.equal(one.rate, other.rate)
        assert ((one.matrix - other.matrix)[..., 1:].norm(dim=1) <= LIPSCHITZ * (near - far).norm(dim=1)[:, None]).all()


def test_only_a_matrix_over_the_limit_is_scaled():
    matrices = torch.stack([3 * torch.eye(4), 0.9 * torch.eye(4), torch.zeros(4, 4)])
    cap_norm(matrices, 1.0)
    torch.testing.assert_close(matrices[:, 0, 0], torch.tensor([1, 0.9, 0]))


def test_the_outcome_trains_the_whole_branch(model, data):
    network = copy.deepcopy(model.fitted.ensemble.members[0])
    network.zero_grad()
    windows = network.batch(data, data.train, np.random.default_rng(0), 0.0, True).windows
    (windows.expected[:, 0] - windows.value).square().mean().backward()
    for name, parameter in network.encoder.branch.named_parameters():
        assert parameter.grad.isfinite().all(), name
        assert parameter.grad.any(), name


def test_targets_are_weighted_and_a_file_keeps_no_weights(model, cohort, tmp_path):
    assert model.weights_["clipped"].std() > 0
    model.save(tmp_path / "model.cdeite")
    loaded = cdeite.load(tmp_path / "model.cdeite")
    np.testing.assert_array_equal(loaded.confounders(cohort), model.confounders(cohort))
    with pytest.raises(cdeite.DataError, match="keeps no weights"):
        _ = loaded.weights_


def test_one_treatment_warns_unless_there_is_no_substitute(recwarn):
    cohort = cdeite.datasets.feedback(6).cohort
    without = cdeite.LipSCDE(2, substitute=0, epochs=1).fit(cohort)
    assert not recwarn
    with pytest.raises(cdeite.DataError, match="substitute=0"):
        without.confounders(cohort)
    with pytest.warns(UserWarning, match="several treatments") as caught:
        cdeite.LipCDE(2, epochs=1).fit(cohort)
    assert caught[0].filename == __file__


@pytest.mark.parametrize("option", [{"substitute": -1}, {"substitute": 1.5}, {"lipschitz": 0}, {"lipshitz": 1}])
def test_a_bad_option_is_named(option):
    with pytest.raises(cdeite.DataError, match=next(iter(option))):
        cdeite.LipCDE(3, **option)
