"""A private bucket behind the stack's own CloudFront, and the changes that must not break it."""

import json
import re

import pytest
import yaml

from harness.aws import ACCOUNT, error_code
from harness.examples import CROSSPLANE, OPERATOR, reference
from harness.servers import Minio
from harness.stack import STAGES, Stack
from harness.tokens import Key, jwks
from harness.waiting import until

DISCOVERY, KEYS = ".well-known/openid-configuration", "openid/v1/jwks"
CACHING_DISABLED = "4135ea2d-6df8-44a3-9df3-4b5a84be39ad"
CERTIFICATE = f"arn:aws:acm:us-east-1:{ACCOUNT}:certificate/0b1c2d3e-0000-4000-8000-123456789012"
DOMAIN = {"Cdn": "true", "DomainName": "id.example.com", "CertificateArn": CERTIFICATE}


@pytest.fixture
def blocked(cloud):
    """Block Public Access, on for the whole account."""
    with cloud.account(blocks_public_access=True):
        yield


@pytest.fixture(scope="module")
def fronted(cloud):
    with cloud.account(blocks_public_access=True):
        return cloud.deploy("fronted", **DOMAIN)


def distribution(stack):
    found = stack.aws.client("cloudfront").get_distribution(Id=stack.outputs["DistributionId"])
    return found["Distribution"]


def bucket_policy(stack):
    return json.loads(stack.aws.s3.get_bucket_policy(Bucket=stack.public_bucket)["Policy"])


def environment(stack, stage="publish"):
    found = stack.aws.lambda_.get_function_configuration(FunctionName=f"{stack.name}-{stage}")
    return found["Environment"]["Variables"]


def from_s3(stack, key):
    return stack.cloud.http.get(f"{stack.cloud.proxy.url}/{stack.public_bucket}/{key}")


def refused(stack, **parameters):
    """Try an update that the preflight must stop before it has touched what serves an issuer."""
    events = stack.aws.cloudformation.get_paginator("describe_stack_events")

    def history():
        return list(events.paginate(StackName=stack.name).search("StackEvents[]"))

    before = len(history())
    with pytest.raises(RuntimeError, match="is UPDATE_ROLLBACK_COMPLETE"):
        stack.cloud.update(stack.name, **parameters)
    new = history()[:-before]
    (failure,) = [event for event in new if "FAILED" in event["ResourceStatus"]]
    assert failure["LogicalResourceId"] == "Preflight"
    serving = {"PublicBucket", "CdnStack", *(f"{stage.title()}Function" for stage in STAGES)}
    assert serving.isdisjoint(event["LogicalResourceId"] for event in new)
    assert Stack(stack.cloud, stack.name).outputs == stack.outputs
    return failure["ResourceStatusReason"]


def test_the_main_job_in_an_account_that_blocks_public_buckets(
    cloud, tailscale, fronted, blocked, issuer, key
):
    fronted.connect("tailscale", tailscale.connection())
    url = fronted.apply(reference(issuer), key.jwks)["url"]
    assert url.startswith(cloud.proxy.cdn_url)
    assert len(fronted.blocks()) == 4

    ssm = fronted.parameters(issuer)
    token = key.token(url, OPERATOR, ssm["identities/tailscale-operator/tailscale/audience"])
    client_id = ssm["identities/tailscale-operator/tailscale/client-id"]
    assert tailscale.exchange(client_id, token).status == 200
    token = key.token(url, CROSSPLANE, "sts.amazonaws.com")
    workload = fronted.aws.assume_with_token(ssm["identities/crossplane/aws/role-arn"], token)
    assert workload.s3.list_buckets()["Buckets"]
    with Minio(cloud, url) as minio:
        assert "<SessionToken>" in minio.exchange(token).text


def test_only_the_two_documents_are_served_and_only_by_the_cdn(cloud, fronted, issuer, key):
    fronted.apply({"name": issuer}, key.jwks)
    fronted.aws.s3.put_object(Bucket=fronted.public_bucket, Key=f"{issuer}/notes.txt", Body=b"x")
    for document in (DISCOVERY, KEYS):
        assert cloud.http.get(fronted.url(f"{issuer}/{document}")).status_code == 200
        assert from_s3(fronted, f"{issuer}/{document}").status_code == 403
    for private in (f"{issuer}/notes.txt", "?list-type=2"):
        assert cloud.http.get(fronted.url(private)).status_code == 403
    assert cloud.http.put(fronted.url(f"{issuer}/{KEYS}"), "{}").status_code == 403

    (allow,) = [each for each in bucket_policy(fronted)["Statement"] if each["Effect"] == "Allow"]
    assert allow["Principal"] == {"Service": "cloudfront.amazonaws.com"}
    assert distribution(fronted)["ARN"] in json.dumps(allow["Condition"])


def test_a_revocation_shows_at_once(fronted, blocked, issuer):
    leaked, kept = Key.ec(), Key.ec()
    fronted.apply({"name": issuer}, jwks(leaked, kept))
    assert len(fronted.served_keys(issuer)) == 2
    fronted.cli("keys", "revoke", "--yes", "--", issuer, leaked.kid)
    assert fronted.served_keys(issuer) == [kept.jwk]

    # The emulator caches nothing, so only the settings can show that CloudFront would not.
    config = distribution(fronted)["DistributionConfig"]
    assert config["DefaultCacheBehavior"]["CachePolicyId"] == CACHING_DISABLED
    ttls = {
        e["ErrorCode"]: e["ErrorCachingMinTTL"] for e in config["CustomErrorResponses"]["Items"]
    }
    assert ttls.items() >= dict.fromkeys([403, 404, 414, 500, 501, 502, 503, 504], 0).items()


@pytest.mark.parametrize("drift", ["deleted", "another distribution's"])
def test_drift_of_the_policy_is_repaired(fronted, blocked, issuer, key, drift):
    fronted.apply({"name": issuer}, key.jwks)
    s3, before = fronted.aws.s3, bucket_policy(fronted)
    if drift == "deleted":
        s3.delete_bucket_policy(Bucket=fronted.public_bucket)
    else:
        text = json.dumps(before).replace("distribution/", "distribution/OTHER")
        s3.put_bucket_policy(Bucket=fronted.public_bucket, Policy=text)
    assert fronted.served_keys(issuer) is None
    fronted.sweep(issuer)
    assert fronted.served_keys(issuer) == [key.jwk]
    assert bucket_policy(fronted) == before
    assert len(fronted.blocks()) == 4


def test_a_new_domain_is_refused_once_an_issuer_is_published(fronted, issuer, key):
    fronted.apply({"name": issuer}, key.jwks)
    for change in (DOMAIN | {"DomainName": "other.example.com"}, {"Cdn": "true"}):
        assert "DomainName" in refused(fronted, **change)
        assert distribution(fronted)["DistributionConfig"]["Aliases"]["Items"] == ["id.example.com"]
    assert fronted.served_keys(issuer) == [key.jwk]


def test_a_workload_cannot_take_the_domain(fronted):
    iam = fronted.aws.iam
    route53 = fronted.aws.as_new_role("fronted-dns", "route53:*").client("route53")
    boundary = fronted.outputs["RoleBoundaryArn"]
    iam.put_role_permissions_boundary(RoleName="fronted-dns", PermissionsBoundary=boundary)
    zone = fronted.aws.client("route53").create_hosted_zone(Name="example.com", CallerReference="f")

    def change(name):
        record = {"Name": name, "Type": "TXT", "TTL": 60, "ResourceRecords": [{"Value": '"x"'}]}
        return error_code(
            route53.change_resource_record_sets,
            HostedZoneId=zone["HostedZone"]["Id"],
            ChangeBatch={"Changes": [{"Action": "UPSERT", "ResourceRecordSet": record}]},
        )

    assert change("id.example.com") == change("_acme-challenge.id.example.com") == "AccessDenied"
    assert change("app.example.com") is None


def test_plan_foresees_the_block_and_cdn_is_the_way_out(cloud, blocked, key, tmp_path):
    stack = cloud.create("walled")
    manifest, keys = tmp_path / "home.yaml", tmp_path / "keys.json"
    manifest.write_text(yaml.safe_dump({"version": 1, "name": "home"}))
    keys.write_bytes(key.jwks)
    for command in (["plan"], ["apply", "--yes"]):
        done = stack.cli(*command, manifest, "--keys", keys, code=None)
        assert done.returncode not in (0, 2)
        assert "Cdn=true" in done.stdout + done.stderr
    assert stack.objects("input/") == []
    assert stack.objects(bucket=stack.public_bucket) == []

    stack = cloud.update("walled", Cdn="true")
    assert len(stack.blocks()) == 4
    stack.cli("apply", "--yes", manifest, "--keys", keys)
    assert stack.served_keys("home") == [key.jwk]


def test_the_accounts_block_holds_against_a_public_bucket(cloud, stack, issuer, key):
    """What the other scenarios take for granted."""
    stack.apply({"name": issuer}, key.jwks)
    opened = {"Bucket": stack.public_bucket, "Policy": json.dumps(bucket_policy(stack))}
    with cloud.account(blocks_public_access=True):
        assert stack.served_keys(issuer) is None
        assert error_code(stack.aws.s3.put_bucket_policy, **opened) == "AccessDenied"
    assert stack.served_keys(issuer) == [key.jwk]


def test_cdn_is_refused_once_an_issuer_is_published(cloud, key):
    stack = cloud.create("opened")
    stack.apply({"name": "home"}, key.jwks)
    before = stack.blocks(), bucket_policy(stack), environment(stack), set(stack.resources())
    assert "Cdn" in refused(stack, Cdn="true")
    assert (
        stack.blocks(),
        bucket_policy(stack),
        environment(stack),
        set(stack.resources()),
    ) == before
    assert stack.served_keys("home") == [key.jwk]

    # Its documents may lie elsewhere, as in an ExistingBucket that an upgrade lets go of.
    stack.aws.s3.delete_object(Bucket=stack.public_bucket, Key=f"home/{DISCOVERY}")
    assert "/home" in refused(stack, Cdn="true")


def test_all_that_serves_an_issuer_waits_for_the_preflight(fronted):
    """CloudFormation works in parallel, so the emulator's one order proves nothing."""
    found = fronted.aws.cloudformation.get_template(StackName="fronted", TemplateStage="Processed")
    resources = found["TemplateBody"]["Resources"]

    def waits_for(name):
        named = re.findall(r'(?:"Ref": "|"DependsOn": \[?"|\$\{)(\w+)', json.dumps(resources[name]))
        return set(named)

    assert "Preflight" in waits_for("PublicBucket") & waits_for("CdnStack")
    for name in ("WorkloadBoundary", *(f"{stage.title()}Function" for stage in STAGES)):
        assert "CdnStack" in waits_for(name)


def test_an_issuer_is_still_served_and_rotates_once_cdn_is_off(cloud, blocked, key):
    first = cloud.create("formerly", Cdn="true")
    url = first.apply({"name": "home"}, key.jwks)["url"]
    stack = cloud.update("formerly")
    assert "CdnStack" not in stack.resources()
    assert first.served_keys("home") == [key.jwk]

    added = Key.ec()
    stack.upload("home", "keys/next", added.jwks)
    stack.settle()
    stack.sweep()
    status = stack.status("home")
    assert (status["ready"], status["url"]) == (True, url)
    assert {each["kid"] for each in first.served_keys("home")} == {key.kid, added.kid}
    assert from_s3(stack, f"home/{KEYS}").status_code == 403


def test_an_issuer_is_still_served_once_the_stack_is_deleted(cloud, blocked, key):
    stack = cloud.create("outlived", Cdn="true")
    stack.apply({"name": "home"}, key.jwks)
    access = stack.resources()["OriginAccess"]["PhysicalResourceId"]
    cloudformation = cloud.aws.cloudformation
    cloudformation.delete_stack(StackName="outlived")
    until(lambda: error_code(cloudformation.describe_stacks, StackName="outlived"), "the deletion")
    assert stack.served_keys("home") == [key.jwk]
    assert error_code(cloud.aws.client("cloudfront").get_origin_access_control, Id=access) is None


def test_issuers_urls_start_with_the_domain(cloud):
    """No issuer is applied, so nothing calls these hosts."""
    with cloud.account(may_set_public_access=False):
        governed = {"BaseUrl": "", "SetPublicAccessBlock": "false"}
        stack = cloud.create("domains", Cdn="true", **governed)
        own = distribution(stack)["DomainName"]
        assert stack.outputs["BaseUrl"] == f"https://{own}"
        assert environment(stack)["KEYWELL_BASE_URL"] == f"https://{own}"

        for name in ("a.example.com", "b.example.com"):
            stack = cloud.update("domains", **governed, **DOMAIN | {"DomainName": name})
            assert stack.outputs["BaseUrl"] == f"https://{name}"
            assert environment(stack)["KEYWELL_BASE_URL"] == f"https://{name}"
    assert stack.outputs["DistributionDomain"] == own
    config = distribution(stack)["DistributionConfig"]
    assert config["ViewerCertificate"]["ACMCertificateArn"] == CERTIFICATE
    assert config["DefaultCacheBehavior"]["ViewerProtocolPolicy"] == "https-only"


@pytest.mark.parametrize(
    ("parameters", "complaint"),
    [
        ({"Cdn": "true", "ExistingBucket": "mine"}, "cannot serve an ExistingBucket"),
        (DOMAIN | {"Cdn": "false"}, "DomainName needs Cdn=true"),
        (DOMAIN | {"CertificateArn": ""}, "DomainName needs CertificateArn"),
        (DOMAIN | {"DomainName": ""}, "CertificateArn needs DomainName"),
        (DOMAIN | {"DomainName": "https://id.example.com"}, "a host name"),
        (DOMAIN | {"CertificateArn": CERTIFICATE.replace("us-east", "eu-west")}, "in us-east-1"),
    ],
)
def test_a_bad_combination_is_refused_before_anything_is_made(cloud, parameters, complaint):
    with pytest.raises(cloud.aws.cloudformation.exceptions.ClientError, match=complaint):
        cloud.create("muddled", **parameters)
