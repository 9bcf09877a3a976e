"""The parts of `mlirpipe-quantize`: what kind of layer a product is, and its rounded operands."""
