"""The public names of the solver layer."""

from solvers.brownian import Brownian
from solvers.choice import Solver
from solvers.control import Control
from solvers.dosing import schedule
from solvers.fields import MLPField, SurpriseJump, Terms
from solvers.solve import Solution, SolverError, solve
