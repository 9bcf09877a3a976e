"""Profiles of a generator: as it reads a prompt, and in the step after that."""

from typing import Any, NamedTuple

import torch

from mlirpipe.generation.prompts import Prompts
from mlirpipe.report.profile import Profile, profile_program
from mlirpipe.runtime.calls.entry import Entry
from mlirpipe.runtime.files.saved import Saved
from mlirpipe.runtime.program.arguments import Arguments
from mlirpipe.runtime.program.binding import sizes_for
from mlirpipe.runtime.program.generator import GeneratorSpec
from mlirpipe.runtime.torch.adapter import TORCH
from mlirpipe.runtime.torch.executor import CpuExecutor


class Profiles(NamedTuple):
    """The result of a generator's `profile`. Print it for the tables."""

    prompt: Profile
    """Of the encoder, if there is one. Of one token, if the model reads them one at a time."""
    step: Profile

    def __str__(self) -> str:
        return f"{self.prompt}\n\n{self.step}"


def profile(saved: Saved, compilation: Any, prompts: Prompts) -> Profiles:
    """With a `compilation`, the reports have the IR."""
    spec, variants = saved.generator, compilation.variants if compilation else []
    assert spec is not None
    programs = [variant.program for variant in variants] or saved.programs

    def position(inputs: list[torch.Tensor]) -> int:
        alike = (n for n, each in enumerate(programs) if len(each.inputs) == len(inputs))
        return next(n for n in alike if sizes_for(programs[n], inputs) is not None)

    def timed(part: str, inputs: list[torch.Tensor]) -> Profile:
        number, arguments = position(inputs), Arguments.of(tuple(inputs), {})
        name, modules = f"{part} of {saved.name}", variants[number].modules if variants else ()
        return profile_program(name, programs[number], arguments, "cpu", CpuExecutor, modules)

    sources = [torch.from_numpy(x).view(getattr(torch, dtype)) for dtype, x in prompts.sources]
    encoded = list(Entry(programs[position(sources)], TORCH).run(sources)) if sources else []
    width = prompts.packed.shape[1]
    first = step_inputs(spec, prompts, 1 if spec.states else width, width)
    step = step_inputs(spec, prompts, 1, min(width + 1, spec.context)) + encoded
    return Profiles(timed("The prompt", sources or first), timed("A step", step))


def step_inputs(spec: GeneratorSpec, prompts: Prompts, count: int, end: int) -> list[torch.Tensor]:
    """For reading the prompts' last `count` tokens up to the column `end`, with an empty cache."""
    tokens, starts = torch.tensor(prompts.packed[:, -count:]), torch.tensor(prompts.starts)
    shapes = [(x.shape[1], end + 1, x.shape[3]) for x in spec.keys_and_values]
    shapes += [x.shape[1:] for x in spec.states]
    cache = [
        torch.zeros(len(tokens), *shape, dtype=getattr(torch, layout.dtype))
        for shape, layout in zip(shapes, spec.keys_and_values + spec.states, strict=True)
    ]
    return [tokens, starts, *(torch.zeros(n, dtype=torch.uint8) for n in (end, 1)), *cache]
