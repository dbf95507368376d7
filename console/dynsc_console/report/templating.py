"""The Jinja environment of the reports and the dashboard. It escapes every value."""

import base64
import math
import mimetypes
from pathlib import Path

import jinja2

from dynsc.results import METRICS
from dynsc.utils.terminal import escape_control_characters
from dynsc_console.formatting import text
from dynsc_console.report.reward_breakdown import list_reward_components

REPORT_PACKAGE = "dynsc_console.report"
MAX_TICK_INTERVALS = 6


def to_data_uri(path: Path) -> str:
    return f"data:{mimetypes.guess_type(path.name)[0]};base64,{base64.b64encode(path.read_bytes()).decode()}"


def compute_ticks(duration_seconds: float) -> list[float]:
    """Return round times from 0 to `duration_seconds`, for a time axis."""
    unit = 10 ** math.floor(math.log10(duration_seconds / MAX_TICK_INTERVALS))
    steps = (unit * factor for factor in (1, 2, 5, 10))
    step = next(step for step in steps if duration_seconds / step <= MAX_TICK_INTERVALS)
    return [step * index for index in range(math.floor(duration_seconds / step + 1e-6) + 1)]


FILTERS = (
    compute_ticks,
    escape_control_characters,
    list_reward_components,
    to_data_uri,
    text.describe_event,
    text.describe_problem,
    text.format_count,
    text.format_duration,
    text.format_interval,
    text.format_metric_name,
    text.format_number,
    text.format_relative_change,
    text.format_sentence,
    text.format_signed_percent,
)


def create_environment(package: str = REPORT_PACKAGE) -> jinja2.Environment:
    """Return an environment that loads from `package`'s `templates` directory, and then from the report's."""
    environment = jinja2.Environment(
        loader=jinja2.ChoiceLoader([jinja2.PackageLoader(name) for name in (package, REPORT_PACKAGE)]),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {function.__name__: function for function in FILTERS}
    environment.globals |= {"METRICS": METRICS, "METRIC_DESCRIPTIONS": text.METRIC_DESCRIPTIONS}
    return environment
