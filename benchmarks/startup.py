"""Time fresh processes from their first line to their first result. Prints Markdown tables.

    python benchmarks/startup.py [PART]...

`no-gpu` needs a machine with no GPU, and any build of ONNX Runtime. `loading` needs onnxruntime-gpu
and its libraries. The others also need a GPU that nothing else is using, torch, torchvision, onnx,
cuda-pathfinder and nvidia-ml-py. Linux only.
"""

import argparse
import json
import operator
import os
import select
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median, quantiles

import workloads

REPO = Path(__file__).resolve().parents[1]
MODELS = ("conv", "resnet50", "encoder")
PLAIN = "session = onnxruntime.InferenceSession(MODEL, providers=['CUDAExecutionProvider'])"
BASELINE = "`preload_dlls()`"
BY_PRELOAD_DLLS = f"import onnxruntime; onnxruntime.preload_dlls(); {PLAIN}"
UNAWARE = f"import onnxruntime; {PLAIN}"
OURS = "import ortboot; session = ortboot.create_session(MODEL)"
ORDERS = {
    BASELINE: BY_PRELOAD_DLLS,
    "`create_session` first": OURS,
    "imports NumPy first": f"import numpy; {OURS}",
    "imports onnxruntime first": f"import onnxruntime; {OURS}",
    "`preload()` first": f"import ortboot; ortboot.preload(); {OURS}",
    "`patch()`, then a plain session": f"import ortboot; ortboot.patch()\n{UNAWARE}",
    "`is_available()` first": f"import ortboot; assert ortboot.is_available(); {OURS}",
}
WAYS = {
    BASELINE: BY_PRELOAD_DLLS,
    "cuda-pathfinder": "from cuda.pathfinder import load_nvidia_dynamic_lib as load\n"
    "for name in 'cudart nvrtc cublasLt cublas cufft curand cudnn'.split(): load(name)\n"
    f"import onnxruntime; {PLAIN}",
    "`import torch`": f"import torch, onnxruntime; {PLAIN}",
    "`create_session`": OURS,
    "`validate=False`": "import ortboot; session = ortboot.create_session(MODEL, validate=False)",
    "after `warm_up()`": "import ortboot; ortboot.warm_up(); time.sleep(1)\n"
    "start = time.perf_counter(); session = ortboot.create_session(MODEL)",
}
SLOW_PEER = "`import torch`"  # gets a third of the rounds
RESULT = "import numpy; session.run(None, {'x': numpy.ones(SHAPE, 'float32')})"


def environment(path=()):
    entries = [*path, str(REPO), *filter(None, [os.environ.get("PYTHONPATH")])]
    env = {**os.environ, "PYTHONPATH": os.pathsep.join(entries), "ORT_DISABLE_TELEMETRY": "1"}
    # An image may have no bytecode, and a slow import of NumPy would flatter ortboot.
    env.update(PYTHONDONTWRITEBYTECODE="", PYTHONPYCACHEPREFIX=str(REPO / "build" / "bytecode"))
    return env


def start(code, *arguments, path=()):
    env = environment(path)
    pipes = dict.fromkeys(("stdout", "stderr"), subprocess.PIPE)
    return subprocess.Popen([sys.executable, "-c", code, *arguments], env=env, text=True, **pipes)


def program(name):
    """Return the source of a file in programs/. Run with -c, its folder stays off `sys.path`."""
    return (REPO / "benchmarks" / "programs" / f"{name}.py").read_text(encoding="utf-8")


def finish(child):
    out, err = child.communicate()
    if child.returncode:
        sys.exit("\n".join(["A timed process failed:", *child.args[2:], out + err]))
    return json.loads(out.splitlines()[-1])


def timed(body, path=()):
    return finish(start(program("first_result"), body, "0", path=path))


def watched(body):
    """The mapped files and the GPU's peak and final MiB. Not timed: watching slows the driver."""
    import pynvml

    pynvml.nvmlInit()
    gpu = pynvml.nvmlDeviceGetHandleByIndex(0)
    idle, samples = pynvml.nvmlDeviceGetMemoryInfo(gpu).used, []
    child = start(program("first_result"), body, "0.3")
    while not select.select([child.stdout], [], [], 0.002)[0]:
        samples.append((pynvml.nvmlDeviceGetMemoryInfo(gpu).used - idle) / 2**20)
    kept = (pynvml.nvmlDeviceGetMemoryInfo(gpu).used - idle) / 2**20
    files = finish(child)["files"]
    pynvml.nvmlShutdown()
    return files, f"{max(*samples, kept):.0f} / {kept:.0f}"


def evict(paths):
    for path in paths:
        try:
            with open(path, "rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        except OSError:
            continue  # a device, or a file that is gone


def spread(values):
    digits = 0 if median(values) > 50 else 1
    return f"{median(values):.{digits}f} ({min(values):.{digits}f}-{max(values):.{digits}f})"


def table(title, header, rows):
    lines = [header, ["---"] * len(header), *rows]
    print(f"\n{title}\n", *(f"| {' | '.join(map(str, line))} |" for line in lines), sep="\n")
    sys.stdout.flush()


def in_turns(ways, rounds):
    """Back and forth, so that no way always follows the same one."""
    for turn in range(rounds):
        for way in list(ways)[:: -1 if turn % 2 else 1]:
            yield turn, way


def orders(models, rounds):
    columns = []
    for name, model in models.items():
        given = f"MODEL, SHAPE = {model!r}, {workloads.SHAPES[name]}"
        bodies = {way: f"{given}\n{code}\n{RESULT}" for way, code in ORDERS.items()}
        for body in bodies.values():
            timed(body)  # This fills the page cache, and that of bytecode.
        runs = {way: [] for way in bodies}
        for _, way in in_turns(bodies, rounds):
            runs[way].append(timed(bodies[way])["ms"])
        base = median(runs[BASELINE])
        columns.append([f"{median(ms) / base:.2f}, {spread(ms)}" for ms in runs.values()])
    header = ["The program", *(f"{name}: ratio, ms" for name in models)]
    table("First result, by the order of imports", header, list(zip(ORDERS, *columns)))


def first_result(models, rounds, evicted):
    rows = []
    for name, model in models.items():
        given = f"MODEL, SHAPE = {model!r}, {workloads.SHAPES[name]}"
        bodies = {way: f"{given}\n{code}\n{RESULT}" for way, code in WAYS.items()}
        if evicted or name != "resnet50":
            del bodies["after `warm_up()`"]
        files, on_gpu = {}, {}
        for way, body in bodies.items():  # which also fills the page cache
            files[way], on_gpu[way] = watched(body)
        runs = {way: [] for way in bodies}
        for turn, way in in_turns(bodies, rounds):
            if way != SLOW_PEER or turn % 3 == 0:
                evict([model, *files[way]] if evicted else ())
                runs[way].append(timed(bodies[way]))
        base = median(run["ms"] for run in runs[BASELINE])
        for way, results in runs.items():
            ms, peak, kept, disk = ([r[k] for r in results] for k in ("ms", "peak", "kept", "disk"))
            row = [name, way, spread(ms), f"{median(ms) / base:.2f}"]
            if evicted:
                rows.append([*row, f"{median(disk):.0f}"])
            else:
                rows.append([*row, f"{median(peak):.0f} / {median(kept):.0f}", on_gpu[way]])
    memory = ["MiB read"] if evicted else ["Host MiB, peak / kept", "GPU MiB, peak / kept"]
    title = f"First result, {'files evicted' if evicted else 'page cache warm'}"
    table(title, ["Model", "Way", "ms", "Ratio", *memory], rows)


def command(rounds):
    lines = {
        "`python -c pass`": [],
        "The same under `ortboot run`": ["-m", "ortboot", "run", "python"],
    }
    runs = {way: [] for way in lines}
    for _, way in in_turns(lines, rounds + 1):
        began = time.perf_counter()
        subprocess.run([sys.executable, *lines[way], "-c", "pass"], env=environment(), check=True)
        runs[way].append((time.perf_counter() - began) * 1000)
    table("Starting a program", ["Way", "ms"], [[way, spread(ms[1:])] for way, ms in runs.items()])


def later(models, rounds):
    rows = []
    for name, model in models.items():
        given = json.dumps([model, workloads.SHAPES[name], rounds])
        ms = finish(start(program("later"), given))
        extra = median(map(operator.sub, ms["ours"], ms["plain"]))
        rows.append([name, spread(ms["plain"]), f"{extra:+.1f}"])
    table("A later session", ["Model", "Plain session, ms", "ortboot, ms"], rows)


def probe(models, rounds):
    rows = []
    for name, model in models.items():
        given = json.dumps([model, workloads.SHAPES[name], rounds])
        for threads, ms in finish(start(program("probe"), given)).items():
            figures = (median(ms), quantiles(ms, n=100)[-1], max(ms))
            rows.append([name, threads, *(f"{figure:.2f}" for figure in figures)])
    header = ["Model", "Threads in `run()`", "Median, ms", "99th percentile", "Most"]
    table("`require_gpu()`", header, rows)


def no_gpu(rounds):
    model = str(REPO / "examples" / "edges" / "edges" / "sobel.onnx")
    ways = {
        "Plain ORT": f"import onnxruntime; onnxruntime.InferenceSession({model!r})",
        **{
            f"`{argument}`": f"import ortboot; ortboot.create_session({model!r}, {argument})"
            for argument in ('device_id="cpu"', 'fallback="auto"', 'fallback="cpu"')
        },
    }
    for body in ways.values():
        timed(body)
    runs = {way: [] for way in ways}
    for _, way in in_turns(ways, rounds * 3):
        runs[way].append(timed(ways[way])["ms"])
    base = median(runs["Plain ORT"])
    rows = [[way, spread(ms), f"{median(ms) - base:+.0f}"] for way, ms in runs.items()]
    table("A first session with no GPU", ["Way", "ms", "More, ms"], rows)


def loading(rounds):
    code = "import json, ortboot; print(json.dumps([x.path for x in ortboot.preload().libraries]))"
    files = finish(start(code))
    bodies = {
        "`import ctypes` and `dlopen`": f"import ctypes\nfor path in {files}: ctypes.CDLL(path)",
        "`import ortboot; preload()`": "import ortboot; ortboot.preload()",
    }
    runs = [[timed(body)["ms"] for body in bodies.values()] for _ in range(rounds * 3)]
    columns = list(zip(*runs))
    rows = [
        [w, spread(ms), f"{median(ms) / median(columns[0]):.2f}"] for w, ms in zip(bodies, columns)
    ]
    table("Loading", ["Way", "ms", "Ratio"], rows)

    body = "from ortboot import resolve\nstart = time.perf_counter(); assert not resolve().problems"
    sizes = [(200, 5), (2000, 5), (200, 50), (2000, 50)]
    with tempfile.TemporaryDirectory() as folder:
        paths = [crowd(Path(folder, str(size)), *size) for size in sizes]
        runs = [[timed(body, path)["ms"] for path in paths] for _ in range(rounds * 3)]
    rows = [[*size, spread(ms)] for size, ms in zip(sizes, zip(*runs))]
    table("`resolve()`", ["Added packages", "Added `sys.path` entries", "ms"], rows)


def crowd(folder, packages, entries):
    for index in range(packages):
        for name in (f"package{index}", f"package{index}-1.0.dist-info"):
            (folder / str(index % entries) / name).mkdir(parents=True)
    return [str(folder / str(index)) for index in range(entries)]


def main():
    without_models = {"no-gpu": no_gpu, "loading": loading, "command": command}
    parts = [*without_models, "orders", "warm", "evicted", "later", "probe"]
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(parts)}")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--models", nargs="+", choices=workloads.SHAPES, default=MODELS)
    parser.add_argument("--folder", default=REPO / "build" / "models", help="for exported models")
    arguments = parser.parse_args()
    if set(arguments.parts) - set(parts):
        parser.error(f"the parts are {', '.join(parts)}")
    began = time.monotonic()
    for part in arguments.parts or parts:
        if part in without_models:
            without_models[part](arguments.rounds)
            continue
        models = {name: export(name, arguments.folder) for name in arguments.models}
        if part == "orders":
            orders(models, arguments.rounds)
        elif part == "later":
            later(models, arguments.rounds)
        elif part == "probe":
            probe(models, arguments.rounds)
        else:
            first_result(models, arguments.rounds, evicted=part == "evicted")
    print(f"\nMedians (least-most); {time.monotonic() - began:.0f} s in all.")


def export(name, folder):
    """In a child, because files that this process has mapped cannot be evicted."""
    code = f"import json, workloads; print(json.dumps(workloads.export({name!r}, {str(folder)!r})))"
    return finish(start(code, path=[str(REPO / "benchmarks")]))


if __name__ == "__main__":
    main()
