"""Build and run MetaQNN's published networks: `python benchmarks/metaqnn.py metaqnn_top_models.csv`."""

import csv
import re
import sys

import torch
from harness import print_table

from convsmith import Architecture
from convsmith.core.layers import Shape
from convsmith.core.work import Problem
from convsmith.modules.network import Network

NAMES = {"C": "Conv", "P": "Pool", "FC": "Dense", "SM": "Softmax"}


def checked(row):
    text = re.sub(r"GAP\(\d+\)", "GlobalAvg", row["net"]).replace("-", " ")
    architecture = Architecture.parse(re.sub(r"\b(C|P|FC|SM)\b", lambda match: NAMES[match[0]], text))
    shape = Shape(1, 28, 28) if row["dataset"] == "mnist" else Shape(3, 32, 32)
    architecture.check(shape, 10)
    with torch.no_grad():
        assert Network(architecture, Problem(shape, 10))(torch.randn(1, *shape)).isfinite().all()
    return row["dataset"], architecture.cost(shape).params, architecture


if __name__ == "__main__":
    with open(sys.argv[1]) as file:
        print_table(("Data", "Parameters", "Architecture"), map(checked, csv.DictReader(file)))
