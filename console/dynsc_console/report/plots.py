"""The synthetic experiment's plot."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from dynsc.utils.files import write_atomically
from dynsc.validation.experiment import WHOLE_FRAME, Experiment


def plot_experiment(result: Experiment, path: Path) -> None:
    """Write the plot to `path`, in the format of its suffix."""
    figure = Figure(figsize=(10, 3.8), layout="constrained")
    local_axes, global_axes = figure.subplots(1, 2)
    rows = [row for row in result.rows if row.faults in ("none", "local")]
    fractions = [row.share for row in rows]
    local_axes.plot(
        fractions,
        [row.values["sr"] for row in rows],
        "o-",
        label=f"DynSC's SR (R² = {result.sr_r_squared:.3f})",
    )
    local_axes.plot(
        fractions, [1 - row.values[WHOLE_FRAME] for row in rows], "s-", label="1 - whole-frame consistency"
    )
    local_axes.set(
        title="Local faults",
        xlabel="fraction of objects with a fault",
        ylabel="inconsistency",
        xticks=fractions,
    )
    local_axes.legend()

    rows = [row for row in result.rows if row.share in (0, 0.5)]
    for offset, name in ((-0.2, "ed"), (0.2, "mrd")):
        global_axes.bar(
            np.arange(len(rows)) + offset, [row.values[name] for row in rows], 0.4, label=name.upper()
        )
    global_axes.set_xticks(range(len(rows)), [row.faults for row in rows])
    global_axes.set(title="Global metrics", xlabel="faults, on half of the objects", ylabel="distance")
    global_axes.legend()
    with write_atomically(path) as temporary_path:
        figure.savefig(temporary_path, dpi=120)
