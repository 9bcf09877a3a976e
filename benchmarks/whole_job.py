"""Times whole jobs from the start of their process, and gives their peak memory.

    python benchmarks/whole_job.py [PART ...] [--model NAME] [--inductor]

    chat        two replies of SmolLM2-1.7B under `torch.compile`, beside eager
    checkpoint  `mlirpipe compile hf:NAME` of that model, and the generator's first token
    llama-7b    `mlirpipe compile` of a seeded 7B Llama in bf16. It needs 45 GB of disk
    encode      `SentenceTransformer.encode` on 1,000 sentences, beside eager

Each job runs with an empty cache, and then again. The checkpoint is in Linux's page cache.

In `chat`, our share is all that the replies take beyond Dynamo's tracing and the time of the same
replies when nothing is left to compile. On a shared host it varies by a third from run to run. A
peak is that of the process or of its largest child.
"""

import compileall
import contextlib
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import publishing

CHAT_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
QUESTIONS = "Why is the sky blue?", "Explain to a child, in a few sentences, how a kite stays up."
THREADS, NEW_TOKENS, SENTENCES = 2, 24, 1000
STARTS = "empty cache", "second process"
_BF16_ERROR_LIMIT = 5e-2

Facts = dict[str, Any]


def in_process(job: Callable[..., Facts], cache: str, *words: object) -> Facts:
    """What `job` returns in a new process, with its `peak` in bytes."""
    settings = {"MLIRPIPE_CACHE_DIR": cache, "TORCHINDUCTOR_CACHE_DIR": f"{cache}/torch"}
    settings |= {"OMP_NUM_THREADS": str(THREADS), "JOB_STARTED": str(time.time())}
    command = [sys.executable, __file__, "--job", job.__name__, *map(str, words)]
    done = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(f"{job.__name__} failed with {done.returncode}:\n{done.stderr[-3000:]}")
    return json.loads(done.stdout.splitlines()[-1])


def starts(job: Callable[..., Facts], *words: object) -> Iterator[tuple[str, Facts]]:
    with tempfile.TemporaryDirectory() as cache:
        for start in STARTS:
            yield start, in_process(job, cache, *words)


def alone(job: Callable[..., Facts], *words: object) -> Facts:
    with tempfile.TemporaryDirectory() as cache:
        return in_process(job, cache, *words)


def _clock() -> float:
    return time.time() - float(os.environ["JOB_STARTED"])


def _peak() -> int:
    (line,) = (x for x in Path("/proc/self/status").read_text().splitlines() if "VmHWM" in x)
    return max(int(line.split()[1]), resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss) * 1024


def _resident(folder: str) -> int:
    """The bytes of this folder's mapped files that the process holds."""
    total, counts = 0, False
    for words in map(str.split, Path("/proc/self/smaps").read_text().splitlines()):
        if not words[0].endswith(":"):
            counts = words[-1].startswith(folder)
        elif counts and words[0] == "Rss:":
            total += int(words[1]) * 1024
    return total


def _packed() -> int:
    forms = getattr(sys.modules.get("mlirpipe.compiler.weights"), "_forms", {})
    return sum({form.data_ptr(): form.nbytes for form in forms.values()}.values())


def _gb(nbytes: float) -> str:
    return f"{nbytes / 1e9:.2f}"


def _tracing_seconds() -> float:
    import torch._dynamo.utils

    return torch._dynamo.utils.calculate_time_spent().get("entire_frame_compile", 0.0)


def download(name: str) -> Path:
    """The checkpoint's folder, which is read once."""
    from huggingface_hub import snapshot_download

    patterns = ["*.json", "*.txt", "*.jinja", "model*.safetensors"]
    folder = Path(name if os.path.isdir(name) else snapshot_download(name, allow_patterns=patterns))
    for path in folder.glob("*.safetensors"):
        with path.open("rb", buffering=0) as file:
            while file.read(1 << 24):
                pass
    return folder


def chat_job(name: str, backend: str) -> Facts:
    import pretrained
    import torch._dynamo

    tokenizer = pretrained.hf.AutoTokenizer.from_pretrained(name)
    model = pretrained.hf.AutoModelForCausalLM.from_pretrained(name).eval()

    def reply(question: str) -> list[int]:
        messages = [{"role": "user", "content": question}]
        prompt = tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_tensors="pt", return_dict=True
        )
        lengths = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
        return model.generate(**prompt, **lengths, do_sample=False)[0, -NEW_TOKENS:].tolist()

    times = [_clock()]
    if backend == "mlirpipe":
        model.compile(backend=backend, options={"freeze": True})
    elif backend == "inductor":
        model.compile(backend=backend)
    tokens = []
    for question in QUESTIONS * 2:
        tokens.append(reply(question))
        times.append(_clock())
    steady = times[4] - times[2]
    folder = os.path.dirname(os.path.realpath(next(download(name).glob("*.safetensors"))))
    return {
        "tokens": tokens[:2],
        "first": times[1],
        "second": times[2] - times[1],
        "rate": 2 * NEW_TOKENS / steady,
        "tracing": _tracing_seconds(),
        "rest": times[2] - times[0] - steady - _tracing_seconds(),
        "graphs": torch._dynamo.utils.counters["stats"]["unique_graphs"],
        "checkpoint": _resident(folder),
        "packed": _packed(),
    }


def chat(flags: Any) -> None:
    """Our share is all that the first two replies take beyond tracing and the same two again."""
    header = ["Engine", "First reply, s", "Second, s", "Dynamo's share, s", "Our share, s"]
    header += ["Graphs", "Tokens a second", "Peak, GB", "Beyond checkpoint and packed, GB"]
    table = publishing.Table("chat job", header)
    download(flags.model)

    def add(label: str, facts: Facts) -> None:
        if any(own[0] != its[0] for own, its in zip(facts["tokens"], eager["tokens"], strict=True)):
            raise SystemExit(f"{label} does not start its replies as eager does")
        times = [f"{facts[key]:.1f}" for key in ("first", "second", "tracing", "rest")]
        times[3] = times[3] if facts["packed"] else ""
        beyond = facts["peak"] - facts["checkpoint"] - facts["packed"]
        memory = _gb(facts["peak"]), _gb(beyond)
        table.add([label, *times, facts["graphs"], f"{facts['rate']:.1f}", *memory])

    add("eager", eager := alone(chat_job, flags.model, "eager"))
    for backend in ("mlirpipe", "inductor")[: 1 + flags.inductor]:
        for start, facts in starts(chat_job, flags.model, backend):
            add(f"{backend}, {start}", facts)


def compile_job(name: str, output: str) -> Facts:
    from mlirpipe.cli.main import main

    if status := main(["compile", f"hf:{name}", "-o", output]):
        raise SystemExit(status)
    return {"seconds": _clock(), "packed": os.path.getsize(output)}


def check_job(name: str, output: str) -> Facts:
    import pretrained
    import timing
    import torch

    import mlirpipe

    ids = torch.randint(1000, (1, 128), generator=torch.Generator().manual_seed(0))
    actual = mlirpipe.load(output)(ids)["last_hidden_state"]
    with torch.no_grad():
        expected = pretrained.hf.AutoModel.from_pretrained(name)(ids, use_cache=False)[0]
    return {"error": timing.check(name, [actual], [expected], _BF16_ERROR_LIMIT)}


def generator_job(name: str) -> Facts:
    import mlirpipe

    messages = [{"role": "user", "content": QUESTIONS[0]}]
    generator = mlirpipe.compile_generator(f"hf:{name}")
    stream = generator.chat(messages, max_new_tokens=NEW_TOKENS, do_sample=False)
    text, seconds = next(stream), _clock()
    forms = (form for plan in generator._saved.programs[0].plans for form in plan.weights)
    packed = sum({form.memory.ctypes.data: form.nbytes for form in forms}.values())
    return {"seconds": seconds, "text": text + "".join(stream), "packed": packed}


def _checkpoint_table(name: str) -> publishing.Table:
    return publishing.Table(name, ["Job", "Seconds", "Packed, GB", "Peak, GB", "Beyond packed, GB"])


def _add_start(table: publishing.Table, label: str, facts: Facts) -> None:
    memory = facts["packed"], facts["peak"], facts["peak"] - facts["packed"]
    table.add([label, f"{facts['seconds']:.1f}", *map(_gb, memory)])


def _compile_command(table: publishing.Table, name: str, count: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "model.mlp")
        with contextlib.closing(starts(compile_job, name, output)) as runs:
            for _, (start, facts) in zip(range(count), runs, strict=False):
                _add_start(table, f"`mlirpipe compile`, {start}", facts)
        print(f"The saved program is off by {alone(check_job, name, output)['error']:.0e}.")


def checkpoint(flags: Any) -> None:
    table = _checkpoint_table("checkpoint job")
    download(flags.model)
    _compile_command(table, flags.model, len(STARTS))
    texts = set()
    for start, facts in starts(generator_job, flags.model):
        texts.add(facts["text"])
        _add_start(table, f"the generator's first token, {start}", facts)
    if len(texts) > 1:
        raise SystemExit(f"the two starts reply differently: {texts}")


def llama_job(folder: str, layers: str) -> Facts:
    """Writes the checkpoint quickly: each matrix is another stretch of one random vector."""
    import torch
    import transformers
    from safetensors.torch import save_file

    config = transformers.LlamaConfig(num_hidden_layers=int(layers), dtype="bfloat16")
    config.save_pretrained(folder)
    with torch.device("meta"):
        shapes = transformers.LlamaForCausalLM(config).state_dict()
    torch.manual_seed(0)
    numbers = torch.randn(max(map(torch.numel, shapes.values())) + len(shapes))
    numbers, files = (numbers * config.initializer_range / 4).bfloat16(), {}
    for start, (key, meta) in enumerate(shapes.items()):
        weight = numbers[start : start + meta.numel()].view(meta.shape)
        files[key] = f"model-{start}.safetensors"
        save_file({key: weight + 1 if meta.dim() == 1 else weight}, f"{folder}/{files[key]}")
    index = {"metadata": {}, "weight_map": files}
    Path(folder, "model.safetensors.index.json").write_text(json.dumps(index))
    return {}


def llama_7b(flags: Any) -> None:
    table = _checkpoint_table("7B job")
    with tempfile.TemporaryDirectory() as folder:
        alone(llama_job, folder, flags.layers)
        _compile_command(table, folder, 1)


def encode_job(backend: str) -> Facts:
    import pretrained
    from sentence_transformers import SentenceTransformer

    model, texts = SentenceTransformer(pretrained.MINILM), pretrained.sentences(SENTENCES)
    loaded = _clock()
    if backend == "hf:NAME":
        import mlirpipe

        tokens = model.tokenizer(texts[:2], padding=True, return_tensors="pt")
        examples = {**tokens, "return_dict": True}
        model[0].auto_model.forward = mlirpipe.compile(f"hf:{pretrained.MINILM}", kwargs=examples)
    elif backend != "eager":
        import torch._dynamo

        torch._dynamo.config.specialize_float = True
        options = {"freeze": True} if backend == "mlirpipe" else None
        model.compile(backend=backend, options=options, dynamic=True)
    vectors = model.encode(texts)
    times = {"seconds": _clock(), "loaded": loaded, "tracing": _tracing_seconds()}
    return times | {"vectors": vectors.tolist()}


def encode(flags: Any) -> None:
    import timing
    import torch

    header = ["Engine", "Seconds", "Of which imports and loading", "Dynamo's share", "Peak, GB"]
    table = publishing.Table("encode job", header)

    def add(label: str, facts: Facts) -> None:
        timing.check(label, [facts["vectors"]], [torch.tensor(eager["vectors"])])
        times = (f"{facts[key]:.1f}" for key in ("seconds", "loaded", "tracing"))
        table.add([label, *times, _gb(facts["peak"])])

    alone(encode_job, "eager")  # It downloads the model, and reads the libraries from the disk.
    add("eager", eager := alone(encode_job, "eager"))
    ways = {"hf:NAME": "`mlirpipe.compile`", "mlirpipe": "`torch.compile`", "inductor": "Inductor"}
    for backend in list(ways)[: 2 + flags.inductor]:
        for start, facts in starts(encode_job, backend):
            add(f"{ways[backend]}, {start}", facts)


PARTS = {"chat": chat, "checkpoint": checkpoint, "llama-7b": llama_7b, "encode": encode}


def main() -> None:
    if sys.argv[1:2] == ["--job"]:
        print(json.dumps(globals()[sys.argv[2]](*sys.argv[3:]) | {"peak": _peak()}))
        return
    parser = publishing.command_line(__doc__, publishes=False)
    parser.add_argument("parts", nargs="*", metavar="PART", help="by default, all")
    parser.add_argument("--model", default=CHAT_MODEL, help="for `chat` and `checkpoint`")
    parser.add_argument("--layers", type=int, default=32, help="for `llama-7b`")
    parser.add_argument("--inductor", action="store_true", help="run it too, which takes minutes")
    flags = parser.parse_args()
    if unknown := set(flags.parts) - PARTS.keys():
        parser.error(f"there is no part {unknown.pop()}: use {', '.join(PARTS)}")
    # As pip does for an installed package.
    compileall.compile_dir(Path(__file__).parent.parent / "mlirpipe", quiet=1)
    for part in flags.parts or PARTS:
        PARTS[part](flags)


if __name__ == "__main__":
    main()
