"""`keywell doctor`, against issuers on loopback and against the deployed stack.

The Rust snapshots pin each message. These show that real observations lead to them.
"""

import base64
import json
import re
import subprocess
import time

import pytest
from cryptography.hazmat.primitives.asymmetric.ec import ECDSA
from cryptography.hazmat.primitives.hashes import SHA256
from jwt.utils import base64url_encode

from fakes.issuer import DISCOVERY, KEYS, Issuer
from fakes.server import Response
from harness.aws import ACCOUNT
from harness.tls import Authority
from harness.tokens import Key
from harness.tools import DEBUG, environment

STS = "sts.amazonaws.com"
SUBJECT = "system:serviceaccount:apps:web"
KEY, OTHER_KEY = Key.rsa(), Key.rsa()


class Report:
    """One run's checks. Making one also shows that no part of the token was printed."""

    def __init__(self, done, token=""):
        printed = done.stdout + done.stderr
        assert not any(part in printed for part in token.split(".") if part)
        # A key ID may hold these three letters by chance.
        assert not re.search(r"eyJ[\w-]*\.", printed)
        self.code, self.checks = done.returncode, json.loads(done.stdout)["checks"]
        assert all(set(check) == {"name", "ok", "message", "hint"} for check in self.checks)
        self.broken = [check for check in self.checks if not check["ok"]]
        assert all(check["hint"] for check in self.broken)
        assert (self.code == 0) == (not self.broken)

    def passed(self):
        return {
            check["name"] for check in self.checks if check["ok"] and not check["hint"]
        } - self.skipped()

    def skipped(self):
        return {it["name"] for it in self.checks if it["message"].startswith("not checked")}

    def says(self, name, *words):
        found = [f"{it['message']} {it['hint']}" for it in self.checks if it["name"] == name]
        assert any(all(word in text for word in words) for text in found), self.checks

    def breaks_at(self, name, *words):
        assert [check["name"] for check in self.broken[:1]] == [name], self.checks
        self.says(name, *words)

    def is_clean(self):
        return not any(check["hint"] for check in self.checks)


@pytest.fixture(scope="module")
def authority(tmp_path_factory):
    return Authority(tmp_path_factory.mktemp("tls"))


@pytest.fixture
def site(authority):
    with Issuer(authority, KEY) as site:
        yield site


@pytest.fixture
def keywell(authority, tmp_path):
    """The CLI with no stack, no Region and no credentials."""

    def run(*arguments, stdin="", trusting=True):
        env = environment(tmp_path, **{"SSL_CERT_FILE": str(authority.path)} if trusting else {})
        command = [DEBUG / "keywell", *arguments]
        return subprocess.run(command, env=env, input=stdin, capture_output=True, text=True)

    return run


@pytest.fixture
def doctor(keywell, tmp_path):
    def run(token, saved=None, **options):
        (tmp_path / "token").write_bytes(saved or token.encode())
        return Report(keywell("doctor", "--token", tmp_path / "token", "--json", **options), token)

    return run


class TestWithNoStack:
    @pytest.mark.parametrize("alg", ["RS256", "RS384", "RS512", "ES256", "ES384", "ES512"])
    def test_a_sound_token_passes_and_is_sent_nowhere(self, authority, doctor, alg):
        key = Key(KEY.private, alg) if alg.startswith("RS") else Key.ec(alg)
        with Issuer(authority, key) as site:
            report = doctor(token := site.token())
        assert report.is_clean(), report.checks
        assert "signature" in report.passed()
        assert report.skipped() == {"exchange"}
        assert [request.path for request in site.requests] == [DISCOVERY, KEYS]
        assert token.split(".")[2] not in repr(site.requests)

    def test_the_token_may_come_from_a_pipe(self, site, keywell):
        done = keywell("doctor", stdin=site.token(exp=int(time.time()) - 600))
        assert done.returncode == 1
        assert done.stdout.endswith("The first broken link is lifetime.\n")
        assert "\x1b" not in done.stdout

    @pytest.mark.parametrize(
        "save",
        [
            lambda token: f"Authorization: Bearer {token}\r\n".encode(),
            lambda token: f'"{token}"'.encode("utf-8-sig"),
            lambda token: f"{token}\r\n".encode("utf-16"),
            lambda token: f"{token[:80]}\n  {token[80:]}".encode(),
            lambda token: base64.encodebytes(token.encode()),
        ],
        ids=["bearer", "quotes-and-bom", "utf-16", "wrapped", "base64"],
    )
    def test_a_pasted_token_is_read_with_a_warning(self, site, doctor, save):
        token = site.token()
        report = doctor(token, save(token))
        assert "signature" in report.passed()
        report.says("token", "after removing")

    def test_a_token_on_the_command_line_is_not_echoed(self, site, keywell):
        token = site.token()
        for arguments in (["--token", token], [token], ["--token", f"Bearer {token[:200]}"]):
            done = keywell("doctor", "--json", *arguments)
            assert done.returncode == 2
            assert "eyJ" not in done.stdout + done.stderr
        assert keywell("doctor").returncode == 2

    @pytest.mark.parametrize(
        ("path", "page", "link", "cause"),
        [
            (DISCOVERY, Response(403, b"<Code>AccessDenied</Code>"), "discovery", "Block Public"),
            (DISCOVERY, Response(302, headers={"location": "/login"}), "discovery", "`/login`"),
            (DISCOVERY, Response(200, b"<html></html>"), "discovery", "HTML"),
            (KEYS, Response(404), "key-set", "`jwks_uri`"),
            (KEYS, Response.of({"keys": []}), "key-set", "empty"),
        ],
    )
    def test_a_bad_answer_is_the_first_broken_link(self, site, doctor, path, page, link, cause):
        site.pages[path] = page
        doctor(site.token()).breaks_at(link, cause)
        assert {request.path for request in site.requests} <= {DISCOVERY, KEYS}

    def test_a_near_miss_shows_the_characters_that_differ(self, site, doctor):
        site.serve_discovery(issuer=f"{site.name}/")
        doctor(site.token()).breaks_at("issuer-match", "trailing slash", "second has `/`")

    def test_a_wrong_content_type_does_not_hide_the_rest(self, site, doctor):
        site.pages[DISCOVERY].headers["content-type"] = "binary/octet-stream"
        report = doctor(site.token())
        assert report.code == 0
        report.says("content-type", "binary/octet-stream")
        assert "signature" in report.passed()

    def test_an_unknown_ca_is_named(self, site, doctor):
        doctor(site.token(), trusting=False).breaks_at("discovery", "certificate chain")

    @pytest.mark.parametrize(
        ("keys", "link", "words"),
        [
            ([OTHER_KEY.jwk], "key-id", [KEY.kid, OTHER_KEY.kid]),
            ([KEY.jwk | {"kid": "thumbprint"}], "key-id", [KEY.kid, "RFC 7638"]),
            ([KEY.jwk, OTHER_KEY.jwk | {"kid": KEY.kid}], "key-id", ["duplicate"]),
            ([KEY.jwk | {"key_ops": ["verify"]}], "key", ["key_ops"]),
            ([OTHER_KEY.jwk | {"kid": KEY.kid}], "signature", ["another key"]),
        ],
    )
    def test_the_key_set_must_hold_the_tokens_key(self, site, doctor, keys, link, words):
        site.serve_keys(*keys)
        doctor(site.token()).breaks_at(link, *words)

    def test_a_der_signature_is_recognised(self, authority, doctor):
        with Issuer(authority, Key.ec()) as site:
            message = site.token().rpartition(".")[0]
            der = site.key.private.sign(message.encode(), ECDSA(SHA256()))
            doctor(f"{message}.{base64url_encode(der).decode()}").breaks_at("signature", "DER")

    def test_claims_cannot_steer_the_terminal(self, site, keywell):
        done = keywell("doctor", stdin=site.token(sub="a\x1b[2J\nok  forged"))
        assert "\x1b" not in done.stdout
        assert "\nok  forged" not in done.stdout


class TestWithARole:
    """A role and a provider that keywell did not make, as on EKS."""

    @pytest.fixture
    def site(self, cloud):
        with Issuer(cloud.authority, KEY) as site:
            site.provider = site.name.removeprefix("https://")
            yield site

    @pytest.fixture
    def role(self, cloud, site, issuer):
        def make(condition=None, url=site.name, client_id=STS):
            iam = cloud.aws.iam
            provider = iam.create_open_id_connect_provider(Url=url, ClientIDList=[client_id])
            statement = {
                "Effect": "Allow",
                "Principal": {"Federated": provider["OpenIDConnectProviderArn"]},
                "Action": "sts:AssumeRoleWithWebIdentity",
                "Condition": condition or {"StringEquals": {f"{site.provider}:sub": SUBJECT}},
            }
            policy = json.dumps({"Version": "2012-10-17", "Statement": [statement]})
            return iam.create_role(RoleName=issuer, AssumeRolePolicyDocument=policy)["Role"]["Arn"]

        return make

    @pytest.fixture
    def doctor(self, cloud):
        def run(token, arn, env=cloud.env):
            command = [DEBUG / "keywell", "doctor", "--role-arn", arn, "--json"]
            done = subprocess.run(command, env=env, input=token, capture_output=True, text=True)
            return Report(done, token)

        return run

    def test_a_sound_role_is_assumed(self, cloud, site, role, doctor):
        token = site.token()
        with cloud.proxy.record() as calls:
            report = doctor(token, role())
        assert report.is_clean(), report.checks
        assert {"provider", "client-id", "trust-policy", "exchange"} <= report.passed()
        got_token = [call.operation for call in calls if token.encode() in call.request.body]
        assert got_token == ["AssumeRoleWithWebIdentity"]

    def test_the_exchange_needs_no_credentials(self, cloud, site, role, doctor):
        unset = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_REGION", "AWS_DEFAULT_REGION")
        env = {name: value for name, value in cloud.env.items() if name not in unset}
        report = doctor(site.token(), role(), env)
        report.says("iam", "not read", ACCOUNT)
        assert "exchange" in report.passed()

    def test_a_misspelt_client_id(self, site, role, doctor):
        doctor(site.token(), role(client_id="sts.amazon.com")).breaks_at("client-id", "`aws`")

    def test_a_provider_for_a_near_miss(self, site, role, doctor):
        doctor(site.token(), role(url=f"{site.name}x")).breaks_at("provider", "nearest", "`x`")

    def test_a_wildcard_under_string_equals(self, site, role, doctor):
        arn = role({"StringEquals": {f"{site.provider}:sub": "system:serviceaccount:apps:*"}})
        report = doctor(site.token(), arn)
        report.breaks_at("trust-policy", "use StringLike")
        assert report.broken[-1]["name"] == "exchange"

    def test_a_role_that_is_not_the_one_named(self, site, role, doctor):
        arn = role()
        doctor(site.token(), f"{arn}-2").breaks_at("role", "no role")
        doctor(site.token(), arn.replace("role/", "role/team/")).breaks_at("role", "path")
        doctor(site.token(), arn.replace(ACCOUNT, "999922223333")).says("iam", ACCOUNT)

    def test_a_workload_that_holds_the_role_is_told_not_to_assume_it(
        self, cloud, site, role, doctor, tmp_path
    ):
        arn, token = role(), site.token()
        (tmp_path / "token").write_text(token)
        pod = {name: value for name, value in cloud.env.items() if "ACCESS_KEY" not in name}
        pod |= {"AWS_ROLE_ARN": arn, "AWS_WEB_IDENTITY_TOKEN_FILE": str(tmp_path / "token")}
        doctor(token, arn, pod).says("assume-role", "does not trust itself", "`assume_role`")

    def test_a_new_role_is_given_time_to_propagate(self, cloud, site, role, doctor):
        with cloud.proxy.fail(403, operation="AssumeRoleWithWebIdentity", times=1) as fault:
            assert "exchange" in doctor(site.token(), role()).passed()
        assert len(fault.hits) == 1


class TestWithAKeywellIssuer:
    @pytest.fixture
    def doctor(self, stack, issuer):
        def run(*arguments, token="", env=None):
            done = stack.cli(
                "doctor", issuer, "--json", *arguments, stdin=token, env=env, code=None
            )
            return Report(done, token)

        return run

    def test_fresh_tokens_from_a_real_cluster(
        self, stack, issuer, cluster, tailscale, vault, doctor
    ):
        def examine(*arguments):
            return doctor("--context", cluster.context, *arguments, env=cluster.env)

        cluster.token("crossplane/provider-terraform-bb61cbfc5270")
        web = {"serviceAccount": "crossplane/provider-*", "aws": {}, "vault": {}}
        identities = {
            "web": web | {"tailscale": {"scopes": ["dns"]}},
            "exact": {"serviceAccount": "crossplane/provider-terraform", "aws": {}},
        }
        stack.apply({"name": issuer, "identities": identities}, cluster.jwks())

        sessions = vault.request("LIST", "auth/token/accessors").json()["data"]["keys"]
        report = examine("--identity", "web")
        assert report.is_clean(), report.checks
        exchanges = {f"web/{party}/exchange" for party in ("aws", "tailscale", "vault")}
        assert exchanges | {"signature", "drift", "status"} <= report.passed()
        assert set(vault.request("LIST", "auth/token/accessors").json()["data"]["keys"]) <= set(
            sessions
        )

        cluster.token("default/default")
        report = examine("--identity", "exact")
        report.breaks_at("exact/service-account", "bb61cbfc5270", "crossplane/provider-terraform-*")
        assert "signature" in report.passed()

        cluster.restart(issuer=cluster.url)
        examine("--identity", "web").breaks_at(
            "issuer", "not the first", f"--service-account-issuer={stack.url(issuer)}"
        )

    def test_tailscales_bare_403_is_explained(self, stack, issuer, key, tailscale, doctor):
        grant = {"scopes": ["dns"], "claims": {"team": "red"}}
        identities = {"web": {"serviceAccount": "apps/web", "tailscale": grant}}
        status = stack.apply({"name": issuer, "identities": identities}, key.jwks)
        outputs = status["outputs"]["web"]["tailscale"]

        def token(account="apps/web", audience=outputs["audience"], team="red"):
            return key.token(status["url"], account, audience, team=team)

        assert doctor(token=token()).is_clean()
        doctor(token=token("apps/web-5f7c")).breaks_at("web/tailscale/subject", "apps/web-*")
        doctor(token=token(team="blue")).breaks_at("web/tailscale/claims", "`red`", "`blue`")

        meant_for_aws = token(audience=STS)
        with stack.cloud.proxy.record() as calls:
            doctor(token=meant_for_aws).breaks_at("web/tailscale/audience", outputs["audience"])
        assert not any(meant_for_aws.encode() in call.request.body for call in calls)

        tailscale.update_identity(outputs["client-id"], subject="edited")
        with stack.cloud.proxy.record() as calls:
            report = doctor(token=token())
        report.breaks_at("web/drift", "`edited`", SUBJECT)
        report.says("web/tailscale/exchange", "403")
        assert [str(call) for call in calls if call.write and call.function] == []

    def test_a_party_that_echoes_the_token_does_not_get_it_printed(
        self, stack, issuer, key, vault, doctor
    ):
        identities = {"web": {"serviceAccount": "apps/web", "vault": {}}}
        status = stack.apply({"name": issuer, "identities": identities}, key.jwks)
        token = key.token(status["url"], "apps/web", "vault")
        echo = Response.of({"errors": [f"cannot parse {token}"]}, 400)
        with stack.cloud.proxy.answer(echo, service="vault", target="/login"):
            doctor(token=token).breaks_at("web/vault/exchange", "cannot parse")

    def test_with_no_token_the_documents_and_conditions_are_checked(
        self, stack, issuer, key, doctor
    ):
        stack.apply({"name": issuer}, key.jwks)
        with stack.cloud.proxy.fail(service="public", target=f"/{issuer}/", status=403):
            stack.sweep(issuer)
            report = doctor()
        report.breaks_at("discovery", "403")
        report.says("status", "Published is false")
        stack.wait(issuer)
        assert {"key-set", "status"} <= doctor().passed()
        assert stack.cli("doctor", issuer, "--identity", "nobody", code=2).stderr

    def test_a_clusters_token_is_not_taken_for_a_kms_issuers(self, stack, issuer, site, doctor):
        stack.apply({"name": issuer, "keys": {"source": "kms"}}, ready=False)
        doctor(token=site.token()).breaks_at("issuer", "keywell token")
