import io

from rich.console import Console

from dynsc.utils import progress


def test_status_stays_text_on_a_terminal(monkeypatch):
    console = Console(file=io.StringIO(), force_terminal=True, force_interactive=True, width=200)
    monkeypatch.setattr(progress, "stdout_console", console)
    with progress.show_progress_bar(2) as on_progress:
        on_progress(1, "reading [/a] [red]\x1b[2J.mp4")
    assert r"reading [/a] [red]\x1b[2J.mp4" in console.file.getvalue()
