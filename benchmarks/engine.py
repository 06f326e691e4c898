"""The coordinator and the workers under load: `python benchmarks/engine.py PART...`."""

import argparse
import itertools
import json
import random
import subprocess
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
from harness import CONVSMITH, HERE, print_table, saved

import convsmith
from convsmith.core.layers import Shape
from convsmith.core.trial import Fidelity, Result, Trial
from convsmith.core.work import Assignment, Outcome, Problem
from convsmith.engine.dispatch import Dispatcher
from convsmith.engine.history import TrialHistory
from convsmith.engine.presets import configure
from convsmith.engine.progress import Clock, Listener
from convsmith.engine.proposer import Proposer, as_proposed
from convsmith.engine.rounds import Round
from convsmith.spaces.papers import QPaperSpace
from convsmith.spaces.staged import ModernSpace
from convsmith.store import Store
from convsmith.strategies import strategy_named
from convsmith.workers.local import LocalWorker
from convsmith.workers.pool import WorkerPool
from convsmith.workers.tasks import Task

CIFAR = Problem(Shape(3, 32, 32), 10)
SPACES = {"qpaper": QPaperSpace(CIFAR), "modern": ModernSpace(CIFAR)}


def made_up_score(answers):
    return sum(random.Random(f"{name}={value}").random() for name, value in answers.items()) / max(len(answers), 1)


def sleep(seconds, job):
    time.sleep(seconds := seconds * random.uniform(0.8, 1.2))
    return Outcome(Result("done", score := made_up_score(job.trial.answers), score, seconds=seconds))


def sleepers(space, trials, workers, seconds, **options):
    """Real workers, store and strategy, with trials that only sleep."""
    config = configure(options)
    proposer, recipe = Proposer(strategy_named(config.strategy)(SPACES[space], config), []), config.recipe.model_dump()

    def next_trial():
        if (asked := len(proposer.strategy.proposed)) == trials:
            return None
        proposal = proposer.strategy.ask(asked / trials)
        return as_proposed(
            Trial("find", str(proposal.point.candidate.architecture), recipe, Fidelity(1), 0, 0, 0), proposal
        )

    with (
        tempfile.TemporaryDirectory(dir=HERE) as folder,
        WorkerPool([LocalWorker("", 1) for _ in range(workers)], Task("engine:made_up_score", ({},))) as worker_pool,
    ):
        time.sleep(0.3 * workers)  # until all have started
        history, clock = TrialHistory(Store.create(Path(folder))), Clock(time.monotonic())
        assign = lambda trial: Assignment(trial, 0, "accuracy")  # noqa: E731
        dispatcher = Dispatcher(
            history,
            worker_pool,
            seconds,
            clock,
            Round(0, 0, None, trials),
            Listener(),
            assign,
            lambda _: 10,
            "engine:sleep",
        )
        last_ask = []
        dispatcher.run("find", lambda: next_trial() or last_ask.append(clock()), on_result=proposer.tell)
        # Busy until the last trial is handed out: after that there is nothing left to give.
        spans = [(trial.ended - trial.result.seconds, trial.ended) for trial in history.trials.values()]
        busy = sum(max(0, min(end, last_ask[0]) - start) for start, end in spans) / workers / last_ask[0]
        return {
            "results_a_second": trials / clock(),
            "busy": busy,
            "megabytes": Path(folder, "run.sqlite").stat().st_size / 1e6,
        }


def suggestion():
    """The slowest of ten suggestions at 1,000 observations with 16 pending, the first of which fits the kernel."""
    from convsmith.strategies.base import Proposal

    strategy, rng, times = strategy_named("bayes")(SPACES["modern"]), random.Random(0), []
    import convsmith.strategies.surrogate  # noqa: F401

    for point in itertools.islice(filter(strategy.is_new, strategy.random_points(rng)), 1016):
        strategy.register(Proposal(point))
        if len(strategy.proposed) <= 1000:
            strategy.tell(point, made_up_score(point.answers))
    for _ in range(10):
        start = time.monotonic()
        strategy.tell(point := strategy.ask(0.5).point, made_up_score(point.answers))
        times.append(time.monotonic() - start)
    return {"slowest_seconds": max(times), "median_seconds": sorted(times)[5]}


def finished_trials(run):
    return {trial["id"]: trial for trial in convsmith.Run(run).show()["trials"] if trial["state"] != "running"}


def kills(count=30):
    """SIGKILL a worker, the coordinator or both at a random moment, then resume."""
    rng, kept, productive = random.Random(0), {}, 0
    with tempfile.TemporaryDirectory() as folder:
        run, settings = Path(folder, "run"), Path(folder, "settings.toml")
        settings.write_text(
            "trials = 300\nno_pretrained = true\n[plan]\nfind_epochs = 0.5\nfinish_epochs = 5\ntune_ratio = 0"
        )
        command = ["search", "digits", "--out", run, "--config", settings, "--strategy", "qlearning"]
        command += ["--workers", 1]
        for kill in range(count + 1):
            process = psutil.Popen(
                [*CONVSMITH, *map(str, command)], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
            )
            if kill < count:
                with suppress(psutil.Error):
                    time.sleep(rng.uniform(1, 2.5))
                    # A third of the kills fall in the start-up, and the others among the results.
                    while kill % 3 and len(finished_trials(run)) == len(kept):
                        time.sleep(0.1)
                    time.sleep(rng.uniform(0, 0.3))
                    if kill % 2 and process.children():
                        rng.choice(process.children()).kill()
                        time.sleep(rng.uniform(0, 0.5))
                    process.kill()
            process.wait()
            shown, command = convsmith.Run(run).show(), ["resume", run]
            finished = finished_trials(run)
            assert all(finished.get(number) == trial for number, trial in kept.items()), "a finished trial changed"
            assert (shown["status"] == "finished") == (kill == count), "the run ended before the kills did"
            kept, productive = finished, productive + (len(finished) > len(kept))
    found = [trial for trial in kept.values() if trial["stage"] == "find"]
    distinct = len({trial["architecture"] for trial in found})
    return {
        "invocations_with_results": productive,
        "trials": len(found),
        "distinct": distinct,
        "failed": sum("error" in t for t in found),
    }


def disk(trials=2700):
    """The Q paper's search at its real image size, with hardly any training: the size on disk doesn't depend on it."""
    rng = np.random.default_rng(0)
    images = rng.integers(256, size=(60, 32, 32, 3), dtype=np.uint8), np.arange(60) % 10
    plan, recipe = {"find_epochs": 0.1, "finish_epochs": 0.1}, {"batch": 2}
    with tempfile.TemporaryDirectory() as folder:
        run = convsmith.search(images, folder, preset="qpaper", trials=trials, plan=plan, recipe=recipe, progress=False)
        files = [path for path in Path(folder).rglob("*") if path.is_file() and path.name != "images.npy"]
        return {"trials": len(run.show()["trials"]), "megabytes": sum(path.stat().st_size for path in files) / 1e6}


def main():
    parts = {
        "throughput": lambda: sleepers("qpaper", 10_000, 2, 0, strategy="qlearning"),
        "paper_throughput": lambda: sleepers("qpaper", 10_000, 2, 0, preset="qpaper"),
        "busy": lambda: sleepers("modern", 112, 16, 10, strategy="bayes"),
        "suggestion": suggestion,
        "kills": kills,
        "disk": disk,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=parts)
    args = parser.parse_args()
    print_table(
        ("Part", "Result"), [(part, json.dumps(saved("engine", parts[part], part=part))) for part in args.parts]
    )


if __name__ == "__main__":
    main()
