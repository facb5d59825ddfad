"""Which scheme runs a solve, and on which engine."""

from dataclasses import dataclass

from solvers.schemes import SCHEMES

ADAPTIVE = ("dopri5", "dopri8", "bosh3", "fehlberg2", "adaptive_heun")
ITO = ("euler", "milstein", "srk")
METHODS = {
    "auto": (*SCHEMES, "rosenbrock"),
    "torch": (*SCHEMES, "rosenbrock"),
    "fused": tuple(SCHEMES),
    "torchdiffeq": (*ADAPTIVE, "euler", "midpoint", "rk4"),
    "torchcde": (*ADAPTIVE, "euler", "midpoint", "rk4"),
    "torchsde": (*ITO, "midpoint", "heun", "euler_heun"),
}
LIBRARIES = {"torchdiffeq": "diffeq", "torchcde": "cde", "torchsde": "sde"}
PATHS = ("linear", "rectilinear", "hermite")


@dataclass(frozen=True)
class Solver:
    """A scheme and the engine that runs it. Pass it as `method=` to `solve`, or as `solver=` to an estimator.

    Args:
        method: "euler", "midpoint", "heun" or "rk4"; "rosenbrock" for a stiff field; or one of a library's own.
        backend: "auto" takes "fused", a compiled kernel, where one fits the field, and "torch" otherwise. The
            libraries are "torchdiffeq", "torchcde" and "torchsde".
        rtol, atol: Each subject's tolerance, for adaptive methods.
        adjoint: Get gradients from the library's adjoint equation.
        path: The shape that torchcde gives the control between knots: "linear", "rectilinear" or "hermite".

    Example:
        >>> cdeite.Solver("dopri5", backend="torchdiffeq", rtol=1e-6)
        Solver(method='dopri5', backend='torchdiffeq', rtol=1e-06, ...)
    """

    method: str = "midpoint"
    backend: str = "auto"
    rtol: float = 1e-4
    atol: float = 1e-6
    adjoint: bool = False
    path: str = "linear"

    def __post_init__(self) -> None:
        if self.backend not in METHODS:
            raise ValueError(f"Unknown backend {self.backend!r}. Choose from {list(METHODS)}.")
        if self.method not in METHODS[self.backend]:
            others = [backend for backend, methods in METHODS.items() if self.method in methods]
            hint = f" For {self.method!r}, use Solver({self.method!r}, backend={others[0]!r})." if others else ""
            valid = list(METHODS[self.backend])
            raise ValueError(f"Backend {self.backend!r} has no method {self.method!r}. Choose from {valid}.{hint}")
        if self.adjoint and self.backend not in LIBRARIES:
            raise ValueError(f"adjoint=True needs a backend from {list(LIBRARIES)}; got {self.backend!r}.")
        if self.path not in PATHS or (self.path != "linear" and self.backend != "torchcde"):
            raise ValueError(f"path must be one of {list(PATHS)}, with backend='torchcde'; got {self.path!r}.")

    @property
    def takes_noise(self) -> bool:
        return self.backend not in ("torchdiffeq", "torchcde") and self.method != "rosenbrock"
