"""The commands."""

import json
import os
import shlex
import signal
import sys
from collections.abc import Callable
from itertools import count
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

import convsmith
from convsmith.cli import output
from convsmith.cli.options import DATA, DECISION, HARDWARE, LABELS, PATHS, SEARCH, TIME, TRAINING, Json, taking
from convsmith.cli.predictions import check_replaceable, write_predictions
from convsmith.core.errors import InputError, RunError
from convsmith.core.text import printable

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)

Data = Annotated[
    str, Argument(help="A folder or archive of images, a table that lists them, an .npz, or a name such as digits.")
]
RunFolder = Annotated[Path, Argument(help="A run's folder.")]
ModelFolder = Annotated[Path, Argument(help="A run's folder, or a model folder.")]
Device = Annotated[str | None, Option(metavar="cpu|cuda|mps", help="The CPU by default. A GPU needs PyTorch.")]
Out = Annotated[Path, Option(metavar="RUN", help="A new or empty folder for the run.")]


def _command(*examples: str) -> Callable[[Callable[..., None]], Any]:
    return app.command(epilog="\n\n".join(f"[dim]$[/dim] convsmith {example}" for example in examples))


def _given(options: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def _run(folder: Path, work: Callable[[], Any]) -> None:
    def stop(number: int, _: object) -> None:
        raise KeyboardInterrupt(number)

    # Slurm and containers stop a job with SIGTERM. A container's first process would otherwise ignore it.
    # On Windows, Ctrl-Break does.
    earlier = signal.signal(kind := getattr(signal, "SIGBREAK", signal.SIGTERM), stop)
    try:
        shown = work().show()
    except KeyboardInterrupt as interrupt:
        print(f"Interrupted. To go on: convsmith resume {shlex.quote(str(folder))}", file=sys.stderr)
        raise typer.Exit(128 + (interrupt.args or [signal.SIGINT])[0]) from None
    finally:
        signal.signal(kind, earlier)
    output.closing(shown, folder)


def _version(asked: bool) -> None:
    if asked:
        print("convsmith", convsmith.__version__)
        raise typer.Exit


@app.callback(epilog="Start with: convsmith demo\n\nThen: convsmith search photos --out run --budget 10m")
def _root(version: Annotated[bool, Option("--version", callback=_version, help="Print the version.")] = False) -> None:
    """Labelled images and a time budget in. A searched, trained, tested and exported network out."""


@_command("demo")
def demo(out: Annotated[Path | None, Option(metavar="RUN", help="demo-run by default.")] = None) -> None:
    """The whole job on scikit-learn's digits. It needs no network, and takes under a minute."""
    names = (Path("demo-run" + f"-{number}" * (number > 1)) for number in count(1))
    search("digits", out or next(name for name in names if not name.exists()), budget="45s", no_pretrained=True)


@_command(
    "search photos --out run",
    "search scans.csv --out run --budget 1h --metric auc",
    "search parts --out run --max-latency 2ms",
    "search cifar10 --out run --preset qpaper --trials 2700",
)
@taking(TIME, DATA, SEARCH, TRAINING, DECISION)
def search(data: Data, out: Out, **options: Any) -> None:
    """Find, tune, train, test and export a network, and write a report."""
    _run(out, lambda: convsmith.search(data, out, started=convsmith.STARTED, **_given(options)))


@_command('train "Conv(64,3,1) Pool(3,2) Softmax(10)" digits --out run --budget 1m')
@taking(TIME, DATA, TRAINING, DECISION, {"backbone": SEARCH["backbone"]})
def train(
    architecture: Annotated[str, Argument(help="In the text notation.")], data: Data, out: Out, **options: Any
) -> None:
    """Train one given network, to the same deliverables."""
    search(data, out, architecture=architecture, **options)


@_command("resume run", "resume run --budget 30m")
def resume(
    run: RunFolder,
    budget: Annotated[str | None, Option(metavar="90s|10m|2h", help="Add this much time.")] = None,
    trials: Annotated[int | None, Option(metavar="N", help="Add this many candidates.")] = None,
    original_data: Annotated[
        bool, Option("--original-data", help="If the data has changed, use it as it was.")
    ] = False,
) -> None:
    """Continue an interrupted run with the time that it had left, or extend a finished one."""
    _run(
        run,
        lambda: convsmith.resume(
            run, budget=budget, trials=trials, original_data=original_data, started=convsmith.STARTED
        ),
    )


@_command("update run photos --out run2", "update run photos --out run2 --budget 30m")
def update(
    run: RunFolder,
    data: Data,
    out: Out,
    budget: Annotated[str | None, Option(metavar="90s|10m|2h", help="Search on, for this long in all.")] = None,
    trials: Annotated[int | None, Option(metavar="N", help="Search on, for this many candidates.")] = None,
) -> None:
    """A new run on grown or corrected data, from what RUN learned. By default it takes a third of RUN's time."""
    _run(out, lambda: convsmith.update(run, data, out, budget=budget, trials=trials, started=convsmith.STARTED))


def _print(result: dict[str, Any], as_json: bool, as_text: Callable[[dict[str, Any]], None]) -> None:
    print(json.dumps(result, allow_nan=False)) if as_json else as_text(result)


@_command("show run", "show run --json")
def show(run: RunFolder, as_json: Json = False) -> None:
    """A run's state, leaderboard and result. It works while the run is going."""
    _print(convsmith.Run(run).show(), as_json, output.overview)


@_command("inspect photos", "inspect slides --group-pattern '(patient\\d+)' --json")
@taking(DATA)
def inspect(data: Data, as_json: Json = False, **options: Any) -> None:
    """What would be trained on, the split, and what is wrong with the data. Trains nothing."""
    _print(convsmith.inspect(data, **_given(options)), as_json, output.audit)


@_command("predict run new-photos --out predictions.csv", "predict run/model a.jpg b.jpg")
@taking(PATHS)
def predict(
    run: ModelFolder,
    inputs: Annotated[list[str], Argument(help="Files, folders, archives, manifests or .npz files.")],
    out: Annotated[Path | None, Option(metavar="P.csv", help="Write here, and not to stdout.")] = None,
    device: Device = None,
    **options: Any,
) -> None:
    """Label images. Prints a CSV with each class's probability, or with a value and its interval."""
    if out and out.exists() and any(os.path.exists(name) and out.samefile(name) for name in inputs):
        raise InputError(f"--out {out} is also an input, and would be overwritten")
    if out:
        check_replaceable(out)
    write_predictions(convsmith.load(run, device), inputs, out, **options)


@_command("explain run new-photos --out heat-maps")
@taking(PATHS)
def explain(
    run: ModelFolder,
    inputs: Annotated[list[str], Argument(help="Files, folders, archives, manifests or .npz files.")],
    out: Annotated[Path, Option(metavar="DIR", help="A new or empty folder for the pictures.")],
    **options: Any,
) -> None:
    """Draw a heat map over each image: where the model finds the evidence for its label."""
    output.explained(convsmith.load(run).explain(inputs, out, **options), out)


@_command("compare run2 run", "compare run baseline other-hospital --json")
@taking(LABELS, {"metric": TRAINING["metric"]})
def compare(
    run_a: ModelFolder,
    run_b: ModelFolder,
    data: Annotated[str | None, Argument(help="Labelled data. By default, the images that both held out.")] = None,
    as_json: Json = False,
    **options: Any,
) -> None:
    """Is A better than B? The difference of their scores on the same images, with its interval and p-value."""
    _print(convsmith.compare(run_a, run_b, data, **_given(options)), as_json, output.comparison)


@_command("evaluate run other-hospital", "evaluate run photos --merge pet=cat,dog --json")
@taking(LABELS)
def evaluate(run: ModelFolder, data: Data, as_json: Json = False, device: Device = None, **options: Any) -> None:
    """Metrics on other labelled data, or on its test split if it has one."""
    _print(convsmith.load(run, device).evaluate(data, **_given(options)), as_json, output.evaluation)


@_command("export run --trial 12 --out small-model")
def export(
    run: RunFolder,
    trial: Annotated[int, Option(metavar="ID", help="From `convsmith show`.")],
    out: Annotated[Path, Option(metavar="DIR", help="A new or empty folder for the model.")],
    budget: Annotated[str | None, Option(metavar="90s|10m|2h", help="The run's, up to 2m, by default.")] = None,
) -> None:
    """Finish and export another candidate, such as a smaller one from the Pareto front."""
    output.exported(convsmith.Run(run).export(trial, out, budget=budget, started=convsmith.STARTED), out)


@_command("report run", "report run --private")
def report(
    run: RunFolder,
    private: Annotated[
        bool | None, Option("--private/--no-private", help="No images, file names or group ids, from now on.")
    ] = None,
) -> None:
    """Write report.html again, also for an unfinished run."""
    print(convsmith.Run(run).report(private))


@_command("doctor", "doctor --device cuda")
@taking(HARDWARE)
def doctor(as_json: Json = False, **options: Any) -> None:
    """What this machine has, and what a search would use of it."""
    _print(found := convsmith.doctor(**_given(options)), as_json, output.diagnosis)
    raise typer.Exit(0 if found["would_use"] else 1)


def main() -> None:
    # Windows would write a redirected table in a code page that lacks most letters. Its console takes them all.
    sys.stdout.reconfigure(encoding=None if sys.stdout.isatty() else "utf-8", errors="backslashreplace")  # type: ignore[union-attr]
    try:
        app(prog_name="convsmith")
    except (InputError, RunError) as error:
        print(printable(f"convsmith: {error}"), file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
