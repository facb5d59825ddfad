"""The look that every figure shares. It is set on each figure, and leaves matplotlib's settings alone."""

import os
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.text import Text

from irregular_data.errors import require_known
from irregular_data.files import atomic
from irregular_data.variables import Variable

INK, FAINT, ALERT = "#22272e", "#8c959f", "#b3261e"
COLOURS = ("#0072b2", "#e08a00", "#009e73", "#b5589a", "#56b4e9", "#7a5c3e", "#5d3a9b")  # None is the alert's red.

Destination = str | os.PathLike[str] | None


def colour(index: int) -> str:
    return COLOURS[index % len(COLOURS)]


def labelled(variable: Variable, gap: str = " ") -> str:
    return f"{variable.name}{gap}({variable.unit})" if variable.unit else variable.name


def new_figure(size: tuple[float, float], rows: int = 1, columns: int = 1, **layout: Any) -> tuple[Figure, list[Axes]]:
    """A figure that pyplot does not know of, and its panels. `layout` goes to `Figure.subplots`."""
    figure = Figure(size, dpi=130, layout="constrained")
    return figure, list(figure.subplots(rows, columns, squeeze=False, **layout).flat)


def finish(figure: Figure, path: Destination = None, title: str = "") -> Figure:
    """Style every panel, and save the figure if there is a `path`."""
    if title:
        figure.suptitle(title, x=0.01, ha="left", fontweight="bold")
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
        axes.spines[["left", "bottom"]].set_color(FAINT)
        axes.tick_params(color=FAINT, labelsize=9)
        axes.grid(axis="y", color="#eceff2")
        axes.set_axisbelow(True)
    for text in figure.findobj(Text):  # Users' names stay text: a `$` starts no formula.
        text.set_parse_math(False)
        text.set_usetex(False)
    if path is not None:
        kind = Path(path).suffix[1:].lower() or "png"
        require_known(f"file type of {os.fspath(path)!r}:", kind, sorted(figure.canvas.get_supported_filetypes()))
        with atomic(path) as temporary:
            figure.savefig(temporary, format=kind)
    return figure
