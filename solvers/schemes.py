"""Explicit schemes, as tables that the torch engine and the fused kernels all read."""

from typing import NamedTuple


class Scheme(NamedTuple):
    """Stage i is evaluated `nodes[i]` of the way along stage i - 1; `weights` mix the stages."""

    nodes: tuple[float, ...]
    weights: tuple[float, ...]


# With noise, Euler is Euler-Maruyama (Itô), and the others converge to the Stratonovich solution.
SCHEMES = {
    "euler": Scheme((0.0,), (1.0,)),
    "midpoint": Scheme((0.0, 0.5), (0.0, 1.0)),
    "heun": Scheme((0.0, 1.0), (0.5, 0.5)),
    "rk4": Scheme((0.0, 0.5, 0.5, 1.0), (1 / 6, 1 / 3, 1 / 3, 1 / 6)),
}
