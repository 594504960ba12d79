"""Lambda's concurrency quota, the Step Functions tasks that share it out, and work in flight."""

import json
import threading
import time
from contextvars import ContextVar
from typing import Any

from ministack.core import iam_evaluator
from ministack.core.responses import error_response_json, get_account_id, get_region
from ministack.services import lambda_svc, stepfunctions

from .patching import Patch, account, replaces

_CARRIERS = ("_fire_s3_event", "invoke_async_with_retry")
_machine_role: ContextVar[str] = ContextVar("machine_role")


@replaces(lambda_svc, "_put_function_concurrency")
def _keep_some_unreserved(original: Patch, function: str, request: dict[str, int]) -> Any:
    others = (f.get("concurrency") or 0 for n, f in lambda_svc._functions.items() if n != function)
    wanted, minimum = request["ReservedConcurrentExecutions"], min(account["concurrency"], 100)
    if wanted and account["concurrency"] - sum(others) - wanted < minimum:
        message = (
            "Specified ReservedConcurrentExecutions for function decreases account's "
            f"UnreservedConcurrentExecution below its minimum value of [{minimum}]."
        )
        return error_response_json("InvalidParameterValueException", message, 400)
    return original(function, request)


@replaces(lambda_svc, "_acquire_execution_slot")
def _within_the_quota(original: Patch, *function: Any) -> Any:
    """An event that the account has no room for waits, and uses up none of its tries."""
    while True:
        slot, limit = original(*function)
        if slot and lambda_svc._inflight_total > account["concurrency"]:
            lambda_svc._release_execution_slot(slot)
            slot, limit = None, "account"
        if limit != "account" or not _carries_an_event(threading.current_thread()):
            return slot, limit
        time.sleep(0.5)


@replaces(stepfunctions, "_scaled_sleep")
def _hurry(original: Patch, seconds: float) -> None:
    original(seconds / account["haste"])


@replaces(stepfunctions, "_run_execution")
def _as_the_machines_role(original: Patch, execution: str) -> None:
    machine = stepfunctions._executions[execution]["stateMachineArn"]
    _machine_role.set(stepfunctions._state_machines[machine]["roleArn"])
    original(execution)


@replaces(stepfunctions, "_dispatch_aws_sdk_lambda_rest")
def _concurrency_tasks(original: Patch, info: Any, service: str, task: str, request: Any) -> Any:
    if task not in ("putFunctionConcurrency", "deleteFunctionConcurrency"):
        return original(info, service, task, request)
    function, role, owner = request["FunctionName"], _machine_role.get(), get_account_id()
    action, resource = f"lambda:{task}", lambda_svc._func_arn(function)
    call = iam_evaluator.EvalContext(role, "AssumedRole", owner, action, resource, get_region())
    policies = iam_evaluator._gather_role_policies(role.rpartition("/")[2], owner)
    if iam_evaluator.evaluate(call, policies).decision != "Allow":
        raise stepfunctions._ExecutionError("Lambda.LambdaException", f"{role} may not {action}")
    if task.startswith("put"):
        status, _, body = lambda_svc._put_function_concurrency(function, request)
    else:
        status, _, body = lambda_svc._delete_function_concurrency(function)
    reply = json.loads(body or "{}")
    if status >= 400:
        raise stepfunctions._ExecutionError(f"Lambda.{reply['__type']}", reply["message"])
    return reply


def busy() -> int:
    """Invocations, and the threads that carry events to them. Each starts before its cause ends."""
    running = int(lambda_svc.executions_in_flight()[0])
    while True:
        threads = threading.enumerate()
        carriers = sum(map(_carries_an_event, threads))
        # A thread that ended during the count may have handed its work to a new one.
        if threads == threading.enumerate():
            return running + carriers


def _carries_an_event(thread: threading.Thread) -> bool:
    tasks = getattr(thread, "_args", ())[:1]
    return any(getattr(task, "__qualname__", "").startswith(_CARRIERS) for task in tasks)
