"""`doctor` applies a rule only to the party that has it, and blames only what it has seen."""

import hashlib
import json
import ssl
import time
from contextlib import nullcontext

import pytest

from fakes.issuer import DISCOVERY, Issuer
from harness.aws import policy
from harness.proxy_faults import error
from harness.tls import LOOPBACK
from harness.tokens import Key, jwks
from harness.workload import Workload
from test_doctor import STS, SUBJECT, Report

ASSUME = "sts:AssumeRoleWithWebIdentity"
KEY, SERVER_KEY = Key.rsa(), Key.ec()

# What Vault accepts and STS does not: the key set, the token's claims, and a word of the reason.
ONLY_AWS_MINDS = {
    "twice": ([KEY.jwk, KEY.jwk | {"use": "enc", "alg": "RSA-OAEP"}], dict, "twice"),
    "key-ops": ([KEY.jwk | {"key_ops": ["verify"]}], dict, "key_ops"),
    "fraction": ([KEY.jwk], lambda: {"iat": int(time.time()) - 0.5}, "iat"),
}


@pytest.fixture(scope="module")
def leaf(cloud):
    return cloud.authority.issue(SERVER_KEY, LOOPBACK)


@pytest.fixture
def site(cloud, leaf, tmp_path):
    """An issuer under a private CA, which it sends with its own certificate."""
    authority = cloud.authority.serving(tmp_path, leaf + cloud.authority.pem, SERVER_KEY)
    with Issuer(authority, KEY) as site:
        yield site


@pytest.fixture
def doctor(stack):
    def run(token, *arguments):
        return Report(stack.cli("doctor", "--json", *arguments, stdin=token, code=None), token)

    return run


@pytest.fixture
def trust(stack, site, issuer):
    """Has keywell register the site's `apps/web` at some parties."""

    def apply(**blocks):
        keys, web = {"source": "external", "issuer": site.name}, {"subject": SUBJECT, **blocks}
        stack.apply({"name": issuer, "keys": keys, "identities": {"web": web}})

    yield apply
    stack.destroy(issuer)


@pytest.fixture
def role(cloud, site, issuer):
    """A role and a provider that keywell did not make."""

    def make(*actions, thumbprint=None, **claims):
        iam, provider = cloud.aws.iam, site.name.removeprefix("https://")
        made = iam.create_open_id_connect_provider(
            Url=site.name,
            ClientIDList=[STS],
            ThumbprintList=[thumbprint or sha1(cloud.authority.pem)],
        )
        wanted = {f"{provider}:{name}": it for name, it in ({"sub": SUBJECT} | claims).items()}
        statement = {
            "Effect": "Allow",
            "Principal": {"Federated": made["OpenIDConnectProviderArn"]},
            "Action": [ASSUME, *actions],
            "Condition": {"StringEquals": wanted},
        }
        made = iam.create_role(RoleName=issuer, AssumeRolePolicyDocument=policy(statement))
        return "--role-arn", made["Role"]["Arn"]

    return make


def sha1(pem):
    return hashlib.sha1(ssl.PEM_cert_to_DER_cert(pem)).hexdigest()


def sts_refuses(cloud, message, status=400, code="InvalidIdentityToken"):
    """The emulator reads neither an issuer's documents nor its certificate."""
    return cloud.proxy.inject(
        "refused", lambda call, _: error(call, status, code, message), operation=ASSUME[4:]
    )


def warns(report, word):
    assert report.code == 0, report.broken
    assert any(word in it["message"] and it["hint"] for it in report.checks), report.checks


class TestEachPartysRules:
    @pytest.mark.parametrize("kind", ["application/octet-stream", "text/plain"])
    def test_a_content_type_is_a_warning(self, site, vault, trust, doctor, issuer, kind):
        site.pages[DISCOVERY].headers["content-type"] = kind
        trust(vault={})
        report = doctor(site.token("vault"), issuer)
        assert "web/vault/exchange" in report.passed()
        assert report.code == 0, report.broken
        warns(doctor(site.token()), kind)
        stranger = site.token("vault", sub=f"{SUBJECT}-2")
        doctor(stranger, issuer).breaks_at("web/vault/subject")

    def test_sts_takes_azp_for_the_audience(self, site, trust, doctor, issuer):
        token = site.token(STS, azp="123")
        trust(aws={"audience": "123"})
        report = doctor(token, issuer)
        assert report.code == 0, report.broken
        assert "web/aws/exchange" in report.passed()

    def test_an_azp_that_the_manifest_lacks(self, site, trust, doctor, issuer):
        trust(aws={})
        first = doctor(site.token(STS, azp="123"), issuer).broken[0]
        assert "azp" in first["message"]
        assert "aws.audience" in first["hint"]

    @pytest.mark.parametrize("case", ONLY_AWS_MINDS)
    def test_what_only_aws_minds_passes_for_vault(self, site, vault, trust, doctor, issuer, case):
        keys, claims, _ = ONLY_AWS_MINDS[case]
        site.serve_keys(*keys)
        trust(vault={})
        report = doctor(site.token("vault", **claims()), issuer)
        assert "web/vault/exchange" in report.passed(), report.checks
        assert report.code == 0, report.broken

    @pytest.mark.parametrize("case", ONLY_AWS_MINDS)
    def test_it_fails_only_where_sts_refuses(self, cloud, site, role, doctor, case):
        keys, claims, word = ONLY_AWS_MINDS[case]
        site.serve_keys(*keys)
        token, at_role = site.token(**claims()), role()
        with sts_refuses(cloud, "The web identity token provided could not be validated."):
            first = doctor(token, *at_role).broken[0]
        assert word in first["message"]

        # With no party named, the audience says whom the token is for.
        assert word in doctor(token).broken[0]["message"]
        warns(doctor(site.token("vault", **claims())), word)
        warns(doctor(token, *at_role), word)


class TestWhatStsChecks:
    def test_a_wrong_thumbprint_fails_with_the_one_to_set(self, cloud, site, role, doctor):
        message = "OpenIDConnect provider's HTTPS certificate doesn't match configured thumbprint"
        with sts_refuses(cloud, message):
            report = doctor(site.token(), *role(thumbprint="0" * 40))
        report.breaks_at("thumbprint", sha1(cloud.authority.pem))

    def test_the_leafs_thumbprint_lasts_until_renewal(self, cloud, site, leaf, role, doctor):
        report = doctor(site.token(), *role(thumbprint=sha1(leaf)))
        assert report.code == 0
        report.says("thumbprint", "renew", sha1(cloud.authority.pem))

    def test_the_cas_thumbprint_passes_in_either_case(self, cloud, site, role, doctor):
        report = doctor(site.token(), *role(thumbprint=sha1(cloud.authority.pem).upper()))
        assert "thumbprint" in report.passed()

    @pytest.mark.parametrize("is_allowed", [False, True])
    @pytest.mark.parametrize(
        ("claim", "action"),
        [
            ("source_identity", "sts:SetSourceIdentity"),
            ("tags/principal_tags/team", "sts:TagSession"),
        ],
    )
    def test_a_claim_that_needs_an_action(
        self, cloud, site, role, doctor, claim, action, is_allowed
    ):
        token = site.token(**{f"https://aws.amazon.com/{claim}": "red"})
        if is_allowed:
            assert doctor(token, *role(action)).is_clean()
            return
        with sts_refuses(cloud, f"Not authorized to perform {ASSUME}", 403, "AccessDenied"):
            doctor(token, *role()).breaks_at("trust-policy", action)

    def test_a_claim_that_is_no_condition_key(self, site, role, doctor):
        doctor(site.token(team="red"), *role(team="red")).breaks_at("trust-policy", "team")


class TestBlame:
    @pytest.mark.parametrize("fault", ["credential", "invoke"])
    def test_keywells_own_access_is_not_the_workloads_fault(
        self, stack, tailscale, issuer, key, doctor, fault
    ):
        connection = tailscale.connection()
        stack.connect(issuer, connection)
        web = {"subject": SUBJECT, "tailscale": {"connection": issuer, "scopes": ["dns"]}}
        stack.apply({"name": issuer, "identities": {"web": web}}, key.jwks)
        token = Workload(stack, issuer, key).token(issuer)

        if fault == "credential":
            tailscale.delete_identity(connection["clientId"])
        with stack.cloud.proxy.fail(403, service="lambda") if fault == "invoke" else nullcontext():
            report = doctor(token, issuer)
        stack.connect(issuer, tailscale.connection())

        checks = {check["name"]: check for check in report.checks}
        exchange = checks[name := f"web/{issuer}/exchange"]
        assert exchange["ok"], exchange
        assert name in report.passed() or exchange["message"].startswith("not checked")
        assert not [it for it in report.broken if it["name"].startswith("web/")]
        assert "nothing differs" not in json.dumps(report.checks)

    def test_a_party_that_is_down_is_not_green(self, stack, tailscale, issuer, key, doctor):
        web = {"subject": SUBJECT, "tailscale": {"scopes": ["dns"]}}
        stack.apply({"name": issuer, "identities": {"web": web}}, key.jwks)
        token = Workload(stack, issuer, key).token("tailscale")
        with stack.cloud.proxy.fail(503, service="tailscale"):
            report = doctor(token, issuer)
        assert report.code == 4
        report.breaks_at("web/tailscale/exchange", "503")

    def test_nor_is_the_users_own_access_to_the_cluster(self, stack, cluster, issuer, tmp_path):
        web = {"serviceAccount": "apps/web", "aws": {}}
        stack.apply({"name": issuer, "identities": {"web": web}}, cluster.jwks())
        config = cluster.kubeconfig.read_text()
        (tmp_path / "config").write_text(
            config.replace(cluster.admin_token, cluster.token("apps/web"))
        )
        env = {"KUBECONFIG": str(tmp_path / "config")}
        report = Report(stack.cli("doctor", issuer, "--context=home", "--json", env=env, code=1))
        report.breaks_at("context", "403")
        assert "web/service-account" in report.skipped()

    def test_a_revoked_key_is_called_revoked(self, stack, issuer, key, doctor):
        url = stack.apply({"name": issuer}, jwks(key, Key.ec()))["url"]
        stack.cli("keys", "revoke", issuer, "--yes", key.kid)
        first = doctor(key.token(url, "apps/web", STS), issuer).broken[0]
        assert "revoked" in first["message"]
