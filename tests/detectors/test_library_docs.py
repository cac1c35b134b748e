import re
from pathlib import Path

from detectors import FOLOF, IncDGOF

PAGE_TEXT = (Path(__file__).parents[2] / "docs" / "library.md").read_text()


def test_code_examples_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec("\n".join(re.findall(r"```python\n(.*?)```", PAGE_TEXT, re.DOTALL)), {})
    assert (tmp_path / "pump.npz").exists()


def test_every_parameter_is_documented_with_its_default():
    rows = [f"| `{name}` | `{value}` |" for name, value in IncDGOF().get_params().items()]
    paper_parameters = FOLOF.paper().get_params()
    rows += [f"| `{name}` | `{value}` | `{paper_parameters[name]}` |" for name, value in FOLOF().get_params().items()]
    assert [row for row in rows if row not in PAGE_TEXT] == []
