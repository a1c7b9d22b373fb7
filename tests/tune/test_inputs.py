"""From `--shape` and `--inputs` to arrays."""

import argparse
import zipfile

import numpy
import pytest

from ortboot._cli import tune
from ortboot._doctor.placement import Input
from ortboot._errors import Failure
from ortboot._tune import inputs

IMAGE = Input("x", "tensor(float)", ("batch", 3, 48, "width"))
SIZE = Input("size", "tensor(int64)", ("batch", 2))
TOKENS = [Input(name, "tensor(int32)", ("batch", "length")) for name in ("ids", "mask")]


def feeds(specs, *shapes, arrays=()):
    given = [inputs.GivenShape(*tune.shape(each)) for each in shapes]
    return inputs.make_feeds(specs, given, arrays)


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


@pytest.mark.parametrize("text", ["", "x=", "1,,3", "1,-1", "0,3", "1.5", "1,N", "9" * 5000])
def test_what_is_no_shape(text):
    with pytest.raises(argparse.ArgumentTypeError):
        tune.shape(text)


@pytest.mark.parametrize(
    "specs, given, expected",
    [
        ([Input("x", "tensor(float)", (2, 4))], [], [((2, 4),)]),
        ([Input("x", "tensor(float)", ())], [], [((),)]),
        ([Input("x", "tensor(float)", ())], ["2,4"], [((2, 4),)]),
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
        ([Input("text", "tensor(string)", (1,))], [], "needs --inputs"),
        ([Input("parts", "seq(tensor(float))", ())], [], "'parts' is a seq(tensor(float))"),
    ],
)
def test_shapes_that_will_not_do(specs, given, words):
    assert words in refusal(shapes, specs, *given)


def test_made_up_values_are_the_same_each_time_and_of_the_models_type():
    [one], [other] = (feeds([IMAGE, SIZE], "1,3,48,8") for _ in range(2))
    assert (one["x"].dtype, one["size"].dtype) == ("float32", "int64")
    assert one["x"].std() > 0.2 and (one["x"] == other["x"]).all() and (one["size"] == 1).all()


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
