"""Google Cloud as a party: who gets in, what is repaired, and what is left alone.

The workload is google-auth, and `register` has only the rights that the set-up commands give.
"""

import json
import re
from contextlib import contextmanager
from functools import partial

import pytest
from google.auth import identity_pool
from google.auth.exceptions import GoogleAuthError
from google.auth.transport.requests import Request

from fakes.google import PROJECT, Google
from fakes.google_access import TOKEN_CREATOR, USER, VIEWER
from fakes.google_pools import pool_of
from fakes.google_sts import CLOUD_PLATFORM
from harness.stack import STAGES
from harness.terminal import write
from harness.tokens import Key
from safety.world import complaints

TOKEN_PATH = "/var/run/secrets/keywell/google/token"
# A project in which tests grant things. keywell has no rights there.
DATA = "acme-data"
EDIT = "PATCH /workloadIdentityPools/{id}/providers/{id}"
ALICE = "user:alice@example.com"
OFFICE_HOURS = {"title": "office hours", "expression": "request.time.getHours('UTC') < 18"}


@contextmanager
def connected(cloud, name):
    """A stack of its own, and a Google that it is connected to."""
    federation = cloud.proxy.federation
    before, federation.enabled = federation.enabled, True
    with Google(cloud.authority) as google:
        cloud.proxy.watch(google)
        google.add_project(DATA, "210987654321")
        # So that what keywell looks for is never on the first page.
        for number in range(3):
            google.create_pool(f"other-{number}")
            google.add_service_account(f"other-{number}", given=False)
        stack = cloud.create(name)
        role = stack.outputs["RegisterRoleArn"]
        stack.connect("google", google.connection(federation.issuer, role))
        try:
            yield stack, google
        finally:
            federation.enabled = before


def identity(account="apps/web", email=None, **settings):
    return {
        "serviceAccount": account,
        "google": ({"serviceAccount": email} if email else {}) | settings,
    }


class Lab:
    """One issuer, and its workloads."""

    def __init__(self, stack, google, issuer, directory):
        self.stack, self.google, self.issuer, self.directory = stack, google, issuer, directory
        self.key, self.url = Key.ec(), stack.url(issuer)

    def account(self, name="web", **options):
        return self.google.add_service_account(f"{self.issuer[:4]}-{name}", **options)

    def file(self, **identities):
        return write(self.directory, {"name": self.issuer, "identities": identities})

    def start(self, **identities):
        return self.stack.apply({"name": self.issuer, "identities": identities}, self.key.jwks)

    def apply(self, *, ready=True, **identities):
        return self.stack.apply({"name": self.issuer, "identities": identities}, ready=ready)

    def sweep(self, *, ready=True):
        """One run of `register`. Returns the status."""
        self.stack.invoke("register", {"issuer": self.issuer})
        self.stack.settle()
        status = self.stack.status(self.issuer)
        assert status["ready"] == ready, complaints(status)
        return status

    def assert_idle(self):
        before = len(self.google.writes)
        self.sweep()
        assert self.google.writes[before:] == []

    def outputs(self, name="web", connection="google"):
        return self.stack.status(self.issuer)["outputs"][name][connection]

    def provider(self, name="web"):
        return self.outputs(name)["audience"].removeprefix("https://iam.googleapis.com/")

    def trust(self):
        return self.google.trust(self.url)

    def token(self, outputs, account="apps/web", key=None, **claims):
        return (key or self.key).token(self.url, account, outputs["audience"], **claims)

    def sign_in(self, outputs, account="apps/web", key=None, **claims):
        """The access token that google-auth gets with the credential file, or None."""
        path = self.directory / "token"
        path.write_text(self.token(outputs, account, key, **claims))
        file = json.loads(outputs["credential-file"].replace(TOKEN_PATH, str(path)))
        assert file["credential_source"]["file"] == str(path)
        credentials = identity_pool.Credentials.from_info(file, scopes=[CLOUD_PLATFORM])

        def send(url, *arguments, **options):
            assert url.startswith(f"{self.google.url}/"), url
            return transport(url, *arguments, **options)

        transport = Request(self.stack.cloud.http)
        try:
            credentials.refresh(send)
        except GoogleAuthError:
            return None
        return credentials.token

    def grant(self, member):
        self.google.grant(DATA, VIEWER, member)

    def reads(self, access_token):
        """Whether the token can use a `grant`."""
        path = f"/iam/v1/projects/{DATA}/serviceAccounts"
        return self.google.call(access_token, "GET", path).status == 200


@pytest.fixture(scope="module")
def project(cloud):
    with connected(cloud, "google") as both:
        yield both


@pytest.fixture
def lab(project, issuer, tmp_path):
    return Lab(*project, issuer, tmp_path)


def test_from_a_plan_to_a_teardown(lab):
    stack, google, email, key = lab.stack, lab.google, lab.account(), Key.rsa()
    google.grant(email, USER, ALICE, OFFICE_HOURS)
    google.grant(email, USER, "group:team@example.com")
    google.grant(email, TOKEN_CREATOR, ALICE)
    theirs = google.bindings(email)
    manifest = lab.file(web=identity(email=email), jobs=identity(["jobs/run-*", "apps/cron"]))
    keys = ("--keys", write(lab.directory, key.jwks))

    before = len(google.writes)
    assert email in stack.cli("plan", manifest, *keys, code=3).stdout
    assert google.writes[before:] == []
    stack.cli("apply", manifest, *keys, "--yes")
    lab.key, web, jobs = key, lab.outputs("web"), lab.outputs("jobs")
    printed = stack.cli("outputs", lab.issuer, "web", "credential-file").stdout
    stored = stack.parameters(lab.issuer)["identities/web/google/credential-file"]
    assert printed.strip() == stored == web["credential-file"]

    impersonated = lab.sign_in(web)
    assert not lab.reads(impersonated)
    lab.grant(f"serviceAccount:{email}")
    assert lab.reads(impersonated)
    assert not lab.sign_in(web, "apps/cron"), "it fits only the other identity"
    assert not lab.sign_in(web, key=Key.rsa())

    lab.grant(jobs["principal"])
    for account in ("jobs/run-", "jobs/run-42", "apps/cron"):
        assert lab.reads(lab.sign_in(jobs, account)), account
    for account in ("jobs/run", "apps/cron-2", "my-jobs/run-1"):
        assert not lab.sign_in(jobs, account), account
    as_web = lab.sign_in(jobs, "apps/web")
    assert as_web
    assert not lab.reads(as_web)

    lab.assert_idle()
    stack.cli("plan", manifest)
    direct = lab.sign_in(jobs, "apps/cron")
    stack.cli("destroy", lab.issuer, "--yes")
    assert lab.trust() == {}
    assert google.bindings(email) == theirs
    assert not lab.reads(direct)


def test_subjects_stay_text(lab):
    near_misses = {
        "a.c": ["abc", "a.c\n", "\na.c", "A.C"],
        "a|b": ["a", "b"],
        "(x+)[0-9]{2}$": ["xx42"],
        "' || true || '": [],
        '") || true || ("': [],
        r"\d\Q\x41\E\\": ["1A\\"],
        "é€😀": ["e€😀"],
        "q.*.z": ["qaz", "q.z"],
    }
    subjects = [f"x:y:{subject}" for subject in near_misses]
    lab.start(web={"subject": subjects, "google": {}}, one={"subject": subjects[3], "google": {}})
    web = lab.outputs()
    lab.grant(web["principal"])
    for subject, misses in near_misses.items():
        assert lab.reads(lab.sign_in(web, sub=f"x:y:{subject}")), subject
        for miss in (*misses, "anything"):
            assert not lab.sign_in(web, sub=f"x:y:{miss}"), miss
    assert lab.reads(lab.sign_in(web, sub="x:y:q.any:thing/at all.z"))
    lab.assert_idle()


def test_drift_is_repaired(lab):
    google, email, thief = lab.google, lab.account(), Key.ec()
    lab.start(web=identity(email=email))
    web, provider, sound = lab.outputs(), lab.provider(), lab.trust()
    mapping, condition = (google.get(provider)[f"attribute{n}"] for n in ("Mapping", "Condition"))
    attribute, value = web["principal"].split("/")[-2:]
    widened = mapping | {attribute: repr(value)}

    def plant(**fields):
        google.edit(provider, oidc={"issuerUri": lab.url} | fields)

    def delete_both():
        google.delete(provider)
        google.delete(pool_of(provider))

    def purge():
        google.delete(pool_of(provider))
        google.purge(pool_of(provider))

    drifts = {
        "widened": lambda: google.edit(provider, attributeMapping=widened, attributeCondition=""),
        "unmapped": lambda: google.edit(provider, attributeMapping={"google.subject": "'web'"}),
        "member": lambda: google.revoke(email, USER, web["principal"]),
        "issuer": lambda: plant(issuerUri=f"{lab.url}-2"),
        "keys": lambda: plant(jwksJson=thief.jwks.decode()),
        "discovery": lambda: plant(discoveryUri=f"{lab.url}/.well-known/other"),
        "audience": lambda: plant(allowedAudiences=["sts.amazonaws.com"]),
        "provider": lambda: google.delete(provider),
        "pool": lambda: google.delete(pool_of(provider)),
        "both": delete_both,
        "purged": purge,
    }
    for name, drift in drifts.items():
        drift()
        assert lab.trust() != sound, name
        if name == "widened":
            assert lab.sign_in(web, "apps/stranger")
        if name == "keys":
            assert lab.sign_in(web, key=thief)
        assert lab.sweep()["repairs"], name
        assert (lab.trust(), lab.outputs()) == (sound, web), name
        assert lab.sign_in(web), name
    lab.assert_idle()

    # Someone else's condition stays, since it may restrict. It must not be able to widen.
    for theirs in (f"{condition} || true", f"({condition}) || true"):
        google.edit(provider, attributeCondition=theirs)
        lab.sweep()
        refused = google.exchange(web["audience"], lab.token(web, "apps/stranger"))
        assert refused.json()["error"] == "unauthorized_client"
        assert lab.sign_in(web)


def test_what_others_restrict_stays(lab):
    google = lab.google
    lab.start(web=identity())
    web, provider = lab.outputs(), lab.provider()
    clause = " && assertion.team == 'red'"
    google.edit(provider, attributeCondition=google.get(provider)["attributeCondition"] + clause)
    for name in (provider, pool_of(provider)):
        google.edit(name, disabled=True)
    lab.assert_idle()

    status = lab.apply(web=identity(), jobs=identity("apps/jobs"))
    said = "\n".join(each["restriction"] for each in status["restrictions"])
    assert all(word in said for word in ("pool", "provider", "assertion.team")), said
    lab.stack.cli("suspend", lab.issuer, "--yes")
    lab.stack.cli("resume", lab.issuer, "--yes")
    for name in (provider, pool_of(provider)):
        assert google.get(name)["disabled"]
        google.edit(name, disabled=False)
    for account in ("apps/web", "apps/jobs"):
        assert lab.sign_in(web, account, team="red")
        assert not lab.sign_in(web, account, team="blue")
    assert not lab.sign_in(web, "apps/stranger", team="red")


def test_a_race_for_a_policy_and_operations_that_are_slow_or_fail(lab):
    google, email = lab.google, lab.account()

    def race(_, send):
        google.grant(email, USER, ALICE, OFFICE_HOURS)
        return send()

    google.pools.failure = "constraints/iam.workloadIdentityPoolProviders forbids it"
    try:
        lab.stack.upload(lab.issuer, "keys/cluster", lab.key.jwks)
        status = lab.apply(web=identity(email=email), ready=False)
    finally:
        google.pools.failure = None
    assert "constraints/iam.workloadIdentityPoolProviders" in complaints(status)
    assert (lab.trust(), status["outputs"]) == ({}, {})

    google.pools.slowness = 2
    try:
        with lab.stack.cloud.proxy.inject("raced", race, target=":setIamPolicy", times=1):
            lab.sweep()
    finally:
        google.pools.slowness = 0
    assert any(email in each and "ABORTED" in each for each in google.refusals)
    assert {"role": USER, "members": [ALICE], "condition": OFFICE_HOURS} in google.bindings(email)
    assert lab.sign_in(lab.outputs())


def test_an_edit_whose_reply_is_lost_does_not_land_on_the_next(lab):
    lab.start(web=identity(), jobs=identity("apps/jobs"))
    with lab.stack.cloud.proxy.lose(operation=EDIT, times=1) as lost:
        lab.apply(web=identity("other/web"), jobs=identity("other/jobs"))
    assert lost.hits
    lab.google.await_operations(lab.issuer)

    for name in ("web", "jobs"):
        assert lab.sign_in(lab.outputs(name), f"other/{name}")
        assert not lab.sign_in(lab.outputs(name), f"apps/{name}")


# An identity has its edit, and then the part that narrows trust. Only two are sent again.
@pytest.mark.parametrize(("fault", "edits"), [("fail", 6 + 2), ("throttle", 6)])
def test_edits_that_keep_failing_are_not_each_waited_for(lab, fault, edits):
    names, proxy = ("web", "jobs", "mail"), lab.stack.cloud.proxy
    lab.start(**{name: identity(f"apps/{name}") for name in names})
    moved = {name: identity(f"other/{name}") for name in names}
    rule = {"fail": partial(proxy.fail, 503), "throttle": partial(proxy.throttle, 60)}[fault]

    with lab.stack.events_paused(), rule(operation=EDIT) as refused:
        lab.stack.upload(lab.issuer, "manifest.yaml", lab.file(**moved).read_text())
        for stage in STAGES:
            lab.stack.invoke(stage, {"issuer": lab.issuer})
    assert len(refused.hits) == edits
    lab.sweep()


def test_suspending_an_identity_and_the_issuer(lab):
    stack, email = lab.stack, lab.account()
    lab.start(web=identity(email=email), jobs=identity("apps/jobs"))
    web, jobs, sound = lab.outputs("web"), lab.outputs("jobs"), lab.trust()
    lab.grant(jobs["principal"])
    federated = lab.sign_in(jobs, "apps/web")

    stack.cli("suspend", lab.issuer, "--identity", "web", "--yes")
    assert not lab.sign_in(jobs, "apps/web"), "not even the exchange"
    path = re.search(r"/iamcredentials/[^\"]+", web["credential-file"])[0]
    assert lab.google.call(federated, "POST", path, {"scope": [CLOUD_PLATFORM]}).status == 403
    direct = lab.sign_in(jobs, "apps/jobs")
    assert lab.reads(direct)
    stack.cli("resume", lab.issuer, "--identity", "web", "--yes")
    assert lab.trust() == sound
    assert lab.sign_in(web)

    stack.cli("suspend", lab.issuer, "--yes")
    assert not lab.reads(direct)
    assert lab.google.members(email) == []
    lab.google.edit(pool_of(lab.provider()), disabled=False)
    assert not lab.sign_in(jobs, "apps/jobs"), "the attributes are empty too"
    stack.invoke("register", {"issuer": lab.issuer})
    assert not lab.reads(direct)
    stack.cli("resume", lab.issuer, "--yes")
    assert (lab.trust(), lab.outputs("web"), lab.outputs("jobs")) == (sound, web, jobs)
    assert lab.reads(lab.sign_in(jobs, "apps/jobs"))


@pytest.mark.slow
def test_a_service_account_that_is_missing_withheld_or_deleted(lab):
    google, email, withheld = lab.google, lab.account(), lab.account("withheld", given=False)
    absent = f"absent@{PROJECT}.iam.gserviceaccount.com"
    web = identity(email=email)
    lab.start(web=web)
    for wrong, words in ((absent, "NotFound"), (withheld, "--print-setup")):
        said = complaints(lab.apply(web=web, more=identity("apps/more", wrong), ready=False))
        assert wrong in said
        assert words in said
        assert lab.sign_in(lab.outputs())
    assert google.bindings(withheld) == []

    google.delete_service_account(email)
    lab.stack.cli("destroy", lab.issuer, "--yes", "--timeout", "30s")
    assert lab.trust() == {}


@pytest.mark.slow
def test_a_suspension_closes_the_exchange_while_policies_are_out_of_reach(lab):
    lab.start(web=identity(email=lab.account()))
    web = lab.outputs()
    with lab.stack.cloud.proxy.fail(403, target="IamPolicy"):
        suspend = ("suspend", lab.issuer, "--identity", "web", "--yes")
        assert "Not known to be closed: google" in lab.stack.cli(*suspend, code=1).stdout
        lab.stack.settle()
    assert lab.google.exchange(web["audience"], lab.token(web)).status == 400


@pytest.mark.slow
def test_fifty_identities_with_long_names_fit_googles_limits(lab):
    names = [f"{'n' * 37}-{number:02}" for number in range(51)]
    identities = {name: identity(f"apps/{name}") for name in names}
    assert "room for 50" in lab.stack.cli("validate", lab.file(**identities), code=1).stderr

    lab.start(**{name: identities[name] for name in names[:50]})
    # A run creates before it deletes, so a swap at the limit takes two.
    lab.apply(**{name: identities[name] for name in names[1:]}, ready=False)
    lab.sweep()
    last = lab.outputs(names[50])
    lab.grant(last["principal"])
    assert lab.reads(lab.sign_in(last, f"apps/{names[50]}"))
    assert not lab.sign_in(last, f"apps/{names[0]}")
