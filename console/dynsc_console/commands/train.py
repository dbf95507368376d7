"""`dynsc train`."""

__lazy_modules__ = [
    "dynsc_console.formatting.dry_run",
    "dynsc_console.formatting.tables",
    "dynsc_console.launcher",
]

from dynsc_console.formatting.dry_run import print_dry_run
from dynsc_console.formatting.tables import print_comparison
from dynsc_console.launcher import dry_run_training, run_training
from dynsc_trainer.cli import create_train_command

# The lambdas defer the lazy imports until the command runs.
run_command = create_train_command(
    lambda *arguments, **options: run_training(*arguments, **options),
    lambda comparison: print_comparison(comparison),
    dry_run_training=lambda *arguments, **options: dry_run_training(*arguments, **options),
    print_dry_run=lambda result: print_dry_run(result),
)
