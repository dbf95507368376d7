"""The Python snippets of the manual. Those of one page share a namespace."""

import re
import shutil
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SNIPPET = re.compile(
    r"^(?:<!-- not run: (?P<reason>[^\n]*) -->\n+)?```python\n(?P<code>.*?)^```", re.M | re.S
)
SKIP_REASONS = ("needs real weights", "needs another framework")
NEURAL_SCORER = re.compile(r'Scorer\((\)|"detr"|"yolo")')
SERVER_URL = re.compile(r"http://[\w.-]+:8000")
PAGES = [
    path for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if "```python" in path.read_text()
]


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.name)
def test_python_snippets_run(page, input_directory, server, tmp_path, monkeypatch):
    shutil.copytree(input_directory, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    text, namespace = page.read_text(), {"__name__": "__main__"}
    snippets = list(SNIPPET.finditer(text))
    assert len(snippets) == text.count("```python")
    for snippet in snippets:
        padding = "\n" * text.count("\n", 0, snippet.start("code"))  # tracebacks show the page's line numbers
        code = compile(padding + SERVER_URL.sub(server, snippet["code"]), str(page), "exec")
        if snippet["reason"] is None:
            assert not NEURAL_SCORER.search(snippet["code"]), "mark this snippet: needs real weights"
            exec(code, namespace)
        else:
            assert snippet["reason"] in SKIP_REASONS
