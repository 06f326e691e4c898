"""What is predicted of an image: one class, several labels or a number."""

from convsmith.core.work import Problem
from convsmith.tasks.base import Task
from convsmith.tasks.classification import Classification
from convsmith.tasks.multilabel import Multilabel
from convsmith.tasks.regression import Regression

__all__ = ["Classification", "Task", "task_named", "task_of"]

TASKS: dict[str, type[Task]] = {kind.name: kind for kind in (Classification, Multilabel, Regression)}


def task_named(name: str | None) -> type[Task]:
    return TASKS[name or Classification.name]


def task_of(problem: Problem, metric: str) -> Task:
    return TASKS[problem.task](metric, problem.classes, problem.target_scaling)
