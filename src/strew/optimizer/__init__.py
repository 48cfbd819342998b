"""`strew.optimize`: rewrite a model, verify the result, report on it and save it."""
