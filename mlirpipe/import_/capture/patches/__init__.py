"""All that mlirpipe changes in torch. Each patch has a test that fails if torch has changed."""
