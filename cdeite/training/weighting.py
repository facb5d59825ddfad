"""From the heads' raw weights to those that a decoder trains with, and a table of both."""

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from cdeite.heads.base import Head
from cdeite.models.batch import Batch
from cdeite.models.data import TrainingData

BANDS = 5  # Weights are scaled to a mean of 1 within each of this many bands of the horizon.


class Weighting:
    """Each head's weights are clipped to its bounds, and their product is scaled. A survey of windows sets both."""

    def __init__(self, heads: list[tuple[Head, nn.Module]], data: TrainingData, survey: Batch) -> None:
        self.heads, self.data = heads, data
        raw, band = self._raw(survey), self._band(survey)
        bounds = [head.log_bounds(sample) for (head, _), sample in zip(heads, raw.cpu().numpy(), strict=True)]
        self.lowest, self.highest = raw.new_tensor(bounds).T[..., None]
        clipped = self._clip(raw)
        bands = [clipped[band == index] if (band == index).any() else clipped.new_zeros(1) for index in range(BANDS)]
        self.log_mean = torch.stack([part.logsumexp(0) - np.log(len(part)) for part in bands])

    def __call__(self, batch: Batch) -> Float[Tensor, " targets"]:
        return (self._clip(self._raw(batch)) - self.log_mean[self._band(batch)]).exp()

    def table(self, batch: Batch) -> pd.DataFrame:
        """A row per target, in the cohort's own ids and times, with each head's raw weight under its name."""
        assert batch.windows is not None
        cohort, unit = self.data.cohort, self.data.layout.scaling.time_scale
        subject, origin, time = (part.numpy() for part in batch.spans)
        logs = self._raw(batch)
        named = {type(head).__name__: part for (head, _), part in zip(self.heads, logs, strict=True)}
        weights = {"raw": logs.sum(0), "clipped": self._clip(logs), **named}
        table = pd.DataFrame(
            {
                "subject": cohort.subjects[subject],
                "at": cohort.clock.labels(cohort.starts[subject] + unit * origin),
                "after": unit * (time - origin),
                "outcome": np.array(cohort.names("outcome"))[batch.windows.outcome.cpu().numpy()],
                **{name: part.cpu().double().exp().numpy() for name, part in weights.items()},
            }
        )
        clipped = table["clipped"]
        table.attrs["share_clipped"] = float((table["raw"] != clipped).mean())
        table.attrs["effective_sample_size"] = float(clipped.sum() ** 2 / (clipped**2).sum()) if len(table) else 0.0
        return table

    @torch.no_grad()
    def _raw(self, batch: Batch) -> Float[Tensor, "heads targets"]:
        assert batch.windows is not None
        nothing = torch.zeros_like(batch.windows.value)
        return torch.stack([nothing + head.log_weight(module, batch) for head, module in self.heads])

    def _clip(self, raw: Float[Tensor, "heads targets"]) -> Float[Tensor, " targets"]:
        return raw.clamp(self.lowest, self.highest).sum(0)

    def _band(self, batch: Batch) -> Int[Tensor, " targets"]:
        _, origin, time = batch.spans
        band = ((time - origin) / self.data.horizon * BANDS - 1e-6).long()
        return band.clamp(0, BANDS - 1).to(batch.initial.device)
