"""Where `shapes="auto"` sends each run, on a simulated GPU whose times are made up."""

import itertools
import random
from collections import Counter
from typing import NamedTuple

import pytest

from ortboot._inference import shapes
from ortboot._inference.shapes import Route, Router

LOAD_SECONDS = 0.6


class Model(NamedTuple):
    """Times in milliseconds. A run takes the first of a pair, plus the second by its size."""

    convolutions: int
    planning: float
    original: tuple
    rewritten: tuple


RESNET = Model(53, 110, (1.5, 0.001), (4, 0.002))
RECOGNISER = Model(57, 1500, (4, 0.001), (8, 0.002))
UPSCALER = Model(2, 4, (0, 0.01), (0, 0.018))
DEEP_UPSCALER = Model(35, 70, (1, 0.1), (3, 0.25))
FEW_DEPTHWISE = Model(3, 150, (0.1, 0), (0.3, 0))
TINY = Model(2, 4, (0.05, 0), (0.2, 0))
PIPER = Model(132, 250, (15, 0), (20, 0))
DETECTOR = Model(60, 120, (40, 0), (60, 0))
DECODER = Model(48, 0, (10, 0), (12, 0))  # Its cache grows, but its convolutions have one shape.


class Outcome(NamedTuple):
    routes: list
    seconds: float
    loads: int


def simulate(model, sizes, inner=lambda size: size, outputs=None, kept=8, is_fixed=False):
    """Run inputs of some sizes. `inner` gives the shape that the convolutions get."""
    router, plans = Router(kept, LOAD_SECONDS, lambda: model.convolutions), []
    routes, total, loads, is_loaded, noise = [], 0, 0, False, random.Random(0)
    for size in sizes:
        route, shape = Route.PLANNED if is_fixed else router.choose(size, size), inner(size)
        base, slope = model.rewritten if route is Route.REWRITTEN else model.original
        milliseconds = (base + slope * size) * noise.uniform(1, 1.1) + (0 if routes else 300)
        if route is not Route.REWRITTEN:
            milliseconds += 0 if shape in plans else model.planning
            plans = [*(each for each in plans if each != shape), shape][-kept:]
        elif not is_loaded:
            router.note_loading()
            is_loaded, loads, total = True, loads + 1, total + LOAD_SECONDS - 0.2
            milliseconds += 200
        router.note(route, size, size, milliseconds / 1000, outputs() if outputs else shape)
        if router.is_idle:
            router.note_unloading()
            is_loaded = False
        routes.append(route)
        total += milliseconds / 1000
    return Outcome(routes, total, loads)


def over_fixed(model, sizes, **more):
    return (
        simulate(model, sizes, **more).seconds
        / simulate(model, sizes, is_fixed=True, **more).seconds
    )


def test_one_shape_does_not_even_count_the_convolutions():
    router = Router(8, LOAD_SECONDS, pytest.fail)
    for turn in range(1000):
        route = router.choose("one", 100)
        assert route is (Route.KEPT if turn else Route.FIRST)
        router.note(route, "one", 100, 5.0, "outputs")


@pytest.mark.parametrize("kept", [1, 8])
@pytest.mark.parametrize(
    "model, most_plans", [(RESNET, 0), (RECOGNISER, 0), (FEW_DEPTHWISE, 1), (TINY, 20)]
)
def test_new_shapes_go_to_the_rewritten_model(model, most_plans, kept):
    routes, _, loads = simulate(model, range(300, 1300), kept=kept)
    assert loads == 1 and routes.count(Route.PLANNED) <= most_plans


def test_two_shapes_of_a_small_model_are_not_worth_a_load():
    assert simulate(TINY, [1, *[2] * 1000]).loads == 0


@pytest.mark.parametrize("model", [UPSCALER, DEEP_UPSCALER])
@pytest.mark.parametrize("count", [200, 5000])
def test_a_model_that_does_not_gain_loses_little(model, count):
    assert over_fixed(model, range(1000, 1000 + count)) < (1.1 if count == 200 else 1.03)


def test_small_inputs_are_rewritten_and_large_ones_are_not():
    sizes = [each for pair in zip(range(64, 128), range(4096, 8192)) for each in pair]
    routes = simulate(DEEP_UPSCALER, sizes).routes
    assert routes[-40:] == [Route.REWRITTEN, Route.PLANNED] * 20


def test_batches_in_turn_go_back_to_their_plans():
    routes, _, loads = simulate(RESNET, [*range(1, 9)] * 500)
    assert set(routes[8 * (shapes.VISITS_FOR_A_PLAN + 1) :]) == {Route.KEPT} and loads == 1


@pytest.mark.parametrize("kept, in_turn", [(1, 2), (1, 8), (8, 9), (8, 30)])
def test_more_shapes_than_are_kept_do_not_push_each_other_out(kept, in_turn):
    counts = Counter(simulate(RECOGNISER, [*range(1, in_turn + 1)] * 200, kept=kept).routes)
    assert counts[Route.PLANNED] <= kept + shapes.SAMPLES
    assert counts[Route.KEPT] > 150 * kept * (in_turn < 30)


def test_a_new_favourite_takes_the_place_of_the_old():
    assert simulate(RESNET, [1] * 2000 + [2] * 2000, kept=1).routes[-1000:] == [Route.KEPT] * 1000


def test_inner_shapes_that_change_under_one_input():
    lengths = itertools.count()
    routes = simulate(PIPER, [100] * 1000, inner=lambda _: next(lengths)).routes
    assert routes[2] is Route.REWRITTEN and routes.count(Route.REWRITTEN) > 980


@pytest.mark.parametrize("model, loads", [(DETECTOR._replace(original=(5, 0)), 0), (DETECTOR, 1)])
def test_a_list_of_boxes_is_no_inner_shape(model, loads):
    outcome = simulate(model, [100] * 1000, outputs=itertools.count().__next__)
    assert outcome.loads == loads and set(outcome.routes[200:]) == {Route.KEPT}


def test_a_slow_detector_gets_plans_for_its_batches():
    outcome = simulate(DETECTOR, [*range(1, 9)] * 100, outputs=itertools.count().__next__)
    assert set(outcome.routes[8 * 30 :]) == {Route.KEPT}


def test_the_estimate_of_planning_is_put_to_the_test():
    routes, _, loads = simulate(DECODER, range(1024, 16000), inner=lambda _: 1)
    assert routes[3000:].count(Route.REWRITTEN) < 50 and loads < 8


def test_a_dropped_model_comes_back_with_new_shapes():
    routes, _, loads = simulate(RESNET, [*range(1, 30), *[1] * 1000, *range(30, 100)])
    assert loads == 2 and routes[-60:] == [Route.REWRITTEN] * 60


def test_shapes_that_threads_are_planning_count_once_each_towards_a_load():
    router = Router(8, LOAD_SECONDS, lambda: 10)
    router.note(Route.FIRST, 0, 100, 1.0, None)
    assert router.choose(1, 100, being_planned=[1] * 7) is Route.PLANNED
    assert router.choose(1, 100, being_planned=range(2, 9)) is Route.REWRITTEN


@pytest.mark.parametrize("planned, route", [(0.001, Route.PLANNED), (9.0, Route.REWRITTEN)])
def test_threads_plan_side_by_side_only_once_that_is_seen_to_be_quicker(planned, route):
    router = Router(8, LOAD_SECONDS, lambda: 50)
    router.note_loading()
    for turn in range(shapes.SAMPLES):
        router.note(Route.REWRITTEN, turn, 100, 0.5, None)
    assert router.choose("new", 100) is Route.PLANNED  # The original has to be timed.
    for turn in range(shapes.SAMPLES):
        assert router.choose("new", 100, being_planned=[turn]) is Route.REWRITTEN
        router.note(Route.PLANNED, turn, 100, planned, None)
    assert router.choose("new", 100, being_planned=["other"]) is route


@pytest.mark.parametrize("seconds, runs", [(0.00001, 127), (0.003, 16), (0.3, 0), (0, 0)])
def test_quick_runs_are_seldom_timed(seconds, runs):
    router = Router(8, LOAD_SECONDS, lambda: 2)
    router.note(Route.FIRST, "one", 100, 1.0, "outputs")
    router.note(Route.KEPT, "one", 100, seconds, "outputs")
    assert router.allow_untimed_runs("one", seconds) == runs
    router.note(Route.KEPT, "one", 100, 0.005, "longer outputs")
    assert router.allow_untimed_runs("one", 0.005) == 0


def test_every_run_is_timed_while_both_models_have_work_and_untimed_ones_count_as_idle():
    router, allowed = Router(8, LOAD_SECONDS, lambda: 50), []
    router.note_loading()
    while not router.is_idle:
        router.note(Route.KEPT, "one", 100, 0.003, None)
        allowed.append(router.allow_untimed_runs("one", 0.003))
    assert allowed[:20] == [0] * 15 + [16] * 5
    assert len(allowed) + sum(allowed) == pytest.approx(shapes.IDLE_RUNS, abs=16)


def test_endless_shapes_take_no_more_memory():
    router = Router(8, LOAD_SECONDS, lambda: 100)
    for size in range(20000):
        router.note(router.choose(size, size), size, size, 0.001, None)
    sizes = [len(each) for each in vars(router).values() if hasattr(each, "__len__")]
    assert max(sizes) <= shapes.RUNS_TO_HALVE_VISITS + 8
