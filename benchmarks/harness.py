"""What the benchmarks share: results that are saved as they come, and timing a command."""

import argparse
import ctypes
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

HERE = Path(__file__).parent
RESULTS = Path(os.environ.get("BENCHMARK_RESULTS", HERE / "results"))
CONVSMITH = (sys.executable, "-m", "convsmith")


def saved(benchmark, measure, **key):
    """The result of `measure()`, from the results file if it is there. Delete a row to measure it again."""
    path = RESULTS / f"{benchmark}.jsonl"
    for line in path.read_text().splitlines() if path.exists() else ():
        if (row := json.loads(line))["key"] == key:
            return row["result"]
    result = measure()
    RESULTS.mkdir(parents=True, exist_ok=True)
    with path.open("a") as file:
        print(json.dumps({"key": key, "result": result}), file=file)
    print(key, str(result)[:400], file=sys.stderr, flush=True)
    return result


def keep_freed_memory():
    """Raise glibc's trim and mmap thresholds, as our workers do, or each step would fault its buffers in again."""
    for threshold in (-1, -3):
        ctypes.CDLL(None).mallopt(threshold, 2**30)


def commit():
    """The last that changed the product. A copy of the tree is told by BENCHMARK_COMMIT."""
    command = "git", "log", "-1", "--format=%h", "--", "../src"
    return os.environ.get("BENCHMARK_COMMIT") or subprocess.check_output(command, cwd=HERE, text=True).strip()


def timed(*command, memory=False):
    """Run a command. Returns its output, its seconds and, if asked, the peak GB of all its processes."""
    peaks = {"pss_gb": 0.0, "anonymous_gb": 0.0}
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as err:
        start = time.monotonic()
        process = psutil.Popen(list(map(str, command)), stdout=out, stderr=err)
        while memory:
            with suppress(psutil.TimeoutExpired):
                process.wait(1)
                break
            peaks = {name: max(peaks[name], now) for name, now in _memory_of(process).items()}
        process.wait()
        seconds = time.monotonic() - start
        out.seek(0)
        err.seek(0)
        if process.returncode:
            print(err.read(), file=sys.stderr)
            raise subprocess.CalledProcessError(process.returncode, command)
        return out.read(), {"seconds": round(seconds, 2)} | (peaks if memory else {})


def _memory_of(process):
    totals = {"Pss:": 0, "Pss_Anon:": 0}
    with suppress(psutil.Error):
        for member in (process, *process.children(recursive=True)):
            with suppress(OSError):
                for line in Path(f"/proc/{member.pid}/smaps_rollup").read_text().splitlines():
                    name, value, *_ = line.split()
                    if name in totals:
                        totals[name] += int(value) * 1024
    return {"pss_gb": round(totals["Pss:"] / 1e9, 2), "anonymous_gb": round(totals["Pss_Anon:"] / 1e9, 2)}


def run_parts(benchmark, description, parts):
    """A benchmark's main program, where each part is a function of the folder of sets that returns a dict."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("folder", type=lambda path: Path(path).resolve())
    parser.add_argument("parts", nargs="+", choices=parts)
    args = parser.parse_args()
    for part in args.parts:
        result = saved(benchmark, lambda part=part: parts[part](args.folder), commit=commit(), part=part)
        print_table((part, ""), [(key, json.dumps(value)) for key, value in result.items()])


def print_table(header, rows):
    for cells in (header, ["---"] * len(header), *rows):
        print("|", " | ".join(map(str, cells)), "|")
    print()
