"""The rewrites and analyses that the kernel-forming passes call."""
