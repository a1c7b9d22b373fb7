"""Deciding which runs go to the rewritten model. Nothing here uses the GPU or reads a clock.

From 1.20, ONNX Runtime has cuDNN plan each convolution for every shape that it has not kept. The
rewritten model needs no plan, but is the slower one for a shape that has a plan, and for a large
input it can be slower even than planning. Loading it takes time and memory too.
"""

from __future__ import annotations

import enum
from collections import defaultdict, deque
from typing import Callable, Hashable, Sequence

# On an H100, planning a dense convolution takes about this long. A depthwise one takes far longer.
PLAN_SECONDS = 0.002
# That estimate stands in for a measurement until the rewritten model has run for this long.
SECONDS_ON_TRUST = 30
# Shapes that have begun to change are expected to do so for this many times as long again.
OUTLOOK = 8
# Slow runs may be slow for other reasons, so a trial may cost only this share of so many of them.
TRIAL_SHARE, TRIAL_RUNS = 0.1, 200
IDLE_RUNS = 256  # The rewritten model is dropped after so many runs without it.
# If it has by then had few runs, the next load is taken to cost so many times as much.
FEW_RUNS, RELUCTANCE = 32, 4

SAMPLES = 4  # A choice rests on the last few times, as any one run may have loaded a kernel.
# A shape gets a plan after so many runs. If that proves useless, the next try comes much later.
VISITS_FOR_A_PLAN, PAUSE_FACTOR = 20, 8
RUNS_TO_HALVE_VISITS = 400

# Timing a run takes up to 50 microseconds. So one with plans lets others go untimed for a while,
# if the rewritten model has had none of the last few runs.
UNTIMED_SECONDS, MAX_UNTIMED_RUNS, QUIET_RUNS = 0.05, 127, 16


class Route(enum.Enum):
    """Which model takes a run, and in what state that finds it."""

    FIRST = "the original, which has yet to load its kernels"
    KEPT = "the original, which has plans for these shapes"
    PLANNED = "the original, which has to plan"
    REWRITTEN = "the rewritten model"


class Times:
    """The last times for new shapes of about one size, on each model, per element of the input."""

    def __init__(self) -> None:
        self.original: deque[float] = deque(maxlen=SAMPLES)
        self.rewritten: deque[float] = deque(maxlen=SAMPLES)

    def quicker(self) -> Route | None:
        """Return the route that has been seen to be the quicker, if both have been timed."""
        if len(self.original) < SAMPLES or not self.rewritten:
            return None
        # The rewritten model's first runs load kernels. The original's odd run may find a plan.
        is_rewritten = min(self.rewritten) < sorted(self.original)[(SAMPLES - 1) // 2]
        return Route.REWRITTEN if is_rewritten else Route.PLANNED


class History:
    """What is known of the runs with certain shapes.

    Attributes:
        visits: Their number, in which older ones count for less.
        pause: How many more have to pass before the shapes may get a plan.
        rewritten_seconds: The least time of one on the rewritten model, or 0.
        outputs: The shapes of the outputs that the original gave last.
    """

    def __init__(self) -> None:
        self.visits = self.pause = self.failed_plans = 0
        self.rewritten_seconds = 0.0
        self.outputs: Hashable = None


class Router:
    """Chooses the route of each run from the times of earlier ones. Every method needs a lock.

    Args:
        plans_kept: The number of shapes for which ONNX Runtime keeps its plans.
        load_seconds: An estimate of how long the rewritten model takes to load.
        convolutions: Returns their number. That may take time, so one shape never asks for it.
    """

    def __init__(
        self, plans_kept: int, load_seconds: float, convolutions: Callable[[], int]
    ) -> None:
        self._plans_kept, self._load_seconds = plans_kept, load_seconds
        self._convolutions = convolutions
        # These are the shapes that the original has plans for. The one used last comes last.
        self.kept: dict[Hashable, History] = {}
        self._histories: dict[Hashable, History] = defaultdict(History)
        self._runs = self._idle_runs = self._rewritten_runs = 0

        # These are about new shapes. Sizes within a factor of two share their times.
        self._times_by_size: dict[int, Times] = defaultdict(Times)
        self._plan_times: deque[float] = deque(maxlen=SAMPLES)
        self._quickest_plan: float | None = None
        self._plans = 0
        self._rewritten_seconds = 0.0
        self._reluctance = 1
        self._is_loaded = False

    @property
    def is_idle(self) -> bool:
        """Whether the rewritten model is loaded, but has long had no run."""
        return self._is_loaded and self._idle_runs >= IDLE_RUNS

    def choose(self, shapes: Hashable, size: int, being_planned: Sequence[Hashable] = ()) -> Route:
        """Return the route for inputs of these shapes, which have so many elements in all.

        `being_planned` has the shapes that other threads are having the original plan right now.
        """
        others = set(being_planned) - {shapes}
        if not self._runs and not others:
            return Route.FIRST
        if shapes in self.kept:
            return Route.KEPT
        if not self._is_loaded and not self._is_worth_loading(len(others)):
            return Route.PLANNED
        times = self._times_by_size[size.bit_length()]
        # Plans are made one after another, so a trial by each thread would hold them all up.
        if being_planned and times.quicker() is not Route.PLANNED:
            return Route.REWRITTEN
        if self._deserves_a_plan(self._histories[shapes]) or not self._beats_planning(times, size):
            return Route.PLANNED
        return Route.REWRITTEN

    def note(
        self, route: Route, shapes: Hashable, size: int, seconds: float, outputs: Hashable
    ) -> None:
        """Learn from a run that took so long, and whose outputs had those shapes."""
        history, by_size = self._visit(shapes), self._times_by_size[size.bit_length()]
        if route is Route.REWRITTEN:
            history.rewritten_seconds = min(seconds, history.rewritten_seconds or seconds)
            by_size.rewritten.append(seconds / (size or 1))
            self._rewritten_seconds += seconds
            self._rewritten_runs += 1
            self._idle_runs = 0
            return

        self._idle_runs += 1
        self.kept.pop(shapes, None)
        if route is Route.KEPT and self._has_planned_anyway(history, seconds, outputs):
            history.failed_plans += history.rewritten_seconds > 0
            history.pause = VISITS_FOR_A_PLAN * PAUSE_FACTOR**history.failed_plans
            return
        if route is Route.PLANNED:
            by_size.original.append(seconds / (size or 1))
            self._plan_times.append(seconds)
            self._quickest_plan = min(seconds, self._quickest_plan or seconds)
            self._plans += 1
        history.outputs, self.kept[shapes] = outputs, history
        if len(self.kept) > self._plans_kept:
            del self.kept[next(iter(self.kept))]

    def allow_untimed_runs(self, shapes: Hashable, seconds: float) -> int:
        """Return how many runs with plans need not be noted, after one that took so long."""
        if shapes not in self.kept:  # That run has planned anyway, and so may the next.
            return 0
        if self._is_loaded and self._idle_runs < QUIET_RUNS:
            return 0  # Their visits decide which shapes keep their plans.
        runs = min(int(UNTIMED_SECONDS / seconds), MAX_UNTIMED_RUNS) if seconds else 0
        self._idle_runs += runs
        return runs

    def note_loading(self) -> None:
        """Note that the rewritten model is ready."""
        self._is_loaded, self._idle_runs, self._rewritten_runs = True, 0, 0

    def note_unloading(self) -> None:
        """Forget the rewritten model's times, so that it may get another trial."""
        self._is_loaded, self._plans = False, 0
        was_needless = self._rewritten_runs < FEW_RUNS
        self._reluctance = self._reluctance * RELUCTANCE if was_needless else 1
        for times in self._times_by_size.values():
            times.rewritten.clear()

    def _visit(self, shapes: Hashable) -> History:
        """Count a run. Older runs count for ever less, and their shapes are at last forgotten."""
        self._runs += 1
        if self._runs % RUNS_TO_HALVE_VISITS == 0:
            for each, history in list(self._histories.items()):
                history.visits //= 2
                if not history.visits and each not in self.kept:
                    del self._histories[each]
        history = self._histories[shapes]
        history.visits += 1
        history.pause -= 1
        return history

    def _is_worth_loading(self, plans_under_way: int) -> bool:
        """Return whether new shapes are likely to save the time of a load, or hardly to feel it."""
        planning = self._convolutions() * PLAN_SECONDS
        measured = min(self._plan_times, default=None)
        seconds = planning if measured is None else measured
        plans = self._plans + plans_under_way + 1
        # Whatever else a run does may take twice as long once it is rewritten.
        saving = min(seconds, planning) - max(seconds - planning, 0)
        affordable = TRIAL_SHARE * (measured or 0) * max(plans, TRIAL_RUNS)
        cost = self._load_seconds * self._reluctance
        return planning > 0 and max(saving * plans * OUTLOOK, affordable) >= cost

    def _beats_planning(self, times: Times, size: int) -> bool:
        """Return whether the rewritten model is the quicker for a new shape, or is yet to be timed.

        It also returns False if the original has to be timed. That is put off where it can be, as
        one such run may take as long as hundreds of the others.
        """
        if len(times.rewritten) < SAMPLES or times.quicker() is Route.REWRITTEN:
            return True
        least = self._quickest_plan
        if least is None and self._rewritten_seconds < SECONDS_ON_TRUST:
            least = self._convolutions() * PLAN_SECONDS
        return min(times.rewritten) * size < (least or 0)

    def _deserves_a_plan(self, history: History) -> bool:
        """Return whether some shapes keep returning, and much more than any they would push out."""
        if history.visits < VISITS_FOR_A_PLAN or history.pause > 0:
            return False
        oldest = next(iter(self.kept.values())) if len(self.kept) == self._plans_kept else None
        return oldest is None or history.visits > 2 * oldest.visits

    def _has_planned_anyway(self, history: History, seconds: float, outputs: Hashable) -> bool:
        """Return whether a run seems to have planned, though its inputs' shapes have plans.

        That happens if inner shapes depend on the values, as the length of speech does. The sign is
        a slow run whose outputs have other shapes. A detector's list of boxes can look the same,
        until the rewritten model turns out to be no quicker.
        """
        if outputs == history.outputs or seconds < 2 * history.rewritten_seconds:
            return False
        return seconds > self._convolutions() * PLAN_SECONDS / 4
