"""Time models whose shapes keep changing. Prints Markdown tables.

    python benchmarks/shapes.py [PART]... [--piper VOICE.onnx] [--models NAME,NAME]

It needs a GPU that nothing else is using, torch, torchvision, onnx, and RapidOCR 3.10, whose wheel
holds its models. The figures are for the Piper voice en_US-ljspeech-medium, from
https://huggingface.co/rhasspy/piper-voices. Linux only.
"""

import argparse
import importlib.util
import json
import math
import random
from pathlib import Path
from statistics import median

import workloads
from startup import REPO, finish, in_turns, program, spread, start, table


def images(batch, heights, widths):
    return [(batch, 3, height, width) for height in heights for width in widths]


PHOTOS = images(1, range(400, 560, 16), range(512, 704, 16))
SHAPES = {
    "detector": images(1, range(736, 900, 32), range(960, 1400, 32)),
    "recogniser": images(6, [48], range(320, 900, 8)),
    "piper": [(1, phonemes) for phonemes in range(60, 160)],
    **dict.fromkeys(("resnet50", "mobilenet", "convnext", "unet"), PHOTOS),
    "upscaler": images(1, range(960, 1081, 8), range(1800, 1921, 8)),
}
RAPIDOCR_FILES = {"detector": "*_det_*.onnx", "recogniser": "*_rec_*.onnx"}
AUTO, CHANGING, FIXED = (
    f"ortboot.create_session(model, shapes={each!r})" for each in ("auto", "changing", "fixed")
)
# ONNX Runtime's third search, the exhaustive one, is the slowest on every model.
PLAIN = "plain(model, 'DEFAULT')", "plain(model, 'HEURISTIC')"
CPU = "cpu(model)"
# The ways that plan are so slow that they get only the first few of the shapes.
NEW_SHAPES, FEW = 32, 5
THREADS = 8
PAGES = {
    "CPU": "import ortboot; ortboot.preload()",
    "By default": "import ortboot; ortboot.patch(override_cpu=True)",
    '`"changing"`': "import ortboot; ortboot.patch(override_cpu=True, shapes='changing')",
}


def path_of(name, arguments):
    if name in RAPIDOCR_FILES:
        [folder] = importlib.util.find_spec("rapidocr").submodule_search_locations
        return str(next(Path(folder).rglob(RAPIDOCR_FILES[name])))
    return (
        arguments.piper if name == "piper" else workloads.export(f"{name}-sizes", arguments.folder)
    )


def new_shapes(name, count):
    """Return so many different shapes. The largest is among the first few, for the memory."""
    shapes = random.Random(0).sample(SHAPES[name], count)
    shapes.insert(2, shapes.pop(shapes.index(max(shapes, key=math.prod))))
    return shapes


def run(path, ways, shapes, threads=1):
    return finish(start(program("shapes"), json.dumps([path, ways, shapes, threads])))


def new(arguments):
    rows = []
    for name in arguments.models:
        path, shapes = path_of(name, arguments), new_shapes(name, NEW_SHAPES)
        auto, changing = (run(path, [way], shapes) for way in (AUTO, CHANGING))
        fixed = run(path, [FIXED], shapes[:FEW])
        plain = min(median(each[1:]) for each in run(path, PLAIN, shapes[:FEW])["times"])
        cpu = median(run(path, [CPU], shapes[:FEW])["times"][0][1:])
        ours, whole = (median(each["times"][0][NEW_SHAPES // 2 :]) for each in (auto, changing))
        times = [f"{each:.1f}" for each in (ours, whole, median(fixed["times"][0][1:]), plain, cpu)]
        memory = [auto["peak"] / fixed["peak"], changing["peak"] / fixed["peak"]]
        rows.append(
            [name, *times, *(f"{each:.2f}" for each in (ours / plain, ours / cpu, *memory))]
        )
    header = ["Model", "auto", "changing", "fixed", "Plain", "CPU", "auto / plain", "auto / CPU"]
    title = "A new shape in ms, and the GPU's peak memory over that of fixed"
    table(title, [*header, "Memory, auto", "Memory, changing"], rows)


def threads(arguments):
    rows = []
    for name in arguments.models:
        path, shapes = path_of(name, arguments), new_shapes(name, 2 * NEW_SHAPES)
        halves = [run(path, [way], shapes, THREADS) for way in (AUTO, CHANGING, PLAIN[0])]
        rows.append([name, *(f"{first:.0f}; {second:.0f}" for first, second in halves)])
    title = f"The first {NEW_SHAPES} shapes and the next, from {THREADS} threads, in ms"
    table(title, ["Model", "auto", "changing", "Plain"], rows)


def pages(arguments):
    runs = {way: [] for way in PAGES}
    for _, way in in_turns(PAGES, arguments.rounds):
        runs[way].append(finish(start(program("ocr"), PAGES[way])))
    seconds = {way: list(zip(*(each["seconds"] for each in runs[way]))) for way in PAGES}
    rows = []
    for way in PAGES:
        ratios = (median(ours) / median(cpu) for ours, cpu in zip(seconds[way], seconds["CPU"]))
        is_same = all(each["text"] == runs["CPU"][0]["text"] for each in runs[way])
        rows.append([way, *map(spread, seconds[way]), *(f"{each:.2f}" for each in ratios), is_same])
    header = ["Way", "Twelve pages", "Twelve more", "First / CPU", "More / CPU", "The CPU's text"]
    table("RapidOCR, in seconds", header, rows)


def costs(arguments):
    """Compare auto with fixed where there is nothing to gain."""
    resnet, upscaler = (path_of(name, arguments) for name in ("resnet50", "upscaler"))
    one = [(1, 3, 224, 224)]

    def in_fresh_processes(path, shapes, rounds):
        totals = {AUTO: [], FIXED: []}
        for _, way in in_turns(totals, rounds):
            result = run(path, [way], shapes)
            totals[way].append(result["creation"] + sum(result["times"][0]))
        return median(totals[AUTO]), median(totals[FIXED])

    def once_settled(path, shapes, turns):
        times = run(path, [AUTO, FIXED], shapes * turns)["times"]
        starts = range(turns // 2 * len(shapes), turns * len(shapes), len(shapes))
        return [median(sum(each[at : at + len(shapes)]) for at in starts) for each in times]

    batches = [(batch, 3, 224, 224) for batch in range(1, 9)]
    times = {
        "One shape, ResNet-50's first result": in_fresh_processes(
            resnet, one, 6 * arguments.rounds
        ),
        "One shape, ResNet-50 once warm": once_settled(resnet, one, 400),
        "One shape, two small convolutions": once_settled(upscaler, [(1, 3, 32, 32)], 4000),
        "Batches of 1 to 8 in turn, ResNet-50": once_settled(resnet, batches, arguments.turns),
        "200 new shapes, an upscaler at 1080p": in_fresh_processes(
            upscaler, new_shapes("upscaler", 200), arguments.rounds
        ),
    }
    rows = [[case, f"{a:.4g}", f"{f:.4g}", f"{a / f:.3f}"] for case, (a, f) in times.items()]
    table("Where nothing is gained, in ms", ["Case", "auto", "fixed", "Ratio"], rows)


def main():
    parts = {part.__name__: part for part in (new, threads, pages, costs)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(parts)}")
    parser.add_argument("--models", type=lambda text: text.split(","), default=list(SHAPES))
    parser.add_argument("--piper", help="a voice's .onnx file; without one, Piper is left out")
    parser.add_argument("--folder", default=str(REPO / "build" / "models"))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--turns", type=int, default=60, help="of the batches, half to settle")
    arguments = parser.parse_args()
    arguments.models = [name for name in arguments.models if name != "piper" or arguments.piper]
    for part in arguments.parts or parts:
        parts[part](arguments)


if __name__ == "__main__":
    main()
