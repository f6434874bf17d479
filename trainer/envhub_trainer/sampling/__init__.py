"""One sampler interface, on transformers or on vLLM."""
