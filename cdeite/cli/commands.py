"""Each command reads its settings, makes one call to the API, and writes the result."""

from pathlib import Path
from typing import Annotated

import typer

import cdeite
from cdeite.cli.output import require_output, writer_for
from cdeite.cli.settings import SettingsFile, parse_time

app = typer.Typer(
    help="Individual treatment effects in continuous time, from irregular patient records.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

Data = Annotated[list[Path], typer.Argument(help="The records: one or more tables, or a data set's folder.")]
Model = Annotated[Path, typer.Argument(help="A file that `cdeite fit` wrote.")]
Config = Annotated[Path, typer.Option("--config", "-c", help="The TOML file of roles, options and plans.")]
Output = Annotated[Path, typer.Option("--output", "-o", help="The file to write.")]
CONFIG = Path("cdeite.toml")


@app.command()
def demo(
    output: Output = Path("cdeite-demo.png"),
    subjects: Annotated[int, typer.Option(min=20, help="How many stays to fit on.")] = 600,
    seed: Annotated[int, typer.Option(min=0)] = 0,
) -> None:
    """Simulate a confounded ICU, fit it, and compare with the truth."""
    require_output(output, [], [".png", ".pdf", ".svg"])
    from cdeite.cli.demo import run

    run(output, subjects, seed)


@app.command()
def inspect(data: Data, config: Config = CONFIG) -> None:
    """Read the records and print what is in them."""
    print(SettingsFile.read(config).cohort(data))


@app.command()
def fit(
    data: Data,
    config: Config = CONFIG,
    output: Output = Path("model.cdeite"),
    checkpoint: Annotated[Path | None, typer.Option(help="A folder from which a killed fit carries on.")] = None,
) -> None:
    """Fit a model and save it."""
    settings = SettingsFile.read(config)
    require_output(output, [*data, *settings.files])
    model, cohort = settings.estimator(), settings.cohort(data)
    print(cohort)
    model.fit(cohort, checkpoint=checkpoint, known_in_advance=settings.model.get("known_in_advance", ())).save(output)
    print(f"Wrote {output}")


@app.command()
def predict(
    model: Model,
    data: Data,
    config: Config = CONFIG,
    output: Output = Path("forecast.csv"),
    at: Annotated[str | None, typer.Option(help="The decision time, in place of the one in [forecast].")] = None,
    effect: Annotated[
        tuple[str, str] | None, typer.Option(metavar="PLAN VERSUS", help="Write one plan's effect against another.")
    ] = None,
) -> None:
    """Forecast under each plan, to CSV, Parquet or NetCDF."""
    settings = SettingsFile.read(config)
    write = writer_for(output, [model, *data, *settings.files])
    plans = [settings.plan(name) for name in effect or ()]
    cohort = settings.cohort(data)
    question = settings.question(cohort)
    if at is not None:
        question["at"] = parse_time(at)
    if effect:
        result = cdeite.load(model).effect(cohort, plans[0], versus=plans[1], **question)
    else:
        result = cdeite.load(model).predict(cohort, plans=settings.plans or None, **question)
    write(result)
    print(f"Wrote {output}\nFlags: {result.attrs['flags']}")


@app.command()
def report(
    model: Model,
    data: Data,
    config: Config = CONFIG,
    output: Output = Path("report.html"),
    show_ids: Annotated[bool, typer.Option("--show-ids", help="Show example patients and their ids.")] = False,
) -> None:
    """Write a page of diagnostics for a model on these records."""
    settings = SettingsFile.read(config)
    require_output(output, [model, *data, *settings.files])
    cohort = settings.cohort(data)
    cdeite.report(cdeite.load(model), cohort, output, show_ids=show_ids)
    print(f"Wrote {output}")
