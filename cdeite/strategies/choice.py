"""Which strategy some heads ask for."""

from collections.abc import Mapping, Sequence
from typing import Any

from cdeite.heads import Head
from cdeite.likelihoods import Likelihood
from cdeite.strategies.base import Regression, Strategy
from cdeite.strategies.gformula import GFormula
from cdeite.strategies.graph import OnGraph


def strategy_for(heads: Sequence[Head], likelihoods: Mapping[str, Likelihood], usual_care: bool) -> Strategy:
    asking: dict[str, Any] = {head.strategy: head for head in heads}
    alone = GFormula(asking["g-formula"].linear, likelihoods, usual_care) if "g-formula" in asking else Regression()
    return OnGraph(alone, asking["graph"]) if "graph" in asking else alone
