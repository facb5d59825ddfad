"""The kernels' arguments. Inside a kernel each tensor is a pointer, and each size a constant."""

from typing import Any, NamedTuple

Buffer = Any


class Operands(NamedTuple):
    """A block network and the sparse rows that drive it."""

    first: Buffer  # (width, hidden): the state's weights, transposed.
    held: Buffer  # (hidden + inputs, width), of which the kernels read the inputs' rows.
    context: Buffer
    blocks: Buffer
    bias: Buffer
    extra: Buffer
    offsets: Buffer
    channel: Buffer
    value: Buffer


class Tape(NamedTuple):
    """What the forward pass leaves, with a row for each stage of each step or term."""

    x: Buffer
    features: Buffer
    slopes: Buffer
    terms: Buffer  # The output for each move, or the two for each reading.
    rate: Buffer
    diffusion: Buffer
    drive: Buffer  # This and the decay have one more row per step, for the stages' mix.
    decay: Buffer


class Adjoints(NamedTuple):
    """What the backward pass leaves for the weights' gradients, laid out like the tape."""

    context: Buffer
    hidden: Buffer
    terms: Buffer
    rate: Buffer
    diffusion: Buffer
    extra: Buffer  # The log rate's gradient per subject, or the readout's per step and row.


class Drive(NamedTuple):
    offsets: Buffer
    order: Buffer
    inputs: Buffer
    noise: Buffer
    scheme: Buffer  # Nodes, then weights.
    expected: Buffer
