"""Weights are hashed once, packed in slabs, and mapped from the cache folder by later processes."""

import copy
import gc
import os
import pickle
import resource
import shutil
import signal
import time
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from eager import assert_same
from torch import nn

import mlirpipe
from mlirpipe.compiler import cache, constant_kernels, weights
from mlirpipe.errors import InputError
from mlirpipe.import_.graph import hashing, identity
from mlirpipe.index_ir import evaluate, transposing

X = torch.arange(-8.0, 8.0).sin().repeat(3, 4)


@pytest.fixture
def shelf(program_cache, monkeypatch):
    """The folder of weights, which takes those of 4 KiB and more."""
    monkeypatch.setattr(cache, "LEAST_WEIGHT_BYTES", 4096)
    monkeypatch.delenv("MLIRPIPE_WEIGHT_CACHE_GIB", raising=False)
    torch.compiler.reset()
    gc.collect()
    return program_cache.parent / "weights"


@pytest.fixture
def packed(monkeypatch):
    """The forms that constant kernels have computed."""
    shapes, write = [], evaluate.SlabEvaluator.write

    def counted(self, arguments, destination):
        shapes.append(destination.shape)
        write(self, arguments, destination)

    monkeypatch.setattr(evaluate.SlabEvaluator, "write", counted)
    return shapes


def layers():
    return nn.Sequential(nn.Linear(64, 100), nn.ReLU(), nn.Linear(100, 70))


@torch.no_grad()
def start(model, x=X):
    """Compiles and checks `model` as a new process would, with no forms in memory."""
    weights._forms.clear()
    compiled = mlirpipe.compile(model, (x,))
    assert_same(compiled(x), model(x))
    return compiled


def mapped_files(folder):
    gc.collect()
    paths = (line.split()[-1] for line in Path("/proc/self/maps").read_text().splitlines())
    return {Path(path) for path in paths if path.startswith(str(folder))}


def random_block(seed, nbytes=10_000):
    return cache.Block.of(np.random.default_rng(seed).integers(256, size=nbytes, dtype=np.uint8))


def store(key, block):
    cache.write_weight(key, len(block.memory), lambda memory: np.copyto(memory, block.memory))


def has(key, block):
    found = cache.read_weight(key, len(block.memory))
    return found is not None and np.array_equal(found.memory, block.memory)


@torch.no_grad()
def test_a_later_start_maps_the_weights_and_packs_none(shelf, packed, tmp_path):
    model = layers()
    first = start(model)
    assert len(packed) == len(list(shelf.iterdir())) == 2
    descriptors = len(os.listdir("/proc/self/fd"))
    second = start(model)
    assert len(packed) == 2 and mapped_files(shelf) >= set(shelf.iterdir())
    assert len(os.listdir("/proc/self/fd")) <= descriptors
    assert not any(file.stat().st_mode & 0o222 for file in shelf.iterdir())
    shutil.rmtree(shelf)
    second.save(tmp_path / "model.mlp")
    for each in (second, mlirpipe.load(tmp_path / "model.mlp"), pickle.loads(pickle.dumps(second))):
        assert torch.equal(each(X), first(X))
    del each, first, second
    gc.collect()
    assert str(shelf) not in Path("/proc/self/maps").read_text()


@torch.no_grad()
def test_a_warm_compile_hashes_each_weight_once(shelf, monkeypatch):
    model, hashed = layers(), Counter()
    start(model)

    def counted(blocks):
        hashed.update(block.ctypes.data for block in blocks)
        return hashing.hash_blocks(blocks)

    monkeypatch.setattr(identity, "hash_blocks", counted)
    start(model)
    assert [hashed[model[n].weight.data_ptr()] for n in (0, 2)] == [1, 1]


@pytest.mark.parametrize("freeze", [False, True])
@torch.no_grad()
def test_a_checkpoint_that_changes_with_its_size_and_date_is_packed_again(shelf, tmp_path, freeze):
    def check():
        model = nn.Linear(64, 100, bias=False)
        model.weight.data = torch.from_file(str(path), size=6400).view(100, 64)
        if not freeze:
            start(model)
            return
        torch.compiler.reset()
        weights._forms.clear()
        assert_same(torch.compile(model, backend="mlirpipe", options={"freeze": True})(X), model(X))

    path, other = tmp_path / "checkpoint", tmp_path / "other"
    for file in (path, other):
        file.write_bytes(torch.randn(6400).numpy().tobytes())
        os.utime(file, (1, 1))
    check()
    with path.open("r+b") as file:
        file.seek(4 * 3333)
        file.write(np.float32(50).tobytes())
    os.utime(path, (1, 1))
    check()
    other.replace(path)
    check()
    assert len(list(shelf.iterdir())) == 3


@torch.no_grad()
def test_a_weight_that_changes_while_it_is_packed_is_not_stored(shelf, monkeypatch):
    model, write = layers(), evaluate.SlabEvaluator.write
    original = copy.deepcopy(model)

    def disturbed(self, arguments, destination):
        model[0].weight.numpy()[5, 5] += 9
        write(self, arguments, destination)

    with monkeypatch.context() as patches:
        patches.setattr(evaluate.SlabEvaluator, "write", disturbed)
        with pytest.raises(InputError, match=r"'0\.weight' has changed"):
            start(model)
    start(original)


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.heads = nn.ModuleList([nn.Linear(64, 100, bias=False) for _ in range(2)])

    def forward(self, x, head):
        return self.heads[head](x)


@torch.no_grad()
def test_the_cache_does_not_stand_in_for_a_weight_that_changed_since_compile(shelf):
    model = TwoHeads()
    mlirpipe.compile(model, (X, 1))
    weights._forms.clear()
    compiled = mlirpipe.compile(model, (X, 0))
    model.heads[1].weight.zero_()
    with pytest.raises(InputError, match="has changed"):
        compiled(X, 1)


class ZeroPoints(nn.Module):
    def __init__(self):
        super().__init__()
        self.codes, self.zeros = (
            nn.Parameter(torch.randint(-8, 8, shape, dtype=torch.int8), requires_grad=False)
            for shape in ((64, 2, 32), (64, 2, 1))
        )
        self.scales = nn.Parameter(torch.rand(64, 2, 1))

    def forward(self, x, flag):
        y = x @ ((self.codes.int() - self.zeros.int()).float() * self.scales).view(64, 64).t()
        return y.relu() if flag else y


@torch.no_grad()
def test_a_later_program_does_not_take_the_range_of_changed_integers():
    compiled = mlirpipe.compile(model := ZeroPoints(), (X, True))
    expected = model(X, False)
    model.zeros.zero_()
    with pytest.raises(InputError, match="'zeros' has changed"):
        assert_same(compiled(X, False), expected, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize(
    "damage",
    [
        lambda own, _: own[:999] + bytes([own[999] ^ 64]) + own[1000:],
        lambda own, _: own[:5000],
        lambda own, _: own + b"\0",
        lambda own, _: b"",
        lambda own, _: bytes(len(own)),
        lambda _, other: other,
    ],
)
@pytest.mark.parametrize("can_map", [True, False])
def test_damage_is_found(shelf, monkeypatch, damage, can_map):
    if not can_map:
        monkeypatch.setattr(cache, "map_sealed", lambda _: None)
        monkeypatch.setattr(cache, "grants_lease", lambda _: False)
    own, other = random_block(0), random_block(1)
    store("own", own)
    store("other", other)
    assert has("own", own) and has("other", other)
    path = cache._path("own", "weights")
    damaged = damage(path.read_bytes(), cache._path("other", "weights").read_bytes())
    path.unlink()
    path.write_bytes(damaged)
    assert cache.read_weight("own", len(own.memory)) is None


def test_a_damaged_weight_is_packed_and_stored_again(shelf, packed):
    start(model := layers())
    path = next(shelf.iterdir())
    path.chmod(0o644)
    with path.open("r+b") as file:
        file.write(bytes(64))
    for _ in range(2):
        start(model)
        assert len(packed) == 3


def test_a_full_disk_loses_nothing(shelf):
    start(earlier := layers())
    before = {path: path.read_bytes() for path in shelf.iterdir()}
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    model, compiled = layers(), start(earlier)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, limits[1]))
    try:
        start(model)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert {path: path.read_bytes() for path in shelf.iterdir()} == before
    assert_same(compiled(X), earlier(X).detach())


def in_child(work):
    if (child := os.fork()) == 0:
        try:
            os._exit(0 if work() else 1)
        finally:
            os._exit(2)
    return child


def test_a_kill_while_writing_leaves_the_old_entry_alone(shelf):
    def killed():
        os.fchmod = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
        store("new", random_block(1))

    store("old", block := random_block(0))
    assert os.waitpid(in_child(killed), 0)[1] == signal.SIGKILL
    assert has("old", block) and len(list(shelf.iterdir())) == 1


def test_processes_that_write_the_same_weights_at_once_always_read_them_whole(shelf):
    blocks = {str(seed): random_block(seed, 200_000) for seed in range(3)}

    def work():
        held = []
        for key, block in [*blocks.items()] * 20:
            store(key, block)
            held.append((cache.read_weight(key, 200_000).memory, block.memory))
        return all(np.array_equal(*pair) for pair in held)

    assert [os.waitpid(child, 0)[1] for child in [in_child(work), in_child(work)]] == [0, 0]
    assert len(list(shelf.iterdir())) == 3 and all(has(*item) for item in blocks.items())


@pytest.mark.parametrize("limited_by", ["setting", "disk"])
def test_the_oldest_weights_make_room_but_not_those_in_use(shelf, monkeypatch, limited_by):
    def usage(_folder):
        return SimpleNamespace(free=4 * 45_000 - sum(f.stat().st_size for f in shelf.iterdir()))

    if limited_by == "disk":
        monkeypatch.setattr(shutil, "disk_usage", usage)
    else:
        monkeypatch.setenv("MLIRPIPE_WEIGHT_CACHE_GIB", str(45_000 / 2**30))
    blocks = {key: random_block(seed) for seed, key in enumerate("abcdefg")}
    for key in "abcdef":
        store(key, blocks[key])
    assert [key for key in blocks if has(key, blocks[key])] == list("abcd")
    for date, key in enumerate("acbd"):
        os.utime(cache._path(key, "weights"), (date, date))
    monkeypatch.setattr(cache, "_STARTED", time.time_ns() - 10**9)
    assert has("a", blocks["a"])
    store("huge", random_block(9, 46_000))
    store("g", blocks["g"])
    assert [key for key in blocks if has(key, blocks[key])] == list("abdg")


def test_the_limit_can_turn_it_off_and_must_be_a_number(shelf, monkeypatch):
    monkeypatch.setenv("MLIRPIPE_WEIGHT_CACHE_GIB", "0")
    start(model := layers())
    assert not shelf.exists()
    monkeypatch.setenv("MLIRPIPE_WEIGHT_CACHE_GIB", "4GB")
    with pytest.raises(InputError, match="MLIRPIPE_WEIGHT_CACHE_GIB must be a number"):
        start(model)


def test_weights_stay_in_memory_if_their_folder_cannot_be_made(shelf, packed):
    shelf.touch()
    start(model := layers())
    start(model)
    assert len(packed) == 4


class Int8Weights(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("codes", torch.randint(-128, 128, (101, 64), dtype=torch.int8))

    def forward(self, x):
        return x @ self.codes.float().t()


@pytest.mark.parametrize("kind", ["f32", "bf16", "odd bf16", "int8", "convolution"])
@torch.no_grad()
def test_slabs_of_any_size_pack_the_same_bytes(monkeypatch, kind):
    x = X[:, :63].clone() if kind == "odd bf16" else X
    model = nn.Linear(x.shape[1], 101)
    if "bf16" in kind:
        model, x = model.bfloat16(), x.bfloat16()
    elif kind == "int8":
        model = Int8Weights()
    elif kind == "convolution":
        model, x = nn.Conv2d(32, 35, 3), torch.randn(1, 32, 18, 18)
    recipes, get = [], weights.WeightStore.get
    monkeypatch.setattr(weights.WeightStore, "get", lambda s, r: recipes.append(r) or get(s, r))
    mlirpipe.compile(model, (x,))
    derived = {each.key: each for each in recipes if isinstance(each, weights.Derived)}
    assert derived
    for recipe in derived.values():
        operands = [weights.make(operand) for operand in recipe.operands]
        with monkeypatch.context() as patches:  # The reference shifts and adds a word's fields.
            patches.setattr(evaluate, "_whole_field", lambda _: None)
            (whole,) = evaluate.evaluate(recipe.kernel.graph, operands)
        for parts in (2, 7, 50):
            share = max(1, whole.numel() // (parts * torch.get_num_threads()))
            monkeypatch.setattr(evaluate, "_ELEMENTS_PER_THREAD", share)
            form = torch.full(whole.shape, 77, dtype=whole.dtype)
            evaluate.SlabEvaluator(recipe.kernel.graph).write(operands, form)
            torch.testing.assert_close(form, whole, atol=1e-7, rtol=0)


@pytest.mark.parametrize("quantize", ["int4", "int8", "bf16", None])
@torch.no_grad()
def test_compiled_constant_kernels_give_what_torch_does(monkeypatch, quantize):
    model = nn.Sequential(nn.Linear(75, 101), nn.BatchNorm1d(101), nn.Linear(101, 70)).eval()
    model[1].running_var.uniform_(0.5, 2)
    recipes, write = {}, weights.Derived.write
    with monkeypatch.context() as patches:
        patches.setattr(weights.Derived, "write", lambda r, x: write(recipes.setdefault(r, r), x))
        mlirpipe.compile(model, (torch.randn(3, 75),), quantize=quantize)
    monkeypatch.setattr(constant_kernels, "_OPS_WORTH_COMPILING", 1)
    kernels = {r: constant_kernels.ConstantKernel(r.kernel.source) for r in recipes}
    assert any(kernel._executor for kernel in kernels.values())
    for recipe, kernel in kernels.items():
        operands = list(map(weights.make, recipe.operands))
        (expected,) = evaluate.evaluate(kernel.graph, operands)
        kernel.write(operands, form := torch.full(expected.shape, 77, dtype=expected.dtype))
        torch.testing.assert_close(form, expected)


@pytest.mark.parametrize("shape", [(37, 4), (3, 16, 64), (5, 50, 24), (2, 3, 33, 48), (2, 15, 16)])
def test_a_native_transposition_copies_what_torch_does(monkeypatch, shape):
    monkeypatch.setattr(transposing, "_LEAST_ELEMENTS", 0)
    monkeypatch.setattr(transposing, "_TILES_PER_TASK", 3)
    *outer, rows, columns = shape
    source = torch.randn(*outer, columns + 1, rows + 3)[..., 1:, 2:-1].mT
    framed = torch.zeros(*outer, rows + 2, columns + 2)
    transposing.copy_into(framed[..., 1:-1, 1:-1], source)
    assert torch.equal(framed, nn.functional.pad(source, [1] * 4))


def test_a_hash_sees_every_piece_on_any_number_of_threads(monkeypatch):
    monkeypatch.setattr(hashing, "_PIECE_BYTES", 16)
    monkeypatch.setattr(hashing, "_RESIDENT_BYTES", 48)
    base = np.arange(70, dtype=np.uint8)
    blocks = [base, base[:0], base[:64], np.roll(base[:64], 16)]
    blocks += [base ^ (base == position) for position in range(70)]
    alone = [hashing.hash_blocks([block])[0] for block in blocks]
    assert len(set(alone)) == len(blocks)
    for threads in (1, 3):
        monkeypatch.setattr(torch, "get_num_threads", lambda threads=threads: threads)
        assert hashing.hash_blocks(blocks) == alone
