"""On a real GPU, with whichever onnxruntime-gpu and NVIDIA libraries this Python has."""

import json
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support import machine, models, native, ocr
from support.process import told

pytestmark = pytest.mark.gpu
CUDA = "CUDAExecutionProvider"
SESSION = "ortboot.create_session('model.onnx')"
USE = """
def use(session):
    import numpy
    session.run(None, {i.name: numpy.ones(i.shape, "float32") for i in session.get_inputs()})
    return session.get_providers()[0]
"""


def test_resnet_matches_the_cpu(gpu, resnet):
    distance, placement = gpu.run(f"""
        session = ortboot.create_session({resnet!r}, provider_options={{"use_tf32": False}})
        import numpy, onnxruntime
        feed = {{"x": numpy.random.default_rng(0).random((1, 3, 224, 224), "float32")}}
        [ours] = session.run(None, feed)
        ortboot.require_gpu(session, 0)
        cpu = onnxruntime.InferenceSession({resnet!r}, providers=["CPUExecutionProvider"])
        [theirs] = cpu.run(None, feed)
        placement = ortboot.diagnose({resnet!r}).to_dict()["placement"]
        tell([float(abs(ours - theirs).max() / abs(theirs).max()), placement])
    """)
    assert distance < 1e-4 and placement["gpu"]["Conv"] == 53 and not placement["cpu"]


def test_doctor_and_placement(gpu):
    (gpu.home / "model.onnx").write_bytes(models.half_on_the_cpu().SerializeToString())
    report = gpu.doctor("model.onnx")
    assert report["ok"] and report["gpus"][0]["free_memory"] > 0, report["problems"]
    assert report["placement"]["cpu"] == {"DynamicQuantizeLinear": 1}
    assert "Abs" in report["placement"]["gpu"] and all(report["placement"]["copies"].values())
    versions = {row["name"].split(".")[0]: row["version"] for row in report["libraries"]}
    assert all(versions[name] for name in ("libcudart", "libcublas", "libcudnn"))


def test_fix_and_check_know_the_machine_as_the_doctor_does(gpu):
    doctor = gpu.doctor()
    check, fix = (json.loads(gpu.cli(command, "--json").stdout) for command in ("check", "fix"))
    assert check["ok"] and fix["problems"] == []
    assert fix["target"]["gpus"][0].items() <= doctor["gpus"][0].items()
    assert fix["target"]["driver"]["cuda"] == doctor["driver"]["cuda"]
    assert check["target"]["driver"]["version"] == doctor["driver"]["version"]
    assert gpu.cli("check", "--gpu", doctor["gpus"][0]["name"]).returncode == 0


def test_torchs_cudnn_gives_way_if_it_has_no_code_for_the_gpu(gpu, linux_with_gcc):
    """A made-up torch, with a cuDNN for a GPU of the future."""
    lib = native.toolkit(gpu.home / "torch" / "lib", 12)
    native.cudnn(lib, 12, targets=(990,))
    (gpu.home / "torch" / "version.py").write_text("cuda = '12.8'")
    provider, notes = gpu.run(f"""{USE}
notes = ortboot.preload().notes
if os.fork() == 0:  # asking for the GPU has not started CUDA here
    tell([use({SESSION}), notes])
    os._exit(0)
os.wait()
""")
    assert provider == CUDA and "torch's libraries give way" in notes[-1]


def test_only_the_planned_copies_are_mapped(gpu):
    planned, mapped = gpu.run(
        f"{USE}\nuse({SESSION}); tell([[x.path for x in ortboot.preload().libraries], mapped()])"
    )
    stems = ("libcudnn", "libcublas", "libcudart", "libcurand", "libcufft", "libnvrtc")
    ours = {path for path in mapped if os.path.basename(path).startswith(stems)}
    assert ours and ours <= set(map(os.path.realpath, planned))


def test_hidden_device(gpu):
    problem = gpu.error(SESSION, CUDA_VISIBLE_DEVICES="")
    assert problem["code"] == "no-device" and problem["fix"] == ["unset CUDA_VISIBLE_DEVICES"]
    code = "tell(ortboot.create_session('model.onnx', fallback='cpu').get_providers())"
    assert gpu.run(code, CUDA_VISIBLE_DEVICES="") == ["CPUExecutionProvider"]


def test_bad_device_id(gpu):
    assert gpu.error("ortboot.create_session('model.onnx', 99)")["code"] == "bad-device-id"
    assert gpu.run("tell([ortboot.is_available(0), ortboot.is_available(99)])") == [True, False]
    first = gpu.doctor("--device", 99)["gpus"][0]  # with no context, so from NVML
    assert 0 < first["free_memory"] <= first["total_memory"]


@pytest.mark.parametrize(
    "parent, result",
    [
        (SESSION, "forked"),
        ("ortboot.warm_up()", "forked"),
        ("import torch; torch.ones(1, device='cuda')", "forked"),
        ("ortboot.preload(); ortboot.patch(); assert ortboot.is_available()", CUDA),
    ],
)
def test_fork(gpu, parent, result):
    child = f"""
{parent}
if not os.fork():
    tell((attempt(lambda: {SESSION}) or {{"code": use({SESSION})}})["code"])
    os._exit(0)
assert os.wait()[1] == 0
"""
    assert gpu.run(USE + child) == result


def hiding(name, but_for=""):
    """Code that keeps the search away from every folder that has a file of that name."""
    return f"""
import glob
from ortboot._libraries.search import Search
everywhere = Search.folders
def is_shown(folder):
    return folder.source == {but_for!r} or not glob.glob(glob.escape(folder.path) + "/{name}")
Search.folders = lambda search: filter(is_shown, everywhere(search))
"""


@pytest.fixture(params=["graph", "heuristic", "adv"])
def absent_part(request, gpu):
    """A folder `cudnn` lacks it. Each of these breaks plain ONNX Runtime in another way."""
    libraries = gpu.run("tell({x.name: x.path for x in ortboot.resolve().libraries})")
    name = f"libcudnn_{request.param}.so.9"
    (gpu.home / "cudnn").mkdir()
    for path in Path(libraries["libcudnn.so.9"]).parent.glob("libcudnn*"):
        if path.name != name:
            (gpu.home / "cudnn" / path.name).symlink_to(path)
    return name


def test_only_cudnn_lacks_a_part(gpu, absent_part):
    problem, used = gpu.run(f"""{hiding("libcudnn*", but_for="search_paths")}
problem = attempt(ortboot.create_session, "model.onnx", search_paths="cudnn")
tell([problem, [path for path in mapped() if "libcudnn" in path]])
""")
    assert problem["code"] == "library-missing" and absent_part in problem["text"] and not used


def test_whole_cudnn_takes_over_from_one_that_lacks_a_part(gpu, absent_part):
    provider, plan = gpu.run(f"""{USE}
provider = use(ortboot.create_session("model.onnx", search_paths="cudnn"))
tell([provider, ortboot.preload(search_paths="cudnn")._asdict()])
""")
    assert (
        provider == CUDA and [str(gpu.home / "cudnn"), f"lacks {absent_part}"] in plan["rejected"]
    )
    assert "search_paths" not in {source for _, _, source in plan["libraries"]}


@pytest.mark.parametrize("torch_first", [True, False])
def test_torch_before_and_after(gpu, torch_first):
    conv = "import torch; x = torch.ones(1, 1, 3, 3, device='cuda'); y = torch.conv2d(x, x).item()"
    session = f"provider = use({SESSION})"
    steps = [conv, session] if torch_first else [session, conv]
    assert gpu.run("\n".join([USE, *steps, "tell([y, provider])"])) == [9, CUDA]


def test_later_preload_dlls_is_harmless(gpu):
    code = f"{SESSION}; import onnxruntime; onnxruntime.preload_dlls(); tell(use({SESSION}))"
    assert gpu.run(USE + code) == CUDA


def test_options_arrive(gpu):
    echoed = gpu.run(f"""
        options = dict(cuda_mem_limit="2GiB", cudnn_conv_algo_search="heuristic", use_tf32="no",
                       arena_extend_strategy=1, do_copy_in_default_stream=True, prefer_nhwc=True)
        session = ortboot.create_session("model.onnx", providers=[("{CUDA}", options), "cpu"])
        tell(session.get_provider_options()["{CUDA}"])
    """)
    assert (echoed["gpu_mem_limit"], echoed["use_tf32"]) == (str(2**31), "0")
    assert echoed["cudnn_conv_algo_search"] == "HEURISTIC"


def test_users_stream_and_cuda_graph_do_not_reach_the_smoke_model(gpu):
    assert (
        gpu.run("""
        import torch
        stream = torch.cuda.Stream()
        options = {"user_compute_stream": stream.cuda_stream, "enable_cuda_graph": True}
        ortboot.create_session("model.onnx", provider_options={"has_user_compute_stream": 1})
        tell(ortboot.create_session("model.onnx", provider_options=options).get_providers()[0])
    """)
        == CUDA
    )


def test_memory_limit_that_the_model_does_not_fit(gpu, resnet):
    call = f"ortboot.create_session({resnet!r}, provider_options={{'gpu_mem_limit': '4MiB'}})"
    assert gpu.error(call)["code"] == "out-of-memory"


def test_isolated(gpu):
    assert (
        gpu.run(f"{USE}\ntell(use(ortboot.create_session('model.onnx', validate='isolated')))")
        == CUDA
    )


def test_run_moves_an_unmodified_program(gpu):
    code = "import onnxruntime; tell(use(onnxruntime.InferenceSession('model.onnx')))"
    assert told(gpu.cli("run", gpu.script(USE + code))) == CUDA


def test_tensorrt_that_is_not_installed(gpu):
    call = "ortboot.create_session('model.onnx', tensorrt=True)"
    problem = gpu.run(f"{hiding('libnvinfer*')}tell(attempt(lambda: {call}))")
    assert problem["code"] == "library-missing" and "tensorrt" in problem["text"]


def test_primers_run_and_no_background_job_fails(gpu):
    assert gpu.run("""
        from ortboot._process import state
        ortboot.warm_up()
        process = state.current()
        jobs = [process.background_load, *process.driver_jobs.jobs]
        for job in jobs: job.wait()
        tell({job.name.partition(".")[0]: str(job.error) for job in jobs})
    """) == dict.fromkeys(
        ["GPU 0", "libraries", "first use of libcublas", "first use of libcudnn"], "None"
    )


def test_nothing_that_ortboot_starts_captures_a_stream(gpu):
    """Waiting for the whole GPU, as each new session does, fails with 900 during a capture."""
    statuses = gpu.run("""
        import threading
        from ortboot._process import state
        driver = state.current().driver
        ortboot.warm_up()
        worker = threading.Thread(target=ortboot.create_session, args=["model.onnx"])
        worker.start()
        while worker.is_alive() and not driver.has_context(0):
            worker.join(0.001)
        driver.call("cuCtxSetCurrent", driver.context(0))
        statuses = set()
        while worker.is_alive():
            statuses.add(driver.call("cuCtxSynchronize"))
        tell([sorted(statuses), ortboot.is_available()])
    """)
    assert statuses == [[0], True]


def test_exit_during_warm_up(gpu):
    done = gpu.command(gpu.python, gpu.script("ortboot.warm_up()"))
    assert (done.returncode, done.stderr) == (0, "")


STARTS = {
    "plain": f"tell([use({SESSION})])",
    "warm_up": f"ortboot.warm_up(); tell([use({SESSION})])",
    "eight threads": f"""
from concurrent.futures import ThreadPoolExecutor
sessions = list(ThreadPoolExecutor(8).map(lambda _: {SESSION}, range(8)))
tell(list(map(use, sessions)))
""",
    "eight threads that also run and drop their sessions": f"""
from concurrent.futures import ThreadPoolExecutor
def work(_): return [use({SESSION}) for _ in range(6)]
tell(sum(ThreadPoolExecutor(8).map(work, range(8)), []))
""",
    "ONNX Runtime imported first": f"import onnxruntime; tell([use({SESSION})])",
    "patch": """
ortboot.patch()
import onnxruntime
tell([use(onnxruntime.InferenceSession("model.onnx"))])
""",
    "someone else's session beside ours": f"""
ortboot.preload()
import onnxruntime
from concurrent.futures import ThreadPoolExecutor
ours = ThreadPoolExecutor().submit(lambda: use({SESSION}))
options = ortboot.providers(cudnn_conv_algo_search="heuristic")
tell([use(onnxruntime.InferenceSession("model.onnx", providers=options)), ours.result()])
""",
    "someone else's session during warm_up": f"""
ortboot.warm_up()
import onnxruntime
tell([use(onnxruntime.InferenceSession("model.onnx", providers=["{CUDA}"]))])
""",
}


@pytest.mark.parametrize("way", STARTS)
def test_fresh_start_ups(gpu, way):
    """ORTBOOT_TEST_STARTS repeats each, to hunt for races."""
    script, count = gpu.script(USE + STARTS[way]), int(os.environ.get("ORTBOOT_TEST_STARTS", 1))
    results = ThreadPoolExecutor(4).map(lambda _: gpu.command(gpu.python, script), range(count))
    assert {provider for done in results for provider in told(done)} == {CUDA}


def test_rapidocr_with_one_added_line(gpu):
    pytest.importorskip("rapidocr")
    assert gpu.run(ocr.ADDED_LINE + ocr.PROGRAM) == [ocr.PHRASE, [CUDA] * 3]


# With its own switch on, RapidOCR asks for the exhaustive search.
@pytest.mark.parametrize("params", [None, {"EngineConfig.onnxruntime.use_cuda": True}])
@pytest.mark.parametrize("search", ["heuristic", "default"])
def test_rapidocr_under_run_has_the_option_in_every_session(gpu, params, search):
    pytest.importorskip("rapidocr")
    program = ocr.PROGRAM.replace("RapidOCR()", f"RapidOCR(params={params})")
    program += f"tell([text, [each.get_provider_options()[{CUDA!r}] for each in sessions]])"
    option = f"cudnn_conv_algo_search={search}"
    text, seen = told(gpu.cli("run", "--override-cpu", "--option", option, gpu.script(program)))
    assert text == ocr.PHRASE
    assert [options["cudnn_conv_algo_search"] for options in seen] == [search.upper()] * 3


def uuid_by_nvidia_smi(gpu):
    return gpu.command("nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader").stdout.split()[0]


@pytest.mark.parametrize(
    "name", ["'auto'", "UUID", "torch.device('cuda')", "torch.cuda.get_device_properties(0).uuid"]
)
def test_each_name_selects_the_gpu(gpu, name):
    assert gpu.run(f"""{USE}
UUID = {uuid_by_nvidia_smi(gpu)!r}
{"import torch" if "torch" in name else ""}
session = ortboot.create_session("model.onnx", {name})
ortboot.require_gpu(session, 0), ortboot.require_gpu(session, UUID)
tell([use(session), attempt(ortboot.create_session, "model.onnx", UUID[:-1] + "-")["code"]])
""") == [CUDA, "bad-device-id"]


def test_names_are_settled_without_starting_cuda_and_the_doctor_gives_the_uuid(gpu):
    uuid = uuid_by_nvidia_smi(gpu)
    assert gpu.doctor("--device", uuid)["gpus"][0]["uuid"] == uuid
    assert (
        gpu.run(f"""{USE}
ortboot.providers("auto"), ortboot.provider_options({uuid!r})
if not os.fork():
    tell(use(ortboot.create_session("model.onnx", "auto")))
    os._exit(0)
os.wait()
""")
        == CUDA
    )


def test_worker_recipe_under_torchrun(gpu):
    recipe = (machine.REPO / "docs/recipes.md").read_text().partition("# worker.py")[2]
    (gpu.home / "worker.py").write_text(recipe.partition("```")[0])
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=1", "--master-addr=127.0.0.1"]
    done = gpu.command(gpu.python, *torchrun, "worker.py")
    assert done.stdout == "0\n", done.stderr


def test_free_memory_is_read_with_no_context(gpu):
    """What "auto" compares where there are several GPUs."""
    (free, total), has_a_context = gpu.run("""
        from ortboot._cuda import liveness
        from ortboot._process import state
        driver = state.current().driver
        driver.open(), driver.start()
        tell([driver.memory(0), liveness._has_a_context(driver, 0)])
    """)
    assert 0 < free <= total and not has_a_context


ASSERT_ON_THE_DEVICE = """
import time, torch
torch.ones(4, device="cuda")[torch.tensor([9], device="cuda")]
time.sleep(0.5)  # and nothing waits for the GPU, so that no call has reported it yet
"""
THEIR_SESSION = f"""ortboot.preload() and __import__("onnxruntime").InferenceSession(
    "model.onnx", providers=["{CUDA}"])"""


@pytest.mark.parametrize("session", [SESSION, THEIR_SESSION], ids=["ours", "theirs"])
def test_dead_context(gpu, session):
    available, *problems, on_the_cpu = gpu.run(f"""{USE}
session = {session}
use(session), ortboot.require_gpu(session)
assert ortboot.is_available()
{ASSERT_ON_THE_DEVICE}
tell([ortboot.is_available(), attempt(ortboot.require_gpu, session), attempt(lambda: {SESSION}),
      use(ortboot.create_session("model.onnx", fallback="cpu"))])
os._exit(0)  # ONNX Runtime cannot free a session on a dead context
""")
    assert (available, on_the_cpu) == (False, "CPUExecutionProvider")
    for problem in problems:
        assert problem["code"] == "context-lost" and "CUDA failure 710" in problem["text"]


def test_probe_beside_a_capture_and_running_work(gpu):
    assert gpu.run(f"""{USE}
import threading, torch
session, x, graph = {SESSION}, torch.ones(4, device="cuda"), torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):  # in the strictest mode, which binds every thread
    y = x * 2
    ortboot.require_gpu(session)
    other = threading.Thread(target=ortboot.require_gpu, args=[session])
    other.start(), other.join()
    z = y + 1
graph.replay()
torch.cuda._sleep(10**10)  # cycles: some seconds
ortboot.require_gpu(session)
tell([torch.cuda.current_stream().query(), z.tolist()])
""") == [False, [3] * 4], "the GPU is still busy, and the graph is whole"


@pytest.mark.parametrize(
    "parent, answer",
    [("torch.ones(1, device='cuda')", False), ("torch.cuda.device_count()", True)],  # by NVML
)
def test_is_available_in_a_fork(gpu, parent, answer):
    code = f"""
import torch; {parent}
if not os.fork():
    tell([ortboot.is_available(), attempt(lambda: {SESSION}) is None])
    os._exit(0)
assert os.wait()[1] == 0
"""
    assert gpu.run(code) == [answer, answer]


def test_forced_ptx(gpu):
    assert gpu.error(SESSION, CUDA_FORCE_PTX_JIT=1)["fix"] == ["unset CUDA_FORCE_PTX_JIT"]


def test_model_that_only_cuda_refuses(gpu):
    (gpu.home / "model.onnx").write_bytes(models.in_training_mode().SerializeToString())
    assert gpu.error(SESSION)["code"] == "session-failed"


@pytest.mark.parametrize(
    "limit, value, words",
    [("AS", 2 * 2**30, "ulimit -v"), ("AS", 10 * 2**30, "ulimit -v"), ("NOFILE", 20, "ulimit -n")],
)
def test_limit_of_the_process(gpu, limit, value, words):
    code = f"""
import resource
resource.setrlimit(resource.RLIMIT_{limit}, ({value}, {value}))
tell(attempt(lambda: {SESSION}))
"""
    problem = gpu.run(code)
    assert (problem["code"], problem["fix"]) == ("process-limit", []) and words in problem["text"]


def test_ctrl_c_at_any_time(gpu):
    script = gpu.script(f"""{USE}
import signal, time
create = ortboot.create_session
signal.signal(signal.SIGALRM, signal.default_int_handler)
try:
    signal.setitimer(signal.ITIMER_REAL, float(sys.argv[1]))
    assert create("model.onnx", fallback="cpu").get_providers()[0] == "{CUDA}"
    for _ in range(6000): time.sleep(0.01)  # pause() would miss a signal just before it
except KeyboardInterrupt:
    tell(use(create("model.onnx")))
""")
    delays = [0.01 + 0.07 * step for step in range(16)]
    results = ThreadPoolExecutor(4).map(lambda at: gpu.command(gpu.python, script, at), delays)
    assert set(map(told, results)) == {CUDA}
