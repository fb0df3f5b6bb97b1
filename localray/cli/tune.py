"""`localray tune`: look at stored experiments."""

from __future__ import annotations

from pathlib import Path

import click

from localray.core.text import suggestion
from localray.training.errors import TuneError
from localray.tune.progress import drawing
from localray.tune.progress.overview import Layout, cell, metric_names, summarise
from localray.tune.progress.page import render_page
from localray.tune.progress.reporters import say
from localray.tune.ranking import last_reported
from localray.tune.storage.reading import read_experiment, read_results


@click.group()
def tune() -> None:
    """Look at Tune experiments."""


@tune.command()
@click.argument("directory", metavar="DIR")
@click.option("--metric", help="What to rank by.  [default: the experiment's]")
@click.option(
    "--mode", type=click.Choice(["min", "max"]), help="Which is best.  [default: the experiment's]"
)
@click.option("--limit", type=click.IntRange(min=1), help="Print only this many trials.")
@click.option(
    "--html",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Also write a page with learning curves, and each parameter against the metric.",
)
def show(
    directory: str, metric: str | None, mode: str | None, limit: int | None, html: Path | None
) -> None:
    """Print the trials of the experiment in DIR, best first. It may still be running."""
    try:
        experiment = read_experiment(directory, unpickle=False)
    except (TuneError, OSError, ImportError, ValueError) as error:
        raise click.ClickException(str(error)) from None
    trials = experiment.trials
    reported = metric_names(trials)
    if metric and reported and all(last_reported(trial, metric) is None for trial in trials):
        raise click.ClickException(f"No trial reported {metric!r}. {suggestion(metric, reported)}")
    if metric in (None, experiment.metric):  # Its mode says nothing about another metric.
        metric, mode = experiment.metric, mode or experiment.mode
    if metric is None and (mode is None or len(reported) == 1):
        metric = next(iter(reported), None)

    layout = Layout(
        max_rows=limit,
        max_width=30,
        inferred_metrics=4,
        best_first=True,
        names_fixed_parameters=True,
    )
    say(drawing.as_text(summarise(trials, None, metric, mode, layout), cell(experiment.name)))
    if reported and not (metric and mode):
        click.echo("To rank the trials, pass --metric and --mode.", err=True)
    if html is not None:
        layout = Layout(max_rows=None, max_width=80, inferred_metrics=8, best_first=True)
        overview = summarise(trials, None, metric, mode, layout)
        try:
            html.write_text(render_page(experiment.name, overview, metric, read_results), "utf-8")
        except OSError as error:
            raise click.ClickException(str(error)) from None
        click.echo(f"Wrote {click.format_filename(html)}", err=True)
