"""Rendering the pages. The browser polls its page, and patches the parts that changed."""

import shlex
from collections.abc import Sequence
from typing import Any

from fastapi.responses import HTMLResponse

from dynsc.utils.schema import flatten_mapping
from dynsc_console.dashboard import samples
from dynsc_console.dashboard.cards import forecasts, state, timing, trends, verdicts
from dynsc_console.dashboard.runs import RunSnapshot
from dynsc_console.report.templating import create_environment

CARD_BUILDERS = {
    "Is it improving?": trends.build_trend_card,
    "Is the gain valid?": verdicts.build_validity_card,
    "Where does the time go?": timing.build_timing_card,
    "When will it end?": forecasts.build_forecast_card,
}
ENVIRONMENT = create_environment("dynsc_console.dashboard")
ENVIRONMENT.filters["quote_for_shell"] = shlex.quote
ENVIRONMENT.globals |= {"CARD_BUILDERS": CARD_BUILDERS, "samples": samples}
ENVIRONMENT.globals |= {"state": state, "timing": timing, "forecasts": forecasts, "verdicts": verdicts}


def render_page(name: str, status_code: int = 200, **context: Any) -> HTMLResponse:
    return HTMLResponse(ENVIRONMENT.get_template(f"{name}.html").render(context), status_code)


def find_recipe_differences(runs: Sequence[RunSnapshot]) -> dict[str, list[str]]:
    """Return each run's value for every recipe key that has different values among the runs that have it."""
    recipes = list(map(_flatten_recipe, runs))
    return {
        key: [recipe.get(key, "") for recipe in recipes]
        for key in dict.fromkeys(key for recipe in recipes for key in recipe)
        if len({recipe[key] for recipe in recipes if key in recipe}) > 1
    }


def _flatten_recipe(run: RunSnapshot) -> dict[str, str]:
    document = run.recipe.model_dump(mode="json")
    document["stages"] = dict(enumerate(document["stages"]))
    values = {key: "none" if value is None else str(value) for key, value in flatten_mapping(document, ".")}
    values["stages"] = ", ".join(stage.name for stage in run.stages)
    if presets := [stage.result.preset for stage in run.stages if stage.result and stage.result.preset]:
        values["scored with"] = presets[0]
    return values
