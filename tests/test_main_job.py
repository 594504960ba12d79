"""From two uploads to a client ID in SSM, and to tokens that parties accept."""

import json

import pytest
import yaml

from fakes.tailscale import Tailscale
from harness.aws import error_code
from harness.examples import CROSSPLANE, OPERATOR, reference
from harness.servers import Minio
from harness.stack import condition
from harness.tokens import Key, jwks

STS = "sts.amazonaws.com"


def test_a_real_clusters_token_opens_tailscale_and_aws(cloud, stack, tailscale, cluster, issuer):
    stack.apply(reference(issuer), cluster.jwks())
    ssm = stack.parameters(issuer)
    assert ssm["url"] == cluster.issuer

    client_id = ssm["identities/tailscale-operator/tailscale/client-id"]
    audience = ssm["identities/tailscale-operator/tailscale/audience"]
    granted = tailscale.exchange(client_id, cluster.token(OPERATOR, audience))
    assert granted.status == 200, tailscale.refusals
    assert set(granted.json()["scope"].split()) == {"auth_keys", "devices:core", "services"}
    for refused in (
        cluster.token("tailscale/other", audience),
        cluster.token(OPERATOR, STS),
        Key.rsa().token(cluster.issuer, OPERATOR, audience),
    ):
        assert tailscale.exchange(client_id, refused).status == 403

    token = cluster.token(CROSSPLANE, ssm["identities/crossplane/aws/audience"])
    with Minio(cloud, cluster.issuer) as minio:
        assert "<SessionToken>" in minio.exchange(token).text
        forged = Key.rsa().token(cluster.issuer, CROSSPLANE, STS).rpartition(".")[2]
        assert minio.exchange(f"{token.rpartition('.')[0]}.{forged}").status_code == 400

    role = ssm["identities/crossplane/aws/role-arn"]
    workload = stack.aws.assume_with_token(role, token)
    assert f"/keywell-{issuer}-crossplane/" in workload.sts.get_caller_identity()["Arn"]
    assert error_code(workload.s3.list_buckets) is None
    other = cluster.token("crossplane-system/crossplane", STS)
    assert error_code(stack.aws.assume_with_token, role_arn=role, token=other) == "AccessDenied"


def test_only_the_two_documents_are_public(cloud, stack, issuer, key):
    stack.apply({"name": issuer, "cacheFor": "7m"}, key.jwks)
    url = stack.url(issuer)
    discovery = cloud.http.get(f"{url}/.well-known/openid-configuration")
    keys = cloud.http.get(f"{url}/openid/v1/jwks")
    assert discovery.json()["issuer"] == url
    assert discovery.json()["jwks_uri"] == keys.url
    assert keys.json() == {"keys": [key.jwk]}
    for document in (discovery, keys):
        assert document.headers["Content-Type"] == "application/json"
        assert document.headers["Cache-Control"] == "public, max-age=420"

    stack.aws.s3.put_object(Bucket=stack.public_bucket, Key=f"{issuer}/notes.txt", Body=b"mine")
    for private in (
        f"{url}/notes.txt",
        f"{stack.outputs['BaseUrl']}?list-type=2",
        f"{cloud.proxy.url}/{stack.control_bucket}/status/{issuer}.json",
    ):
        assert cloud.http.get(private).status_code == 403


def test_every_key_format_is_served_under_kubernetes_key_id(stack, issuer):
    in_set, alone, rsa_pem, ec_pem = Key.ec("ES384"), Key.ec(), Key.rsa(), Key.ec("ES512")
    stack.upload(issuer, "keys/jwk", json.dumps(alone.jwk | {"key_ops": ["verify"]}))
    stack.upload(issuer, "keys/pem", rsa_pem.public_pem + ec_pem.public_pem)
    stack.apply({"name": issuer}, jwks(in_set))
    served = {key["kid"]: key for key in stack.served_keys(issuer)}
    assert served == {key.kid: key.jwk for key in (in_set, alone, rsa_pem, ec_pem)}


def test_nothing_is_published_until_there_is_a_key(stack, tailscale, issuer, key):
    status = stack.apply(reference(issuer), b'{"keys":[]}', ready=False)
    assert condition(status, "KeysReady")["status"] == "False"
    assert stack.objects(f"{issuer}/", stack.public_bucket) == []
    assert tailscale.identities(stack.url(issuer)) == []

    stack.upload(issuer, "keys/cluster", key.jwks)
    stack.settle()
    assert stack.status(issuer)["ready"]
    assert len(tailscale.identities(stack.url(issuer))) == 1


def test_no_identity_until_the_public_policy_works(cloud, tailscale, issuer, key):
    stack = cloud.create("blocked")
    stack.connect("tailscale", tailscale.connection())

    def trust():
        providers = stack.aws.iam.list_open_id_connect_providers()["OpenIDConnectProviderList"]
        return (
            len(tailscale.identities(stack.url(issuer))),
            len([found for found in providers if found["Arn"].endswith(issuer)]),
            len(stack.aws.iam.list_roles(PathPrefix="/blocked/workloads/")["Roles"]),
        )

    with cloud.proxy.fail(403, "AccessDenied", operation="PutBucketPolicy") as blocked:
        status = stack.apply(reference(issuer), key.jwks, ready=False)
    assert blocked.hits
    assert condition(status, "Published")["status"] == "False"
    assert trust() == (0, 0, 0)

    with cloud.proxy.fail(403, service="public", target=f"/{issuer}/") as slow:
        stack.sweep(issuer)
    assert slow.hits
    assert stack.read(f"{issuer}/openid/v1/jwks", stack.public_bucket)
    assert "403" in condition(stack.status(issuer), "Published")["message"]
    assert trust() == (0, 0, 0)

    stack.sweep(issuer)
    assert stack.status(issuer)["ready"]
    assert trust() == (1, 1, 1)


def test_an_edited_manifest_updates_in_place(stack, tailscale, issuer, key):
    manifest = reference(issuer)
    first = stack.apply(manifest, key.jwks)
    client_id = first["outputs"]["tailscale-operator"]["tailscale"]["client-id"]
    role = first["outputs"]["crossplane"]["aws"]["role-arn"]

    operator, crossplane = manifest["identities"].values()
    operator["tailscale"] |= {
        "scopes": ["auth_keys"],
        "audience": "lab-operator",
        "claims": {"environment": "production"},
        "parameters": {"client-id": f"/lab/{issuer}/id", "audience": f"/lab/{issuer}/aud"},
    }
    crossplane |= {"serviceAccount": "crossplane-system/core", "aws": {"policies": []}}
    second = stack.apply(manifest)

    assert second["generation"] > first["generation"]
    assert stack.parameters(f"/lab/{issuer}") == {"id": client_id, "aud": "lab-operator"}
    url = stack.url(issuer)
    for environment, expected in (("production", 200), ("staging", 403)):
        token = key.token(url, OPERATOR, "lab-operator", environment=environment)
        assert tailscale.exchange(client_id, token).status == expected
    assert [identity["scopes"] for identity in tailscale.identities(url)] == [["auth_keys"]]

    assume = stack.aws.assume_with_token
    assert (
        error_code(assume, role_arn=role, token=key.token(url, CROSSPLANE, STS)) == "AccessDenied"
    )
    workload = assume(role, key.token(url, "crossplane-system/core", STS))
    assert error_code(workload.s3.list_buckets) == "AccessDenied"


def test_tag_owners_are_checked_or_edited_with_comments_kept(cloud, stack, issuer, key):
    manifest = reference(issuer)
    manifest["identities"]["tailscale-operator"]["tailscale"]["connection"] = issuer
    with Tailscale(cloud.authority) as tailnet:
        cloud.proxy.watch(tailnet)
        original = tailnet.policy
        stack.connect(issuer, tailnet.connection(edit_policy=False))
        refusal = condition(stack.apply(manifest, key.jwks, ready=False), "Registered")
        assert refusal["reason"] == "TagOwnersMissing"
        assert "tag:k8s-operator" in refusal["message"] + refusal["hint"]
        assert (tailnet.policy, tailnet.identities()) == (original, [])

        stack.connect(issuer, tailnet.connection(edit_policy=True))
        with cloud.proxy.record() as calls:
            stack.wait(issuer)
        edits = [call for call in calls if call.write and call.operation.endswith("/acl")]
        assert [bool(edit.request.headers.get("if-match")) for edit in edits] == [True]
        assert tailnet.tag_owners["tag:k8s"] == ["tag:k8s-operator"]
        assert set(original.splitlines()) <= set(tailnet.policy.splitlines())
        stack.destroy(issuer)


@pytest.mark.parametrize(
    ("name", "spoil", "cause"),
    [
        ("manifest.yaml", lambda text: text.replace("identities", "identites"), "identites"),
        ("manifest.yaml", lambda text: text + "keys: [unclosed", "line"),
        ("manifest.yaml", lambda text: text + "cacheFor: soon", "soon"),
        ("manifest.yaml", lambda _: "", "empty"),
        ("keys/cluster", lambda _: '{"keys": []}', "no "),
        ("keys/cluster", lambda _: '{"keys": [{"kty": "RSA", "n": "', "JSON"),
    ],
    ids=["field", "syntax", "duration", "empty", "no-keys", "cut-off"],
)
def test_a_bad_input_is_reported_and_changes_nothing(
    cloud, stack, tailscale, issuer, key, name, spoil, cause
):
    good = stack.apply(reference(issuer), key.jwks)
    with cloud.proxy.record() as calls:
        version = stack.upload(issuer, name, spoil(yaml.safe_dump(reference(issuer))))
        stack.settle()

    status = stack.status(issuer)
    refused = status["inputs"][name]
    assert (refused["versionId"], refused["accepted"]) == (version, False)
    assert cause in refused["message"]
    assert condition(status, "Accepted")["status"] == "False"
    assert condition(status, "Accepted")["hint"]
    assert (status["outputs"], status["keys"]) == (good["outputs"], good["keys"])
    changes = [call for call in calls if call.write and stack.control_bucket not in call.target]
    assert changes == []
