"""The examples in docs/ops.md run, and print what their comments say."""

import re
from pathlib import Path

import pytest

EXAMPLES = re.findall(r"```python\n(.*?)```", (Path(__file__).parents[1] / "docs/ops.md").read_text(), re.DOTALL)


@pytest.mark.parametrize("example", EXAMPLES, ids=range(len(EXAMPLES)))
def test_example(example, capsys):
    exec(example, {})
    assert capsys.readouterr().out.splitlines() == re.findall(r"print\(.*  # (.*)", example) != []
