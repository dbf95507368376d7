"""Checking a recipe, and estimating what it will take, without loading weights."""

from dynsc_trainer.planning.checks import validate_recipe
from dynsc_trainer.planning.estimates import Plan, estimate_recipe

__all__ = ["Plan", "estimate_recipe", "validate_recipe"]
