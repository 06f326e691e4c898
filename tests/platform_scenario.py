"""What differs between systems, as a user meets it: `python tests/platform_scenario.py`. It needs only the product."""

import csv
import os
import platform
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
from support import class_folders, cli, cli_json

CLASSES = {"r\u00f6d": 30, "\u7dd1": 30}  # the second isn't in a Western console's code page
# Windows sends Ctrl-C to a whole console, and a thread then raises the signal. This does so once a file appears.
INTERRUPTIBLE = """
import os, signal, threading, time
from convsmith.cli.app import main
def wait():
    while not os.path.exists("interrupt"):
        time.sleep(0.1)
    signal.raise_signal(signal.SIGINT)
threading.Thread(target=wait, daemon=True).start()
main()
"""


def stopped(arguments, stop):
    """After one more trial. Returns its exit status, once no worker is left."""
    process = subprocess.Popen([sys.executable, "-c", INTERRUPTIBLE, *arguments], stderr=subprocess.PIPE)
    next(line for line in process.stderr if b"] trial " in line)
    assert "in use" in cli("resume", "my run", status=2, errors="replace").stderr
    workers = psutil.Process(process.pid).children(recursive=True)
    stop(process)
    process.communicate(timeout=60)
    assert workers and not psutil.wait_procs(workers, 20)[1], "a worker outlived its coordinator"
    assert cli_json("show", "my run")["status"] == "interrupted"
    return process.returncode


def main():
    print(platform.platform(), sys.version, flush=True)
    print(cli("doctor").stdout, flush=True)  # which also compiles the libraries, if their installer didn't
    began = time.monotonic()
    print(cli("demo").stdout, f"The demo took {time.monotonic() - began:.0f} s.", flush=True)
    assert cli_json("show", "demo-run")["best"]["test"]["accuracy"] > 0.9

    truth = class_folders(Path("my photos"), CLASSES)
    search = "search", "my photos", "--out", "my run", "--trials", "14", "--no-pretrained", "--config", "plan.toml"
    Path("plan.toml").write_text("plan = {find_epochs = 60, finish_epochs = 30, tune_ratio = 0}")
    stopped(search, subprocess.Popen.kill)
    assert stopped(("resume", "my run"), lambda _: Path("interrupt").touch()) == 130
    cli("resume", "my run", errors="replace")
    found = [trial for trial in cli_json("show", "my run")["trials"] if trial["stage"] == "find"]
    assert len({trial["architecture"] for trial in found}) == 14 and not any("error" in trial for trial in found)
    print("A kill, an interruption and two resumes left 14 whole trials.", flush=True)

    cli("predict", "my run", "my photos", "--out", "said.csv")
    with open("said.csv", encoding="utf-8", newline="") as file:
        said = {"/".join(Path(row["id"]).parts[1:]): row["label"] for row in csv.DictReader(file)}
    assert said == truth
    assert cli("predict", "my run", "my photos", encoding="utf-8").stdout == Path("said.csv").read_text("utf-8")
    file = next(name for name in truth if name.startswith("\u7dd1"))
    alone = subprocess.run([sys.executable, "my run/model/model.py", f"my photos/{file}"], capture_output=True)
    assert alone.stdout.decode().split("\t")[1].strip() == "\u7dd1", alone.stderr
    print("predict and model.py name every class rightly.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        try:
            main()
        finally:
            os.chdir(Path(folder).parent)
