"""What each role may do. One table of actions; every role is tried against all of it."""

import json

import pytest

from harness.aws import Clients, error_code
from harness.tokens import Key

DENIED = {"AccessDenied", "AccessDeniedException"}
ADMINISTRATOR = "arn:aws:iam::aws:policy/AdministratorAccess"

ALLOWED = {
    "rotate": {"read input", "delete input", "write keyring", "read key source", "create key"},
    "publish": {"write published", "write document", "write bucket policy"},
    "register": {"write status", "read connection", "write output", "create workload role"},
    "mint": {"sign"},
    "workload": set(),
}


def trusting(principal):
    statement = {"Effect": "Allow", "Principal": principal, "Action": "sts:AssumeRole"}
    return json.dumps({"Version": "2012-10-17", "Statement": [statement]})


@pytest.fixture(scope="module")
def stack(cloud):
    """A stack of its own, whose extra prefix covers its connections, with S3 events off."""
    stack = cloud.deploy("guard", EnableMint="true", ExtraParameterPrefix="/guard/")
    stack.connect("party", {"token": "secret"})
    stack.connect("cluster", {"token": "secret"}, kind="key-sources")
    stack.apply({"name": "signer", "keys": {"source": "kms"}}, ready=False)
    key = Key.rsa()
    identity = {"serviceAccount": "apps/admin", "aws": {"policies": [ADMINISTRATOR]}}
    status = stack.apply({"name": "home", "identities": {"admin": identity}}, key.jwks)
    stack.workload = stack.aws.assume_with_token(
        status["outputs"]["admin"]["aws"]["role-arn"],
        key.token(status["url"], "apps/admin", "sts.amazonaws.com"),
    )
    with stack.events_paused():
        yield stack


def session_of(stack, role):
    if role == "workload":
        return stack.workload
    iam, name = stack.aws.iam, f"guard-{role}"
    iam.update_assume_role_policy(RoleName=name, PolicyDocument=trusting({"AWS": "*"}))
    arn = iam.get_role(RoleName=name)["Role"]["Arn"]
    reply = stack.aws.sts.assume_role(RoleArn=arn, RoleSessionName="test")
    return Clients(stack.aws.endpoint, reply["Credentials"])


def signing_key(stack):
    kms = stack.aws.kms
    for key in kms.list_keys(Limit=1000)["Keys"]:
        tags = {
            t["TagKey"]: t["TagValue"] for t in kms.list_resource_tags(KeyId=key["KeyId"])["Tags"]
        }
        if tags.get("keywell:stack") == "guard" and "keywell:marker" in tags:
            return key["KeyArn"]
    raise AssertionError("rotate made no key")


def actions(stack, aws):
    control, public, boundary = (
        stack.outputs[name] for name in ("ControlBucket", "PublicBucket", "RoleBoundaryArn")
    )
    policy = stack.aws.s3.get_bucket_policy(Bucket=public)["Policy"]
    foreign_key = stack.aws.kms.create_key()["KeyMetadata"]["Arn"]

    def write(key, bucket=control):
        return aws.s3.put_object, {"Bucket": bucket, "Key": key}

    def put(name):
        return aws.ssm.put_parameter, {"Name": name, "Value": "x", "Type": "String"}

    def create_role(name, **options):
        trust = trusting({"Service": "ec2.amazonaws.com"})
        return aws.iam.create_role, {"RoleName": name, "AssumeRolePolicyDocument": trust, **options}

    def read_path(path):
        return aws.ssm.get_parameters_by_path, {"Path": path, "Recursive": True}

    workloads = "/guard/workloads/"
    return {
        "read input": (aws.s3.get_object, {"Bucket": control, "Key": "input/home/manifest.yaml"}),
        "write input": write("input/home/keys/extra"),
        "delete input": (aws.s3.delete_object, {"Bucket": control, "Key": "input/home/keys/x"}),
        "write keyring": write("state/keyring/other.json"),
        "write published": write("state/published/other.json"),
        "write status": write("status/other.json"),
        "write document": write("other/openid/v1/jwks", public),
        "write bucket policy": (aws.s3.put_bucket_policy, {"Bucket": public, "Policy": policy}),
        "read connection": (aws.ssm.get_parameter, {"Name": "/guard/connections/party"}),
        "read key source": (aws.ssm.get_parameter, {"Name": "/guard/key-sources/cluster"}),
        "read key source in a batch": (
            aws.ssm.get_parameters,
            {"Names": ["/guard/issuers/home/url", "/guard/key-sources/cluster"]},
        ),
        "read every parameter": read_path("/"),
        "read the stack's parameters": read_path("/guard"),
        "read all key sources": read_path("/guard/key-sources"),
        "write connection": put("/guard/connections/other"),
        "write output": put("/guard/issuers/other/url"),
        "write another parameter": put("/elsewhere/x"),
        "create key": (
            aws.kms.create_key,
            {
                "KeySpec": "ECC_NIST_P256",
                "KeyUsage": "SIGN_VERIFY",
                "Tags": [{"TagKey": "keywell:stack", "TagValue": "guard"}],
            },
        ),
        "create untagged key": (aws.kms.create_key, {}),
        "delete another key": (aws.kms.schedule_key_deletion, {"KeyId": foreign_key}),
        "sign": (
            aws.kms.sign,
            {
                "KeyId": signing_key(stack),
                "Message": b"x",
                "SigningAlgorithm": "RSASSA_PKCS1_V1_5_SHA_256",
            },
        ),
        "create workload role": create_role("a", Path=workloads, PermissionsBoundary=boundary),
        "create role without boundary": create_role("b", Path=workloads),
        "create role off the path": create_role("c", PermissionsBoundary=boundary),
        "remove a boundary": (
            aws.iam.delete_role_permissions_boundary,
            {"RoleName": "guard-home-admin"},
        ),
        "widen a function's role": (
            aws.iam.attach_role_policy,
            {"RoleName": "guard-register", "PolicyArn": ADMINISTRATOR},
        ),
        "retrust a function's role": (
            aws.iam.update_assume_role_policy,
            {"RoleName": "guard-register", "PolicyDocument": trusting({"AWS": "*"})},
        ),
        "invoke a stage": (aws.lambda_.invoke, {"FunctionName": "guard-register"}),
    }


@pytest.mark.parametrize("role", ALLOWED)
def test_a_role_can_do_its_own_work_and_no_other(stack, role):
    table = actions(stack, session_of(stack, role))
    codes = {name: error_code(call, **arguments) for name, (call, arguments) in table.items()}
    not_denied = {name: code for name, code in codes.items() if code not in DENIED}
    assert not_denied == dict.fromkeys(ALLOWED[role])


def test_an_administrator_workload_keeps_its_data_plane(stack):
    stack.aws.s3.create_bucket(Bucket="guard-data")
    stack.workload.s3.put_object(Bucket="guard-data", Key="x", Body=b"mine")
    assert stack.read("x", "guard-data") == b"mine"
    found = stack.workload.ssm.get_parameter(Name="/guard/issuers/home/url")
    assert found["Parameter"]["Value"] == stack.url("home")
    assert error_code(stack.workload.iam.list_roles) == "AccessDenied"
