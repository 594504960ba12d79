"""The same answers, for less work."""

import functools
import socketserver
from collections.abc import Iterator
from typing import Any

from ministack.core import iam_evaluator, responses
from ministack.services import lambda_svc

from .patching import Patch, replaces

# The Runtime API writes a reply in two parts, and the second would wait 40 ms for an ACK.
socketserver.StreamRequestHandler.disable_nagle_algorithm = True

# Each cold start would hash the function's whole archive.
lambda_svc._provided_runtime_code_dir = functools.cache(lambda_svc._provided_runtime_code_dir)

_parsed = functools.cache(iam_evaluator.parse_policy_document)


@replaces(iam_evaluator, "parse_policy_document")
def _parse_once(original: Patch, document: Any) -> Any:
    """Each request would parse all of its caller's policies three times."""
    return list(_parsed(document)) if isinstance(document, str) else original(document)


@replaces(responses.AccountScopedDict, "__iter__")
def _own_keys(_: Patch, scoped: Any) -> Iterator[Any]:
    """Each listing of versions goes through every key of every bucket."""
    account = responses.get_account_id()
    return iter([key for owner, key in list(scoped._data) if owner == account])
