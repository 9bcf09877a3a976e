"""`Schedule`, the transform ops that targets share, and the `Target` protocol."""
