"""Which strategy some heads ask for."""

from collections.abc import Mapping, Sequence
from typing import Any

from cdeite.heads import Head
from cdeite.likelihoods import Likelihood
from cdeite.strategies.base import Regression, Strategy
from cdeite.strategies.gformula import GFormula
from cdeite.strategies.graph import OnGraph
from irregular_data.errors import DataError


def strategy_for(heads: Sequence[Head], likelihoods: Mapping[str, Likelihood], usual_care: bool) -> Strategy:
    asking: dict[str, Any] = {head.strategy: head for head in heads}
    for head in heads:
        if head.strategy and asking[head.strategy] is not head:
            raise DataError(f"{head!r} is among the heads already, as one of the preset's own or twice. Give it once.")
    alone = GFormula(asking["g-formula"].linear, likelihoods, usual_care) if "g-formula" in asking else Regression()
    return OnGraph(alone, asking["graph"]) if "graph" in asking else alone
