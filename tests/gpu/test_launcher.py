import contextlib
import ctypes
import inspect
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from cuda.bindings import driver as api
from ptx_programs import plan_of, words

from mlirpipe.errors import InputError, OutOfRangeError
from mlirpipe.runtime.gpu.driver import CudaDriver, DeviceError, attached_architecture
from mlirpipe.runtime.gpu.emulator import EmulatedDriver
from mlirpipe.runtime.gpu.launcher import CudaExecutor
from mlirpipe.runtime.plan import Slot, Step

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


@pytest.fixture
def bindings(monkeypatch):
    """Stands in for the driver's library, and holds each call to the real binding's signature."""
    state = SimpleNamespace(calls=[], failing=None, stream=7)
    results = {
        "cuDeviceGet": 0,
        "cuDevicePrimaryCtxRetain": "context",
        "cuDriverGetVersion": 12080,
        "cuDeviceGetAttribute": 9,
        "cuModuleLoadData": "module",
        "cuModuleGetFunction": "function",
        "cuFuncGetAttribute": 256,
    }
    others = "cuInit cuCtxPushCurrent cuCtxPopCurrent cuFuncSetAttribute cuLaunchKernel"

    def stand_in(name):
        signature = inspect.signature(getattr(api, name))

        def call(*arguments):
            state.calls.append((name, signature.bind(*arguments).arguments))
            failed = name == state.failing
            status = api.CUresult.CUDA_ERROR_INVALID_PTX if failed else api.CUresult.CUDA_SUCCESS
            return (status, results[name]) if name in results else (status,)

        return call

    for name in [*results, *others.split(), "cuModuleUnload"]:
        monkeypatch.setattr(api, name, stand_in(name))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device", lambda _: contextlib.nullcontext())
    monkeypatch.setattr(
        torch.cuda, "current_stream", lambda _: SimpleNamespace(cuda_stream=state.stream)
    )
    return state


def real_driver():
    driver = CudaDriver(torch.device("cuda", 0))
    assert driver.limits[:2] == (99, (12, 8))
    driver.device, driver.limits = torch.device("cpu"), driver.limits._replace(shared_bytes=99_000)
    return driver


def test_the_driver_gets_the_pointers_and_the_stream_of_each_call(bindings):
    plan = with_launch(grid=(2, 3, 4), dynamic_shared_bytes=60_000, arguments=(1, 0))
    code = replace(plan.kernels["hand_written"], checks=())
    executor = CudaExecutor(replace(plan, kernels={"hand_written": code}), real_driver())
    source, out = words(32), words(32)
    bindings.stream = 11
    executor.run([source], [out])
    calls = dict(bindings.calls)
    assert calls["cuModuleLoadData"]["image"] == code.code + b"\0"
    assert calls["cuFuncSetAttribute"]["value"] == 60_000
    launch = calls["cuLaunchKernel"]
    assert [launch[f"gridDim{axis}"] for axis in "XYZ"] == [2, 3, 4]
    assert (launch["blockDimX"], launch["sharedMemBytes"]) == (32, 60_000)
    assert int(launch["hStream"]) == 11
    assert launch["kernelParams"] == ((out.data_ptr(), source.data_ptr()), (ctypes.c_void_p,) * 2)
    del executor
    assert "cuModuleUnload" in dict(bindings.calls)


def test_a_failed_driver_call_is_raised_and_the_context_is_popped(bindings):
    bindings.failing = "cuModuleLoadData"
    driver = real_driver()
    with pytest.raises(DeviceError, match="cuModuleLoadData failed with CUDA_ERROR_INVALID_PTX"):
        CudaExecutor(PLAN, driver)
    assert bindings.calls[-1][0] == "cuCtxPopCurrent"
