"""A generator's calls as it reads a prompt and in the step after that, and their profiles."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from mlirpipe.compiler import targets
from mlirpipe.generation.prompts import Prompts
from mlirpipe.report.profile import Profile, profile_program
from mlirpipe.runtime.files.saved import Saved, to_stored
from mlirpipe.runtime.program.arguments import Arguments
from mlirpipe.runtime.program.binding import sizes_for
from mlirpipe.runtime.program.generator import GeneratorSpec
from mlirpipe.runtime.program.program import Program

Inputs = list[torch.Tensor]


class Profiles(NamedTuple):
    """The result of a generator's `profile`. Print it for the tables."""

    prompt: Profile
    """Of the encoder, if there is one. Of one token, if the model reads them one at a time."""
    step: Profile

    def __str__(self) -> str:
        return f"{self.prompt}\n\n{self.step}"


def profile(saved: Saved, compilation: Any, prompts: Prompts, emulate: bool) -> Profiles:
    """With a `compilation`, the reports have the IR."""
    on_device = saved.target != "cpu" and not emulate
    variants = compilation.variants if compilation and not on_device else []
    programs: Sequence[Program] = [each.program for each in variants]
    programs = programs or (to_stored(saved) if on_device else saved).programs
    executor_for = None if emulate else targets.resolve(saved.target).executor

    def timed(part: str, inputs: Inputs) -> Profile:
        number = serving(programs, inputs)
        arguments = Arguments.of(tuple(x.cuda() if on_device else x for x in inputs), {})
        name, modules = f"{part} of {saved.name}", variants[number].modules if variants else ()
        return profile_program(
            name, programs[number], arguments, saved.target, executor_for, modules
        )

    return Profiles(*map(timed, ("The prompt", "A step"), usual_calls(saved, prompts)))


def serving(programs: Sequence[Program], inputs: Inputs) -> int:
    """The position of the first program for these inputs, or else their count."""
    alike = (n for n, each in enumerate(programs) if len(each.inputs) == len(inputs))
    return next((n for n in alike if sizes_for(programs[n], inputs) is not None), len(programs))


def usual_calls(saved: Saved, prompts: Prompts) -> tuple[Inputs, Inputs]:
    """The inputs for reading the prompts, and for the next step. Their caches hold zeros."""
    spec, width = saved.generator, prompts.packed.shape[1]
    assert spec is not None
    inputs = functools.partial(_step_inputs, spec, prompts, saved.target != "cpu")
    step = inputs(1, min(width + 1, spec.context))
    if not spec.cache.sources:
        return inputs(1 if spec.cache.states else width, width), step
    sources = [torch.from_numpy(x).view(getattr(torch, dtype)) for dtype, x in prompts.sources]
    return sources, step


def _step_inputs(
    spec: GeneratorSpec, prompts: Prompts, is_for_gpu: bool, count: int, end: int
) -> Inputs:
    tokens, starts = torch.tensor(prompts.packed[:, -count:]), torch.tensor(prompts.starts)
    source = prompts.sources[0][1].shape[1] if prompts.sources else 0
    cache = [
        (torch.ones if dtype == "bool" else torch.zeros)(shape, dtype=getattr(torch, dtype))
        for dtype, shape in spec.cache.shapes(len(tokens), end + 1, source)
    ]
    marks = [torch.zeros(n, dtype=torch.uint8) for n in (end, 1)]
    return [tokens, starts, *marks, *[torch.tensor(end - count)] * is_for_gpu, *cache]
