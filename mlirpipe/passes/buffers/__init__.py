"""The part of lowering that targets share: from tensors to buffers."""
