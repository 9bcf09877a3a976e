"""Races a LoRA step of SmolLM2-135M, with checkpointing and varying lengths.

    python benchmarks/lora.py [--tokens N...] [--precisions bf16 f32] [--layers N] [--publish]
    python benchmarks/lora.py --parallel ddp|fsdp ...

A step is the forward and backward passes, and AdamW. Each round has another length, a little under
`--tokens`, and nothing may be compiled again. `--parallel` times nothing: it checks the gradients
of two processes against eager's in one.

On a CPU with no instructions for bf16, eager's and Inductor's bf16 matmuls are up to 40 times
slower than their f32 ones, and a step of 4,096 tokens takes them about 20 minutes.
"""

import argparse
import copy
import ctypes
import os
import statistics
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import peers
import peft
import pretrained
import publishing
import timing
import torch
import torch.distributed as dist
import transformers as hf
from peers import OURS
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

from mlirpipe.runtime.cpu.linker import linker

BACKENDS = {"Inductor": "inductor", OURS: "mlirpipe"}
RANK, WARM_UP_TOKENS, PROCESSES = 16, 256, 2
ERROR_LIMITS = {"f32": 1e-3, "bf16": 0.2}
"""For the gradients, against eager's in f32."""


def with_adapters(model: hf.PreTrainedModel) -> torch.nn.Module:
    """No adapter starts at zero, which would make half of the gradients zero too."""
    model.config.use_cache = False
    model.gradient_checkpointing_enable()
    config = peft.LoraConfig(r=RANK, target_modules="all-linear", task_type="CAUSAL_LM")
    torch.manual_seed(0)
    model = peft.get_peft_model(model, config).train()
    for weight in trained(model):
        torch.nn.init.normal_(weight, std=0.01)
    return model


def smollm(layers: int) -> torch.nn.Module:
    load = hf.AutoModelForCausalLM.from_pretrained
    return with_adapters(load(pretrained.SMOLLM, dtype=torch.float32, num_hidden_layers=layers))


def text(tokens: int) -> torch.Tensor:
    tokenizer = hf.AutoTokenizer.from_pretrained(pretrained.SMOLLM)
    prose = " ".join(pretrained.sentences(tokens // 8))
    return tokenizer(prose, return_tensors="pt").input_ids[:, :tokens]


def trained(model: torch.nn.Module) -> list[torch.nn.Parameter]:
    return [weight for weight in model.parameters() if weight.requires_grad]


def backpropagate(model: torch.nn.Module, ids: torch.Tensor, precision: str) -> None:
    ids = ids.clone()
    torch._dynamo.maybe_mark_dynamic(ids, 1)
    with torch.autocast("cpu", torch.bfloat16, enabled=precision == "bf16"):
        loss = model(input_ids=ids, labels=ids).loss
    loss.backward()


def gradients(model: torch.nn.Module, ids: torch.Tensor, precision: str) -> torch.Tensor:
    backpropagate(model, ids, precision)
    found = [w.grad.full_tensor() if isinstance(w, DTensor) else w.grad for w in trained(model)]
    model.zero_grad()
    return torch.cat([each.flatten() for each in found])


def peak_megabytes(run: Callable[[], object]) -> float:
    """How far the resident memory rises, from a process that holds no arena and no free pages."""
    linker()._free_arenas(2**63 - 1)
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # Linux then forgets the peak so far.
    before = _peak_kilobytes()
    run()
    return (_peak_kilobytes() - before) * 1024 / 1e6


def _peak_kilobytes() -> int:
    return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])


class Race:
    """The engines share one model, whose weights a learning rate of zero leaves as they are."""

    def __init__(self, model: torch.nn.Module, precision: str, engines: list[str]) -> None:
        torch.compiler.reset()
        self.precision, self.optimizer = precision, torch.optim.AdamW(trained(model), lr=0)
        self.models = {
            name: torch.compile(model, backend=BACKENDS[name]) if name in BACKENDS else model
            for name in engines
        }
        ids = text(WARM_UP_TOKENS)
        exact, self.errors = gradients(model, ids, "f32"), {}
        for name, each in self.models.items():
            # Without this, Inductor would leave all the layers in eager.
            with torch._dynamo.config.patch(
                skip_fwd_side_effects_in_bwd_under_checkpoint=name == "Inductor"
            ):
                found = gradients(each, ids, precision)
            self.errors[name] = timing.check(name, [found], [exact], ERROR_LIMITS[precision])
        self.step(OURS, ids)

    def step(self, name: str, ids: torch.Tensor) -> None:
        with torch.compiler.set_stance("fail_on_recompile"):
            backpropagate(self.models[name], ids, self.precision)
        self.optimizer.step()
        self.optimizer.zero_grad()

    def times(self, ids: torch.Tensor, rounds: int) -> timing.Times:
        times: timing.Times = {name: [] for name in self.models}
        for number in range(rounds):
            shorter = ids[:, : ids.shape[1] - 3 * number]
            for name in timing.in_turns(list(times), number):
                times[name].append(timing.seconds_of(partial(self.step, name, shorter)))
        return times

    def peaks(self, ids: torch.Tensor) -> list[float]:
        return [peak_megabytes(partial(self.step, name, ids)) for name in ("eager", OURS)]


def race(flags: argparse.Namespace) -> None:
    engines, model = ["eager", *BACKENDS], smollm(flags.layers)
    header = ["Layers", "Tokens", "Precision", *(f"{name}, s" for name in engines)]
    header += ["Against the faster", "Eager's peak, MB", "Ours, MB", "Eager's error", "Ours"]
    table = publishing.Table("lora", header)
    for precision in flags.precisions:
        contest = Race(model, precision, engines)
        for tokens in flags.tokens:
            times = contest.times(ids := text(tokens), flags.rounds)
            speedup = timing.speedup(times, OURS, timing.fastest_rival(times, OURS, engines[:-1]))
            row = [flags.layers, tokens, precision]
            row += [f"{statistics.median(times[name]):.2f}" for name in engines]
            row += [f"{speedup:.2f}x", *(f"{peak:.0f}" for peak in contest.peaks(ids))]
            table.add([*row, *(f"{contest.errors[name]:.0e}" for name in ("eager", OURS))])
    if flags.publish:
        table.publish()


def check_in_parallel(flags: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(_check_one_process, (flags, folder), PROCESSES)


def _check_one_process(rank: int, flags: argparse.Namespace, folder: str) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=PROCESSES)
    torch.set_num_threads(1)
    plain = smollm(flags.layers)
    model = copy.deepcopy(plain)
    if flags.parallel == "ddp":
        model = torch.nn.parallel.DistributedDataParallel(model)
    else:
        for part in (*model.base_model.model.model.layers, model):
            fully_shard(part)
    model, ids = torch.compile(model, backend="mlirpipe"), text(2 * max(flags.tokens))
    for precision in flags.precisions:
        for tokens in flags.tokens:
            shares = [ids[:, n * tokens : (n + 1) * tokens - 5 * n] for n in range(PROCESSES)]
            exact = sum(gradients(plain, share, "f32") for share in shares) / PROCESSES
            found = gradients(model, shares[rank], precision)
            error = timing.check(OURS, [found], [exact], ERROR_LIMITS[precision])
            print(f"process {rank}, {precision}, {tokens} tokens: error {error:.0e}", flush=True)
    dist.destroy_process_group()


def main() -> None:
    parser = publishing.command_line(__doc__)
    parser.add_argument("--tokens", nargs="+", type=int, default=[256, 4096])
    parser.add_argument("--precisions", nargs="+", choices=ERROR_LIMITS, default=[*ERROR_LIMITS])
    parser.add_argument("--layers", type=int, default=30)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--parallel", choices=["ddp", "fsdp"])
    flags = parser.parse_args()
    torch.set_num_threads(peers.THREADS)
    (check_in_parallel if flags.parallel else race)(flags)


if __name__ == "__main__":
    main()
