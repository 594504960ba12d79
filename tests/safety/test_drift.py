"""Whatever is changed or deleted behind keywell's back is put right, and reported."""

import json

import pytest

from harness.tokens import Key, jwks
from safety.world import (
    DISCOVERY,
    KEY_SET,
    PARTIES,
    READ_S3,
    READ_SSM,
    complaints,
    identity,
    manifest,
    writes,
)

ISSUER = "drifting"
KEY = Key.ec()
EVERYTHING = {
    "Version": "2012-10-17",
    "Statement": [{"Effect": "Allow", "Action": "*", "Resource": "*"}],
}
INLINE = {
    "Version": "2012-10-17",
    "Statement": [
        {"Effect": "Allow", "Action": ["sqs:SendMessage", "sns:Publish"], "Resource": "*"}
    ],
}


class Hand:
    """Someone with a console. Each method is one drift."""

    def __init__(self, world):
        self._world, self._s3, self._iam = world, world.aws.s3, world.aws.iam
        self._bucket = {"Bucket": world.stack.public_bucket}
        self._role = {"RoleName": world.role_name(ISSUER)}
        self._mount = world.mount_path(ISSUER)
        self._parameter = f"/{world.stack.name}/issuers/{ISSUER}/identities/web/tailscale/client-id"
        [self._identity] = world.identities(ISSUER)
        [self._account] = world.accounts(ISSUER)

    def discovery_deleted(self):
        self._s3.delete_object(Key=f"{ISSUER}/{DISCOVERY}", **self._bucket)

    def discovery_points_elsewhere(self):
        document = json.loads(self._document(DISCOVERY))
        self._rewrite(DISCOVERY, json.dumps(document | {"jwks_uri": document["issuer"] + "/other"}))

    def key_set_deleted(self):
        self._s3.delete_object(Key=f"{ISSUER}/{KEY_SET}", **self._bucket)

    def key_set_gains_a_key(self):
        self._rewrite(KEY_SET, jwks(KEY, Key.ec()))

    def key_set_loses_its_headers(self):
        self._s3.put_object(Key=f"{ISSUER}/{KEY_SET}", Body=self._document(KEY_SET), **self._bucket)

    def bucket_policy_deleted(self):
        self._s3.delete_bucket_policy(**self._bucket)

    def bucket_policy_opens_every_object(self):
        policy = bucket_policy(self._world)
        [public] = (found for found in policy["Statement"] if found["Effect"] == "Allow")
        public["Resource"] = f"arn:aws:s3:::{self._bucket['Bucket']}/*"
        self._s3.put_bucket_policy(Policy=json.dumps(policy), **self._bucket)

    def bucket_policy_lets_workloads_in(self):
        statements = bucket_policy(self._world)["Statement"]
        put_statements(self._world, *(found for found in statements if found["Effect"] == "Allow"))

    def public_access_blocked(self):
        self._world.block_public_access()

    def identity_deleted(self):
        self._world.tailscale.delete_identity(self._identity["id"])

    def identity_widened(self):
        self._world.tailscale.update_identity(self._identity["id"], subject="*", scopes=["all"])

    def identity_loses_its_marker(self):
        self._world.tailscale.update_identity(self._identity["id"], description="renamed")

    def identity_duplicated(self):
        self._world.tailscale.create_identity(**self._identity)

    def provider_deleted(self):
        arn = self._world.provider_arn(ISSUER)
        self._iam.delete_open_id_connect_provider(OpenIDConnectProviderArn=arn)

    def provider_loses_its_audience(self):
        arn = self._world.provider_arn(ISSUER)
        tags = self._iam.get_open_id_connect_provider(OpenIDConnectProviderArn=arn)["Tags"]
        self.provider_deleted()
        self._iam.create_open_id_connect_provider(Url=self._world.stack.url(ISSUER), Tags=tags)

    def role_deleted(self):
        self.policy_detached()
        for name in self._iam.list_role_policies(**self._role)["PolicyNames"]:
            self._iam.delete_role_policy(PolicyName=name, **self._role)
        self._iam.delete_role(**self._role)

    def role_trusts_every_subject(self):
        trust = self._iam.get_role(**self._role)["Role"]["AssumeRolePolicyDocument"]
        del trust["Statement"][0]["Condition"]
        self._iam.update_assume_role_policy(PolicyDocument=json.dumps(trust), **self._role)

    def role_loses_its_boundary(self):
        self._iam.delete_role_permissions_boundary(**self._role)

    def role_loses_its_marker(self):
        self._iam.untag_role(TagKeys=["keywell:marker"], **self._role)

    def policy_attached(self):
        self._iam.attach_role_policy(PolicyArn=READ_SSM, **self._role)

    def policy_detached(self):
        self._iam.detach_role_policy(PolicyArn=READ_S3, **self._role)

    def inline_policy_added(self):
        document = json.dumps(EVERYTHING)
        self._iam.put_role_policy(PolicyName="extra", PolicyDocument=document, **self._role)

    def guard_policy_deleted(self):
        self._iam.delete_role_policy(PolicyName="keywell-guard", **self._role)

    def inline_policies_widened(self):
        document = json.dumps(EVERYTHING)
        for name in self._iam.list_role_policies(**self._role)["PolicyNames"]:
            self._iam.put_role_policy(PolicyName=name, PolicyDocument=document, **self._role)

    def mount_disabled(self):
        self._vault("DELETE", f"sys/{self._mount}")

    def mount_trusts_another_key(self):
        pem = Key.ec().public_pem.decode()
        self._vault("POST", f"{self._mount}/config", jwt_validation_pubkeys=[pem])

    def vault_role_deleted(self):
        self._vault("DELETE", f"{self._mount}/role/web")

    def vault_role_widened(self):
        wider = {"role_type": "jwt", "bound_subject": "", "token_policies": ["admin"]}
        self._vault("POST", f"{self._mount}/role/web", **wider)

    def account_promoted(self):
        self._world.grafana.update_account(self._account["id"], role="Admin")

    def account_deleted(self):
        self._world.grafana.delete_account(self._account["id"])

    def account_token_deleted(self):
        [token] = self._world.grafana.tokens(self._account["id"])
        self._world.grafana.delete_token(self._account["id"], token["id"])

    def parameter_overwritten(self):
        self._world.aws.ssm.put_parameter(Name=self._parameter, Value="T1-k1", Overwrite=True)

    def parameter_deleted(self):
        self._world.aws.ssm.delete_parameter(Name=self._parameter)

    def _document(self, name):
        return self._world.stack.read(f"{ISSUER}/{name}", self._bucket["Bucket"])

    def _rewrite(self, name, body):
        headers = {"ContentType": "application/json", "CacheControl": "public, max-age=300"}
        self._s3.put_object(Key=f"{ISSUER}/{name}", Body=body, **headers, **self._bucket)

    def _vault(self, method, path, **body):
        self._world.vault.request(method, path, **body).raise_for_status()


@pytest.fixture(scope="module")
def intended(world):
    web = identity(*PARTIES, aws={"inlinePolicy": INLINE})
    world.stack.apply(manifest(ISSUER, {"web": web}), KEY.jwks)
    assert world.status(ISSUER)["repairs"] == []
    return picture(world)


def picture(world):
    s3, bucket = world.aws.s3, world.stack.public_bucket
    documents = [s3.get_object(Bucket=bucket, Key=f"{ISSUER}/{n}") for n in (DISCOVERY, KEY_SET)]
    return world.inventory(ISSUER) | {
        "documents": [
            (d["Body"].read(), d["ContentType"], d.get("CacheControl")) for d in documents
        ],
        "descriptions": [found.get("description") for found in world.identities(ISSUER)],
        "policy": bucket_policy(world),
        "block": s3.get_public_access_block(Bucket=bucket)["PublicAccessBlockConfiguration"],
    }


def bucket_policy(world):
    return json.loads(world.aws.s3.get_bucket_policy(Bucket=world.stack.public_bucket)["Policy"])


@pytest.mark.parametrize("drift", [name for name in vars(Hand) if not name.startswith("_")])
def test_one_sweep_repairs_and_reports(world, intended, drift):
    reported = world.status(ISSUER)["repairs"]
    getattr(Hand(world), drift)()

    world.stack.sweep(ISSUER)

    status = world.status(ISSUER)
    assert status["ready"], complaints(status)
    assert picture(world) == intended
    assert world.accepting(ISSUER, KEY) == set(PARTIES)
    assert status["repairs"] != reported


def test_a_repair_is_logged(world, intended):
    def logged():
        return sum("drift repaired" in line for line in world.stack.log_lines("register"))

    before = logged()
    Hand(world).policy_attached()
    world.stack.sweep(ISSUER)
    assert logged() == before + 1


def test_a_deleted_status_comes_back(world, intended):
    outputs = world.status(ISSUER)["outputs"]
    world.delete(f"status/{ISSUER}.json")
    world.stack.sweep(ISSUER)
    assert world.status(ISSUER)["outputs"] == outputs


def respelled(value, field=None):
    """The same policy with members and lists reversed, and single values in their other form."""
    if isinstance(value, dict):
        return {name: respelled(inner, name) for name, inner in reversed(value.items())}
    if isinstance(value, list):
        items = [item if isinstance(item, str) else respelled(item) for item in reversed(value)]
        return items[0] if len(items) == 1 else items
    if field == "Principal":
        return {"AWS": value}
    return value if field in ("Version", "Sid", "Effect") else [value]


def test_order_and_normalised_forms_are_no_diff(world, intended):
    iam, role = world.aws.iam, {"RoleName": world.role_name(ISSUER)}
    stored = intended["roles"]["web"]
    iam.update_assume_role_policy(PolicyDocument=json.dumps(respelled(stored["trust"])), **role)
    for name, policy in stored["inline"].items():
        iam.put_role_policy(PolicyName=name, PolicyDocument=json.dumps(respelled(policy)), **role)
    policy = json.dumps(respelled(intended["policy"]), indent=4)
    world.aws.s3.put_bucket_policy(Bucket=world.stack.public_bucket, Policy=policy)

    with world.proxy.record() as calls:
        world.stack.sweep(ISSUER)

    assert writes(calls) == []
    Hand(world).role_deleted()
    Hand(world).bucket_policy_deleted()
    world.stack.sweep(ISSUER)


def statement(world, sid, effect, principal):
    objects = f"arn:aws:s3:::{world.stack.public_bucket}/theirs/*"
    fields = {"Effect": effect, "Principal": principal, "Action": "s3:GetObject"}
    return {"Sid": sid, "Resource": objects, **fields}


def put_statements(world, *statements):
    policy = json.dumps({"Version": "2012-10-17", "Statement": statements})
    world.aws.s3.put_bucket_policy(Bucket=world.stack.public_bucket, Policy=policy)


@pytest.fixture
def policy_restored(world, intended):
    yield
    Hand(world).bucket_policy_deleted()
    world.stack.sweep(ISSUER)


@pytest.mark.usefixtures("policy_restored")
def test_other_statements_of_the_bucket_policy_stay(world, intended):
    theirs = statement(world, "Theirs", "Deny", "*")
    put_statements(world, theirs)
    world.stack.sweep(ISSUER)
    by_sid = {found["Sid"]: found for found in bucket_policy(world)["Statement"]}
    own = {found["Sid"]: found for found in intended["policy"]["Statement"]}
    assert own.keys() == {"KeywellPublicDocuments", "KeywellNoWorkloads"}
    assert by_sid == {"Theirs": theirs, **own}


@pytest.mark.usefixtures("policy_restored")
def test_the_access_block_is_not_lifted_over_someone_elses_public_statement(world):
    put_statements(world, statement(world, "Theirs", "Allow", "*"))
    Hand(world).public_access_blocked()

    world.stack.sweep(ISSUER)

    block = world.aws.s3.get_public_access_block(Bucket=world.stack.public_bucket)
    assert all(block["PublicAccessBlockConfiguration"].values())
    assert "Theirs" in complaints(world.status(ISSUER))
