"""The header of an exported library."""

import string
from collections.abc import Sequence

from mlirpipe.runtime.cpu.image import DTYPES
from mlirpipe.runtime.cpu.native.arguments import MAX_RANK
from mlirpipe.runtime.cpu.native.c_host import Status
from mlirpipe.runtime.loop.records import LISTS, REALS, Settings
from mlirpipe.runtime.program.program import Program, describe_call

_TEMPLATE = """\
/* Written by mlirpipe. Link with:  cc app.c ${name}.o -lpthread -lm
 *
${about} */
#ifndef ${NAME}_H
#define ${NAME}_H

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Each function that returns one of these also sets *message after an error, unless message is
 * NULL. That text is never freed. */
enum {
$statuses
};

$types
typedef struct ${name}_instance ${name}_instance;

/* Maps ${name}.weights, and checks it whole. Instances and processes share its pages, and each
 * instance has a state of its own. */
int ${name}_open(const char *weights, ${name}_instance **model, const char **message);

/* The threads of each call, the caller among them. 0, the default, is one for each usable CPU. */
void ${name}_set_threads(${name}_instance *model, int threads);

$functions
/* With the last instance, the library's threads end and its memory is freed. */
void ${name}_close(${name}_instance *model);

#ifdef __cplusplus
}
#endif
#endif
"""
_OF_PROGRAMS = {
    "about": """\
 * The model takes these arguments, whose tensors are its inputs, in order. s0, s1 and so on are
 * sizes that may differ from call to call.
$calls
 * The outputs are the tensors of its result, in order.
""",
    "types": """\
enum { ${NAME}_INPUTS = $inputs, ${NAME}_OUTPUTS = $outputs, ${NAME}_MAX_RANK = $rank };

enum {
$dtypes
};

/* A tensor with no gaps, whose last dimension is contiguous. */
typedef struct {
  void *data;
  int32_t dtype;
  int32_t rank;
  int64_t shape[${NAME}_MAX_RANK];
} ${name}_tensor;
""",
    "functions": """\
/* Fills in all of the outputs, with new memory. An input that the model writes is changed in
 * place. Several threads may call it at once; they take turns if the model has state. */
int ${name}_run(${name}_instance *model, const ${name}_tensor inputs[], ${name}_tensor outputs[],
    const char **message);

/* Calls free() on the data of each. To keep one, set its data to NULL first. */
void ${name}_free_outputs(${name}_tensor outputs[]);

/* Puts the state back to what it was when the model was exported. */
void ${name}_reset(${name}_instance *model);
""",
}
_OF_GENERATORS = {
    "about": " * The model generates tokens. Tokenising is left to the caller.\n",
    "types": """\
/* These mean what they do in transformers' generate. A list of tokens ends with -1, or is NULL. */
typedef struct {
$settings
} ${name}_settings;
""",
    "functions": """\
/* Those of the model's generation config. */
void ${name}_default_settings(${name}_settings *settings);

/* Continues the prompt, or for an encoder-decoder answers it. Calls on_token with each new token,
 * the one that ends the text too, and stops if that returns anything but 0. NULL settings are the
 * defaults. What a prompt shares with the text of the last call is not read again. Threads take
 * turns, so on_token must not call this on the same instance. */
int ${name}_generate(${name}_instance *model, const int64_t prompt[], int64_t count,
    const ${name}_settings *settings, int (*on_token)(int64_t token, void *user), void *user,
    const char **message);
""",
}


def generator_header(name: str) -> str:
    kinds = dict.fromkeys(REALS, "double ") | dict.fromkeys(LISTS, "const int64_t *")
    fields = (f"  {kinds.get(each, 'int64_t ')}{each};" for each in Settings.__annotations__)
    return _header(_OF_GENERATORS, name, settings="\n".join(fields))


def _header(parts: dict[str, str], name: str, **values: object) -> str:
    prefix = name.upper()
    statuses = ",\n".join(f"  {prefix}_{each.name} = {each.value}" for each in Status)
    template = string.Template(string.Template(_TEMPLATE).safe_substitute(parts))
    return template.substitute(values, name=name, NAME=prefix, statuses=statuses)


def header_for(programs: Sequence[Program], name: str) -> str:
    prefix = name.upper()
    dtypes = {each.upper(): code | bits << 8 for each, (code, bits) in DTYPES.items()}
    return _header(
        _OF_PROGRAMS,
        name,
        calls="\n".join(dict.fromkeys(f" *   {_as_comment(each)}" for each in programs)),
        inputs=len(programs[0].inputs),
        outputs=len(programs[0].outputs),
        rank=MAX_RANK,
        dtypes=",\n".join(f"  {prefix}_{each} = {number}" for each, number in dtypes.items()),
    )


def _as_comment(program: Program) -> str:
    """A string among the arguments must not end the comment."""
    assert program.signature is not None
    text = describe_call(program.signature.arguments, program.signature.keywords, program.inputs)
    if program.guards:
        text += f", where {' and '.join(dict.fromkeys(each.text for each in program.guards))}"
    return " ".join(text.split()).replace("*/", "* /").replace("/*", "/ *")
