"""`connect`, `doctor`, `audit` and `selftest` at Google."""

import json

import pytest

from fakes.google import NUMBER, PROJECT, Google
from fakes.google_access import USER
from fakes.google_pools import pool_of
from fakes.issuer import Issuer
from harness.gcloud import Gcloud
from harness.sts import verifying_sts
from harness.terminal import write
from harness.tokens import Key
from safety.world import complaints
from test_audit import verdicts
from test_cli_connect import stored
from test_doctor import Report
from test_google import Lab, connected, identity


@pytest.fixture(scope="module")
def project(cloud):
    with connected(cloud, "google-cli") as both:
        yield both


@pytest.fixture
def lab(project, issuer, tmp_path):
    return Lab(*project, issuer, tmp_path)


def connect_command(google, name):
    where = ("--project", PROJECT, "--project-number", NUMBER, "--endpoint", google.endpoint)
    return "connect", "google", *where, "--ca", google.authority.path, "--name", name


def test_connect_stores_only_what_works(lab):
    stack, google, email = lab.stack, lab.google, lab.account()
    connect = connect_command(google, lab.issuer)
    connect += ("-f", lab.file(web=identity(email=email, connection=lab.issuer)))
    role = stack.outputs["RegisterRoleArn"]

    said = stack.cli(*connect, code=1).stderr
    script = stack.cli(*connect, "--print-setup").stdout
    assert all(word in script for word in ("gcloud iam workload-identity-pools", role, email))
    assert all(line.strip() in said for line in script.splitlines())
    stranger = google.connection(stack.cloud.proxy.federation.issuer, f"{role}-2")
    stack.cli(*connect, "--provider", stranger["provider"], code=1)
    assert stored(stack, lab.issuer) is None

    connection = google.connection(stack.cloud.proxy.federation.issuer, role)
    connect += ("--provider", connection["provider"])
    withheld = lab.account("withheld", given=False)
    later = lab.file(web=identity(email=withheld, connection=lab.issuer))
    said = stack.cli(*connect_command(google, lab.issuer), *connect[-2:], "-f", later, code=1)
    assert f"may not write the policy of {withheld}" in said.stderr
    lab.file(web=identity(email=email, connection=lab.issuer))
    google.add_project("acme-test", "999999999999")
    mixed = ["acme-test" if word == PROJECT else word for word in connect]
    stack.cli(*mixed, code=1)
    stack.cli(*connect)
    assert stored(stack, lab.issuer) == connection
    stack.cli("connect", "remove", lab.issuer, "--yes")


@pytest.mark.slow
def test_the_printed_setup_is_all_that_keywell_needs(cloud, project, issuer, tmp_path):
    with Google(cloud.authority) as google:
        gcloud = Gcloud(google, tmp_path / "gcloud")
        lab = Lab(project[0], google, issuer, tmp_path)
        google.add_project("acme-apps", "555555555555")
        accounts = {
            "web": lab.account(given=False),
            "far": lab.account("far", project="acme-apps", given=False),
        }
        later = lab.account("later", given=False)
        identities = {n: identity(f"apps/{n}", e, connection=issuer) for n, e in accounts.items()}
        stack, connect = lab.stack, connect_command(google, issuer)

        def set_up(manifest):
            gcloud.sh(stack.cli(*connect, "-f", manifest, "--print-setup").stdout)
            return [google.bindings(each) for each in (PROJECT, "acme-apps", *accounts.values())]

        manifest = lab.file(**identities)
        stack.cli(*connect, "-f", manifest, code=1)
        assert set_up(manifest) == set_up(manifest)
        mixed = ["555555555555" if word == NUMBER else word for word in connect]
        said = gcloud.sh(stack.cli(*mixed, "--print-setup").stdout, code=1).stderr
        assert f"is not the number of {PROJECT}" in said
        login = f"{stack.name}-login --location global --project {PROJECT}"
        gcloud.sh(f"gcloud iam workload-identity-pools delete {login} --quiet; sleep 3")
        stack.cli(*connect, "-f", manifest, code=1)
        set_up(manifest)
        stack.cli(*connect, "-f", manifest)
        stack.cli("apply", manifest, "--keys", write(tmp_path, lab.key.jwks), "--yes")
        for name in accounts:
            assert lab.sign_in(lab.outputs(name, issuer), f"apps/{name}")

        identities["later"] = identity("apps/later", later, connection=issuer)
        assert later in complaints(lab.apply(**identities, ready=False))
        assert google.bindings(later) == []
        set_up(lab.file(**identities))
        lab.sweep()
        assert lab.sign_in(lab.outputs("later", issuer), "apps/later")

        stack.cli("destroy", issuer, "--yes")
        assert lab.trust() == {}
        stack.cli("connect", "remove", issuer, "--yes")


def test_doctor_explains_googles_answers(lab):
    google, email = lab.google, lab.account()
    lab.start(web=identity("apps/web*", email))
    web, provider = lab.outputs(), lab.provider()
    sound = google.get(provider)

    def doctor(account="apps/web"):
        token = lab.token(web, account)
        done = lab.stack.cli("doctor", lab.issuer, "--token", "-", "--json", stdin=token, code=None)
        assert "ya29." not in done.stdout + done.stderr
        return Report(done, token)

    before, exchange = len(google.writes), "web/google/exchange"
    report = doctor()
    assert report.is_clean(), report.checks
    assert exchange in report.passed()
    doctor("apps/other").breaks_at("web/google/subject", "apps:other")
    doctor("apps/web" + "b" * 100).says(exchange, "invalid_request", "shorter name")

    google.revoke(email, USER, web["principal"])
    report = doctor()
    report.breaks_at("web/drift", email)
    report.says(exchange, "PERMISSION_DENIED", "seven minutes")
    google.edit(provider, attributeCondition=f"{sound['attributeCondition']} && has(assertion.x)")
    doctor().says(exchange, "unauthorized_client", "provider's condition")
    google.edit(provider, oidc={"issuerUri": f"{lab.url}-2"})
    doctor().says(exchange, "invalid_grant", "issuer is public")
    google.edit(pool_of(provider), disabled=True)
    doctor().says(exchange, "invalid_target", "disabled or deleted")
    assert google.writes[before:] == []


def test_audit_shows_keywells_trust_and_that_of_others(lab):
    google, email, theirs = lab.google, lab.account(), lab.account("theirs", given=False)
    kept = identity("apps/kept", deletionPolicy="retain")
    lab.start(web=identity(email=email), kept=kept)
    lab.apply(web=identity(email=email))
    pool = google.create_pool("zz-by-hand")
    google.create_provider(pool, "wide-open", lab.url)
    google.grant(theirs, USER, f"principalSet://iam.googleapis.com/{pool}/*")

    before = len(google.writes)
    report = json.loads(lab.stack.cli("audit", lab.issuer, "--json", code=1).stdout)
    ways_in = {tuple(each["claims"].get("sub", ())): each for each in report["trusts"]}
    web, kept = (ways_in[(f"system:serviceaccount:apps:{name}",)] for name in ("web", "kept"))
    anyone = ways_in[()]
    assert (web["managed"], kept["managed"], anyone["managed"]) == (True, False, False)
    assert f"{USER} on {email}" in web["rights"]
    assert anyone["rights"] == [f"{USER} on {theirs}"]
    assert verdicts(report) == [
        (kept["object"], "released", "warning"),
        (anyone["object"], "no-subject", "severe"),
    ]
    assert (len(report["trusts"]), report["unread"]) == (3, [])
    assert google.writes[before:] == []


def test_audit_reads_a_default_service_account_too(lab):
    google, email = lab.google, f"{NUMBER}-compute@developer.gserviceaccount.com"
    lab.start(web=identity())
    google.add_default_account(email)
    pool = google.create_pool(f"{lab.issuer[:4]}-open")
    google.create_provider(pool, "wide-open", lab.url)
    google.grant(email, USER, f"principalSet://iam.googleapis.com/{pool}/*")

    report = json.loads(lab.stack.cli("audit", lab.issuer, "--json", code=1).stdout)
    assert [finding["check"] for finding in report["findings"]] == ["no-subject"]
    assert [f"{USER} on {email}"] in [trust["rights"] for trust in report["trusts"]]
    google.delete_service_account(email)


def test_another_provider_in_keywells_pool_is_reported(lab):
    stack, google = lab.stack, lab.google
    lab.start(web=identity(email=lab.account()))
    web, pool = lab.outputs(), pool_of(lab.provider())
    attribute, value = web["principal"].split("/")[-2:]
    with Issuer(google.authority, Key.ec()) as site:
        second = google.create_provider(pool, "second", site.name)
        lab.assert_idle()

        google.edit(second, attributeMapping={"google.subject": "'x'", attribute: repr(value)})
        file = json.loads(web["credential-file"]) | {"audience": f"//iam.googleapis.com/{second}"}
        assert google.admits(file, site.token(file["audience"]))
        assert "second" in complaints(lab.sweep(ready=False))
        assert "/second" in stack.cli("audit", "--json", code=None).stdout
        assert pool.rpartition("/")[2] in json.dumps(stack.destroy(lab.issuer)["leftBehind"])


@pytest.mark.slow
def test_selftest(lab):
    email = lab.account()
    arguments = ("--connection", "google", "--setting", f"google.serviceAccount={email}")
    with verifying_sts(lab.stack.cloud):
        done = lab.stack.cli("selftest", "--json", *arguments)
    checks = {each["name"]: each for each in json.loads(done.stdout)["checks"]}
    for step in ("exchange", "other-subject", "other-key", "revoked-key", "after-teardown"):
        assert checks[f"google/{step}"]["ok"]
    assert not any(each["hint"] for each in checks.values()), checks
    assert not any(word in done.stdout + done.stderr for word in (PROJECT, NUMBER, "ya29."))
    assert any(email in each for each in lab.google.writes)
    assert lab.google.members(email) == []
