"""The Python baseline: a function that makes one read with each client named in its arguments."""

import http.client
import json
import os
import sys
from collections.abc import Callable
from typing import Any

import boto3

READS: dict[str, Callable[[Any], object]] = {
    "s3": lambda s3: s3.get_object(
        Bucket=os.environ["KEYWELL_CONTROL_BUCKET"], Key="status/home.json"
    )["Body"].read(),
    "ssm": lambda ssm: ssm.get_parameter(Name="/keywell/issuers/home/url"),
    "iam": lambda iam: iam.get_role(RoleName="keywell-home-crossplane"),
    "kms": lambda kms: kms.list_keys(),
}


def main() -> None:
    make_client: Callable[[str], Any] = boto3.client  # type: ignore[assignment]
    clients = {service: make_client(service) for service in sys.argv[1:]}
    runtime = http.client.HTTPConnection(os.environ["AWS_LAMBDA_RUNTIME_API"])
    while True:
        runtime.request("GET", "/2018-06-01/runtime/invocation/next")
        event = runtime.getresponse()
        json.load(event)
        for service, client in clients.items():
            READS[service](client)
        request_id = event.headers["lambda-runtime-aws-request-id"]
        runtime.request("POST", f"/2018-06-01/runtime/invocation/{request_id}/response", b"null")
        runtime.getresponse().read()


if __name__ == "__main__":
    main()
