"""Taking over a hand-made issuer, and serving a private bucket through a CDN."""

import json
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import nullcontext

import pytest

from fakes import oidc
from fakes.server import Response, Server
from harness.aws import ACCOUNT, REGION, error_code
from harness.stack import condition
from harness.tokens import Key
from safety.world import BLOCK_FLAGS, DISCOVERY, complaints, identity, manifest

BUCKET = "made-by-hand"


def open_objects(s3, *names, **changes):
    resources = [f"arn:aws:s3:::{BUCKET}/{name}" for name in names]
    allow = {"Effect": "Allow", "Principal": "*", "Action": "s3:GetObject", "Resource": resources}
    policy = json.dumps({"Version": "2012-10-17", "Statement": [allow | changes]})
    s3.put_bucket_policy(Bucket=BUCKET, Policy=policy)


def make_by_hand(cloud, url, key):
    """The usual self-hosted set-up: the issuer at a bucket's root, its key set at keys.json."""
    s3, iam = cloud.aws.s3, cloud.aws.iam
    s3.create_bucket(Bucket=BUCKET)
    flags = {flag: flag.endswith("Acls") for flag in BLOCK_FLAGS}
    s3.put_public_access_block(Bucket=BUCKET, PublicAccessBlockConfiguration=flags)
    open_objects(s3, DISCOVERY, "keys.json")
    discovery = {"issuer": url, "jwks_uri": f"{url}/keys.json"}
    s3.put_object(Bucket=BUCKET, Key=DISCOVERY, Body=json.dumps(discovery))
    s3.put_object(Bucket=BUCKET, Key="keys.json", Body=key.jwks)
    provider = iam.create_open_id_connect_provider(Url=url, ClientIDList=["sts.amazonaws.com"])
    allow = {
        "Effect": "Allow",
        "Principal": {"Federated": provider["OpenIDConnectProviderArn"]},
        "Action": "sts:AssumeRoleWithWebIdentity",
    }
    trust = json.dumps({"Version": "2012-10-17", "Statement": [allow]})
    return iam.create_role(RoleName="from-terraform", AssumeRolePolicyDocument=trust)["Role"]["Arn"]


@pytest.fixture(scope="module")
def moving(cloud, deploy):
    """A stack on the hand-made issuer's bucket, and that issuer's URL, key and role."""
    url, key = f"{cloud.proxy.url}/{BUCKET}", Key.rsa()
    role = make_by_hand(cloud, url, key)
    return deploy("moving", ExistingBucket=BUCKET), url, key, role


def test_a_hand_made_issuer_is_adopted_while_its_tokens_keep_working(cloud, moving):
    (world, url, key, role), next_key = moving, Key.ec()
    theirs = world.tailscale.create_identity(
        issuer=url, subject="system:serviceaccount:apps:web", scopes=["dns"]
    )
    context = cloud.authority.client_context()

    def use_tokens():
        for_aws = key.token(url, "apps/web", "sts.amazonaws.com")
        oidc.verify(for_aws, url, "sts.amazonaws.com", context)
        cloud.aws.assume_with_token(role, for_aws)
        for_tailscale = key.token(url, "apps/web", theirs["audience"])
        assert world.tailscale.exchange(theirs["id"], for_tailscale).status == 200

    def use_tokens_after(_, send):
        response = send()
        checks.append(pool.submit(use_tokens))
        wait(checks)
        return response

    web = identity(tailscale={"adopt": theirs["id"]})
    plan = manifest("home", {"web": web}, path="", adopt=True, aws={})
    checks = []
    watching = world.proxy.inject("", use_tokens_after, write=True, where=is_outside_the_stack)
    with ThreadPoolExecutor(1) as pool, world.proxy.record() as calls, watching:
        status = world.stack.apply(plan)
        assert (status["url"], status["keys"][0]["kid"]) == (url, key.kid)
        assert status["providerArn"] == world.provider_arn("").rstrip("/")

        world.stack.upload("home", "keys/next", next_key.jwks)
        world.stack.settle()
        served = cloud.http.get(f"{url}/keys.json").json()["keys"]
        assert {found["kid"] for found in served} == {key.kid, next_key.kid}
        assert world.stack.objects("", BUCKET) == [DISCOVERY, "keys.json"]

        # Its policy opens only the first issuer, and keywell does not edit it.
        second = world.stack.apply(manifest("second"), Key.ec().jwks, ready=False)
        assert condition(second, "Published")["status"] == "False"
        assert "policy" in complaints(second)

        # Documents that the policy does not open may be public by ACLs, which a write would drop.
        by_acl = {
            f"acl/{DISCOVERY}": json.dumps({"issuer": f"{url}/acl", "jwks_uri": f"{url}/acl/k"}),
            "acl/k": Key.ec().jwks.decode(),
        }
        for name, body in by_acl.items():
            world.put(name, body, BUCKET)
        refused = world.stack.apply(manifest("acl", adopt=True), Key.ec().jwks, ready=False)
        assert "no bucket policy opens" in complaints(refused)
        assert {name: world.stack.read(name, BUCKET).decode() for name in by_acl} == by_acl

        world.stack.destroy("home")

    assert [check.result() for check in checks]
    use_tokens()
    forbidden = ("PutBucketPolicy", "PutPublicAccessBlock")
    assert not [c for c in calls if c.write and (c.service == "iam" or c.operation in forbidden)]


def is_outside_the_stack(call):
    return call.service != "ssm" and "-control-" not in call.target


NOT_OPEN = {
    "condition": {"Condition": {"IpAddress": {"aws:SourceIp": "192.0.2.0/24"}}},
    "action": {"Action": "s3:GetObjectTagging"},
    "unreadable": {},
}


@pytest.mark.parametrize("flaw", NOT_OPEN)
def test_documents_that_may_be_public_only_by_acl_are_not_rewritten(moving, issuer, key, flaw):
    """A write drops an object's ACL, so the policy has to open it to all, beyond doubt."""
    world, root, *_ = moving
    url = f"{root}/{issuer}"
    documents = {
        f"{issuer}/{DISCOVERY}": json.dumps({"issuer": url, "jwks_uri": f"{url}/k"}),
        f"{issuer}/k": key.jwks.decode(),
    }
    for name, body in documents.items():
        world.put(name, body, BUCKET)
    open_objects(world.aws.s3, *documents, **NOT_OPEN[flaw])
    denial = world.proxy.fail(403, operation="GetBucketPolicy")
    try:
        with denial if flaw == "unreadable" else nullcontext():
            status = world.stack.apply(manifest(issuer, adopt=True), Key.ec().jwks, ready=False)
        assert {name: world.stack.read(name, BUCKET).decode() for name in documents} == documents
        assert condition(status, "Published")["status"] == "False"

        open_objects(world.aws.s3, *documents)
        world.stack.wait(issuer, timeout=30)
        assert len(world.served(issuer)) == 2
    finally:
        open_objects(world.aws.s3, DISCOVERY, "keys.json")
        for name in documents:
            world.delete(name, BUCKET)


def test_a_private_bucket_is_served_through_a_cdn(cloud, deploy, issuer, key):
    bucket, cache = f"private-public-{ACCOUNT}-{REGION}-an", {}

    def edge(request):
        if request.path.startswith("/unserved/"):
            return Response(404)
        name = request.path.removeprefix("/corrected").lstrip("/")
        if name not in cache:
            if error_code(cloud.aws.s3.head_object, Bucket=bucket, Key=name):
                return Response(404)
            cache[name] = cloud.aws.s3.get_object(Bucket=bucket, Key=name)["Body"].read()
        return Response(200, cache[name], {"content-type": "application/json"})

    with Server(cloud.authority, edge) as cdn:
        world = deploy("private", ManagePublicAccess="false", BaseUrl=cdn.url)
        plan = manifest(issuer, {"web": identity("tailscale", "aws", "vault")})
        assert world.stack.apply(plan, key.jwks)["url"] == f"{cdn.url}/{issuer}"
        assert world.accepting(issuer, key) == {"tailscale", "aws", "vault"}

        direct = cloud.http.get(f"{cloud.proxy.url}/{bucket}/{issuer}/{DISCOVERY}")
        block = cloud.aws.s3.get_public_access_block(Bucket=bucket)
        assert direct.status_code == 403
        assert all(block["PublicAccessBlockConfiguration"].values())

        # A key counts as served when the CDN serves it, not when the bucket has it.
        added = Key.ec()
        world.stack.upload(issuer, "keys/next", added.jwks)
        world.stack.settle()
        stale = world.status(issuer)
        assert condition(stale, "Published")["status"] == "False"
        assert not any("seenAt" in found for found in stale["keys"] if found["kid"] == added.kid)
        cache.clear()
        assert all("seenAt" in found for found in world.stack.wait(issuer)["keys"])

        # A new BaseUrl moves an issuer that was never served, and no other.
        unserved = world.stack.apply(manifest("unserved"), Key.ec().jwks, ready=False)
        assert not unserved["ready"]
        corrected = f"{cdn.url}/corrected"
        world.stack = cloud.deploy("private", ManagePublicAccess="false", BaseUrl=corrected)
        world.stack.sweep()
        assert world.stack.wait("unserved", timeout=30)["url"] == f"{cdn.url}/corrected/unserved"
        cache.clear()
        assert world.stack.apply(plan | {"cacheFor": "9m"})["url"] == stale["url"]
        assert len(world.tailscale.identities(stale["url"])) == 1
