import mlirpipe

from . import ops  # noqa: F401


@mlirpipe.register_schedule
def tiny_tiles(s: mlirpipe.Schedule, only_in: tuple[str, ...] = ()):
    """Compute a matmul in tiles of a few rows by one vector, in these scopes or in all."""
    s.only_if(s.kind == "matmul" and len(s.stages) == 1 and len(s.stages[0].shape) == 2)
    s.only_in(*only_in)
    s.apply("pack", s.function, width=8)
    s.apply("hoist_constants", s.function)
    tile, loop = s.tile_parallel(s.stage(), [s.knob("rows", [2, 4, 8]), 8])
    s.apply("label", loop, text="tiles")
    s.vectorize(tile, lanes=8)
    s.clean_up()
