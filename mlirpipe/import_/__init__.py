"""From a PyTorch model to linalg with scopes, and the account of what falls back."""
