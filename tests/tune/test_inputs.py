"""From `--shape` and `--inputs` to arrays."""

import argparse
import zipfile
from string import ascii_lowercase

import numpy
import pytest
from support import models

from ortboot._cli import tune
from ortboot._doctor.placement import Input
from ortboot._errors import Failure
from ortboot._tune import inputs, trials

IMAGE = Input("x", "tensor(float)", ("batch", 3, 48, "width"))
SIZE = Input("size", "tensor(int64)", ("batch", 2))
TOKENS = [Input(name, "tensor(int32)", ("batch", "length")) for name in ("ids", "mask")]


def feeds(specs, *shapes, dims=(), arrays=()):
    given = [inputs.GivenShape(*tune.shape(each)) for each in shapes]
    return inputs.make_feeds(specs, inputs.GivenSizes(given, [*map(tune.dimension, dims)]), arrays)


def shapes(*arguments, **more):
    return [inputs.shapes_of(feed) for feed in feeds(*arguments, **more)]


def refusal(call, *arguments, **more):
    with pytest.raises(Failure) as caught:
        call(*arguments, **more)
    assert caught.value.problem.code == "bad-option"
    return caught.value.problem.message


@pytest.mark.parametrize(
    "text",
    ["1,3,48", "1x3X48", "[1, 3, 48]", "(1, 3, 48,)", " 1 3 48 ", "1\N{MULTIPLICATION SIGN}3x48"],
)
def test_shape_as_people_type_it(text):
    assert tune.shape(text) == ("", (1, 3, 48))
    assert tune.shape(f"a=b:0 = {text}") == ("a=b:0", (1, 3, 48))


@pytest.mark.parametrize("text", ["", "x=", "1,,3", "1,-1", "1.5", "1,N", "9" * 5000])
def test_what_is_no_shape(text):
    with pytest.raises(argparse.ArgumentTypeError):
        tune.shape(text)


@pytest.mark.parametrize(
    "specs, given, expected",
    [
        ([Input("x", "tensor(float)", (2, 4))], [], [((2, 4),)]),
        ([Input("x", "tensor(float)", ())], [], [((),)]),
        ([Input("x", "tensor(float)", ())], ["2,4"], [((2, 4),)]),
        ([Input("x", "tensor(float)", (), has_rank=False)], ["x=[]"], [((),)]),
        ([Input("x", "tensor(float)", (), has_rank=True)], [], [((),)]),
        (TOKENS, ["1,0"], [((1, 0), (1, 0))]),
        (TOKENS, ["1,8"], [((1, 8), (1, 8))]),
        (TOKENS, ["ids=1,8", "ids=2,9"], [((1, 8), (1, 8)), ((2, 9), (2, 9))]),
        (TOKENS, ["1,8", "1,9", "mask=1,4"], [((1, 8), (1, 4)), ((1, 9), (1, 4))]),
        ([IMAGE, SIZE], ["4,3,48,8"], [((4, 3, 48, 8), (4, 2))]),
    ],
)
def test_shapes(specs, given, expected):
    assert shapes(specs, *given) == expected


@pytest.mark.parametrize(
    "specs, given, words",
    [
        ([IMAGE], [], "--shape x=N,3,48,N"),
        ([IMAGE, SIZE], ["size=1,2"], "The input x [batch, 3, 48, width] has a free dimension"),
        ([Input(name, "tensor(float)", ("?",)) for name in "ab"], ["a=4"], "The input b [?]"),
        ([IMAGE], ["1,3,32,100"], "fits no input.\n  The model takes x [batch, 3, 48, width]"),
        ([IMAGE], ["image=1,3,48,100"], "--shape image=1,3,48,100 fits no input"),
        (TOKENS, ["ids=1,1", "ids=1,2", "mask=1,1", "mask=1,2", "mask=1,3"], "not 2 and 3"),
        ([IMAGE], ["999999999999,3,48,999999999999"], "more than 1 GiB"),
        ([IMAGE], ["0,3,48,999999999999999999"], "more than 1 GiB"),
        ([Input("x", "tensor(float)", (), has_rank=False)], [], "'x' has an unknown rank"),
        ([Input("x", "tensor(float)", (), has_rank=True)], ["2,4"], "fits no input"),
        ([Input("text", "tensor(string)", (1,))], [], "needs --inputs"),
        ([Input("parts", "seq(tensor(float))", ())], [], "'parts' is a seq(tensor(float))"),
    ],
)
def test_shapes_that_will_not_do(specs, given, words):
    assert words in refusal(shapes, specs, *given)


def test_onnx_tells_a_scalar_from_an_unknown_rank(tmp_path, monkeypatch):
    model = models.one_node("Add", {"scalar": ("FLOAT", ()), "x": ("FLOAT", None)})
    (tmp_path / "m.onnx").write_bytes(model.SerializeToString())
    as_reported = [Input(name, "tensor(float)", ()) for name in ("scalar", "x")]
    session = argparse.Namespace(get_inputs=lambda: as_reported)
    monkeypatch.setattr(trials, "_cpu_session", lambda model: session)
    assert [spec.has_rank for spec in trials.read_inputs(str(tmp_path / "m.onnx"))] == [True, False]


def test_made_up_values_are_the_same_each_time_and_of_the_models_type():
    [one], [other] = (feeds([IMAGE, SIZE], "1,3,48,8") for _ in range(2))
    assert (one["x"].dtype, one["size"].dtype) == ("float32", "int64")
    assert one["x"].std() > 0.2 and (one["x"] == other["x"]).all() and (one["size"] == 1).all()


def test_zeros_replace_as_few_made_up_ones_as_possible():
    def zeros(feed, made_up):
        tries = inputs.with_zeros(feed, made_up)
        return ["".join(name for name in each if not each[name].any()) for each in tries]

    types = {"a": "int64", "b": "bool", "f": "float32", "r": "int64"}
    feed = {name: numpy.ones(2, dtype) for name, dtype in types.items()}
    assert zeros(feed, made_up="abf") == ["", "a", "b", "ab"]
    many = zeros(dict.fromkeys(ascii_lowercase, numpy.ones(2, "int64")), ascii_lowercase)
    assert len(many) < 40 and many[-1] == ascii_lowercase


@pytest.mark.parametrize(
    "specs, given, openings",
    [
        (TOKENS, ["1,8"], []),
        ([Input("x", "tensor(float)", (), has_rank=True)], [], []),
        ([Input("x", "tensor(float)", ())], ["2,4"], []),
        ([Input("x", "tensor(float)", ())], [], ["A scalar is fed to x"]),
        ([Input("lengths", "tensor(int32)", (4,))], [], ["Ones or zeros are fed to lengths"]),
    ],
)
def test_guess_that_may_mislead_is_told_of(specs, given, openings):
    notes = inputs.notes_on_guesses(specs, *feeds(specs, *given))
    assert len(notes) == len(openings) and all(map(str.startswith, notes, openings))


@pytest.mark.parametrize(
    "save",
    [
        lambda file, ids: numpy.savez(file, ids=ids),
        lambda file, ids: numpy.savez_compressed(file, ids=ids.astype("float64")),
        lambda file, ids: numpy.savez(file, numpy.asfortranarray(ids)),
        lambda file, ids: numpy.save(file, ids.astype(">i8")),
    ],
)
def test_file_as_people_save_it(tmp_path, save):
    ids, path = numpy.arange(6).reshape(2, 3), str(tmp_path / "in puts.npz")
    with open(path, "wb") as file:
        save(file, ids)
    [arrays] = inputs.read_files([path])
    [feed] = feeds(TOKENS, arrays=[inputs.match_names(path, arrays, TOKENS)])
    assert feed["ids"].dtype == "int32" and feed["ids"].flags.c_contiguous
    assert feed["ids"].tolist() == ids.tolist() and feed["mask"].shape == (2, 3)


@pytest.mark.parametrize(
    "arrays, words",
    [
        ({"ids": numpy.ones(3)}, "has the shape [3]"),
        ({"ids": numpy.full((1, 1), 0.5)}, "takes tensor(int32); its array holds float64"),
        ({"ids": numpy.full((1, 1), 2**40)}, "its array holds int64"),
        ({"ids": numpy.array([["a"]])}, "its array holds <U1"),
        ({"idz": numpy.ones((1, 1))}, "holds 'idz', which is no input"),
        ({}, "holds no array"),
    ],
)
def test_arrays_that_will_not_do(arrays, words):
    assert words in refusal(lambda: feeds(TOKENS, arrays=[inputs.match_names("f", arrays, TOKENS)]))


def test_input_that_is_given_twice():
    assert "both" in refusal(feeds, TOKENS, "ids=1,1", arrays=[{"ids": numpy.ones((1, 1))}])


def test_files_that_will_not_do(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    numpy.savez("whole.npz", x=numpy.ones(1000))
    numpy.savez("pickled.npz", x=numpy.array([{}]))
    (tmp_path / "cut.npz").write_bytes((tmp_path / "whole.npz").read_bytes()[:4000])
    (tmp_path / "text.npz").write_text("1 2 3")
    (tmp_path / "empty.npz").touch()
    with zipfile.ZipFile("other.npz", "w") as archive:
        archive.writestr("data.pkl", "as torch.save writes")
    for name in ("pickled", "cut", "text", "empty", "other"):
        assert "numpy.savez(" in refusal(inputs.read_files, [f"{name}.npz"]), name
    assert "No such file" in refusal(inputs.read_files, ["absent.npz"])
    monkeypatch.setattr(inputs, "MAX_BYTES", 10000)
    assert "more than 1 GiB" in refusal(inputs.read_files, ["whole.npz"] * 2)


@pytest.mark.parametrize(
    "specs, given, first, count",
    [
        ([IMAGE, SIZE], "1,3,48,64", ((1, 3, 48, 96), (1, 2)), 4),
        (TOKENS, "1,8", ((1, 40), (1, 40)), 3),
        ([SIZE], "1,2", ((2, 2),), 3),
        ([Input("x", "tensor(float)", ("?", "?"))], "8,8", ((8, 40),), 3),
    ],
)
def test_other_shapes(specs, given, first, count):
    [feed] = feeds(specs, given)
    others = list(inputs.with_other_shapes(specs, feed))
    assert (inputs.shapes_of(others[0]), len(others)) == (first, count)


def test_other_shapes_leave_an_empty_cache_empty():
    specs = [Input("past", "tensor(float)", ("batch", "seen")), TOKENS[0]]
    [feed] = feeds(specs, "past=1,0", "ids=1,8")
    assert inputs.shapes_of(next(inputs.with_other_shapes(specs, feed))) == ((1, 0), (1, 40))


def test_a_dimension_is_given_once_for_every_input():
    caches = [Input(f"past_{n}", "tensor(float)", ("batch", 2, "past", 4)) for n in range(24)]
    [first, second] = shapes([*TOKENS, *caches], "ids=1,5", dims=["past=0", " past = 64 "])
    assert first == ((1, 5), (1, 5), *[(1, 2, 0, 4)] * 24) and second[-1] == (1, 2, 64, 4)
    assert shapes([IMAGE], dims=["batch=2", "width=7"]) == [((2, 3, 48, 7),)]


@pytest.mark.parametrize(
    "given, dims, words",
    [
        ([], ["batch=1"], "Pass --dim width=N or --shape"),
        ([], ["batch=1", "height=2"], "No input has a dimension named 'height'"),
        (["1,3,48,9"], ["batch=2"], "--dim"),
        ([], ["batch=1", "batch=2", *["width=1"] * 3], "not 2 and 3"),
        ([], ["batch=999999999", "width=999999999"], "more than 1 GiB"),
    ],
)
def test_wrong_dimensions(given, dims, words):
    assert words in refusal(feeds, [IMAGE], *given, dims=dims)


@pytest.mark.parametrize("text", ["batch", "=1", "batch=", "batch=-1", "batch=1.5", "0", "257"])
def test_what_is_no_dimension_and_no_number_of_threads(text):
    for parse in (tune.dimension, tune.threads):
        with pytest.raises(argparse.ArgumentTypeError):
            parse(text)
