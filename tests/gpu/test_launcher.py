import gc
import itertools
import random
import weakref
from contextlib import nullcontext
from dataclasses import replace
from unittest import mock

import pytest
import torch
from gpu_stand_in import StandIn
from ptx_programs import plan_of, words

from mlirpipe.errors import InputError, OutOfRangeError
from mlirpipe.runtime.gpu.cuda import CudaDriver
from mlirpipe.runtime.gpu.driver import DeviceError, attached_architecture
from mlirpipe.runtime.gpu.emulator import EmulatedDriver
from mlirpipe.runtime.gpu.launcher import CudaExecutor
from mlirpipe.runtime.program.plan import KernelCode, LibraryCall, Scalar, Slot, Step, TensorMap
from mlirpipe.sizes import symbol

ADD_ONE = """mad.lo.u64 %a0, %t, 4, %p0; ld.global.u32 %r1, [%a0]; add.u32 %r1, %r1, 1;
    mad.lo.u64 %a0, %t, 4, %p1; st.global.u32 [%a0], %r1;
    setp.gt.s32 %q0, %r1, 100; @%q0 red.global.max.s32 [%p2], 2;"""
PLAN = plan_of(ADD_ONE, [words(32)], [words(32)], checks=("unused", "a value is above 100"))


def with_launch(**changes):
    code = PLAN.kernels["hand_written"]
    launches = (replace(code.launches[0], **changes),)
    return replace(PLAN, kernels={"hand_written": replace(code, launches=launches)})


def chain(first, scopes=("a", "b")):
    middle = Slot("arena", 256, 128)
    steps = (
        Step("hand_written", (first,), (middle,), scopes[:1]),
        Step("hand_written", (middle,), (Slot("output", 0, 128),), scopes[1:]),
    )
    return replace(PLAN, steps=steps, arena_bytes=512, weights=(torch.arange(32).int(),))


def test_steps_pass_weights_through_the_arena():
    out = words(32)
    executor = CudaExecutor(chain(Slot("weight", 0, 128)), EmulatedDriver("sm_80"))
    seconds = executor.time_steps([], [out])
    assert out.tolist() == list(range(2, 34))
    assert len(seconds) == 2
    assert min(seconds) > 0


def test_a_failed_check_names_its_step_and_the_next_call_is_clean():
    executor = CudaExecutor(chain(Slot("input", 0, 128)), EmulatedDriver("sm_80"))
    with pytest.raises(OutOfRangeError, match=r"a value is above 100 \(kernel hand_written in b\)"):
        executor.run([words(32).fill_(99)], [words(32)])
    executor.run([words(32)], [words(32)])


def test_under_capture_a_check_is_left_to_the_device(monkeypatch):
    driver = EmulatedDriver("sm_80")
    monkeypatch.setattr(driver, "is_capturing", lambda: True)
    with pytest.raises(RuntimeError, match="an index is out of range"):
        CudaExecutor(PLAN, driver).run([words(32).fill_(100)], [words(32)])


def test_bad_tensors_are_refused_and_a_misaligned_input_is_copied():
    executor = CudaExecutor(PLAN, EmulatedDriver("sm_80"))
    shifted, out = torch.arange(33).int()[1:], words(32)
    executor.run([shifted], [out])
    assert torch.equal(out, shifted + 1)
    for inputs, outputs, message in [
        ([out], [shifted], "aligned to 16 bytes"),
        ([out], [out], "shares memory"),
        ([words(31)], [out], "124 bytes, not 128"),
        ([out.to("meta")], [out], "expected tensors on cpu"),
    ]:
        with pytest.raises(InputError, match=message):
            executor.run(inputs, outputs)


@pytest.mark.parametrize(
    ("plan", "message"),
    [
        (with_launch(grid=(1, 65536, 1)), "grid .* exceeds"),
        (with_launch(block=(64, 32, 1)), "1 to 1024 threads"),
        (with_launch(dynamic_shared_bytes=170_000), "170000 bytes of shared memory"),
        (replace(PLAN, target="sm_90"), "compiled for sm_90, but the GPU is the older sm_80"),
        (replace(PLAN, target="sm_75a"), "whose instructions sm_80 lacks"),
        (replace(PLAN, target="cpu"), "not a GPU"),
        (replace(chain(Slot("weight", 0, 128)), arena_bytes=256), "outside the arena"),
        (chain(Slot("arena", 272, 128)), "overlaps"),
    ],
)
def test_limits_are_checked_on_loading(plan, message):
    with pytest.raises((InputError, DeviceError), match=message):
        CudaExecutor(plan, EmulatedDriver("sm_80"))


def test_ptx_newer_than_the_driver_is_refused():
    driver = EmulatedDriver("sm_80")
    driver.limits = driver.limits._replace(cuda_version=(10, 2))
    with pytest.raises(InputError, match=r"PTX 8\.3, which needs a driver for CUDA 12\.3"):
        CudaExecutor(PLAN, driver)


@pytest.mark.skipif(torch.cuda.is_available(), reason="this machine has a GPU")
def test_with_no_gpu_the_alternatives_are_named():
    for ask in (attached_architecture, CudaDriver):
        with pytest.raises(InputError, match=r'no CUDA GPU.*target="cpu".*emulate=True'):
            ask()


def test_a_replayed_plan_follows_its_tensors_and_still_reports_checks():
    executor = CudaExecutor(chain(Slot("input", 0, 128)), EmulatedDriver("sm_80"))
    pairs = [(words(32).fill_(n), words(32)) for n in range(4)]
    for source, out in pairs:
        executor.run([source], [out])
    assert all(torch.equal(out, source + 2) for source, out in pairs)
    with pytest.raises(OutOfRangeError, match="in a"):
        executor.run([words(32).fill_(100)], [words(32)])
    executor.run([words(32)], [words(32)])


def test_a_launcher_that_must_not_wait_leaves_its_checks_to_the_device(monkeypatch):
    executor = CudaExecutor(PLAN, EmulatedDriver("sm_80"), waits=False)
    monkeypatch.setattr(torch.Tensor, "tolist", None)
    executor.run([words(32)], [words(32)])
    with pytest.raises(RuntimeError, match="an index is out of range"):
        executor.run([words(32).fill_(100)], [words(32)])


@pytest.fixture
def gpu():
    stand_in = StandIn()
    with stand_in.installed() as stand_in.driver:
        yield stand_in


def test_the_driver_gets_the_arguments_the_grid_and_the_stream_of_each_call(gpu):
    n = symbol(0)
    plan = with_launch(grid=(n, 3, 4), arguments=(1, Scalar(2 * n), 0))
    plan = replace(plan, steps=(replace(plan.steps[0], sizes=(symbol(1) + 1,)),))
    executor = CudaExecutor(plan, gpu.driver)
    calls = [(stream, size) for stream in (11, 12) for size in (4, 9, 4, 4, 9, 9)]
    tensors = [(words(32), words(32)) for _ in calls]
    for (gpu.stream, size), (source, out) in zip(calls, tensors, strict=True):
        executor.run([source], [out], [1, size])
        parameters = [out.data_ptr(), 2 * size + 2, source.data_ptr()]
        assert gpu.launched.pop() == (gpu.stream, (size + 1, 3, 4), parameters)
    assert (gpu.count("cuGraphInstantiate"), gpu.count("cuGraphLaunch")) == (2, 10)
    with pytest.raises(DeviceError, match=r"hand_written.*grid .* exceeds"):
        executor.run([source], [out], [1, 2**31])


def test_one_graph_follows_sizes_and_addresses_through_tensor_maps_and_empty_grids(gpu):
    n = symbol(0)
    described = TensorMap(0, 16 * n, 4, (4, n - 1), (16 * n,), (4, 2), 0)
    plan = with_launch(grid=(n - 1, 1, 1), arguments=(1, described, Scalar(n)))
    first = replace(plan.steps[0], sizes=(n,), writes=(Slot("arena", 256 * n, 128),))
    second = replace(plan.steps[0], sizes=(symbol(1),), reads=first.writes)
    executor = CudaExecutor(replace(plan, steps=(first, second), arena_bytes=4096), gpu.driver)
    rng, tensors, arena = random.Random(0), [words(32) for _ in range(3)], None
    for a, b in [(2, 2), (1, 2), *((rng.randint(1, 3), rng.randint(1, 3)) for _ in range(40))]:
        source, out = rng.sample(tensors, 2)
        gpu.launched.clear()
        executor.run([source], [out], [a, b])
        arena = arena or gpu.launched[0][2][0] - 256 * a
        middle = arena + 256 * a
        assert [(x[0], to, gpu.tensor_maps[m], s) for _, x, (to, m, s) in gpu.launched] == [
            (size - 1, to, (start + 16 * size, [4, size - 1], [16 * size], [4, 2]), size)
            for size, start, to in [(a, source.data_ptr(), middle), (b, middle, out.data_ptr())]
            if size > 1
        ]
    assert (gpu.count("cuGraphInstantiate"), gpu.count("cuLaunchKernel")) == (1, 2)


@pytest.mark.parametrize("name", ["cuGraphExecKernelNodeSetParams", "cuTensorMapEncodeTiled"])
def test_an_update_that_the_driver_refused_is_made_again(gpu, name):
    plan = with_launch(arguments=(1, TensorMap(0, 0, 4, (32,), (), (32,), 0), 2))
    executor = CudaExecutor(plan, gpu.driver)
    old, new, out = (words(32) for _ in range(3))
    for _ in range(2):
        executor.run([old], [out])
    gpu.failing = name
    with pytest.raises(DeviceError, match=f"hand_written.*{name} failed with CUDA_ERROR_INVALID"):
        executor.run([new], [out])
    gpu.failing = None
    executor.run([new], [out])
    assert gpu.tensor_maps[gpu.launched[-1][2][1]][0] == new.data_ptr()


def test_an_output_is_refused_exactly_when_it_overlaps_another_argument(gpu):
    steps = (
        Step("hand_written", (Slot("input", n, 128),), (Slot("output", n, 128),)) for n in range(5)
    )
    executor = CudaExecutor(replace(PLAN, steps=tuple(steps)), gpu.driver)
    rng, memory, verdicts = random.Random(0), words(2048), set()
    for _ in range(100):
        starts = [16 * rng.randrange(100) for _ in range(10)]
        tensors = [memory[start : start + 32] for start in starts]
        overlaps = any(abs(starts[n] - other) < 32 for n in range(5, 10) for other in starts[:n])
        verdicts.add(overlaps)
        for _ in range(2):
            with pytest.raises(InputError, match="shares memory") if overlaps else nullcontext():
                executor.run(tensors[:5], tensors[5:])
    assert verdicts == {False, True}


def long_chain(length):
    slots = [Slot("arena", 256 * (n % 2), 128) for n in range(length - 1)]
    slots = [Slot("input", 0, 128), *slots, Slot("output", 0, 128)]
    steps = tuple(Step("hand_written", (a,), (b,)) for a, b in itertools.pairwise(slots))
    return replace(PLAN, steps=steps, arena_bytes=512)


def test_the_work_of_a_call_does_not_grow_with_its_kernels(gpu):
    def driver_calls(length):
        executor = CudaExecutor(long_chain(length), gpu.driver)
        tensors = [([words(32)], [words(32)]) for _ in range(3)]
        for pair in tensors:
            gpu.calls.clear(), gpu.launched.clear()
            executor.run(*pair)
            assert len(gpu.launched) == length
        return [name for name, _ in gpu.calls]

    assert driver_calls(3) == driver_calls(100)


def test_cublas_runs_between_graphs_with_the_precision_that_was_compiled(gpu, monkeypatch):
    plan, seen = long_chain(5), []
    matrices = tuple((slot, (1, 4, 4), (16, 4, 1)) for slot in (0, 0, 1))
    kernels = plan.kernels | {"library": KernelCode(b"", library=LibraryCall("tf32", matrices))}
    steps = (*plan.steps[:2], replace(plan.steps[2], kernel="library"), *plan.steps[3:])
    executor = CudaExecutor(replace(plan, kernels=kernels, steps=steps), gpu.driver)
    matmul = torch.backends.cuda.matmul
    monkeypatch.setattr(
        torch, "bmm", lambda *_, out: seen.append((len(gpu.launched), matmul.fp32_precision))
    )
    for _ in range(3):
        executor.run([words(32)], [words(32)])
    assert seen == [(2, "tf32"), (6, "tf32"), (10, "tf32")]
    assert matmul.fp32_precision != "tf32"


def test_cublas_follows_its_tensors_in_any_mode_and_keeps_none_alive():
    matrices = tuple((slot, (1, 4, 8), (32, 8, 1)) for slot in (0, 0, 1))
    matrices = ((0, (1, 4, 4), (32, 8, 1)), *matrices[1:])
    kernels = {"hand_written": KernelCode(b"", library=LibraryCall("f32", matrices))}
    executor = CudaExecutor(replace(PLAN, kernels=kernels), EmulatedDriver("sm_80"))
    sources, out = [torch.randn(4, 8) for _ in range(2)], torch.empty(4, 8)
    for source, is_inference in itertools.product(sources, (True, False)):
        with torch.inference_mode(is_inference):
            executor.run([source], [out.fill_(torch.nan)])
        torch.testing.assert_close(out, source[:, :4] @ source)
    storage = weakref.ref(out.untyped_storage())
    del out
    assert storage() is None


def test_plans_share_their_weights_their_code_and_the_arena_of_a_stream(gpu, monkeypatch):
    uploads = []
    monkeypatch.setattr(gpu.driver, "upload", lambda w: uploads.append(w) or w.clone())
    plan = chain(Slot("weight", 0, 128))
    executors = [
        CudaExecutor(replace(plan, weights=(plan.weights[0][:],)), gpu.driver) for _ in "ab"
    ]
    for executor in executors:
        executor.run([], [words(32)])
    assert (len(uploads), gpu.count("cuModuleLoadDataEx")) == (1, 1)
    assert gpu.launched[0][2][:2] == gpu.launched[2][2][:2]


def test_what_a_captured_graph_uses_is_never_freed(gpu, monkeypatch):
    monkeypatch.setattr(gpu.driver, "upload", torch.clone)

    def survives(is_captured):
        executor = CudaExecutor(chain(Slot("weight", 0, 128)), gpu.driver)
        for gpu.is_capturing in (False, False, is_captured):
            executor.run([], [words(32)])
        weight = weakref.ref(executor._loaded.weights[0])
        gpu.calls.clear()
        del executor
        gc.collect()
        assert not gpu.calls, "the collector may run during a capture, which a call would break"
        return weight() is not None

    assert not survives(is_captured=False)
    assert survives(is_captured=True)


def test_steps_are_timed_inside_one_graph(gpu, monkeypatch):
    log = mock.MagicMock()
    log.Event.return_value.elapsed_time.return_value = 2.0
    for name in ("Event", "CUDAGraph", "Stream", "stream", "current_stream", "current_blas_handle"):
        monkeypatch.setattr(torch.cuda, name, getattr(log, name))
    monkeypatch.setattr(gpu.driver, "launch", log.launch)
    executor = CudaExecutor(long_chain(2), gpu.driver)
    assert executor.time_steps([words(32)], [words(32)]) == [0.002, 0.002]
    order = ["capture_begin", *["record", "launch"] * 2, "record", "capture_end", "replay"]
    names = [name.rpartition(".")[2] for name, _, _ in log.mock_calls]
    assert [name for name in names if name in order] == order


def test_a_failed_driver_call_is_raised_with_its_log_and_the_context_is_popped(gpu):
    gpu.failing = "cuModuleLoadDataEx"
    with pytest.raises(DeviceError, match="failed with CUDA_ERROR_INVALID_PTX: ptxas: wrong"):
        CudaExecutor(PLAN, gpu.driver)
    assert gpu.calls[-1][0] == "cuCtxPopCurrent"
