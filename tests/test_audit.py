"""`keywell audit`. It fetches the issuer of every provider, so these tests have an account of
their own, whose providers are all on loopback."""

import json
import re
from datetime import UTC, datetime, timedelta

import pytest

from fakes.issuer import DISCOVERY, Issuer
from fakes.server import Response
from harness.aws import ACCOUNT, REGION, policy
from harness.cloud import Cloud
from harness.tools import DEBUG, find, run
from safety.world import OTHER, PARTIES, READ_S3, identity, manifest, parties, writes

STS = "sts.amazonaws.com"
# Only trust policies name it. The account has no such provider, so it is never fetched.
GITHUB = "token.actions.githubusercontent.com"
SOUND = {"aud": STS, "sub": "repo:acme/site:*"}
WEB = "system:serviceaccount:apps:web"
RETAINED = {party: {"deletionPolicy": "retain"} for party in ("aws", "tailscale", "vault")}
LEAST_RIGHTS = {
    "iam:ListOpenIDConnectProviders",
    "iam:ListRoles",
    "iam:GetRole",
    "iam:ListRolePolicies",
    "iam:ListAttachedRolePolicies",
}


@pytest.fixture(scope="module")
def own_cloud(tmp_path_factory):
    with Cloud(tmp_path_factory.mktemp("audit")) as cloud:
        yield cloud


@pytest.fixture(scope="module")
def own_world(own_cloud):
    with parties(own_cloud) as deploy:
        yield deploy("audited")


@pytest.fixture
def account(own_cloud):
    """It has no stack of the usual name, and each test leaves it with no way in."""
    yield own_cloud
    iam = own_cloud.aws.iam
    for provider in iam.list_open_id_connect_providers()["OpenIDConnectProviderList"]:
        iam.delete_open_id_connect_provider(OpenIDConnectProviderArn=provider["Arn"])
    for role in iam.list_roles()["Roles"]:
        if "WebIdentity" in json.dumps(role["AssumeRolePolicyDocument"]):
            delete_role(iam, role["RoleName"])


@pytest.fixture
def world(account, own_world):
    yield own_world
    for found in own_world.tailscale.identities():
        own_world.tailscale.delete_identity(found["id"])
    for path in own_world.vault.read("sys/auth").keys() - {"token/"}:
        own_world.vault.request("DELETE", f"sys/auth/{path}").raise_for_status()


def audit(where, *arguments, code=0, session=None):
    """The report on a stack, or on an account with none."""
    env = where.env | (session.environment if session else {})
    done = run([DEBUG / "keywell", "audit", "--json", *arguments], env, "", code, timeout=120)
    return json.loads(done.stdout)


def verdicts(report):
    return sorted((it["resource"], it["check"], it["severity"]) for it in report["findings"])


def ways_in(report):
    return {it["object"]: it for it in report["trusts"]}


def trust(provider=GITHUB, operator="StringLike", **claims):
    statement = {
        "Effect": "Allow",
        "Principal": {"Federated": f"arn:aws:iam::{ACCOUNT}:oidc-provider/{provider}"},
        "Action": "sts:AssumeRoleWithWebIdentity",
    }
    tests = {f"{provider}:{claim}": value for claim, value in claims.items()}
    return policy(statement | ({"Condition": {operator: tests}} if tests else {}))


def make_provider(account, url):
    assert url.startswith(("https://127.0.0.1:", "https://localhost:"))
    made = account.aws.iam.create_open_id_connect_provider(Url=url, ClientIDList=[STS])
    return made["OpenIDConnectProviderArn"]


def delete_role(iam, name):
    for attached in iam.list_attached_role_policies(RoleName=name)["AttachedPolicies"]:
        iam.detach_role_policy(RoleName=name, PolicyArn=attached["PolicyArn"])
    for inline in iam.list_role_policies(RoleName=name)["PolicyNames"]:
        iam.delete_role_policy(RoleName=name, PolicyName=inline)
    iam.delete_role(RoleName=name)


def run_hint(account, finding):
    find("aws")
    (command,) = re.findall(r"`(aws .*?)`", finding["hint"])
    run(["sh", "-c", command], account.env, "", 0, timeout=120)


class TestWithNoStack:
    def test_it_lists_who_gets_in_with_which_rights(self, account):
        iam = account.aws.iam
        iam.create_role(RoleName="deploy", AssumeRolePolicyDocument=trust(**SOUND))
        iam.attach_role_policy(RoleName="deploy", PolicyArn=READ_S3)
        extra = policy({"Effect": "Allow", "Action": "sqs:*", "Resource": "*"})
        iam.put_role_policy(RoleName="deploy", PolicyName="queues", PolicyDocument=extra)
        account.aws.as_new_role("takes-no-token", "s3:*")

        report = audit(account, "--fail-on", "warning")
        (found,) = report["trusts"]
        assert found.pop("idleSince")
        assert found == {
            "connection": "aws",
            "object": "IAM role deploy",
            "issuer": f"https://{GITHUB}",
            "claims": {claim: [value] for claim, value in SOUND.items()},
            "rights": [READ_S3, "inline policy queues"],
            "managed": False,
            "closed": False,
        }
        done = run([DEBUG / "keywell", "audit"], account.env, "", 0, timeout=120)
        assert all(text in done.stdout for text in ("IAM role deploy", SOUND["sub"], READ_S3))
        assert "Only AWS is audited" in done.stderr
        assert "trusts" not in audit(account, "--stack", "misspelt", code=1)

    def test_a_bucket_that_anyone_could_create(self, account, key):
        s3 = account.proxy.url
        with Issuer(account.authority, key) as site:
            site.serve_discovery(jwks_uri=f"{s3}/lost-keys/jwks")
            lost, keyless, reserved = (
                make_provider(account, url)
                for url in (f"{s3}/lost/home", site.name, f"{s3}/lost-{ACCOUNT}-{REGION}-an/home")
            )
            assert set(verdicts(audit(account, code=1))) == {
                (lost, "bucket-claimable", "severe"),
                (keyless, "bucket-claimable", "severe"),
                (reserved, "issuer-gone", "warning"),
            }
            account.aws.s3.create_bucket(Bucket="lost-keys")
            worst = audit(account, code=1)["findings"][0]
            assert worst["resource"] == lost
            run_hint(account, worst)
            assert all(it["severity"] == "warning" for it in audit(account)["findings"])

    def test_an_issuer_that_is_gone(self, account, key):
        with Issuer(account.authority, key) as site:
            arn = make_provider(account, site.name)
            for page in (Response(404), Response(200, b"<h1>This domain is for sale</h1>")):
                site.pages[DISCOVERY] = page
                assert verdicts(audit(account)) == [(arn, "issuer-gone", "warning")]
            audit(account, "--fail-on", "warning", code=1)
            site.serve_discovery()
            audit(account, "--fail-on", "warning")
            assert not any("authorization" in request.headers for request in site.requests)

            site.pages[DISCOVERY] = Response(503)
            report = audit(account, code=4)
            assert site.name in report["unread"][0]["message"]
            run_hint(account, report["findings"][0])
            audit(account, "--fail-on", "warning")

    def test_loose_trust_policies(self, account):
        iam, cluster = account.aws.iam, "id.example/home"
        misplaced, unnamed = json.loads(trust(aud=STS)), json.loads(trust(aud=STS))
        misplaced["Statement"][0]["Condition"]["StringLikeIfExists"] = {f"{cluster}:sub": WEB}
        unnamed["Statement"][0]["Principal"] = "*"
        cases = {
            "anyone": (trust(aud=STS), "no-subject", "severe"),
            "any-pod": (trust(cluster, aud=STS), "no-subject", "severe"),
            "any-use": (trust(sub=SOUND["sub"]), "no-audience", "warning"),
            "any-repo": (trust(aud=STS, sub="repo:*"), "no-owner", "severe"),
            "look-alike": (trust(aud=STS, sub=[SOUND["sub"], "repo:acme*"]), "no-owner", "severe"),
            "any-letter": (trust(aud=STS, sub="repo:????/*"), "no-owner", "severe"),
            "any-namespace": (
                trust(cluster, aud=STS, sub="system:serviceaccount:*:web"),
                "no-owner",
                "warning",
            ),
            "any-system": (trust(cluster, aud=STS, sub="system:service?*"), "no-owner", "warning"),
            "any-text": (trust(cluster, aud=STS, sub="?*"), "no-owner", "severe"),
            "other-key": (json.dumps(misplaced), "no-subject", "severe"),
            "any-principal": (json.dumps(unnamed), "no-subject", "severe"),
        }
        for name, (document, *_) in cases.items():
            iam.create_role(RoleName=name, AssumeRolePolicyDocument=document)
        expected = [(f"IAM role {name}", *verdict) for name, (_, *verdict) in cases.items()]
        assert verdicts(audit(account, code=1)) == sorted(expected)

        for name in cases:
            iam.update_assume_role_policy(RoleName=name, PolicyDocument=trust(**SOUND))
        assert len(audit(account, "--fail-on", "warning")["trusts"]) == len(cases)

    def test_a_role_unused_for_90_days(self, account):
        # Days since it was made, and since it was used.
        ages = {"idle": (400, 91), "busy": (400, 89), "never": (91, None), "new": (89, None)}
        for name in ages:
            account.aws.iam.create_role(RoleName=name, AssumeRolePolicyDocument=trust(**SOUND))

        def ago(days):
            return (datetime.now(UTC) - timedelta(days)).strftime("%Y-%m-%dT%H:%M:%SZ")

        def age(call, send):
            response, (made, used) = send(), ages[call.request.form["RoleName"]]
            last = f"<LastUsedDate>{ago(used)}</LastUsedDate>" if used else ""
            dates = f"<CreateDate>{ago(made)}</CreateDate><RoleLastUsed>{last}</RoleLastUsed>"
            response.body = re.sub(rb"<CreateDate>.*</CreateDate>", dates.encode(), response.body)
            return response

        with account.proxy.inject("aged", age, operation="GetRole"):
            unused = [(f"IAM role {name}", "unused", "warning") for name in ("idle", "never")]
            assert verdicts(audit(account)) == unused
            delete_role(account.aws.iam, "idle")
            delete_role(account.aws.iam, "never")
            audit(account, "--fail-on", "warning")

    def test_each_missing_right_is_listed_and_never_clean(self, account):
        account.aws.iam.create_role(RoleName="deploy", AssumeRolePolicyDocument=trust(**SOUND))
        for missing in LEAST_RIGHTS:
            session = account.aws.as_new_role(missing[4:], *LEAST_RIGHTS - {missing})
            (unread,) = audit(account, "--aws-only", code=4, session=session)["unread"]
            assert set(re.findall(r"iam:\w+", unread["hint"])) == LEAST_RIGHTS

        session = account.aws.as_new_role("auditor", *LEAST_RIGHTS)
        assert audit(account, "--aws-only", session=session) == audit(account)
        # It cannot tell that there is no stack.
        assert "--aws-only" in audit(account, code=4, session=session)["unread"][0]["hint"]
        account.aws.iam.create_role(RoleName="open", AssumeRolePolicyDocument=trust())
        assert audit(account, code=1, session=session)["unread"]


class TestWithAStack:
    def test_what_keywell_makes_is_clean_and_nothing_is_written(self, world, issuer, key):
        jobs = identity("aws", "vault") | {"serviceAccount": ["batch/*", "apps/cron"]}
        world.stack.apply(manifest(issuer, {"web": identity(*PARTIES), "jobs": jobs}), key.jwks)
        with world.proxy.record() as calls:
            report = audit(world.stack, "--fail-on", "warning")
            assert audit(world.stack, issuer) == report
            world.stack.settle()
        assert [it for it in writes(calls) if "-register/invocations" not in it] == []
        assert (len(report["trusts"]), report["stack"]) == (5, world.stack.name)
        assert audit(world.stack, "--aws-only")["stack"] is None
        assert all(it["managed"] and not it["closed"] for it in report["trusts"])

        world.stack.cli("suspend", issuer, "--identity", "web", "--yes")
        closed = [it for it in audit(world.stack, "--fail-on", "warning")["trusts"] if it["closed"]]
        assert sorted(it["connection"] for it in closed) == ["aws", "tailscale", "vault"]
        assert world.identities(issuer)[0]["subject"] not in json.dumps(closed)

    def test_an_issuer_that_signs_only_for_you_needs_no_owner(self, account, world, issuer, key):
        with Issuer(account.authority, key) as site:
            keys = {"source": "external", "issuer": site.name, "singleTenant": True}
            team = {"subject": "team:*", "aws": {}, "vault": {}}
            world.stack.apply(manifest(issuer, {"team": team}, keys=keys))
            assert audit(world.stack)["findings"] == []

    def test_others_objects_are_listed_and_judged(self, world, issuer, key):
        url = world.stack.apply(manifest(issuer, OTHER), key.jwks)["url"]
        tailscale, vault = world.tailscale, world.vault
        ci = tailscale.create_identity(issuer=f"https://{GITHUB}", subject="repo:*", scopes=["dns"])
        vault.make_mount("theirs", url, wide={"token_policies": ["admin"]})
        vault.write("auth/theirs/role/people", user_claim="sub", allowed_redirect_uris=[url])

        report = audit(world.stack, code=1)
        theirs = {it["connection"]: it for it in report["trusts"] if not it["managed"]}
        assert len(report["trusts"]) == 3
        assert (theirs["tailscale"]["rights"], theirs["vault"]["rights"]) == (
            ["dns"],
            ["policy admin"],
        )
        at_vault = (theirs["vault"]["object"], "no-subject", "severe")
        assert verdicts(report) == [(theirs["tailscale"]["object"], "no-owner", "severe"), at_vault]
        assert verdicts(audit(world.stack, issuer, code=1)) == [at_vault]

        tailscale.update_identity(ci["id"], subject="repo:acme/*")
        vault.write("auth/theirs/role/wide", role_type="jwt", bound_subject=WEB)
        audit(world.stack, "--fail-on", "warning")

    @pytest.mark.parametrize(("named", "severity"), [("gitlab.com", "severe"), ("", "warning")])
    def test_a_mounts_issuer_need_not_be_a_url(self, world, key, named, severity):
        vault, keys = world.vault, [key.public_pem.decode()]
        vault.write("sys/auth/theirs", type="jwt")
        vault.write("auth/theirs/config", jwt_validation_pubkeys=keys, bound_issuer=named)
        wide = {"bound_claims_type": "glob", "bound_claims": {"sub": "project_path:*"}}
        role = {"role_type": "jwt", "user_claim": "sub", "bound_audiences": ["vault"]}
        vault.write("auth/theirs/role/wide", **role, **wide)

        report = audit(world.stack, "--fail-on", "warning", code=1)
        assert [verdict[1:] for verdict in verdicts(report)] == [("no-owner", severity)]

    def test_a_party_that_cannot_be_read_is_never_clean(self, world, issuer, key):
        stack, vault = world.stack, world.vault
        url = stack.apply(manifest(issuer, OTHER), key.jwks)["url"]
        vault.make_mount("theirs", url, web={"bound_subject": WEB})
        rules = 'path "sys/auth" { capabilities = ["read"] }\n'
        vault.write("sys/policies/acl/narrow", policy=rules)
        made = vault.request("POST", "auth/token/create", policies=["narrow"]).json()["auth"]
        stack.connect(issuer, vault.connection() | {"token": made["client_token"]})
        try:
            (unread,) = audit(stack, code=4)["unread"]
            assert "theirs" in unread["message"]
            (path,) = re.findall(r"`read` and `list` on (\S+)", unread["hint"])
            rules += f'path "{path}" {{ capabilities = ["read", "list"] }}'
            vault.write("sys/policies/acl/narrow", policy=rules)
            assert issuer in {it["connection"] for it in audit(stack)["trusts"]}
        finally:
            stack.aws.ssm.delete_parameter(Name=f"/{stack.name}/connections/{issuer}")

        with world.proxy.fail(service="tailscale", status=403):
            (unread,) = audit(stack, issuer, code=4)["unread"]
        assert "tailscale" in unread["message"]

    def test_released_objects_still_trust(self, account, world, issuer, key):
        stack, role = world.stack, world.role_name(issuer)
        stack.apply(manifest(issuer, {"web": identity(**RETAINED)} | OTHER), key.jwks)
        client_id = stack.parameters(issuer)["identities/web/tailscale/client-id"]
        vault_role = f"{stack.name}-{issuer}/web"
        stack.apply(manifest(issuer, OTHER))

        def released(*arguments, code=0):
            report = audit(stack, *arguments, code=code)
            where = {name: it["connection"] for name, it in ways_in(report).items()}
            return sorted((where[name], *verdict) for name, *verdict in verdicts(report))

        assert released() == [(party, "released", "warning") for party in RETAINED]
        assert verdicts(audit(account)) == [(f"IAM role {role}", "released", "warning")]

        ids = {"aws": role, "tailscale": client_id, "vault": vault_role}
        back = identity(**{party: {"adopt": ids[party]} for party in ids})
        stack.apply(manifest(issuer, {"web": back} | OTHER))
        assert released() == []

        stack.destroy(issuer)
        severe = [(party, "released", "severe") for party in RETAINED]
        assert released(issuer, code=1) == severe

        # They are no less released once the name is in use again.
        stack.apply(manifest(issuer, OTHER), key.jwks)
        assert released(issuer) == [(party, "released", "warning") for party in RETAINED]

        delete_role(account.aws.iam, role)
        world.tailscale.delete_identity(client_id)
        world.vault.request("DELETE", f"{world.mount_path(issuer)}/role/web").raise_for_status()
        assert released(issuer) == []

    def test_abandoned_objects_still_trust(self, world, issuer, key):
        stack = world.stack
        stack.apply(manifest(issuer, {"web": identity("tailscale", "vault")}), key.jwks)
        with (
            world.proxy.fail(service="tailscale", status=401),
            world.proxy.fail(403, service="vault"),
        ):
            stack.cli("destroy", issuer, "--abandon", "tailscale", "--abandon", "vault", "--yes")
        report = audit(stack, code=1)
        assert len(report["trusts"]) == 2
        assert verdicts(report) == [(name, "released", "severe") for name in ways_in(report)]

        world.tailscale.delete_identity(world.identities(issuer)[0]["id"])
        world.vault.request("DELETE", f"sys/{world.mount_path(issuer)}").raise_for_status()
        assert audit(stack) == {"stack": stack.name, "trusts": [], "findings": [], "unread": []}

    def test_so_does_an_abandoned_role(self, world, issuer, key):
        stack = world.stack
        stack.apply(manifest(issuer, {"web": identity("aws")}), key.jwks)
        with world.proxy.fail(403, service="iam"):
            stack.cli("destroy", issuer, "--abandon", "aws", "--yes")
        role = f"IAM role {stack.name}-{issuer}-web"
        assert (role, "released", "severe") in verdicts(audit(stack, code=1))
