"""A result is the caller's to write, even if the compiler computed it from constants alone."""

import pytest
import torch
from eager import assert_same, tensors_in

import mlirpipe

FUNCTIONS = {
    "typed like the input": lambda x: torch.zeros(3, 4).type_as(x),
    "cut to the input": lambda x: torch.arange(16.0)[: x.shape[0]],
    "one of several pieces": lambda x: torch.arange(16.0).split([x.shape[0], 16 - x.shape[0]])[1],
    "complex": lambda x: torch.ones(16, dtype=torch.complex64)[: x.shape[0]],
    "cut by data": lambda x: torch.arange(16.0).narrow(0, 0, x.nonzero().shape[0]),
    "and its views": lambda x: (whole := torch.zeros(16), whole[:2], whole[1 : x.shape[0]]),
    "twice": lambda x: (torch.zeros(3),) * 2,
    "beside a view of the input": lambda x: (x.view_as(torch.zeros(x.shape)), x.expand_as(x)),
}


@pytest.mark.parametrize("through_dynamo", [False, True])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_writes_to_results_are_as_in_eager(name, through_dynamo):
    function = FUNCTIONS[name]
    if through_dynamo:
        torch.compiler.reset()
        compiled = torch.compile(function, backend="mlirpipe", dynamic=True)
    else:
        compiled = mlirpipe.compile(function, (torch.ones(4),), dynamic_shapes=True)
    for size in (4, 4, 6):
        outcomes = []
        for call in (compiled, function):
            result = call(x := torch.ones(size))
            for tensor in tensors_in(result):
                tensor += 5
            outcomes.append((result, x))
        assert_same(*outcomes)
