"""The heads of one network, combined: their losses add up, and their weights are clipped, multiplied and scaled."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from cdeite.heads.base import Head
from cdeite.models.base import SequenceModel
from cdeite.models.batch import Adjustment, Batch
from cdeite.models.data import TrainingData

BANDS = 5  # Weights are scaled to a mean of 1 within each of this many bands of the horizon.


class Combination(Adjustment):
    """A sample of targets from before training sets the weights' bounds and scales."""

    def __init__(self, heads: Sequence[Head], network: SequenceModel, data: TrainingData) -> None:
        super().__init__()
        self.own, self.data = nn.ModuleList(head.build(network) for head in heads).to(data.device), data
        self.heads = list(zip(heads, self.own, strict=True))
        self.weighing = [(head, module) for head, module in self.heads if type(head).log_weight is not Head.log_weight]
        self.reads_batch = bool(self.weighing) or any(type(head).loss is not Head.loss for head in heads)
        self.pace = min((head.pace for head in heads), default=1)
        if self.weighing:
            self._calibrate(self._sample(network))

    def loss(self, batch: Batch) -> Float[Tensor, ""] | float:
        return sum(head.loss(module, batch) for head, module in self.heads)

    def weights(self, batch: Batch) -> Float[Tensor, " targets"]:
        if not self.weighing:
            return super().weights(batch)
        return (self._clip(self._raw(batch)) - self.log_mean[self._band(batch)]).exp()

    def table(self, network: SequenceModel) -> pd.DataFrame:
        """A row per target, in the cohort's own ids and times, with each head's raw weight under its name."""
        batch, cohort, unit = self._sample(network), self.data.cohort, self.data.layout.scaling.time_scale
        subject, origin, time = (part.numpy() for part in batch.spans)
        logs = self._raw(batch)
        named = {type(head).__name__: part for (head, _), part in zip(self.weighing, logs, strict=True)}
        weights = {"raw": logs.sum(0), "clipped": self._clip(logs), **named}
        table = pd.DataFrame(
            {
                "subject": cohort.subjects[subject],
                "at": cohort.clock.labels(cohort.starts[subject] + unit * origin),
                "after": unit * (time - origin),
                "outcome": np.array(cohort.names("outcome"))[batch.targets.outcome.cpu().numpy()],
                **{name: part.cpu().double().exp().numpy() for name, part in weights.items()},
            }
        )
        clipped = table["clipped"]
        table.attrs["share_clipped"] = float((table["raw"] != clipped).mean())
        table.attrs["effective_sample_size"] = float(clipped.sum() ** 2 / (clipped**2).sum()) if len(table) else 0.0
        return table

    @torch.no_grad()
    def _sample(self, network: SequenceModel) -> Batch:
        network.constrain()
        return network.batch(self.data, self.data.sample, np.random.default_rng(self.data.seed), 1.0, True)

    def _calibrate(self, sample: Batch) -> None:
        raw, band = self._raw(sample), self._band(sample)
        bounds = [head.log_bounds(logs) for (head, _), logs in zip(self.weighing, raw.cpu().numpy(), strict=True)]
        self.lowest, self.highest = raw.new_tensor(bounds).T[..., None]
        clipped = self._clip(raw)
        bands = [clipped[band == index] if (band == index).any() else clipped.new_zeros(1) for index in range(BANDS)]
        self.log_mean = torch.stack([part.logsumexp(0) - np.log(len(part)) for part in bands])

    @torch.no_grad()
    def _raw(self, batch: Batch) -> Float[Tensor, "heads targets"]:
        nothing = torch.zeros_like(batch.targets.value)
        return torch.stack([nothing + head.log_weight(module, batch) for head, module in self.weighing])

    def _clip(self, raw: Float[Tensor, "heads targets"]) -> Float[Tensor, " targets"]:
        return raw.clamp(self.lowest, self.highest).sum(0)

    def _band(self, batch: Batch) -> Int[Tensor, " targets"]:
        _, origin, time = batch.spans
        band = ((time - origin) / self.data.horizon * BANDS - 1e-6).long()
        return band.clamp(0, BANDS - 1).to(batch.losses.device)
