"""The Causal Transformer: streams of treatments, outcomes and covariates that attend to each other's past."""

import math
from dataclasses import replace

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn
from torch.nn.functional import layer_norm, pad, silu

from cdeite.models.binned.autoregression import Autoregressive
from cdeite.models.binned.batches import BinnedRecords
from cdeite.models.binned.bins import Bins, dose_columns, unmeasured
from cdeite.models.binned.layers import Backbone, Memory, Sequences
from irregular_data.layout import Layout

HEADS, DISTANCE, CONTEXT = 2, 15, 48
Tokens = Float[Tensor, "streams lanes bins width"]


class EachStream(nn.Module):
    """A linear layer for each stream."""

    def __init__(self, streams: int, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(streams, inputs, outputs) / math.sqrt(3 * inputs))
        self.bias = nn.Parameter(torch.zeros(streams * outputs))

    def forward(self, tokens: Tokens) -> Tokens:
        flat = torch.baddbmm(self.bias.view(len(tokens), 1, -1), tokens.flatten(1, 2), self.weight)
        return flat.unflatten(1, tokens.shape[1:3])


class Attention(nn.Module):
    """Tokens are their own keys and values. Those projections are folded into the query's and the output's."""

    def __init__(self, streams: int, width: int) -> None:
        super().__init__()
        self.query, self.output = EachStream(streams, width, HEADS * width), EachStream(streams, HEADS * width, width)
        # Learned relative positions. One head starts by looking at the last few bins, and one at them all.
        start = -torch.linspace(0.6, 0, HEADS)[:, None] * torch.arange(DISTANCE + 1)
        self.position = nn.Parameter(start.repeat(streams, 1).flatten())

    def forward(self, tokens: Tokens, past: Tokens, distance: Tensor, barred: Tensor) -> Tokens:
        streams, lanes, bins, width = tokens.shape
        position = self.position.view(streams, 1, HEADS, -1)[..., distance].transpose(2, 3).flatten(2, 3)
        queries = self.query(tokens).reshape(streams, lanes, bins * HEADS, width) / math.sqrt(width)
        attended = (queries @ past.mT + (position + barred)).softmax(-1) @ past
        return self.output(attended.view(streams, lanes, bins, HEADS * width))


class Streams(Backbone):
    """One block. The memory holds the last CONTEXT tokens at each of its two depths, and which of them are real."""

    def __init__(self, layout: Layout, hidden: int, totals: int = 0) -> None:
        super().__init__()
        doses, width = 2 * dose_columns(layout) + 1, max(hidden, 2)
        outcome = torch.arange(layout.readings).repeat(4) < layout.outcomes
        observed = [doses + own.nonzero()[:, 0] for own in (outcome, ~outcome) if own.any()]
        static = list(range(doses + len(outcome), doses + len(outcome) + layout.static + totals))  # Every stream's.
        self.columns = [own.tolist() + static for own in (torch.arange(doses), *observed)]
        streams = len(self.columns)
        self.embeddings = nn.ModuleList(nn.Linear(len(own), width) for own in self.columns)
        self.attentions = nn.ModuleList(Attention(streams, width) for _ in range(streams))
        self.widen, self.narrow = EachStream(streams, width, 2 * width), EachStream(streams, 2 * width, width)
        self.represent = nn.Linear(streams * width, hidden)

    def forward(
        self, inputs: Sequences, memory: Memory | None = None, real: Bool[Tensor, "lanes bins"] | None = None
    ) -> tuple[Sequences, Memory]:
        bins, old = inputs.shape[1], memory[1].shape[2] if memory else 0
        places = torch.arange(old + bins, device=inputs.device)
        distance = places[old:, None] - places
        allowed = (distance >= 0) & (distance < CONTEXT)
        if memory:
            real = pad(memory[3], (0, bins), value=True)
        if real is not None:
            allowed = allowed & real[:, None]
        barred = torch.where(allowed, 0.0, -1e9).repeat_interleave(HEADS, -2)
        distance = distance.clamp(0, DISTANCE)

        def with_past(tokens: Tokens, depth: int) -> Tokens:
            return torch.cat([memory[depth].transpose(0, 1), tokens], 2) if memory else tokens

        tokens = torch.stack(
            [embed(inputs[..., own]) for embed, own in zip(self.embeddings, self.columns, strict=True)]
        )
        own, *across = self.attentions
        first = with_past(tokens, 1)
        tokens = tokens + own(tokens, first, distance, barred)
        second = with_past(tokens, 2)
        others = (attend(tokens, second.roll(turn, 0), distance, barred) for turn, attend in enumerate(across, 1))
        tokens = sum(others, tokens)
        tokens = tokens + self.narrow(silu(self.widen(layer_norm(tokens, tokens.shape[-1:]))))
        outputs = nn.functional.elu(self.represent(tokens.permute(1, 2, 0, 3).flatten(2)))
        real = inputs.new_ones(inputs.shape[:2], dtype=torch.bool) if real is None else real
        kept = (part[:, :, -CONTEXT:].transpose(0, 1) for part in (first, second))
        return outputs, (outputs[:, -1], *kept, real[:, -CONTEXT:])

    def remember(self, inputs: Sequences, lengths: Int[Tensor, " lanes"]) -> Memory:
        rows = torch.arange(-inputs.shape[1], 0, device=inputs.device) + lengths[:, None]  # Padding goes first.
        return self(inputs.take_along_dim(rows.clamp(min=0)[..., None], 1), real=rows >= 0)[1]


class Transformer(Autoregressive):
    """Trained a step at a time. Covariates are hidden after the decision, and in training from random times on."""

    context, schedules, epochs, pace = CONTEXT, 2, 16, 0.5

    def backbone(self, hidden: int) -> Backbone:
        return Streams(self.layout, hidden, self.totals)

    def visit(self, passed: int, readings: int) -> tuple[Tensor, Tensor, Tensor]:
        seen, when, noise = super().visit(passed, self.layout.outcomes)
        return pad(seen, (0, readings - seen.shape[1])), when, pad(noise, (0, readings - seen.shape[1]))

    def augment(self, records: BinnedRecords, random: np.random.Generator) -> BinnedRecords:
        """Half of the records get a decision, after which no covariate is read."""
        decision = (2 * records.edges * records.static.new_tensor(random.random(len(records.edges)))).long()
        known = records.bins.observed[np.arange(len(decision)), decision.clamp(max=records.rows - 1)]
        is_covariate = torch.arange(self.layout.readings, device=self.device) >= self.layout.outcomes

        def hide(bins: Bins, known: Tensor, elapsed: Tensor) -> Bins:
            hidden = ((elapsed > 0) & is_covariate)[..., None, :]
            return Bins(bins.doses, torch.where(hidden, unmeasured(known, elapsed), bins.observed))

        rows = (torch.arange(records.rows, device=self.device) - decision[:, None])[..., None]
        since = (records.edge - decision[records.record])[:, None] + records.before.doses[:, -1:]
        bins, before = hide(records.bins, known[:, None], rows), hide(records.before, known[records.record], since)
        return replace(
            records, bins=bins, before=before, values=records.values.masked_fill((since > 0) & is_covariate, np.nan)
        )
