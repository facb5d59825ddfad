"""Forecasts from simulated courses, laid out as those of fixed plans are.

A continuous outcome is the ensemble's forecast under the average of the simulated doses, corrected by how the
courses differ from others that get that average with the same luck. Most of the sampling error cancels, the
doubts are those of a fixed plan, and a rule that always does the same is exactly its schedule.
"""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from jaxtyping import Float, Int

from cdeite.diagnostics.positivity import Positivity, Summary
from cdeite.likelihoods.random_numbers import DRAWS
from cdeite.models.chart import Belief
from cdeite.models.ensemble import Ensemble
from cdeite.models.forecast import Forecast, State, expectation
from cdeite.models.readout import risks_of
from cdeite.strategies.fixed_plans import Encode, chunks, forecast_from
from cdeite.strategies.rollout import Moment, Rollout, Start
from irregular_data.decision import Decision, Plans, Treatments
from irregular_data.errors import DataError
from irregular_data.policy import Policy, delivered, grouped, split
from solvers.threads import one_thread_each, workers

ROWS, QUERIES = 128, 1024  # The most pairs of a subject and a plan that are simulated at once, and times asked of them.
ORDERS = 32_000  # The most doses and reviews that they may have between them.
CHUNK_EVENTS = 16_000  # Of the histories that are encoded at once.
PAUSES = 8  # The fewest stops in a horizon.
MOST_REVIEWS = 10_000
UNSUPPORTED = 0.1  # A plan is flagged if more than this share of its courses are.
Arrays = dict[str, np.ndarray]  # Each begins with (subjects, plans, after), or with (rows, after).


class Simulator:
    """Answers one question. The names of `Arrays` are a forecast's parts, "dose", "fate" and the reasons to doubt."""

    def __init__(
        self,
        ensemble: Ensemble,
        support: Positivity,
        decision: Decision,
        summary: Summary,
        after: Float[np.ndarray, " after"],
    ) -> None:
        self.ensemble, self.support, self.decision = ensemble, support, decision
        self.summary, self.after = summary, after
        self.layout, self.risks = ensemble.layout, risks_of(ensemble)
        self.unit = self.layout.scaling.per_model_time(decision.cohort.time_unit)

    def answer(self, plans: Mapping[str, Plans], encode: Encode | None) -> tuple[Forecast, Arrays, Arrays]:
        """The forecast, its scores, and the doses and fates. Each history is encoded once."""
        decision, subjects, latest = self.decision, len(self.decision), self.decision.latest
        courses, policies = zip(*(split(decision, plan, self.after.max()) for plan in plans.values()), strict=True)
        for policy in {policy for each in policies for policy in each}:
            self._require_possible(policy)
        fixed, orders = (
            Treatments.join(courses),
            max(decision.sizes(one, self.after.max()).max() for one in plans.values()),
        )
        size = min(ROWS, 1 + QUERIES // len(self.after), 1 + ORDERS // int(1 + orders))

        @torch.no_grad()
        @np.errstate(all="ignore")  # A lane that fails is flagged, by its NaN.
        def answer(chunk: np.ndarray) -> Arrays:
            history = decision.history.take(chunk)
            if encode:
                states = encode(chunk, history)
            else:
                states = self.ensemble.advance(None, self.layout.record(history, decision.at[chunk]))
            place, plan = np.divmod(np.arange(len(chunk) * len(plans)), len(plans))
            parts, done = [], []
            for policy, members in grouped([policies[p][s] for p, s in zip(plan, chunk[place], strict=True)]).items():
                for rows in np.array_split(members, -(-len(members) // size)):
                    own, subject = [tuple(part[place[rows]] for part in state) for state in states], chunk[place[rows]]
                    course = fixed.take(plan[rows] * subjects + subject)
                    parts.append(self._rows(own, subject, latest[subject], course, policy))
                    done.append(rows)
            order = np.concatenate(done).argsort().reshape(len(chunk), len(plans))
            return {name: array[order] for name, array in joined(parts).items()}

        with one_thread_each() as cores, workers(cores) as pool:
            work = np.maximum(decision.history.counts, CHUNK_EVENTS / ROWS)
            arrays = joined(list(pool.map(answer, chunks(work, CHUNK_EVENTS))))
        mean, centre, variance, deviations = (arrays.pop(name) for name in Forecast._fields)
        extras = {"fate": arrays.pop("fate"), "dose": arrays.pop("dose")}
        return Forecast(mean, centre, variance, np.moveaxis(deviations, -1, 0)), arrays, extras

    def _rows(
        self,
        states: list[State],
        subject: Int[np.ndarray, " rows"],
        latest: np.ndarray,
        course: Treatments,
        policy: Policy,
    ) -> Arrays:
        history, after = self.decision.history.take(subject), self.after
        static = torch.tensor(self.layout.scaling.encode_static(history), dtype=torch.float32)
        measured_now = ~history.is_treatment & (history.time == self.decision.at[subject][history.owner])
        is_visit = np.append(False, measured_now)[history.offsets[1:]] & (history.counts > 0)
        pauses = [self.risks.horizon * self.unit / PAUSES] if self.risks else []
        start = Start(Belief.of(self.ensemble, states, static), latest, is_visit, self.unit, pauses)
        given, moment, plain = [course], None, None
        if any(policy):
            walk = Rollout(start, course, policy, after)
            moment, course, lanes = walk.run(), walk.average_course(), walk.executor.given()
            given = [lanes.take(np.arange(len(subject)) * DRAWS + draw) for draw in range(DRAWS)]
            pauses += [rule.every for rule in policy.rules]
        if any(policy) or (self.risks and self.risks.weights.numel()):
            plain = Rollout(start._replace(pauses=pauses), course, Policy(), after).run()
        base = forecast_from(self.ensemble, states, history, [course], np.tile(after, (len(subject), 1)))
        arrays = self._corrected(Forecast(*(part[..., 0, :, :] for part in base)), moment or plain, plain)

        summary = Summary(*(part[subject] for part in self.summary))
        for reason, score in self.support.judge(summary, given, after, history.time_unit).items():
            arrays[reason] = np.broadcast_to(np.quantile(score, UNSUPPORTED, 1), (len(subject), len(after)))
        return arrays | {"dose": np.mean([delivered(one, history.variables, after) for one in given], 0)}

    def _corrected(self, base: Forecast, moment: Moment | None, plain: Moment | None) -> Arrays:
        """`plain` holds courses under the schedule that `base` forecasts."""
        mean, centre, variance, deviations = base
        doubts = self.risks.weights.shape[1] - 1 if self.risks else 0
        extra, fate = np.zeros((doubts, *mean.shape)), np.zeros((*mean.shape[:2], 1 + doubts, 2))
        if moment is not None and plain is not None:
            # Each course counts by its chance of being event-free.
            weights = moment.fate[..., -2:-1] + 1e-300
            weights, fate = weights / weights.sum(0), moment.fate.mean(0)
            ours, theirs = self._pooled(moment, weights[..., 0, :]), self._pooled(plain, np.array(1 / DRAWS))
            in_logs = [scale.shift is not None for scale in self.layout.scaling.scales[: self.layout.outcomes]]
            ratio = np.where(in_logs & (theirs[0] > 0), ours[0] / theirs[0], 1)
            mean, deviations = np.where(in_logs, mean * ratio, mean + ours[0] - theirs[0]), deviations * ratio
            centre, variance = centre + ours[1] - theirs[1], variance * ours[2] / theirs[2]
            if self.risks and (binary := self.risks.binary):
                chance, *rivals = np.moveaxis((weights * moment.chance).sum(0), 2, 0)
                mean[..., binary], centre[..., binary], variance[..., binary] = chance, chance, chance * (1 - chance)
                extra[..., binary] = (np.array(rivals) - chance) / np.sqrt(doubts)
        deviations = np.moveaxis(np.concatenate([deviations, extra]), 0, -1)
        return {"mean": mean, "centre": centre, "variance": variance, "deviations": deviations, "fate": fate}

    def _pooled(self, moment: Moment, weights: np.ndarray) -> tuple[np.ndarray, ...]:
        centres, variances = (part[..., : self.layout.outcomes] for part in moment[:2])
        centre = (weights * centres).sum(0)
        variance = (weights * (variances + (centres - centre) ** 2)).sum(0)
        return expectation(self.layout, centre, variance), centre, variance

    def _require_possible(self, policy: Policy) -> None:
        if policy.usual and "care" not in self.ensemble.followers:
            raise DataError("Plan.usual() needs a model of usual care. Fit with usual_care=True.")
        for rule in policy.rules:
            if self.after.max() > MOST_REVIEWS * rule.every:
                raise DataError(
                    f"{rule.name!r} every {rule.every:g} is over {MOST_REVIEWS:,} reviews. Review less often."
                )


def joined(parts: Sequence[Arrays]) -> Arrays:
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
