"""AWS clients that can reach one endpoint, with one set of credentials, and nothing else."""

from __future__ import annotations

import json
from functools import cached_property
from typing import TYPE_CHECKING, Any, cast

import boto3
from botocore.config import Config
from botocore.exceptions import ClientError

if TYPE_CHECKING:
    from collections.abc import Callable

    from mypy_boto3_cloudformation import CloudFormationClient
    from mypy_boto3_cloudwatch import CloudWatchClient
    from mypy_boto3_iam import IAMClient
    from mypy_boto3_kms import KMSClient
    from mypy_boto3_lambda import LambdaClient
    from mypy_boto3_logs import CloudWatchLogsClient
    from mypy_boto3_s3 import S3Client
    from mypy_boto3_sqs import SQSClient
    from mypy_boto3_ssm import SSMClient
    from mypy_boto3_sts import STSClient

ACCOUNT = "111122223333"
REGION = "us-east-1"

_SESSION: Any = boto3.Session()
_CONFIG = Config(
    read_timeout=330,
    retries={"total_max_attempts": 1},
    max_pool_connections=32,
    s3={"addressing_style": "path"},
)


class Clients:
    """The account's root, or the session that `credentials` (as STS returns them) belong to."""

    def __init__(self, endpoint: str, credentials: Any = None) -> None:
        self.endpoint = endpoint
        self._credentials = credentials or {"AccessKeyId": "test", "SecretAccessKey": "test"}

    def client(self, service: str) -> Any:
        return _SESSION.client(
            service,
            endpoint_url=self.endpoint,
            region_name=REGION,
            config=_CONFIG,
            aws_access_key_id=self._credentials["AccessKeyId"],
            aws_secret_access_key=self._credentials["SecretAccessKey"],
            aws_session_token=self._credentials.get("SessionToken"),
        )

    def root_of(self, account: str) -> Clients:
        """Another account's root: the emulator takes an access key of 12 digits for that."""
        return Clients(self.endpoint, {"AccessKeyId": account, "SecretAccessKey": "test"})

    def assume_with_token(self, role_arn: str, token: str) -> Clients:
        """The emulator evaluates the trust policy, but checks no signature. MinIO does that."""
        reply = self.sts.assume_role_with_web_identity(
            RoleArn=role_arn, RoleSessionName="workload", WebIdentityToken=token
        )
        return Clients(self.endpoint, reply["Credentials"])

    def as_new_role(self, name: str, *actions: str) -> Clients:
        """A session of a role that keywell did not make, with `actions` on everything."""
        account = self.sts.get_caller_identity()["Account"]
        trust = {"Effect": "Allow", "Principal": {"AWS": account}, "Action": "sts:AssumeRole"}
        grant = {"Effect": "Allow", "Action": actions, "Resource": "*"}
        made = self.iam.create_role(RoleName=name, AssumeRolePolicyDocument=policy(trust))
        self.iam.put_role_policy(RoleName=name, PolicyName=name, PolicyDocument=policy(grant))
        reply = self.sts.assume_role(RoleArn=made["Role"]["Arn"], RoleSessionName="test")
        return Clients(self.endpoint, reply["Credentials"])

    @property
    def environment(self) -> dict[str, str]:
        """The variables that give a program these credentials."""
        return {
            "AWS_ACCESS_KEY_ID": self._credentials["AccessKeyId"],
            "AWS_SECRET_ACCESS_KEY": self._credentials["SecretAccessKey"],
            "AWS_SESSION_TOKEN": self._credentials.get("SessionToken", ""),
        }

    @cached_property
    def cloudformation(self) -> CloudFormationClient:
        return cast("CloudFormationClient", self.client("cloudformation"))

    @cached_property
    def cloudwatch(self) -> CloudWatchClient:
        return cast("CloudWatchClient", self.client("cloudwatch"))

    @cached_property
    def iam(self) -> IAMClient:
        return cast("IAMClient", self.client("iam"))

    @cached_property
    def kms(self) -> KMSClient:
        return cast("KMSClient", self.client("kms"))

    @cached_property
    def lambda_(self) -> LambdaClient:
        return cast("LambdaClient", self.client("lambda"))

    @cached_property
    def logs(self) -> CloudWatchLogsClient:
        return cast("CloudWatchLogsClient", self.client("logs"))

    @cached_property
    def s3(self) -> S3Client:
        return cast("S3Client", self.client("s3"))

    @cached_property
    def sqs(self) -> SQSClient:
        return cast("SQSClient", self.client("sqs"))

    @cached_property
    def ssm(self) -> SSMClient:
        return cast("SSMClient", self.client("ssm"))

    @cached_property
    def sts(self) -> STSClient:
        return cast("STSClient", self.client("sts"))


def policy(*statements: dict[str, Any]) -> str:
    return json.dumps({"Version": "2012-10-17", "Statement": statements})


def error_code(call: Callable[..., object], **arguments: Any) -> str | None:
    """The code that a call fails with, or None if it succeeds."""
    try:
        call(**arguments)
    except ClientError as error:
        return error.response["Error"]["Code"]
    return None
