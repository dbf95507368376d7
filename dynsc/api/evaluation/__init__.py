"""Evaluating several models on the same prompts. `evaluator.evaluate_models` is the entry point."""
