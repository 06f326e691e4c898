"""The coordinator, the workers and the trainer under load: `python benchmarks/engine.py PART... [--data NPZ]`."""

import argparse
import itertools
import json
import random
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
from harness import CONVSMITH, HERE, print_table, saved, timed

import convsmith
from convsmith.core.layers import Shape
from convsmith.core.trial import Fidelity, Result, Trial
from convsmith.core.work import Assignment, Outcome, Problem
from convsmith.engine.dispatch import Dispatcher
from convsmith.engine.ledger import Ledger
from convsmith.engine.presets import configure
from convsmith.engine.progress import Clock, Listener, Round
from convsmith.engine.proposer import Proposer, as_proposed
from convsmith.spaces.papers import QPaperSpace
from convsmith.spaces.staged import ModernSpace
from convsmith.store import Store
from convsmith.strategies import strategy_named
from convsmith.workers.crew import Crew
from convsmith.workers.local import LocalWorker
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
        Crew([LocalWorker("", 1) for _ in range(workers)], Task("engine:made_up_score", ({},))) as crew,
    ):
        time.sleep(0.3 * workers)  # until all have started
        ledger, clock = Ledger(Store.create(Path(folder))), Clock(time.monotonic())
        assign = lambda trial: Assignment(trial, 0, "accuracy")  # noqa: E731
        dispatcher = Dispatcher(
            ledger, crew, seconds, clock, Round(0, 0, None, trials), Listener(), assign, lambda _: 10, "engine:sleep"
        )
        last_ask = []
        dispatcher.run("find", lambda: next_trial() or last_ask.append(clock()), on_result=proposer.tell)
        # Busy until the last trial is handed out: after that there is nothing left to give.
        spans = [(trial.ended - trial.result.seconds, trial.ended) for trial in ledger.trials.values()]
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


def kills(count=30):
    """SIGKILL a worker, the coordinator or both at a random moment, then resume."""
    rng, kept = random.Random(0), {}
    with tempfile.TemporaryDirectory() as folder:
        run, settings = Path(folder, "run"), Path(folder, "settings.toml")
        settings.write_text(
            "trials = 250\nno_pretrained = true\n[plan]\nfind_epochs = 0.5\nfinish_epochs = 5\ntune_ratio = 0"
        )
        command = ["search", "digits", "--out", run, "--config", settings, "--strategy", "qlearning"]
        for kill in range(count + 1):
            process = psutil.Popen(
                [*CONVSMITH, *map(str, command)], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
            )
            if kill < count:
                with suppress(psutil.Error):
                    time.sleep(rng.uniform(0.5, 4.5))
                    if kill % 2 and process.children():
                        rng.choice(process.children()).kill()
                        time.sleep(rng.uniform(0, 0.5))
                    process.kill()
            process.wait()
            shown, command = convsmith.Run(run).show(), ["resume", run]
            finished = {trial["id"]: trial for trial in shown["trials"] if trial["state"] != "running"}
            assert all(finished.get(number) == trial for number, trial in kept.items()), "a finished trial changed"
            kept = finished
    found = [trial for trial in kept.values() if trial["stage"] == "find"]
    distinct = len({trial["architecture"] for trial in found})
    return {
        "status": shown["status"],
        "trials": len(found),
        "distinct": distinct,
        "failed": sum("error" in t for t in found),
    }


PLAIN_LOOP = """
import sys, time, numpy as np, torch, convsmith
from torch import nn
from convsmith.core.layers import Conv, Shape
data, epochs, *texts = sys.argv[1:]
arrays = np.load(data)
x = torch.tensor(arrays["images"][:2048] / 255).float().permute(0, 3, 1, 2).contiguous()
y = torch.tensor(arrays["labels"][:2048]).long()
torch.optim.Adam([torch.zeros(1)])
start = time.monotonic()
for text in texts:
    model, shape = nn.Sequential(), Shape(3, 32, 32)
    for layer in convsmith.Architecture.parse(text).layers[:-1]:
        if isinstance(layer, Conv):
            model.extend([nn.Conv2d(shape.channels, layer.filters, layer.kernel, padding="same"), nn.ReLU()])
        else:
            model.append(nn.MaxPool2d(layer.kernel, layer.stride, (layer.kernel - 1) // 2))
        shape = layer.cost(shape).shape
    model.extend([nn.Flatten(), nn.LazyLinear(10)])
    model(x[:2])
    adam = torch.optim.Adam(model.parameters(), 1e-4)
    for _ in range(int(epochs)):
        for rows in torch.randperm(len(x)).split(128):
            adam.zero_grad()
            nn.functional.cross_entropy(model(x[rows]), y[rows]).backward()
            adam.step()
print(time.monotonic() - start)
"""


def steps(data, networks=16, epochs=1):
    """The Q paper's preset beside a plain PyTorch loop on all cores, over the same random networks."""
    import numpy as np

    with np.load(data) as arrays:
        images = arrays["images"][:2176], arrays["labels"][:2176]
    results = {}
    for precision in ("auto", "float32"):
        options = {
            "preset": "qpaper",
            "strategy": "random",
            "test_fraction": 0,
            "val_fraction": 128 / 2176,
            "trials": networks,
        }
        with tempfile.TemporaryDirectory() as folder:
            plan, recipe = {"find_epochs": epochs, "finish_epochs": 0.01}, {"precision": precision}
            shown = convsmith.search(images, folder, plan=plan, recipe=recipe, progress=False, **options).show()
        found = [trial for trial in shown["trials"] if trial["stage"] == "find"]
        results[precision] = sum(trial["seconds"] for trial in found) / psutil.cpu_count()
    plain = float(timed(sys.executable, "-c", PLAIN_LOOP, data, epochs, *(t["architecture"] for t in found))[0])
    return {f"{precision}_speed_up": plain / seconds for precision, seconds in results.items()} | {
        "plain_seconds": plain
    }


def main():
    parts = {
        "throughput": lambda: sleepers("qpaper", 10_000, 2, 0, strategy="qlearning"),
        "paper_throughput": lambda: sleepers("qpaper", 10_000, 2, 0, preset="qpaper"),
        "busy": lambda: sleepers("modern", 112, 16, 10, strategy="bayes"),
        "suggestion": suggestion,
        "kills": kills,
        "steps": lambda: steps(args.data),
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--data", help="CIFAR-10 as an .npz, for the part steps")
    args = parser.parse_args()
    print_table(
        ("Part", "Result"), [(part, json.dumps(saved("engine", parts[part], part=part))) for part in args.parts]
    )


if __name__ == "__main__":
    main()
