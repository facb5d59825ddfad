"""The confounder branch: from each visit and those before it, to a substitute for what was never recorded."""

import math

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn
from torch.nn.functional import pad

from cdeite.models.lipcde.lipschitz import cap_norm
from cdeite.recurrences import latest_readings
from irregular_data.layout import Layout
from solvers.control import Control, offsets_of
from solvers.linear import scan

TAPS, WIDTH = 3, 16
RATES = (0.3, 2.0, 2.0)  # Where the low band's cut-off and the two layers' forgetting start, per usual gap.
# The low band moves no further than the record does, and the high band no more than twice as far.
BANDS_GAIN = math.sqrt(TAPS * (1 + 2**2))


class Branch(nn.Module):
    """If no visit's features move further than d, no substitute moves further than `lipschitz` times d."""

    def __init__(self, layout: Layout, size: int, lipschitz: float) -> None:
        super().__init__()
        self.gain, features = lipschitz / BANDS_GAIN, layout.readings + layout.inputs + layout.channels - 1
        self.bands, self.middle = nn.Linear(2 * TAPS * features, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.last = nn.Linear(WIDTH, size, bias=False)
        self.log_rates = nn.Parameter(torch.tensor(RATES).log())

    def bound(self) -> None:
        for layer in (self.bands, self.middle, self.last):
            cap_norm(layer.weight.detach()[None], 1.0)

    def forward(self, control: Control) -> Float[Tensor, "knots size"]:
        """The substitute at each of `control.knots`. It is 0 until the first visit, and holds between visits."""
        is_visit = control.readings.offsets.diff() > 0
        steps, passed = is_visit.nonzero()[:, 0], offsets_of(is_visit.long())
        offsets, count = passed[control.offsets], len(steps)
        # Visits are numbered from 1 here, and 0 stands for none.
        latest = torch.where(passed[1:] > offsets[control.lane], passed[1:], 0)
        following = torch.where(passed[:-1] < offsets[control.lane + 1], passed[:-1] + 1, 0)
        moves = control.moves.dense(control.channels)[:, 1:]
        given = moves.new_zeros(count + 1, moves.shape[1]).index_add(0, following, moves)[1:]
        features = [latest_readings(control)[len(control) + steps], control.inputs[steps], given.asinh()]
        substitutes = self.of_visits(torch.cat(features, 1), control.clock[steps], offsets)
        return pad(substitutes, (0, 0, 1, 0)).index_select(0, pad(latest, (len(control), 0)))

    def of_visits(
        self,
        features: Float[Tensor, "visits features"],
        time: Float[Tensor, " visits"],
        offsets: Int[Tensor, " batch+1"],
    ) -> Float[Tensor, "visits size"]:
        visit, first = torch.arange(len(time), device=time.device), offsets[:-1].repeat_interleave(offsets.diff())
        earlier = torch.maximum(visit[:, None] - torch.arange(TAPS, device=time.device), first[:, None])
        gap = (time - time[earlier[:, 1]]).to(features.dtype)
        keep = torch.exp(-self.log_rates.exp()[:, None] * gap) * (visit > first)
        low = _average(features, keep[0], offsets)
        window = torch.cat([low, features - low], 1).index_select(0, earlier.flatten())
        hidden = _average(self.bands(window.view(len(time), -1)).tanh(), keep[1], offsets)
        return self.gain * self.last(_average(self.middle(hidden).tanh(), keep[2], offsets))


def _average(
    values: Float[Tensor, "visits size"], keep: Float[Tensor, " visits"], offsets: Int[Tensor, " batch+1"]
) -> Float[Tensor, "visits size"]:
    """A trailing mean. All columns share its weights, so it cannot lengthen a change in them."""
    kept, added = keep[:, None].expand_as(values), (1 - keep[:, None]) * values
    start = torch.zeros(len(offsets) - 1, values.shape[1], dtype=values.dtype)
    return torch.addcmul(added, kept, scan(offsets.cpu(), start, kept.cpu(), added.cpu()).to(values.device))
