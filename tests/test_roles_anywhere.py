"""node.yaml, and the stand-in for Roles Anywhere that `keywell node` signs in to."""

import base64
import json
import os
import uuid
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from hashlib import sha256
from urllib.parse import urlencode

import pytest
from botocore.exceptions import ClientError
from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec, padding
from cryptography.hazmat.primitives.serialization import Encoding

from harness.anywhere import TEMPLATE, NodeStack
from harness.aws import ACCOUNT, REGION, Clients, error_code, policy
from harness.evaluator import Request, Role
from harness.tls import KEY_USES
from harness.tokens import Key
from harness.tools import find, run
from harness.waiting import until

ISSUER = "anywhere"
NOWHERE = f"arn:aws:rolesanywhere:{REGION}:{ACCOUNT}:{{}}/{uuid.UUID(int=0)}"
DENIED, INVALID = (403, "AccessDeniedException"), (400, "ValidationException")
MISSING = (404, "ResourceNotFoundException")


@dataclass
class Holder:
    key: Key
    certificate: x509.Certificate

    @property
    def pem(self):
        return self.certificate.public_bytes(Encoding.PEM).decode()

    @property
    def header(self):
        return base64.b64encode(self.certificate.public_bytes(Encoding.DER)).decode()


def issue(
    by,
    subject="CN=cp1,O=keywell",
    key=None,
    ca=False,
    use="digital_signature",
    minutes=(-60, 600),
    digest=hashes.SHA256,
):
    key, name = key or Key.ec(), x509.Name.from_rfc4514_string(subject)
    start, end = (datetime.now(UTC) + timedelta(minutes=each) for each in minutes)
    issuer = by.certificate.subject if by else name
    builder = (
        x509.CertificateBuilder(
            issuer, name, key.private.public_key(), x509.random_serial_number(), start, end
        )
        .add_extension(x509.BasicConstraints(ca, None), True)
        .add_extension(x509.KeyUsage(**{each: each == use for each in KEY_USES}), True)
    )
    return Holder(key, builder.sign((by.key if by else key).private, digest()))


def authority(by=None, subject="CN=front-proxy-ca", **differences):
    return issue(by, subject, **{"ca": True, "use": "key_cert_sign"} | differences)


CA = authority(key=Key.rsa())
LEAF = issue(CA)


@pytest.fixture(scope="module")
def node(stack):
    return NodeStack(stack, ISSUER, CA.pem).deploy()


@pytest.fixture
def sign_in(cloud, node):
    def post(leaf=LEAF, to=node, chain=(), body=None, in_query=False, **slips):
        """Each of `slips` takes the place of one part of a correct signature."""
        names = ("ProfileArn", "RoleArn", "TrustAnchorArn")
        arns = {name[0].lower() + name[1:]: to.outputs[name] for name in names}
        query = urlencode(arns) if in_query else ""
        data = json.dumps({"durationSeconds": 900} | ({} if in_query else arns) | (body or {}))
        date = f"{datetime.now(UTC) + timedelta(minutes=slips.get('skew', 0)):%Y%m%dT%H%M%SZ}"
        headers = {
            "content-type": "application/json",
            "host": cloud.proxy.url.removeprefix("https://"),
            "x-amz-date": date,
            "x-amz-x509": slips.get("certificate", leaf.header),
        } | ({"x-amz-x509-chain": ",".join(each.header for each in chain)} if chain else {})
        signed = [name for name in headers if name != slips.get("unsigned")]
        lines = "".join(f"{name}:{headers[name]}\n" for name in signed)
        hashed = sha256(slips.get("payload", data).encode()).hexdigest()
        canonical = f"POST\n/sessions\n{query}\n{lines}\n{';'.join(signed)}\n{hashed}"
        key = slips.get("key", leaf.key)
        kind, scheme = {
            "RS256": ("RSA", (padding.PKCS1v15(), hashes.SHA256())),
            "ES256": ("ECDSA", (ec.ECDSA(hashes.SHA256()),)),
        }[key.alg]
        algorithm = slips.get("algorithm", f"AWS4-X509-{kind}-SHA256")
        scope = f"{date[:8]}/{slips.get('scope', f'{REGION}/rolesanywhere')}/aws4_request"
        text = f"{algorithm}\n{date}\n{scope}\n{sha256(canonical.encode()).hexdigest()}"
        serial = slips.get("serial", leaf.certificate.serial_number)
        headers["authorization"] = (
            f"{algorithm} Credential={serial}/{scope}, SignedHeaders={';'.join(signed)}, "
            f"Signature={key.private.sign(text.encode(), *scheme).hex()}"
        )
        url = f"{cloud.proxy.url}/sessions?{query}"
        return cloud.http.post(url, data, headers=headers, timeout=60)

    return post


def session(cloud, reply):
    assert reply.status_code == 201, reply.text
    credentials = reply.json()["credentialSet"][0]["credentials"]
    return Clients(cloud.aws.endpoint, {k[0].upper() + k[1:]: v for k, v in credentials.items()})


def refusal(reply):
    return reply.status_code, reply.headers.get("x-amzn-errortype")


def test_the_flags_name_all_that_a_node_needs(stack, node):
    assert node.outputs["SignInFlags"] == (
        "--stack {} --region {} --trust-anchor-arn {TrustAnchorArn} --profile-arn {ProfileArn} "
        "--role-arn {RoleArn}"
    ).format(stack.name, REGION, **node.outputs)


def test_a_node_keeps_its_own_source_and_no_more(cloud, stack, sign_in, key):
    aws, bucket, own = session(cloud, sign_in()), stack.control_bucket, f"input/{ISSUER}/keys/cp1"
    assert error_code(aws.s3.get_object, Bucket=bucket, Key=own) == "NoSuchKey"
    aws.s3.put_object(Bucket=bucket, Key=own, Body=key.jwks)
    assert aws.s3.get_object(Bucket=bucket, Key=own)["Body"].read() == key.jwks
    aws.s3.delete_object(Bucket=bucket, Key=own)
    stack.settle()
    status = f"status/{ISSUER}.json"
    assert error_code(aws.s3.get_object, Bucket=bucket, Key=status) in (None, "NoSuchKey")
    aws.cloudformation.describe_stacks(StackName=stack.name)

    for arn in others(stack):
        where = dict(zip(("Bucket", "Key"), arn.split("/", 1), strict=True))
        # Anyone may read the public bucket, once the stack has an issuer.
        reads = [aws.s3.get_object] if where["Bucket"] == bucket else []
        for call in (aws.s3.put_object, aws.s3.delete_object, *reads):
            assert error_code(call, **where) == "AccessDenied", (call, arn)
    assert error_code(aws.s3.put_object, Bucket=bucket, Key=status) == "AccessDenied"
    assert error_code(aws.cloudformation.describe_stacks, StackName="other") == "AccessDenied"


def others(stack):
    """Objects that are not cp1's, each after its bucket."""
    keys = (
        *(f"input/{ISSUER}/{name}" for name in ("keys/cp2", "keys/cp10", "keys/cp1/more")),
        *(f"input/{ISSUER}/{name}" for name in ("manifest.yaml", "revoke/cp1")),
        *("input/other/keys/cp1", "status/other.json", f"state/keyring/{ISSUER}.json"),
    )
    public = f"{stack.public_bucket}/{ISSUER}/openid/v1/jwks"
    return [public, *(f"{stack.control_bucket}/{key}" for key in keys)]


def test_a_leaf_with_no_name_has_no_source(cloud, stack, sign_in):
    s3 = session(cloud, sign_in(issue(CA, "O=keywell"))).s3
    for source in ("", "cp1", "${aws:PrincipalTag/x509Subject/CN}"):
        key = f"input/{ISSUER}/keys/{source}"
        assert error_code(s3.put_object, Bucket=stack.control_bucket, Key=key) == "AccessDenied"


def test_the_second_evaluator_agrees(stack, node):
    role, bucket = Role.read(stack.aws, node.outputs["RoleArn"]), stack.control_bucket
    guard = json.loads(stack.aws.s3.get_bucket_policy(Bucket=bucket)["Policy"])

    def on(action, path):
        tags = {"aws:PrincipalTag/x509Subject/CN": "cp1"}
        return Request(action, f"arn:aws:s3:::{path}", tags, guard if bucket in path else None)

    own, actions = f"{bucket}/input/{ISSUER}/keys/cp1", ("GetObject", "PutObject", "DeleteObject")
    stacks = f"arn:aws:cloudformation:{REGION}:{ACCOUNT}:stack"
    needed = {action: on(f"s3:{action}", own) for action in actions} | {
        "status": on("s3:GetObject", f"{bucket}/status/{ISSUER}.json"),
        "list": on("s3:ListBucket", bucket),
        "stack": Request("cloudformation:DescribeStacks", f"{stacks}/{stack.name}/1"),
    }
    assert role.denied(needed) == set()
    beyond = {f"{it} {path}": on(f"s3:{it}", path) for it in actions for path in others(stack)} | {
        "history": on("s3:DeleteObjectVersion", own),
        "status": on("s3:PutObject", f"{bucket}/status/{ISSUER}.json"),
        "stack": Request("cloudformation:DescribeStacks", f"{stacks}/{node.name}/1"),
    }
    assert role.not_denied(beyond) == set()


def test_each_form_of_request_gets_a_quarter_of_an_hour(sign_in):
    middle = authority(CA, "CN=intermediate")
    for reply in (
        sign_in(issue(CA, key=Key.rsa())),
        sign_in(issue(middle), chain=[middle]),
        sign_in(issue(CA, f"CN={'a' * 63},O=keywell")),
        sign_in(in_query=True),
        sign_in(skew=-4),
        sign_in(body={"durationSeconds": 3600}),
    ):
        assert reply.status_code == 201, reply.text
        expiration = reply.json()["credentialSet"][0]["credentials"]["expiration"]
        left = datetime.fromisoformat(expiration) - datetime.now(UTC)
        assert timedelta(minutes=14) < left <= timedelta(minutes=15)


STALE = authority(CA, "CN=stale", minutes=(-60, -1))
REFUSALS = {
    "another key": ({"key": Key.ec()}, DENIED, "Invalid signature"),
    "another RSA key": ({"leaf": issue(CA, key=Key.rsa()), "key": CA.key}, DENIED, "Invalid sig"),
    "another body": ({"payload": "{}"}, DENIED, "Invalid signature"),
    "another algorithm": ({"algorithm": "AWS4-X509-RSA-SHA256"}, DENIED, "does not suit"),
    "plain SigV4": ({"algorithm": "AWS4-HMAC-SHA256"}, DENIED, "malformed"),
    "a hex serial": ({"serial": f"{LEAF.certificate.serial_number:x}"}, DENIED, "decimal"),
    "another region": ({"scope": "eu-west-1/rolesanywhere"}, DENIED, "scope"),
    "another service": ({"scope": f"{REGION}/sts"}, DENIED, "scope"),
    "a slow clock": ({"skew": -6}, DENIED, "5 minutes"),
    "a fast clock": ({"skew": 6}, DENIED, "5 minutes"),
    "an unsigned certificate": ({"unsigned": "x-amz-x509"}, DENIED, "SignedHeaders"),
    "a cut certificate": ({"certificate": LEAF.header[:400]}, DENIED, "DER"),
    "another CA of the same name": ({"leaf": issue(authority())}, DENIED, "Untrusted signing"),
    "a leaf as issuer": ({"leaf": issue(LEAF), "chain": [LEAF]}, DENIED, "Untrusted signing"),
    "an expired issuer": ({"leaf": issue(STALE), "chain": [STALE]}, DENIED, "Untrusted signing"),
    "a CA as leaf": ({"leaf": issue(CA, ca=True)}, DENIED, "a CA's"),
    "another use": ({"leaf": issue(CA, use="key_agreement")}, DENIED, "digital signatures"),
    "no subject": ({"leaf": issue(CA, "")}, DENIED, "no subject"),
    "a weak digest": ({"leaf": issue(CA, digest=hashes.SHA224)}, DENIED, "SHA-256"),
    "an expired leaf": ({"leaf": issue(CA, minutes=(-60, -1))}, DENIED, "expired"),
    "an early leaf": ({"leaf": issue(CA, minutes=(600, 610))}, DENIED, "not valid yet"),
    "a colon": ({"leaf": issue(CA, "CN=system:node:a,O=keywell")}, INVALID, "source identity"),
    "another O": ({"leaf": issue(CA, "CN=cp1,O=other")}, DENIED, "Unable to assume"),
    "two Os": ({"leaf": issue(CA, "CN=cp1,O=keywell,O=other")}, DENIED, "Unable to assume"),
    "no O": ({"leaf": issue(CA, "CN=front-proxy-client")}, DENIED, "Unable to assume"),
    "no anchor": ({"body": {"trustAnchorArn": NOWHERE.format("trust-anchor")}}, MISSING, "anchor"),
    "no profile": ({"body": {"profileArn": NOWHERE.format("profile")}}, MISSING, "Profile"),
    "no role": ({"body": {"roleArn": None}}, INVALID, "roleArn"),
    "too short": ({"body": {"durationSeconds": 899}}, INVALID, "durationSeconds"),
    "too long": ({"body": {"durationSeconds": 43_201}}, INVALID, "durationSeconds"),
}


@pytest.mark.parametrize("case", REFUSALS)
def test_a_refusal(sign_in, case):
    arguments, expected, reason = REFUSALS[case]
    reply = sign_in(**arguments)
    assert refusal(reply) == expected
    assert reason in reply.json()["message"]


def test_a_version_1_leaf_is_refused(cloud, sign_in):
    key = Key.ec()
    pem = cloud.authority.issue_to_client(key, "CN=cp1,O=keywell", version=1)
    assert "version 3" in sign_in(Holder(key, x509.load_pem_x509_certificate(pem.encode()))).text


def test_one_clusters_ca_does_not_open_anothers_role(stack, node, sign_in, issuer):
    ca = authority()
    other, role = NodeStack(stack, issuer, ca.pem).deploy(), {"roleArn": node.outputs["RoleArn"]}
    assert sign_in(issue(ca), other).status_code == 201
    assert "does not list" in sign_in(issue(ca), other, body=role).text
    profile = {"profileArn": node.outputs["ProfileArn"]}
    assert "Unable to assume" in sign_in(issue(ca), other, body=role | profile).text


def test_the_trust_policy_must_allow_all_three_actions_to_the_service(stack, sign_in, issuer):
    own = NodeStack(stack, issuer, CA.pem).deploy()
    name = own.outputs["RoleArn"].rpartition("/")[2]
    (trust,) = Role.read(stack.aws, name).trust["Statement"]
    fewer = [{"Action": sorted(set(trust["Action"]) - {action})} for action in trust["Action"]]
    for change in (*fewer, {"Principal": {"Service": "ec2.amazonaws.com"}}):
        document = policy(trust | change)
        stack.aws.iam.update_assume_role_policy(RoleName=name, PolicyDocument=document)
        assert "Unable to assume" in sign_in(to=own).text


def test_after_a_theft_it_is_disabled_and_given_a_new_ca(stack, node, sign_in, issuer):
    own = NodeStack(stack, issuer, CA.pem).deploy()
    flags = own.flags
    own.deploy(Enabled="false")
    assert refusal(sign_in(to=own)) == DENIED
    assert "anchor is disabled" in sign_in(to=own).text
    assert "Profile is disabled" in sign_in(body={"profileArn": own.outputs["ProfileArn"]}).text

    new = authority()
    assert own.deploy(CaCertificate=new.pem).flags == flags
    assert refusal(sign_in(to=own)) == DENIED
    assert sign_in(issue(new), own).status_code == 201

    stack.aws.cloudformation.delete_stack(StackName=own.name)
    until(lambda: refusal(sign_in(issue(new), own)) == MISSING, "the anchor to go")


def test_the_aws_cli_takes_a_bundle_with_crlf(cloud, stack, sign_in, issuer, tmp_path):
    own = NodeStack(stack, issuer, "")
    (tmp_path / "ca.crt").write_text(authority().pem + CA.pem, newline="\r\n")
    script = (
        f"aws cloudformation deploy --template-file '{TEMPLATE}' --stack-name {own.name} "
        f"--capabilities CAPABILITY_IAM --parameter-overrides Issuer={issuer} "
        f'ControlBucket={stack.control_bucket} "CaCertificate=$(cat ca.crt)"'
    )
    path = os.pathsep.join([find("aws").rpartition("/")[0], cloud.env["PATH"]])
    run(["sh", "-c", script], cloud.env | {"PATH": path}, "", 0, 120, tmp_path)
    (made,) = stack.aws.cloudformation.describe_stacks(StackName=own.name)["Stacks"]
    own.outputs = {it["OutputKey"]: it["OutputValue"] for it in made["Outputs"]}
    assert sign_in(to=own).status_code == 201


def test_the_parameter_takes_certificates_alone(stack, issuer):
    secret = CA.key.private_pem.decode()
    for text in (secret, CA.pem + secret, secret + CA.pem, CA.pem.replace("\n", " "), ""):
        with pytest.raises(ClientError, match="no private key"):
            NodeStack(stack, issuer, text).deploy()


@pytest.mark.parametrize(
    ("pem", "reason"),
    [
        (authority(ca=False).pem, "basic constraints"),
        (authority(use="crl_sign").pem, "basic constraints"),
        (authority(digest=hashes.SHA224).pem, "SHA-256"),
        (CA.pem.replace("MII", "AAA", 1), "CREATE_FAILED"),
    ],
    ids=["no CA", "signs no certificates", "weak", "damaged"],
)
def test_an_unfit_anchor_is_refused(stack, issuer, pem, reason):
    with pytest.raises(RuntimeError, match=reason):
        NodeStack(stack, issuer, pem).deploy()


def test_the_proxy_records_it_and_fails_it(cloud, sign_in):
    with cloud.proxy.record() as calls, cloud.proxy.fail(403, service="rolesanywhere", times=1):
        assert refusal(sign_in()) == DENIED
        assert sign_in().status_code == 201
    seen = [(call.operation, call.status) for call in calls if call.service == "rolesanywhere"]
    assert seen == [("CreateSession", 403), ("CreateSession", 201)]
