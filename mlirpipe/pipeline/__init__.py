"""The pass framework: `Pipeline`, the registry, options and reproducers."""
