"""Google's mappings and conditions, evaluated by cel-python. Its `matches` is RE2, as Google's."""

from __future__ import annotations

import functools
import threading
from typing import Any

import celpy
from celpy import celtypes
from celpy.adapter import json_to_cel
from celpy.celparser import CELParseError
from celpy.evaluation import CELEvalError

# The library has one parser for the whole process.
_lock = threading.Lock()


class CelError(Exception):
    """An expression does not parse, or has no value."""


def check(expression: str) -> None:
    with _lock:
        _program(expression)


def evaluate(expression: str, **variables: Any) -> bool | str | list[str]:
    with _lock:
        try:
            activation = {name: json_to_cel(value) for name, value in variables.items()}
            value = _program(expression).evaluate(activation)
        except CELEvalError as error:
            raise CelError(f"{expression}: {error.args[0]}"[:500]) from None
    if isinstance(value, celtypes.BoolType | bool):
        return bool(value)
    if isinstance(value, str):
        return str(value)
    if isinstance(value, list):
        return [str(each) for each in value]
    raise CelError(f"{expression} gives {value!r}")


def holds(expression: str, **variables: Any) -> bool:
    """A condition that fails, or gives no boolean, does not hold."""
    try:
        return evaluate(expression, **variables) is True
    except CelError:
        return False


@functools.cache
def _program(expression: str) -> celpy.Runner:
    environment = celpy.Environment()
    functions: Any = {
        "getAttribute": lambda api, name, default: api.get(name, default),
        "hasOnly": lambda items, allowed: celtypes.BoolType(set(items) <= set(allowed)),
    }
    try:
        return environment.program(environment.compile(expression), functions)
    except CELParseError as error:
        raise CelError(f"syntax error in {expression}: {error}") from None
