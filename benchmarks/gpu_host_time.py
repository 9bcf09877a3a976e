"""The host's time for models compiled for a GPU, against a stand-in for the driver.

    python benchmarks/gpu_host_time.py [inference] [decoding] [training]

It counts the CPU time inside mlirpipe's programs: guards, allocating outputs, and the launcher. It
leaves out the driver's own work, and what torch and transformers do around a program.
Tensors are on the CPU and nothing is computed. Layers are narrow, so that they compile
quickly, which leaves no matmul to cuBLAS.
"""

import itertools
import statistics
import time
from unittest import mock

import publishing
import torch
import transformers
from gpu_stand_in import StandIn
from torch._C._dynamo.guards import _empty_strided_cpu

from mlirpipe.runtime.calls.program_set import ProgramSet
from mlirpipe.runtime.gpu import executors
from mlirpipe.runtime.gpu.launcher import CudaExecutor
from mlirpipe.runtime.gpu.switching import switching

WARM_UPS, ROUNDS = 4, 100
NARROW = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 2, "vocab_size": 64}


def compiled(model, **options):
    # `emulate` has CPU tensors traced as CUDA's are. The stand-in then replaces the emulator.
    options |= {"target": "sm_90a", "emulate": True, "fallback": False}
    model.bfloat16().compile(backend="mlirpipe", options=options)
    return model


def inference():
    bert = transformers.BertModel(transformers.BertConfig(**NARROW))
    model = compiled(bert.eval(), freeze=True)
    tokens = torch.ones(1, 128, dtype=torch.long)
    return torch.no_grad()(lambda: model(tokens))


def decoding():
    """A token of a Llama of 32 layers. The default cache grows, so no sizes come twice."""
    config = transformers.LlamaConfig(num_hidden_layers=32, **NARROW)
    model = compiled(transformers.LlamaForCausalLM(config).eval())
    states = torch.zeros(1, 2, 8, 64, dtype=torch.bfloat16)
    cache = transformers.DynamicCache([(states, states)] * 32)
    for layer in cache.layers:
        for tensor in (layer.keys, layer.values):
            torch._dynamo.maybe_mark_dynamic(tensor, 2)
    token = torch.ones(1, 1, dtype=torch.long)
    return torch.no_grad()(lambda: model(token, past_key_values=cache))


def training():
    """The forward and backward passes of a BERT of 12 layers."""
    config = transformers.BertConfig(**NARROW, problem_type="single_label_classification")
    model = compiled(transformers.BertForSequenceClassification(config))
    tokens, labels = (torch.ones(x, dtype=torch.long) for x in [(2, 128), 2])

    def step():
        model.zero_grad()
        model(tokens, labels=labels).loss.backward()

    return step


def seconds_of(function, *arguments):
    start, result = time.thread_time(), function(*arguments)
    return time.thread_time() - start, result


def microseconds(step) -> list[float]:
    """Medians: inside mlirpipe, for the whole step, and for torch to allocate the results."""
    run, own, layouts, rows = ProgramSet._run, [], [], []

    def executor_for(plan, _emulate, waits=True):
        return switching(plan, lambda each: CudaExecutor(each, driver, waits))

    def compiling(programs, contents, key, inputs, *rest):
        given = list(inputs)
        with stand_in.installed():  # Not for longer, since Dynamo trips over its mocks.
            results = run(programs, contents, key, inputs, *rest)
        for result in results if isinstance(results, tuple) else ():
            if torch.is_tensor(result) and not any(result is each for each in given):
                layouts.append((tuple(result.shape), result.stride(), result.dtype))
        return results

    def timed(*arguments):
        seconds, results = seconds_of(run, *arguments)
        own.append(seconds)
        return results

    with (stand_in := StandIn(records=False)).installed() as driver:
        pass
    with mock.patch.object(executors, "executor_for", executor_for):
        with mock.patch.object(ProgramSet, "_run", compiling):
            for _ in range(WARM_UPS):
                layouts.clear()
                step()
        with mock.patch.object(ProgramSet, "_run", timed), stand_in.installed():
            for _ in range(ROUNDS):
                own.clear()
                whole = seconds_of(step)[0]
                allocating = seconds_of(list, itertools.starmap(_empty_strided_cpu, layouts))[0]
                rows.append((sum(own), whole, allocating))
    return [statistics.median(column) * 1e6 for column in zip(*rows, strict=True)]


def main() -> None:
    torch.set_num_threads(1)
    cases = {case.__name__: case for case in (inference, decoding, training)}
    parser = publishing.command_line(__doc__, publishes=False)
    parser.add_argument("cases", nargs="*", default=list(cases))
    for name in parser.parse_args().cases:
        own, whole, allocating = microseconds(cases[name]())
        print(
            f"{name}: {own:.0f} us of {whole:.0f}; torch allocates its results in {allocating:.0f}"
        )


if __name__ == "__main__":
    main()
