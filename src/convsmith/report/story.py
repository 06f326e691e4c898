"""The scheduler's stored decisions, as a few lines."""

from collections import Counter
from typing import Any

from convsmith.core.trial import Trial
from convsmith.families import is_screened
from convsmith.report.wording import duration, score_text, trial_metric


def _stage(trial: Trial) -> str:
    return "screen" if is_screened(trial) else trial.stage


def story(trials: list[Trial], stage_ends: list[dict[str, Any]], metric: str | None) -> list[str]:
    """A line for each stage of each round. Runs from before reasons were stored have none."""
    lines = []
    for end in stage_ends:
        own = [trial for trial in trials if (trial.round, _stage(trial)) == (end["round"], end["stage"])]
        kinds = ", ".join(f"{count} {family}" for family, count in Counter(t.family for t in own).items())
        line = f"{end['stage'].capitalize()}: {kinds or 'no trials'}."
        if scored := [trial for trial in own if trial.scored]:
            best = max(scored, key=lambda trial: trial.merit)
            score = score_text(best.result.score, trial_metric(metric))
            line += f" The best was trial {best.id} ({best.family}), at {score}."
        lines.append(f"{line} It ended at {duration(end['at'])}, because {end['reason']}.")
    return lines
