"""Runs the instructions of a program: its sizes, guards, branches, loops, state and plans."""

from mlirpipe.runtime.cpu.native import arguments, host, tensors
from mlirpipe.runtime.cpu.native.language import Word, c, product_overflows, sum_overflows
from mlirpipe.runtime.cpu.native.layout import VALUES, Failure, Frame, Op
from mlirpipe.runtime.cpu.native.plans import run_plan


def run(given: Word) -> Word:
    """`given` is a `Frame` without its values. Returns a failure, having freed all that it made."""
    image = given.image
    frame = c.malloc(8 * (Frame.WORDS + image.value_count))  # `calloc` skips glibc's quick lists.
    if not frame:
        return Failure.OUT_OF_MEMORY
    c.memcpy(frame, given, 8 * Frame.WORDS)
    c.memcpy(frame.values, image.initial, 8 * image.first_tensor)
    c.memset(frame.values + 8 * image.first_tensor, 0, 8 * (image.value_count - image.first_tensor))
    frame.values[VALUES] = frame.values
    failure = execute(frame, image.code)
    position = image.value_count
    while position > image.first_tensor:  # Backwards, since a backup comes after its original.
        position -= image.tensor_words
        tensor = frame.values + 8 * position
        if failure and tensor.original:
            tensors.copy(frame, tensor.original, tensor)
        tensors.release(frame, tensor)
    c.memcpy(given, frame, 8 * Frame.WORDS)
    c.free(frame)
    return failure


def execute(frame: Word, at: Word) -> Word:
    values, failure = frame.values, 0
    while not failure:
        op, length, x = at[0], at[1], at + 16
        first = values + 8 * x[0]
        match op:
            case Op.ADD:
                failure = Failure.OUT_OF_MEMORY * sum_overflows(values[x[1]], values[x[2]])
                first[0] = values[x[1]] + values[x[2]]
            case Op.MULTIPLY:
                failure = Failure.OUT_OF_MEMORY * product_overflows(values[x[1]], values[x[2]])
                first[0] = values[x[1]] * values[x[2]]
            case Op.FLOOR:
                if values[x[2]] <= 0:
                    return Failure.BAD_DIVISOR
                first[0] = values[x[1]] // values[x[2]] - (values[x[1]] % values[x[2]] < 0)
            case Op.LARGER:
                first[0] = max(values[x[1]], values[x[2]])
            case Op.SIZE:
                tensor = values + 8 * x[1]
                first[0] = tensor.dims[2 * x[2]] if x[2] < tensor.rank else 0
            case Op.ITEM:
                failure = tensors.read_item(frame, values + 8 * x[1], first)
            case Op.REQUIRE:
                failure = x[1] if first[0] < 0 else 0
            case Op.EXPECT:
                failure = 0 if tensors.has_layout(first, x[2], x + 24, values) else x[1]
            case Op.APART:
                failure = tensors.find_overlap(x, (length - 2) // 2, values)
            case Op.INPUT:
                take = arguments.take_argument if frame.is_plain else host.take_input
                failure = take(frame, first, x[1])
            case Op.OBJECT:
                failure = host.take_object(frame, first, x[1])
            case Op.ACCEPT:
                frame.is_accepted = True
                failure = host.accept(frame)
            case Op.PLACE:
                tensors.set_layout(first, x + 16, values)
                tensors.set_data(first, values[x[1]])
            case Op.MAKE:
                tensors.set_layout(first, x + 16, values)
                failure = tensors.make(frame, first, x[1])
            case Op.VIEW:
                tensors.set_layout(first, x + 24, values)
                tensors.view(first, values + 8 * x[1], values[x[2]])
            case Op.DENSE:
                failure = tensors.dense(frame, first, values + 8 * x[1], x[2], x + 24)
            case Op.CLONE:
                failure = tensors.clone(frame, first, values + 8 * x[2], x[1])
            case Op.COPY:
                failure = tensors.copy(frame, first, values + 8 * x[1])
            case Op.MOVE:
                tensors.move(frame, first, values + 8 * x[1])
            case Op.BACK_UP:
                failure = tensors.back_up(frame, first, values + 8 * x[1])
            case Op.RELEASE:
                for n in range(length - 2):
                    tensors.release(frame, values + 8 * x[n])
            case Op.PLAN:
                failure = run_plan(frame, x)
            case Op.CALL:
                failure = host.call_object(frame, first, x[1], x + 16, length - 4)
            case Op.JUMP:
                if not first[0]:
                    length = x[1]
                    failure = host.poll(frame) if length < 0 else 0
            case Op.RETURN:
                give = arguments.give_arguments if frame.is_plain else host.give_results
                return give(frame, x, length - 2)
        at += 8 * length
    return failure
