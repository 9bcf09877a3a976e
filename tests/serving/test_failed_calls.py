"""A call that fails leaves the program, its state and the process as they were."""

import copy
import os
import signal
import threading
import time
from pathlib import Path

import pytest
import torch
from eager import assert_near, assert_same
from test_threads_and_forks import in_a_child
from torch import nn

import mlirpipe


def resident_megabytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) // 256


def products(x):
    return (x @ x.T).relu() @ x


def test_after_a_call_that_is_too_large_others_work():
    compiled = mlirpipe.compile(products, (torch.randn(8, 16),), dynamic_shapes=True)
    for rows in (1_000_000, 2**31, 2**45):
        with pytest.raises((MemoryError, RuntimeError)):
            compiled(torch.zeros(1, 16).expand(rows, 16))
        x = torch.randn(700, 16)
        assert_near(compiled(x), products(x))


def test_the_memory_of_one_large_call_is_given_back():
    small = torch.randn(8, 16)
    compiled = mlirpipe.compile(products, (small,), dynamic_shapes=True)
    compiled(torch.randn(6000, 16))
    held = resident_megabytes()
    for _ in range(600):
        compiled(small)
    assert held - resident_megabytes() > 100


class Cached(nn.Module):
    def __init__(self, breaks):
        super().__init__()
        self.table, self.breaks = nn.Embedding(10, 4).requires_grad_(False), breaks
        self.register_buffer("calls", torch.zeros(()))
        self.register_buffer("keys", torch.randn(8, 4))
        self.register_buffer("places", torch.zeros(6))

    def forward(self, token, at):
        self.calls += 1
        scale = torch.special.i0e(self.calls) if self.breaks else self.calls
        hidden = self.table(token) * scale
        self.keys.index_copy_(0, at, hidden)
        self.places[at] = self.calls
        return self.keys.sum(0) + self.places.sum() + self.calls


@pytest.mark.parametrize("breaks", [False, True], ids=["one plan", "across a fallback"])
@pytest.mark.parametrize("way", ["compile", "torch.compile", "sm_80"])
def test_a_bad_index_changes_no_state(way, breaks):
    eager, first = Cached(breaks), (torch.tensor([0]), torch.tensor([0]))
    if way == "torch.compile":
        torch._dynamo.reset()
        compiled = torch.compile(copy.deepcopy(eager), backend="mlirpipe")
    else:
        options = {"target": way, "emulate": True} if way == "sm_80" else {}
        compiled = mlirpipe.compile(copy.deepcopy(eager), first, **options)
    for token, at in ((3, 1), (10, 2), (4, 8), (5, 6), (-1, 0), (2, 5), (2, -9), (7, 3)):
        args = torch.tensor([token]), torch.tensor([at])
        if token in range(10) and at in range(6):
            assert_same(compiled(*args), eager(*args))
            continue
        with pytest.raises(IndexError):
            compiled(*args)


def test_an_interrupt_leaves_no_error_for_the_next_call():
    model = nn.Sequential(nn.Embedding(100, 256), nn.Linear(256, 512)).requires_grad_(False)
    good = torch.randint(100, (2000,))
    compiled, bad = mlirpipe.compile(model, (good,)), good + 100
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        for _ in range(5):
            with pytest.raises((KeyboardInterrupt, IndexError)):
                try:
                    signal.setitimer(signal.ITIMER_REAL, 0.001)
                    compiled(bad)
                finally:
                    signal.setitimer(signal.ITIMER_REAL, 0)
            assert_near(compiled(good), model(good))
    finally:
        signal.signal(signal.SIGALRM, previous)


def test_a_loop_that_never_ends_can_be_interrupted():
    def count_down(n):
        return torch.while_loop(lambda n: n != 0, lambda n: (n - 1,), (n,))[0]

    compiled = mlirpipe.compile(count_down, (torch.tensor(3),))
    timer = threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGUSR1))
    previous = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            timer.start()
            compiled(torch.tensor(-1))
    finally:
        signal.signal(signal.SIGUSR1, previous)
    assert compiled(torch.tensor(5)) == 0


def test_a_fork_during_another_threads_first_call():
    model, x = nn.Sequential(nn.Linear(16, 32), nn.LayerNorm(32)).eval(), torch.randn(4, 16)
    for attempt in range(4):
        compiled = mlirpipe.compile(model, (x,))
        (first := threading.Thread(target=compiled, args=(x,))).start()
        time.sleep(attempt * 0.0002)
        assert in_a_child(lambda compiled=compiled: assert_near(compiled(x), model(x))) == 0
        first.join()
