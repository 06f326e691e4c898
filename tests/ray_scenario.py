"""A search on two Ray nodes, one of which is killed. `test_ray.py` runs this where there is only loopback."""

import json
import socket
import sys
import time
from threading import Thread

from ray.cluster_utils import Cluster
from support import labelled
from test_resume import finished_trials

import convsmith
from convsmith.workers import cluster as ours

assert [name for _, name in socket.if_nameindex() if name.startswith(("eth", "en", "wl"))] == []
run, seen = sys.argv[1], {"nodes": set()}
cluster = Cluster(True, head_node_args={"num_cpus": 1, "include_dashboard": False, "object_store_memory": 10**8})
second = cluster.add_node(num_cpus=1, object_store_memory=10**8)
send = ours.RayWorker._sent


def watched(worker, data):
    sent = send(worker, data)
    seen["nodes"].add(sent.path)
    return sent


def kill_a_node():
    while len(seen["nodes"]) < 2 or len(finished_trials(run)) < 3:
        time.sleep(0.05)
    seen["finished_before"] = len(finished_trials(run))
    cluster.remove_node(second, allow_graceful=False)


ours.RayWorker._sent = watched
Thread(target=kill_a_node, daemon=True).start()
try:
    plan = {"find_epochs": 10, "finish_epochs": 30, "tune_ratio": 0}
    options = {"trials": 12, "strategy": "random", "pretrained": False, "plan": plan}
    shown = convsmith.search(labelled(), run, ray=cluster.address, **options).show()
    print(json.dumps({"shown": shown, "copies": sorted(seen["nodes"]), "finished_before": seen["finished_before"]}))
finally:
    cluster.shutdown()
