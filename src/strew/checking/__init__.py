"""Makes up inputs for a model, compares results, and times them."""
