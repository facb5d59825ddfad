"""The parts that a section is made of, and the page that holds them."""

import base64
import io
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from jinja2 import Environment, PackageLoader, StrictUndefined
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from cdeite.plotting.style import finish, new_figure


class Block(NamedTuple):
    """A finding in words, and its evidence."""

    text: str
    figure: Figure | None = None
    table: pd.DataFrame | None = None
    title: str = ""


def panels(*labels: tuple[str, str]) -> tuple[Figure, list[Axes]]:
    """A row of panels with these x and y labels."""
    figure, row = new_figure((8.4 if len(labels) > 1 else 5.6, 3), columns=len(labels))
    for axes, (x, y) in zip(row, labels, strict=True):
        axes.set(xlabel=x, ylabel=y)
    return figure, row


def legend(axes: Axes) -> None:
    axes.legend(frameon=False, fontsize=8)


def number(value: Any) -> str:
    if isinstance(value, Integral):
        return f"{value:,}"
    if not isinstance(value, Real):
        return str(value)
    size = abs(float(value))
    return "n/a" if np.isnan(size) else f"{value:,.0f}" if 100 <= size < 1e9 else f"{value:.3g}"


def render(**context: Any) -> str:
    environment = Environment(loader=PackageLoader("cdeite.reporting", "."), autoescape=True, undefined=StrictUndefined)
    environment.filters.update(number=number, image=_image)
    return environment.get_template("report.html").render(context)


def _image(figure: Figure) -> str:
    finish(figure).savefig(buffer := io.BytesIO(), format="png")
    return "data:image/png;base64," + base64.b64encode(buffer.getvalue()).decode()
