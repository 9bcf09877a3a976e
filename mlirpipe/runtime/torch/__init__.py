"""What the runtime does with torch: its tensors, its ops, and running plans for tools."""
