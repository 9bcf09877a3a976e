from mlirpipe.lit import configure

configure(globals()["config"], __file__, "../tiny_tiles")
