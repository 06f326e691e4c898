import json
import os
import secrets
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

# Its own network, and its own process ids, so that nothing of Ray's can reach out or outlive the test.
ISOLATED = ["unshare", "--map-root-user", "--net", "--pid", "--fork", "--mount-proc", "--kill-child"]
ON_LOOPBACK = [*ISOLATED, "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]


def can_isolate():
    try:
        return subprocess.run([*ON_LOOPBACK, "true"], capture_output=True).returncode == 0
    except FileNotFoundError:
        return False


@pytest.mark.skipif(not can_isolate(), reason="needs unshare and ip, for a network with only loopback")
def test_a_search_outlives_a_lost_node(tmp_path):
    with tempfile.TemporaryDirectory() as short:  # Ray's socket paths must be short
        environment = os.environ | {
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_health_check_period_ms": "500",
            "RAY_health_check_initial_delay_ms": "0",
            "RAY_TMPDIR": short,
            "TMPDIR": str(tmp_path),
        }
        command = [*ON_LOOPBACK, sys.executable, Path(__file__).with_name("ray_scenario.py"), tmp_path / "run"]
        done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=280)
    assert done.returncode == 0, done.stderr[-3000:]
    outcome = json.loads(done.stdout.splitlines()[-1])
    found = [trial for trial in outcome["shown"]["trials"] if trial["stage"] == "find"]
    assert 3 <= outcome["finished_before"] < len(found) == 12
    assert all(trial["score"] is not None for trial in found) and "Trying it once more" in done.stderr
    assert outcome["shown"]["best"]["test"]["accuracy"] == 1
    assert len(outcome["copies"]) == 2  # the data went once to each node
    assert sum(map(os.path.exists, outcome["copies"])) <= 1  # and only the dead node may still have it
