"""Giving memory back and running out of it, with ONNX Runtime's real arena."""

import ctypes
import gc
import os
import pickle
import sys
import time
import types
from concurrent.futures import ThreadPoolExecutor
from threading import Event

import numpy
import pytest
from support import models, native, stub_cuda
from support.running import failure_of, free_mib, rows, watch

import ortboot

pytestmark = pytest.mark.provider
every_release = pytest.mark.parametrize("release", stub_cuda.RELEASES, indirect=True)

ROWS_IN_A_MIB = 64  # That is for the largest tensor of wide.onnx.


def mib_held_after_a_large_run(session):
    session.run(None, rows(1))
    before = free_mib()
    for count in (256 * ROWS_IN_A_MIB, *[1] * 50):
        session.run(None, rows(count))
    return before - free_mib()


@every_release
def test_memory_comes_back_unless_it_is_kept(copying):
    def program():
        gc.disable()
        given_back = mib_held_after_a_large_run(ortboot.create_session("wide.onnx"))
        start = free_mib()
        session = ortboot.create_session("wide.onnx", keep_memory=True)
        kept = mib_held_after_a_large_run(session)
        ortboot.release_memory(session)
        released = start - free_mib()
        mib_held_after_a_large_run(session)
        del session
        return given_back, kept, released, start - free_mib()

    given_back, kept, released, deleted = copying.run(program)
    assert kept >= 256 and max(given_back, released) < 5 and deleted == 0


@every_release
@pytest.mark.parametrize("remedy", ["small first run", "no patterns"])
def test_manuals_remedies_for_a_text_models_large_first_batch(copying, remedy):
    def program():
        ortboot.preload()
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.enable_mem_pattern = remedy != "no patterns"
        session = ortboot.create_session("text.onnx", sess_options=options)
        if remedy == "small first run":
            session.run(None, dict.fromkeys(("ids", "mask"), numpy.ones((1, 8), "int64")))
        before, held = free_mib(), []
        for shape in ((32, 512), *[(1, 8)] * 50):
            session.run(None, dict.fromkeys(("ids", "mask"), numpy.ones(shape, "int64")))
            held.append(before - free_mib())
        return held[0], held[-1]

    models.save(models.text_model(), copying, "text.onnx")
    large, small = copying.run(program)
    assert large >= 256 and small < 5


def plain_session(session_class=None):
    import onnxruntime

    session_class = session_class or onnxruntime.InferenceSession
    return session_class("wide.onnx", providers=["CUDAExecutionProvider"])


def test_patch_reaches_subclasses_and_outlasts_unpatch(copying):
    def program():
        ortboot.patch()
        import onnxruntime

        class Counting(onnxruntime.InferenceSession):
            runs = 0

            def run(self, *arguments):
                self.runs += 1
                return super().run(*arguments)

        counting, session = plain_session(Counting), plain_session()
        held = [mib_held_after_a_large_run(counting)]
        ortboot.patch(keep_memory=True)
        held.append(mib_held_after_a_large_run(plain_session()))
        ortboot.unpatch()
        return counting.runs, *held, mib_held_after_a_large_run(session)

    runs, of_subclass, kept, after_unpatch = copying.run(program)
    assert runs == 52 and kept >= 256 and max(of_subclass, after_unpatch) < 5


def test_run_command_gives_back_unless_told_to_keep(copying):
    script = copying.script(lambda: mib_held_after_a_large_run(plain_session()))
    given_back, kept = (
        int(copying.cli("run", *flags, script).stdout.split()[-1])
        for flags in ([], ["--keep-memory"])
    )
    assert given_back < 5 and kept >= 256


def test_any_session_can_be_released_and_no_other_is_changed(copying):
    def program():
        ours = ortboot.create_session("wide.onnx")
        theirs = plain_session()
        kept = mib_held_after_a_large_run(theirs)
        before = free_mib()
        ortboot.release_memory(theirs)
        assert isinstance(ours, type(theirs)) and theirs.run(None, rows(1))
        return kept, free_mib() - before, failure_of(ortboot.release_memory, "wide.onnx")[0]

    kept, released, refusal = copying.run(program)
    assert min(kept, released) >= 256 and "needs an InferenceSession, not str" in refusal


def test_set_providers_ends_the_old_session(copying):
    def program():
        gc.disable()
        ortboot.create_session("wide.onnx")
        start = free_mib()
        session = ortboot.create_session("wide.onnx")
        session.run(None, rows(256 * ROWS_IN_A_MIB))
        session.set_providers(["CPUExecutionProvider", "CUDAExecutionProvider"])
        ortboot.release_memory(session)
        session.set_providers(["CPUExecutionProvider"])
        ortboot.release_memory(session)
        on_cpu = start - free_mib(), session.run(None, rows(1))[0].item()
        session.set_providers(["CUDAExecutionProvider"])
        session.set_providers(["CUDAExecutionProvider"])
        return on_cpu, mib_held_after_a_large_run(session)

    on_cpu, held = copying.run(program)
    assert on_cpu == [0, 4097] and held < 5


def test_run_outlives_the_name_of_its_session(copying):
    assert copying.run(lambda: len(ortboot.create_session("wide.onnx").run(None, rows(3))[0])) == 3


def test_second_try_rescues_growing_batches(copying):
    def program():
        messages, _ = watch()
        options = {"gpu_mem_limit": "200MiB", "arena_extend_strategy": "same_as_requested"}
        session = ortboot.create_session("wide.onnx", provider_options=options)
        for size in range(30, 90, 10):
            session.run(None, rows(size * ROWS_IN_A_MIB))
        return sum("trying again" in message for message in messages)

    assert copying.run(program) > 0


@pytest.mark.parametrize("keep_memory", [False, True])
def test_other_sessions_and_torch_give_way(copying, keep_memory):
    def program():
        emptied = []
        first = ortboot.create_session("wide.onnx", keep_memory=keep_memory)
        second = ortboot.create_session("wide.onnx")
        sys.modules["torch.cuda"] = types.ModuleType("torch.cuda")
        sys.modules["torch.cuda"].empty_cache = lambda: emptied.append(True)
        first.run(None, rows(1000 * ROWS_IN_A_MIB))
        try:
            return bool(second.run(None, rows(1000 * ROWS_IN_A_MIB))), emptied
        except ortboot.OrtbootError:
            return False, emptied

    assert copying.run(program) == [not keep_memory, [True]]


def test_creation_makes_room_too(copying):
    def program():
        first = ortboot.create_session("wide.onnx")
        first.run(None, rows(1))
        first.run(None, rows(64 * ROWS_IN_A_MIB))
        os.environ["FAKE_FREE_MIB"] = str(3072 - free_mib() + 4)
        return ortboot.create_session("heavy.onnx").get_providers()[0]

    models.save(models.wide_inside(width=2**21), copying, "heavy.onnx")
    assert copying.run(program) == "CUDAExecutionProvider"


@every_release
def test_limit_is_blamed_in_orts_own_class(copying):
    def program():
        def class_of_orts(call, *arguments):
            try:
                call(*arguments)
            except Exception as error:
                return type(error).__name__

        limited = {"provider_options": {"gpu_mem_limit": "5MiB"}}
        session = ortboot.create_session("wide.onnx", **limited)
        in_run = failure_of(session.run, None, rows(64 * ROWS_IN_A_MIB))
        at_creation = failure_of(ortboot.create_session, "heavy.onnx", **limited)
        assert session.run(None, rows(1))

        providers = ortboot.providers(gpu_mem_limit="5MiB")
        plain_class = sys.modules["onnxruntime"].InferenceSession
        plain = plain_class("wide.onnx", providers=providers)
        return [
            (*in_run, class_of_orts(plain.run, None, rows(64 * ROWS_IN_A_MIB))),
            (*at_creation, class_of_orts(plain_class, "heavy.onnx", None, providers)),
        ]

    models.save(models.wide_inside(width=2**21), copying, "heavy.onnx")
    for what, (text, classes, orts) in zip(("batch", "model"), copying.run(program)):
        assert text.startswith(f"[out-of-memory] The {what} does not fit within gpu_mem_limit, 5 ")
        assert "is smaller than requested" in text and orts in classes


def test_full_gpu_is_reported_with_figures(copying):
    def program():
        session = ortboot.create_session("wide.onnx")
        before = free_mib()
        text, _ = failure_of(session.run, (name for name in ["y"]), rows(4000 * ROWS_IN_A_MIB))
        try:
            session.run(None, rows(4000 * ROWS_IN_A_MIB))
        except ortboot.OrtbootError as error:
            copy = pickle.loads(pickle.dumps(error))
            assert str(copy) == str(error) and isinstance(copy, type(error.__cause__))
        return text, before - free_mib()

    nvml = native.nvml(copying.home / "nvml").parent
    path = f"{copying.env['LD_LIBRARY_PATH']}:{nvml}"
    text, held = copying.run(program, LD_LIBRARY_PATH=path, FAKE_OWN_MIB=100)
    assert text.startswith("[out-of-memory] There is too little free memory for the batch.")
    assert "of 8192 MiB free" in text and "This process holds 100 MiB" in text and held < 5


@pytest.mark.parametrize("how", ["keep_memory", "stream", "shared arena"])
def test_memory_that_is_to_be_kept_outlasts_small_runs_and_failures(copying, how):
    def program():
        ortboot.preload()
        import onnxruntime

        options, stream = onnxruntime.SessionOptions(), ctypes.c_void_p()
        if how == "shared arena":
            options.add_session_config_entry("session.use_env_allocators", "1")
        other = ortboot.create_session("wide.onnx")
        if how == "stream":
            assert ctypes.CDLL("libcuda.so.1").cuStreamCreate(ctypes.byref(stream), 1) == 0
        session = ortboot.create_session(
            "wide.onnx",
            sess_options=options,
            keep_memory=how == "keep_memory",
            provider_options={"user_compute_stream": stream.value} if stream else None,
        )
        kept, before = mib_held_after_a_large_run(session), free_mib()
        for each in (session, other):
            failure_of(each.run, None, rows(9000 * ROWS_IN_A_MIB))
        if how != "keep_memory":
            ortboot.release_memory(session)
        return kept, free_mib() - before

    kept, freed = copying.run(program)
    assert kept >= 256 and freed <= 0


def test_default_stream_cannot_be_captured_and_so_keeps_no_memory(copying):
    def program():
        options = {"user_compute_stream": 0}
        return mib_held_after_a_large_run(
            ortboot.create_session("wide.onnx", provider_options=options)
        )

    assert copying.run(program) < 5


def test_release_waits_until_the_gpu_is_idle(copying):
    def program():
        session = ortboot.create_session("wide.onnx")
        session.run(None, rows(1))
        before = free_mib()
        os.environ["FAKE_BUSY_MS"] = "500"
        while_busy = mib_held_after_a_large_run(session)
        os.environ["FAKE_BUSY_MS"] = "0"
        deadline = time.monotonic() + 30
        while before - free_mib() > 5 and time.monotonic() < deadline:
            session.run(None, rows(1))
        return while_busy, before - free_mib()

    while_busy, afterwards = copying.run(program)
    assert while_busy >= 256 and afterwards < 5


def test_memory_comes_back_after_the_program_has_reset_the_gpu(copying):
    def program():
        ortboot.create_session("wide.onnx")
        os.environ["FAKE_CONTEXT_ID"] = "2"
        return mib_held_after_a_large_run(ortboot.create_session("wide.onnx"))

    assert copying.run(program) < 5


def test_release_does_not_wait_for_another_threads_run(copying):
    def program():
        ortboot.preload()
        import onnxruntime

        own, is_inside, may_end = onnxruntime.InferenceSession.run, Event(), Event()

        def run(session, names, feed):
            if len(feed["x"]) == 2:
                is_inside.set()
                assert may_end.wait(30)
            return own(session, names, feed)

        onnxruntime.InferenceSession.run = run
        session = ortboot.create_session("wide.onnx")
        with ThreadPoolExecutor() as pool:
            long_run = pool.submit(session.run, None, rows(2))
            is_inside.wait()
            held = mib_held_after_a_large_run(session)
            may_end.set()
        return held, len(long_run.result())

    held, outputs = copying.run(program)
    assert held < 5 and outputs == 1


def test_other_errors_are_orts_own(copying):
    def program():
        messages, _ = watch()
        try:
            ortboot.create_session("wide.onnx").run(["absent"], rows(1))
        except Exception as error:
            return type(error).__name__, any("trying again" in each for each in messages)

    assert copying.run(program) == ["InvalidArgument", False]


def test_kept_warning_of_a_fallback_keeps_no_patched_session(copying):
    def program():
        import warnings
        import weakref

        ortboot.create_session("model.onnx")
        ortboot.patch(fallback="cpu")
        os.environ["FAKE_FREE_MIB"] = "16"
        with warnings.catch_warnings(record=True) as caught:
            session = sys.modules["onnxruntime"].InferenceSession("heavy.onnx")
        reference = weakref.ref(session)
        del session
        return [each.message.cause.code for each in caught], reference() is None

    models.save(models.wide_inside(width=2**23), copying, "heavy.onnx")
    assert copying.run(program) == [["out-of-memory"], True]
