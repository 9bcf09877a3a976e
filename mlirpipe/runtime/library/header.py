"""The header of an exported library."""

import string
from collections.abc import Sequence

from mlirpipe.runtime.cpu.image import DTYPES
from mlirpipe.runtime.cpu.native.c_host import MAX_RANK, Status
from mlirpipe.runtime.program.program import Program, describe_call

_TEMPLATE = string.Template("""\
/* Written by mlirpipe. Link with:  cc app.c ${name}.o -lpthread -lm
 *
 * The model takes these arguments, whose tensors are its inputs, in order. s0, s1 and so on are
 * sizes that may differ from call to call.
$calls
 * The outputs are the tensors of its result, in order.
 */
#ifndef ${NAME}_H
#define ${NAME}_H

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

enum { ${NAME}_INPUTS = $inputs, ${NAME}_OUTPUTS = $outputs, ${NAME}_MAX_RANK = $rank };

enum {
$dtypes
};

/* Each function that returns one of these also sets *message after an error, unless message is
 * NULL. That text is never freed. */
enum {
$statuses
};

/* A tensor with no gaps, whose last dimension is contiguous. */
typedef struct {
  void *data;
  int32_t dtype;
  int32_t rank;
  int64_t shape[${NAME}_MAX_RANK];
} ${name}_tensor;

typedef struct ${name}_instance ${name}_instance;

/* Maps ${name}.weights, and checks it whole. Instances and processes share its pages, and each
 * instance has a state of its own. */
int ${name}_open(const char *weights, ${name}_instance **model, const char **message);

/* The threads of each call, the caller among them. 0, the default, is one for each usable CPU. */
void ${name}_set_threads(${name}_instance *model, int threads);

/* Fills in all of the outputs, with new memory. An input that the model writes is changed in
 * place. Several threads may call it at once; they take turns if the model has state. */
int ${name}_run(${name}_instance *model, const ${name}_tensor inputs[], ${name}_tensor outputs[],
    const char **message);

/* Calls free() on the data of each. To keep one, set its data to NULL first. */
void ${name}_free_outputs(${name}_tensor outputs[]);

/* Puts the state back to what it was when the model was exported. */
void ${name}_reset(${name}_instance *model);

/* With the last instance, the library's threads end and its memory is freed. */
void ${name}_close(${name}_instance *model);

#ifdef __cplusplus
}
#endif
#endif
""")


def header_for(programs: Sequence[Program], name: str) -> str:
    prefix = name.upper()
    dtypes = {each.upper(): code | bits << 8 for each, (code, bits) in DTYPES.items()}
    return _TEMPLATE.substitute(
        name=name,
        NAME=prefix,
        calls="\n".join(dict.fromkeys(f" *   {_as_comment(each)}" for each in programs)),
        inputs=len(programs[0].inputs),
        outputs=len(programs[0].outputs),
        rank=MAX_RANK,
        dtypes=",\n".join(f"  {prefix}_{each} = {number}" for each, number in dtypes.items()),
        statuses=",\n".join(f"  {prefix}_{each.name} = {each.value}" for each in Status),
    )


def _as_comment(program: Program) -> str:
    """A string among the arguments must not end the comment."""
    assert program.signature is not None
    text = describe_call(program.signature.arguments, program.signature.keywords, program.inputs)
    if program.guards:
        text += f", where {' and '.join(dict.fromkeys(each.text for each in program.guards))}"
    return " ".join(text.split()).replace("*/", "* /").replace("/*", "/ *")
