"""What the corrections share."""

from collections.abc import Callable
from typing import Any

from ministack.core import iam_actions

Patch = Callable[..., Any]

# Set by `Cloud.account`.
account: dict[str, Any] = {}


def replaces(module: Any, name: str) -> Callable[[Patch], None]:
    """Put a function in the place of `module.name`, which becomes its first argument."""
    original = getattr(module, name)
    return lambda patch: setattr(module, name, lambda *a, **k: patch(original, *a, **k))


def query(params: dict[str, Any], name: str) -> Any:
    return iam_actions._query_param(params, name)
