"""The established libraries, called one step of the control at a time so that none can lose a dose."""

from torch import Tensor, nn

from solvers.engine import Step
from solvers.problem import Field


def adjoint_inputs(field: Field, step: Step) -> tuple[Tensor, ...]:
    """An adjoint reaches only the tensors that it is told of."""
    if not isinstance(field, nn.Module):
        raise ValueError("adjoint=True needs the field to be a torch module, so that its parameters can be found.")
    return tuple(tensor for tensor in (*field.parameters(), step.dx, step.given) if tensor.requires_grad)
