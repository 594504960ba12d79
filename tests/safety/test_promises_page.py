"""docs/promises.md names tests that exist."""

import re

from harness.tools import ROOT


def test_each_promise_names_tests_that_exist():
    sources = "".join(path.read_text() for path in (ROOT / "tests").rglob("test_*.py"))
    promises = re.split(r"^## \d+\. ", (ROOT / "docs/promises.md").read_text(), flags=re.M)[1:]
    assert len(promises) == 20
    for promise in promises:
        named = re.findall(r"`(test_\w+)`", promise)
        assert named, promise
        assert [name for name in named if f"def {name}(" not in sources] == []
