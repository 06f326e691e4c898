"""Every parameter of the scheduler, with its reason. What it expects of training is fitted, in `priors.json`."""

import math

from convsmith.core.config import DEFAULT_BUDGET, Config, Plan
from convsmith.runtime import CORES

# A find trial lasts this times the square root of the budget in seconds, so more time buys both more and longer trials.
TRIAL_SCALE = 0.27
# A tune trial is this many times as long: less would mostly repeat the find trial's noise.
TUNE_FACTOR = 3.0
# A design that starts from another's weights gets this share of a find trial's time.
CARRIED_SHARE = 1 / 3
# A score after fewer images is mostly chance, so a slow candidate's trial is stretched towards them ...
FEWEST_IMAGES = 400
# ... but by no more than this, or one poor candidate would cost as much as a stage.
MOST_STRETCH = 2.5
# Fewer validation images may not show an error of 1%, so cross-validation is trusted over them.
FEW_SCORED_IMAGES = 200
# Trained networks' forecasts reach a long way from short trials, and with this chance all of them fall short ...
SHORTFALL_CHANCE = 1 / 3
# ... by this factor on their errors, by whether the validation images are few: a lead on those may be luck.
SHORTFALL = {False: 2.0, True: 7.0}
# The share of the budget by which each stage ends, whatever the forecast hopes: it may be wrong, and a finish is sure.
LATEST_END = {"find": 0.18, "tune": 0.28}
# Screening takes this share of the budget before those stages, or the second where there are no others.
# More would mostly fit the sample's luck.
SCREEN_SHARE, ONLY_SCREEN_SHARE = 0.15, 0.35
# The find and tune stages then have what is left of their share.
AFTER_SCREENING = LATEST_END["tune"] - SCREEN_SHARE
# The best screened are fitted properly, for this share: a score that was picked from hundreds is partly luck.
CONFIRM_SHARE = 0.05
# Screening scores on this many images times the root of the budget, so more time buys more and surer scores ...
SCREEN_SCALE = 12
# ... up to this many, since the head's cost grows with their cube.
MOST_SCREEN_IMAGES = 1500
# A strategy that takes as long to rank candidates as one takes to screen gives this many from each ranking.
SCREEN_BATCH = 8
# A model that needs int8 to meet a limit gives way to another if that raises its loss by more than this share.
MOST_INT8_HARM = 0.3
# The shares of a plan with fixed stages, where the user gives none.
FIXED_SHARE = {"find": 0.15, "tune": 0.08}
# Counted trials are all wanted, so they may take this much of the budget.
COUNTED_SHARE = 0.6
# A stage ends when this many proposals in a row aren't worth their time. Strategies propose their best first.
MOST_VETOES = 12
# Sizes are compared for this many of the best designs of each family and backbone.
FINALISTS = 3
# With n equal members, an ensemble's error is n to the minus this power of one member's, as in the recorded curves.
ENSEMBLE_GAIN = 0.11
# The same for one frozen backbone at several sizes, which mostly errs on the same images.
RESIZING_GAIN = 0.03
# The same across families, whose errors are less alike.
DIVERSITY_GAIN = 0.23
# A further member must be expected to remove this share of the errors, since it makes the model larger and slower.
LEAST_GAIN = 0.005
# The same for a trial, however much time there is. It is lower, since the gains of many trials add up.
LEAST_TRIAL_GAIN = 0.002
# A trial must promise this many times what its time would gain in the finish: the most hopeful forecasts err high.
CAUTION = 1.5
# Work that can't be cut short must fit its time if it takes this many times as long, by whether its kind was measured.
SPEED_MARGIN = {True: 1.25, False: 2.0}
# A training ends at this many times its family's useful repeats, where the forecast has flattened.
MOST_REPEATS = 5
# The share of a member's time that scoring its mirrored views may cost: they gain about as much as that time would.
VIEWS_SHARE = 0.15
# The share of the finish that a teacher may take. The student needs the rest to learn from it.
TEACHER_SHARE = 0.15
# The same for one that has to be trained first.
WIDE_TEACHER_SHARE = 0.35
# Showing it augmented images may add this share to the student's step. It is saturated, or it would have no teacher.
LIVE_TEACHING = 0.4
# Ranking the labels may take a worker this share of the budget, where the export leaves one idle for so long.
SUSPECTS_SHARE = 0.08
# An inherited network goes on at this share of its rate: the full rate would undo what it has learned.
INHERITED_RATE = 1 / 3
# With no budget, the finish gets the work of this many find trials, and at most two members.
UNTIMED_FINISH = 30
# Large images are also decoded at a size with this many pixels in all, for each core and each second of the budget.
# That takes about a twentieth of the budget, and is about what the quickest backbone can look at in the rest.
DETAIL_PIXELS = 1.2e6
# Under a latency limit below this many seconds, no network could look at them.
_SLOWEST_WITHOUT_DETAIL = 0.01


def detail_pixels(config: Config) -> float:
    """None where no network would use them. Without a budget, nothing may depend on the machine."""
    if config.preset or (config.max_latency or math.inf) < _SLOWEST_WITHOUT_DETAIL:
        return 0
    return DETAIL_PIXELS * (config.budget * CORES if config.budget else 2 * DEFAULT_BUDGET)


def fixed_share(plan: Plan, stage: str) -> float:
    given = plan.find_share if stage == "find" else plan.tune_share
    return FIXED_SHARE[stage] if given is None else given
