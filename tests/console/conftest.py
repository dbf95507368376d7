import os
import sys
from types import SimpleNamespace

import pytest

from dynsc_console.cli import main


@pytest.fixture
def dynsc(tmp_path, monkeypatch, capsys):
    """Runs the command in this process, in an empty directory."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "environ", os.environ.copy())  # the command sets variables of its own

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["dynsc", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_info:
            main()
        out, err = capsys.readouterr()
        return SimpleNamespace(code=exit_info.value.code, out=out, err=err)

    return run
