"""Eager's answers at the edges: integers, NaN and infinity, borders, ties and long sums."""

import itertools
import math

import pytest
import torch
from eager import assert_same, check
from slow_cases import slow, slow_after
from torch.nn import functional

import mlirpipe

INTEGERS = [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
SPECIAL = [
    math.nan,
    math.inf,
    -math.inf,
    0.0,
    -0.0,
    1.0,
    -1.0,
    0.5,
    -2.5,
    3.5,
    0.1,
    1e-30,
    -1e30,
    100.0,
]
UNARY = """abs neg sign signbit sqrt rsqrt reciprocal exp exp2 expm1 log log2 log10 log1p erf erfc
sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh sigmoid logit floor ceil round trunc
frac isnan isinf isfinite nan_to_num angle relu logical_not"""
ACTIVATIONS = """relu6 leaky_relu elu selu silu mish softplus softsign hardtanh hardsigmoid
hardswish logsigmoid tanhshrink softshrink hardshrink"""
BINARY = """add sub mul div floor_divide pow maximum minimum fmax fmin copysign atan2 hypot xlogy
logaddexp heaviside eq ne lt ge logical_and"""


def extremes(dtype):
    low, high = torch.iinfo(dtype).min, torch.iinfo(dtype).max
    return torch.tensor([low, low + 1, -7, -2, -1, 0, 1, 2, 3, 7, 64, high - 1, high]).to(dtype)


def each(names, home=torch):
    return lambda *inputs: {name: getattr(home, name)(*inputs) for name in names.split()}


@pytest.mark.parametrize("dtype", slow_after(2, INTEGERS))
def test_integer_arithmetic_wraps_and_rounds_as_in_eager(dtype):
    def function(x, y, divisor):
        names = "add sub mul lt ge maximum bitwise_xor true_divide"
        shifts = x << y, x >> y
        quotients = (
            x // divisor,
            x.div(divisor, rounding_mode="trunc"),
            x % divisor,
            x.fmod(divisor),
        )
        scalars = x + 200, 3 - x, x * 0.5, x > 100, x // 3, x % 5, x**3, x.clamp(2, 100)
        return (
            each(names)(x, y),
            shifts,
            quotients,
            scalars,
            -x,
            x.abs(),
            ~x,
            x.sign(),
            x.sum(),
            x.max(),
        )

    values = extremes(dtype)
    divisors = values[(values != 0) & (values != -1) | (values == 255)]
    check(function, values[:, None], values, divisors)


def test_integer_division_never_traps():
    least = torch.tensor([torch.iinfo(torch.int64).min, 7])
    compiled = mlirpipe.compile(lambda x, y: (x // y, x % y), (least, least), fallback=False)
    assert [part.tolist() for part in compiled(least, torch.tensor([-1, -1]))] == [
        [least[0], -7],
        [0, 0],
    ]
    with pytest.raises(mlirpipe.Error, match="division by zero"):
        compiled(least, torch.tensor([1, 0]))


def test_integer_powers():
    check(torch.pow, torch.arange(-3, 4)[:, None], torch.tensor([-3, -2, 0, 1, 5, 39]))


def test_casts_and_promotion_between_all_dtypes():
    dtypes = [torch.bool, *INTEGERS, torch.float16, torch.bfloat16, torch.float32, torch.float64]

    def function(*tensors):
        sums = [
            left + right for left, right in itertools.combinations(tensors[::2] + tensors[1:2], 2)
        ]
        return sums, [tensor.to(dtype) for tensor in tensors for dtype in dtypes]

    values = torch.tensor([0, 1, -1, 2.75, -3.5, 127, 200, 0.25])
    check(
        function,
        *[values.to(d) if d.is_floating_point else values.long().to(d) for d in dtypes],
        rtol=0,
        atol=0,
    )


def test_bool_arithmetic_and_reductions():
    def function(x, y):
        reductions = x.sum(0), x.prod(1), x.any(1), x.all(0), x.amax(0), x.cumsum(1), x.max(1)
        return x + y, x * y, x ^ y, ~x, x < y, x / y, torch.minimum(x, y), reductions

    check(function, torch.rand(5, 300) > 0.1, torch.rand(300) > 0.5)


@pytest.mark.parametrize(
    "dtype", [torch.float32, slow(torch.float64), torch.bfloat16, slow(torch.float16)]
)
def test_special_values_through_math_functions(dtype):
    def function(x):
        return each(UNARY)(x), each(ACTIVATIONS, functional)(x), x.clamp(-1, 1), x**0.5, x**-1, 2**x

    check(function, torch.tensor(SPECIAL, dtype=dtype))


def test_special_values_through_binary_functions():
    def function(x, y):
        modest = x.where(x.abs() != 1e30, 7), y.where(y.abs() != 1e-30, 3)
        return each(BINARY)(x, y), each("fmod remainder")(*modest), x.clamp(y, y + 1)

    values = torch.tensor(SPECIAL)
    check(function, values[:, None], values)


def test_halves_round_after_each_op():
    def function(x, y):
        return (x + y) * y - x, x * 0.1, x / 3, x + 0.1, x == 0.1

    for dtype in (torch.bfloat16, torch.float16):
        x = torch.cat([torch.randn(99), torch.tensor([0.1])]).to(dtype)
        check(function, x, x.flip(0), rtol=0, atol=0)


def rows_with_special_values(width):
    x = torch.randn(7, width).round()
    x[0, 3], x[1, -1], x[2, 2], x[3] = math.nan, math.inf, -math.inf, -math.inf
    x[4, 1::2], x[5] = math.nan, 2
    return x


@pytest.mark.parametrize("width", [5, slow(70)])
def test_special_values_and_ties_through_reductions(width):
    def function(x):
        names = "sum nansum mean var amax amin max min argmax argmin logsumexp softmax log_softmax"
        sorts = x.sort(stable=True), x.sort(stable=True, descending=True), x.topk(3).values
        scans = each("cumsum cummax cummin")(x, 1)
        return each(names)(x, 1), scans, x.max(), x.t().argmin(), x[5:].t().argmax(), sorts

    check(function, rows_with_special_values(width))


def test_unstable_orders_are_left_to_pytorch():
    compiled = check(lambda x: (x.sort(), x.topk(9)), rows_with_special_values(70), fallback=True)
    assert compiled.summary.num_non_delegated_nodes == 2


def test_attention_gives_zeros_where_a_mask_hides_a_whole_row():
    def function(q, mask):
        bias = torch.zeros(mask.shape).masked_fill(~mask, -math.inf)
        fixed = torch.ones(5, 5, dtype=torch.bool).tril(-1)
        return [functional.scaled_dot_product_attention(q, q, q, m) for m in (mask, bias, fixed)]

    mask = torch.rand(5, 5) > 0.4
    mask[2] = False
    check(function, torch.randn(2, 3, 5, 4), mask)


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_pooling_at_borders(rank):
    def pool(name, *args, **kwargs):
        return getattr(functional, f"{name}{rank}d")(*args, **kwargs)

    def function(x, spoilt):
        return [
            pool("max_pool", spoilt, 3, 2, 1, ceil_mode=True, return_indices=True),
            pool("max_pool", spoilt, 2, 3, 1, dilation=2, return_indices=True),
            pool("adaptive_max_pool", spoilt, 4, return_indices=True),
            pool("avg_pool", x, 3, 2, 1, ceil_mode=True),
            pool("avg_pool", x, 2, 2, 1, ceil_mode=True, count_include_pad=False),
            pool("adaptive_avg_pool", x, 4),
        ]

    x = (torch.randn(2, 2, *(6, 7, 5)[:rank]) - 3).round()
    spoilt = x.clone()
    spoilt[0, 0], spoilt[1, 0, 1:3] = -math.inf, math.nan
    check(function, x, spoilt)


def test_long_sums_and_variances_stay_accurate():
    def function(x):
        return (
            x.sum(),
            x.mean(),
            x.var(),
            x.view(-1, 2).sum(0),
            x.view(2000, -1).std(),
            x.cumsum(0)[::1000],
        )

    x = torch.rand(2_000_000) + 1000
    actual = mlirpipe.compile(function, (x,), fallback=False)(x)
    assert_same([part.double() for part in actual], list(function(x.double())), rtol=1e-5, atol=0)


def test_indices_may_be_negative_or_repeated():
    def function(x, index, values):
        written = x.index_put((index,), values), x.index_put((index,), values, accumulate=True)
        return x[index], x[:, index], x[index, index], written, x.index_add(0, index % 4, values)

    inputs = torch.randn(4, 5), torch.tensor([-1, 2, 3, -4, 2]), torch.randn(5, 5)
    check(function, *inputs)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, index: x[index],
        lambda x, index: x.gather(0, index),
        lambda x, index: x.scatter(0, index, 1.0),
        lambda x, index: x.index_add(0, index, x[:2]),
        lambda x, index: functional.one_hot(index, 4),
        lambda x, index: functional.nll_loss(x.expand(2, 4), index),
    ],
)
def test_every_index_is_checked(function):
    x = torch.randn(4)
    compiled = check(function, x, torch.tensor([3, 0]))
    for bad in (4, -5):
        with pytest.raises(IndexError, match="out of range"):
            compiled(x, torch.tensor([1, bad]))


def test_empty_and_scalar_tensors():
    def function(empty, scalar):
        products = empty @ empty.t(), torch.cat([empty, empty + 1, scalar.expand(3, 2)], 1)
        return (
            empty.sum(1),
            empty.mean(1),
            empty.repeat(2, 2),
            products,
            scalar.softmax(0),
            scalar.argmax(),
        )

    check(function, torch.randn(3, 0), torch.tensor(2.0))


RESIZES = [
    ((1, 2, 4), {"scale_factor": 1.2}),
    ((1, 2, 41), {"scale_factor": 2.01}),
    ((1, 1, 1, 4), {"scale_factor": (1, 1.2)}),
    ((2, 5, 7, 9), {"scale_factor": (2.1, 0.7)}),
    ((1, 2, 3, 130), {"scale_factor": (1.2, 1.005)}),
    ((1, 4, 26, 14), {"size": (22, 46)}),
    ((1, 4, 3, 5), {"scale_factor": 3}),
    ((1, 2, 3, 4, 5), {"scale_factor": (1.3, 2.2, 1.7)}),
]


def resized(*images):
    return [
        functional.interpolate(image, mode=mode, **options)
        for image, (_, options) in zip(images, RESIZES, strict=True)
        for mode in ("nearest", "nearest-exact")
    ]


def numbered_pixels(shape, dtype=torch.float32):
    return torch.arange(math.prod(shape), dtype=dtype).view(shape)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_nearest_resizing_picks_eagers_pixels(dtype):
    check(resized, *(numbered_pixels(shape, dtype) for shape, _ in RESIZES), rtol=0, atol=0)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_resizing_is_left_to_pytorch_where_the_layout_decides(layout):
    image = numbered_pixels((1, 4, 4, 130)).contiguous(memory_format=layout)
    compiled = check(
        lambda x: functional.interpolate(x + 1, scale_factor=(1.2, 1)) * 2, image, fallback=True
    )
    assert "laid out" in compiled.summary.fallbacks[0].reason


TRANSPOSED = [
    ((1, 2, 9), (2, 3, 3), {"stride": 2, "padding": 1, "output_padding": 1}),
    ((2, 2, 9), (2, 3, 3), {"dilation": 2}),
    ((1, 2, 9), (2, 1, 5), {"stride": 4, "dilation": 6, "padding": 3}),
    ((1, 2, 9), (2, 1, 4), {"stride": 3, "dilation": 2, "groups": 2}),
    ((1, 4, 5, 7), (4, 3, 3, 2), {"stride": (2, 3), "groups": 2}),
    ((1, 8, 5, 7), (8, 1, 3, 3), {"stride": 2, "padding": 1}),
    ((1, 2, 5, 7), (2, 3, 4, 4), {"stride": 2, "padding": 1}),
    ((1, 1, 3, 4, 5), (1, 2, 1, 3, 2), {"stride": 2, "dilation": (1, 1, 3)}),
]


def transposed_convolutions(images, weights):
    return [
        getattr(functional, f"conv_transpose{image.dim() - 2}d")(image, weight, **options)
        for image, weight, (*_, options) in zip(images, weights, TRANSPOSED, strict=True)
    ]


def images_with_an_infinity_and_weights():
    images, weights = ([torch.randn(case[side]) for case in TRANSPOSED] for side in (0, 1))
    for image in images:
        image.view(-1)[4] = math.inf
    return images, weights


def test_transposed_convolutions_with_constant_weights_and_few_channels():
    images, weights = images_with_an_infinity_and_weights()
    check(lambda *images: transposed_convolutions(images, weights), *images)


def test_an_infinity_meets_no_inserted_zero_in_a_transposed_convolution():
    check(transposed_convolutions, *images_with_an_infinity_and_weights())


@pytest.mark.parametrize("freeze", [False, True])
def test_resizing_and_transposed_convolutions_under_torch_compile(freeze):
    images, weights = images_with_an_infinity_and_weights()
    weights = torch.nn.ParameterList(weights)
    pixels = [numbered_pixels(shape) for shape, _ in RESIZES]

    def model(images, pixels):
        return transposed_convolutions(images, weights), resized(*pixels)

    torch._dynamo.reset()
    compiled = torch.compile(
        model, backend="mlirpipe", options={"freeze": freeze, "fallback": False}, fullgraph=True
    )
    with torch.no_grad():
        assert_same(compiled(images, pixels), model(images, pixels))


def test_the_gradient_of_resizing_goes_to_eagers_pixels():
    def gradient(function):
        pixels = [numbered_pixels(shape).requires_grad_() for shape, _ in RESIZES]
        results = function(*pixels)
        return results, torch.autograd.grad(sum((each**2).sum() for each in results), pixels)

    torch._dynamo.reset()
    assert_same(gradient(torch.compile(resized, backend="mlirpipe")), gradient(resized))


@pytest.mark.parametrize("largest", [False, True])
def test_the_few_greatest_of_a_long_row(largest):
    x = torch.randint(-3, 3, (5, 300)).float()
    x[0, 7], x[1, 2:], x[2, 1:], x[3, 1:] = torch.nan, torch.nan, -torch.inf, torch.inf
    check(lambda x: (x.topk(3, 1, largest)[0], x[4].byte().topk(2, 0, largest)[0]), x)


@pytest.mark.parametrize("align_corners", [False, True])
def test_linear_resizing(align_corners):
    def resized(x):
        sizes = [{"size": (5, 23)}, {"size": (1, 9)}, {"scale_factor": (1.05, 2.3)}]
        options = {"mode": "bilinear", "align_corners": align_corners}
        return [torch.nn.functional.interpolate(x, **size, **options) for size in sizes]

    check(resized, torch.randn(2, 3, 7, 9), atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize(
    "shape, amounts",
    [
        ((2, 19), (18, 0)),
        ((2, 3, 7, 21), (3, 1, 0, 6)),
        ((1, 2, 3, 4, 5), (0, 0, 2, 3, 1, 1)),
        ((1, 2, 6, 7), (-1, 2, 3, -2)),
    ],
)
def test_reflected_padding(shape, amounts):
    check(lambda x: functional.pad(x, amounts, "reflect"), numbered_pixels(shape), rtol=0, atol=0)


def test_a_running_product_comes_back_from_beyond_the_largest_f32():
    x = torch.tensor([[1e30, 1e30, 1e-30, 2.0]]).repeat(3, 1)
    check(lambda rows, columns: (rows.cumprod(1), columns.cumprod(0)), x, x.T.contiguous())
