"""What the CLI says and prints about Entra. `audit` fetches the issuer of every IAM provider, so
these tests have an account of their own."""

import json
import re
from unittest.mock import patch

import pytest
import yaml

from fakes.entra_login import LoginError
from fakes.entra_tenant import CREDENTIAL_CONTRIBUTOR, OWNED_BY
from fakes.entra_world import WEB, connected, on, written
from harness.az import Az
from harness.cloud import Cloud
from harness.sts import verifying_sts
from harness.tokens import Key
from safety.world import QUICK_KMS, complaints, manifest


@pytest.fixture(scope="module")
def azure(tmp_path_factory):
    with (
        Cloud(tmp_path_factory.mktemp("entra")) as cloud,
        connected(cloud, "azure", EnableMint="true") as azure,
    ):
        yield azure


def test_audit_shows_every_credential_that_it_can_read(azure, issuer, key):
    stack, parents = azure.stack, azure.parents(issuer)
    web = {"web": on(parents[0]), "mail": on(parents[1])}
    old = {"old": on(parents[0], "apps/old", deletionPolicy="retain")}
    stack.apply(manifest(issuer, web | old), key.jwks)
    stack.apply(manifest(issuer, web))
    # On parents that no manifest names, and past the first page.
    for n in range(4):
        for add in (azure.tenant.add_managed_identity, azure.tenant.add_application):
            azure.tenant.put(add(f"far-{n}"), "by-hand", issuer=stack.url(issuer), subject=WEB)
    stack.cli("suspend", issuer, "--identity", "mail", "--yes")

    with azure.proxy.record() as calls:
        printed = stack.cli("audit", issuer, "--json").stdout
    report = json.loads(printed)
    [released] = report["findings"]
    assert (released["check"], "_old_" in released["resource"]) == ("released", True)
    rest = [each for each in report["trusts"] if each["object"] != released["resource"]]
    kinds = sorted((each["managed"], each["closed"]) for each in rest)
    assert kinds == [(False, False)] * 8 + [(True, False), (True, True)]
    assert (report["unread"], written(calls)) == ([], [])
    assert azure.credentials(parents[1])[0].subject not in printed

    with azure.proxy.fail(403, service="entra", target="/v1.0/"):
        assert json.loads(stack.cli("audit", issuer, "--json", code=4).stdout)["unread"]


def test_doctor_explains_entras_codes(azure, issuer, key):
    stack, reference = azure.stack, azure.entra.add_managed_identity(issuer)
    stack.apply(manifest(issuer, {"web": on(reference)}), key.jwks)
    token, parent = azure.token(issuer, key), azure.entra.parent(reference)
    [credential] = azure.credentials(reference)

    def doctor(code=1):
        done = stack.cli("doctor", issuer, "--token", "-", "--json", stdin=token, code=code)
        assert token.rpartition(".")[2] not in done.stdout + done.stderr
        assert "entra-access-" not in done.stdout + done.stderr
        return json.loads(done.stdout)["checks"]

    def explains(code, word):
        found = [each for each in doctor() if not each["ok"] and str(code) in each["message"]]
        assert len(found) == 1, code
        explanation = found[0]["message"] + found[0]["hint"]
        assert word in explanation, found

    with azure.proxy.record() as calls:
        assert all(each["ok"] for each in doctor(code=0))
    assert [call.status for call in calls if token in call.request.form.values()] == [200]

    for code, word, changes in [
        (70021, "minutes", {"works_from": float("inf")}),
        (700211, "issuer", {"issuer": f"{credential.issuer}/"}),
        (700212, "audience", {"audiences": ["other"]}),
        (700213, "subject", {"subject": "other"}),
        (7002138, "case", {"subject": WEB.upper()}),
    ]:
        with patch.multiple(credential, **changes):
            explains(code, word)
    with patch.dict(parent.credentials, clear=True):
        explains(70025, "minutes")
    with patch.object(parent, "client_id", "made-anew"):
        explains(700016, "tenant")
    # Doctor's own checks come first, so Entra says these only when it sees something else.
    for code, word in [(700024, "expired"), (700027, "key"), (50166, "fetch"), (90061, "fetch")]:
        with azure.proxy.answer(
            LoginError(code, "No.").response, where=lambda call: token in call.request.form.values()
        ):
            explains(code, word)


@pytest.mark.parametrize("kind", ["application", "managedIdentity"])
@pytest.mark.slow
def test_selftest(azure, issuer, kind):
    stack, parent = azure.stack, azure.parents(issuer)[kind == "application"]
    selftest = ("selftest", "--json", "--connection", "entra")
    with verifying_sts(stack.cloud):
        done = stack.cli(*selftest, "--setting", f"entra.{kind}={parent}")

    checks = {each["name"]: each for each in json.loads(done.stdout)["checks"]}
    steps = ("exchange", "other-subject", "other-key", "new-key", "revoked-key", "after-teardown")
    assert all(
        checks[f"entra/{step}"]["ok"] and not checks[f"entra/{step}"]["hint"] for step in steps
    )
    assert azure.credentials(parent) == []
    ids = (azure.tenant.id, azure.tenant.subscription, azure.entra.parent(parent).client_id)
    assert [each for each in (*ids, "127.0.0.1") if each in done.stdout + done.stderr] == []


def second_issuer(azure, refused):
    """Builds what `validate` advises for `web`, out of the words that it prints."""
    done = azure.stack.cli("validate", azure.file(refused), code=1)
    advice = re.search(r"move this block, with (.*)", done.stdout + done.stderr)[1]
    said = yaml.safe_load("\n".join(re.findall(r"`(.*?)`", advice)))
    web = {"subject": said.pop("subject"), "entra": refused["identities"]["web"]["entra"]}
    # Or its first key would sign only tomorrow.
    said["keys"]["publishAhead"] = said["cacheFor"] = "1s"
    name = f"{refused['name']}-2"
    azure.apply(manifest(name, {"web": web}, **said))
    return name


def minted(stack, issuer, token):
    return stack.cli("token", issuer, "--token", "-", stdin=token).stdout.strip()


@pytest.mark.slow
def test_the_mint_rule_that_is_advised_for_a_wildcard(azure, issuer, key):
    stack, parent = azure.stack, azure.entra.add_application(issuer)
    stack.apply(manifest(issuer), key.jwks)
    second = second_issuer(azure, manifest(issuer, {"web": on(parent, "apps/web-*")}))

    def of(account):
        return key.token(stack.url(issuer), account, stack.url(second))

    assert azure.refusal(azure.outputs(second), minted(stack, second, of("apps/web-5f7c"))) is None
    stack.cli("token", second, "--token", "-", stdin=of("apps/other"), code=1)


@pytest.mark.slow
def test_the_mint_rule_that_is_advised_for_es256(azure, issuer):
    stack, parent, key = azure.stack, azure.entra.add_application(issuer), Key.ec()
    cluster = manifest(f"{issuer}-0", {"web": on(parent)})
    assert "ES256" in complaints(stack.apply(cluster, key.jwks, ready=False))
    assert azure.credentials(parent) == []

    # A KMS issuer's tokens come from a rule of its own.
    rule = {"from": cluster["name"], "when": {"sub": WEB}, "subject": WEB}
    rules = {"web": rule | {"audiences": [stack.url(f"{issuer}-2")]}}
    stack.apply(manifest(issuer, mint=rules, **QUICK_KMS), ready=False)
    stack.wait(issuer)
    second = second_issuer(azure, manifest(issuer, {"web": on(parent)}, mint=rules, **QUICK_KMS))

    token = key.token(stack.url(cluster["name"]), "apps/web", stack.url(issuer))
    token = minted(stack, second, minted(stack, issuer, token))
    assert azure.refusal(azure.outputs(second), token) is None


@pytest.mark.slow
def test_the_printed_setup_is_all_that_keywell_needs(azure, issuer, key, tmp_path):
    stack, tenant, az = azure.stack, azure.tenant, Az(azure.entra, tmp_path)
    identity, beside = (tenant.add_managed_identity(name, issuer) for name in ("Web", "Beside"))
    mail, unnamed = tenant.add_application("mail"), tenant.add_application("unnamed")

    def naming(*parents):
        references = {each.name.lower(): each.resource_id or each.client_id for each in parents}
        return manifest(
            issuer, {name: on(it, connection=issuer) for name, it in references.items()}
        )

    def set_up(*parents):
        connect = (*azure.connect_command(issuer), "-f", azure.file(naming(*parents)))
        return az.sh(stack.cli(*connect, "--print-setup").stdout).stdout.splitlines()[-1]

    def rights():
        roles = [each for each in tenant.assignments if each.principal_id == own.principal_id]
        owned = [each for each in tenant.parents if own.principal_id in each.owners]
        return sorted((each.role, each.scope.lower()) for each in roles), own.app_roles, owned

    count = len(tenant.parents)
    own = azure.entra.parent(set_up(identity))
    roles = [
        (CREDENTIAL_CONTRIBUTOR, identity.resource_id.lower()),
        ("Reader", tenant.group(issuer).lower()),
    ]
    assert rights() == (roles, set(), []), "nothing at Graph until an application is named"
    connect = (*azure.connect_command(issuer), "--client-id", own.client_id, "--yes")
    stack.cli(*connect, "-f", azure.file(naming(identity)))
    azure.apply(naming(identity), "--keys", azure.file(key.jwks))

    assert [set_up(identity, mail), set_up(identity, mail)] == [own.client_id] * 2
    assert rights() == (roles, {OWNED_BY}, [mail])
    assert (len(tenant.parents), len(own.credentials)) == (count + 1, 1)
    azure.apply(naming(identity, mail))
    assert all(azure.gets_in(issuer, key, name, at=issuer) for name in ("web", "mail"))

    for parent in (beside, unnamed):
        refused = complaints(stack.apply(naming(identity, mail, parent), ready=False))
        assert ("--print-setup" in refused, parent.credentials) == (True, {}), refused
    stack.apply(naming(identity, mail))
    stack.cli("destroy", issuer, "--yes", "--timeout", "30s")
    assert azure.entra.trust(stack.url(issuer)) == {}
