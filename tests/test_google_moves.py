"""At Google a principal's name is all that a grant knows. When must it last, and when not?"""

import json

import pytest

from fakes.google_pools import pool_of
from harness.stack import condition
from safety.world import World, complaints
from test_google import Lab, connected, identity


@pytest.fixture(scope="module")
def project(cloud):
    with connected(cloud, "google-moves") as both:
        yield both


@pytest.fixture
def lab(project, issuer, tmp_path):
    return Lab(*project, issuer, tmp_path)


def lose_records(lab):
    World(lab.stack, None, None, None).erase(lab.issuer, "state/", "status/", "recovery/")


def let_propagate(lab):
    World(lab.stack, None, None, None).skip_propagation(lab.issuer)
    return lab.sweep()


def test_grants_outlast_a_rename_and_a_new_subject_but_not_a_new_account(lab):
    google, old, new = lab.google, lab.account("old"), lab.account("new")
    lab.start(web=identity(email=old))
    first = lab.outputs()

    lab.apply(site=identity("apps/site", old) | {"renamedFrom": "web"})
    assert lab.outputs("site") == first
    assert lab.sign_in(first, "apps/site")
    assert not lab.sign_in(first, "apps/web")

    lab.apply(site=identity("apps/site", old), web=identity("apps/new", old))
    assert lab.outputs("web")["principal"] != first["principal"]
    assert lab.outputs("site") == first

    lab.apply(site=identity("apps/site", new), web=identity("apps/new", old), ready=False)
    second = lab.outputs("site")
    lab.stack.invoke("register", {"issuer": lab.issuer})
    assert second["principal"] != first["principal"]
    assert lab.sign_in(second, "apps/site")
    assert lab.sign_in(first, "apps/site"), "a pod may still have the old file"

    let_propagate(lab)
    assert lab.sign_in(second, "apps/site")
    assert not lab.sign_in(first, "apps/site")
    assert google.members(old) == [lab.outputs("web")["principal"]]
    lab.assert_idle()


@pytest.mark.slow
def test_what_is_retained_works_on_and_can_be_adopted(lab):
    stack, email = lab.stack, lab.account()
    jobs = identity("apps/jobs")
    lab.start(web=identity(email=email, deletionPolicy="retain"), jobs=jobs)
    web, pool = lab.outputs(), pool_of(lab.provider()).rpartition("/")[2]
    attribute = web["principal"].split("/")[-2].removeprefix("attribute.")

    assert attribute in json.dumps(lab.apply(jobs=jobs)["leftBehind"])
    assert lab.sign_in(web)
    lab.assert_idle()

    lab.apply(jobs=jobs, site=identity("apps/site", email, adopt=attribute))
    assert lab.outputs("site") == web
    assert lab.sign_in(web, "apps/site")
    assert not lab.sign_in(web, "apps/web")

    assert attribute in stack.cli("destroy", lab.issuer, "--yes").stdout
    lab.start(back=identity("apps/back", email, adopt=attribute, pool=pool))
    assert lab.outputs("back") == web
    assert lab.sign_in(web, "apps/back")
    assert not lab.sign_in(web, "apps/jobs")
    lab.assert_idle()


@pytest.mark.slow
def test_moving_into_an_existing_pool(lab):
    google, name = lab.google, f"{lab.issuer[:4]}-theirs"
    pool = google.create_pool(name, description="made by hand")
    google.create_provider(pool, "another-cluster", f"{lab.url}-2")
    lab.stack.upload(lab.issuer, "keys/cluster", lab.key.jwks)
    before = len(google.writes)
    assert name in complaints(lab.apply(web=identity(pool=name), ready=False))
    assert google.writes[before:] == [], "a manifest must not join any pool that it likes"

    provider = google.create_provider(pool, "by-hand", lab.url)
    theirs = google.get(pool), google.get(provider)
    lab.grant(f"principal://iam.googleapis.com/{pool}/subject/system:serviceaccount:apps:web")
    lab.sweep()
    web = lab.outputs()
    assert pool_of(lab.provider()) == pool
    assert lab.reads(lab.sign_in(web))

    lab.stack.cli("suspend", lab.issuer, "--yes")
    assert not lab.sign_in(web)
    assert (google.get(pool), google.get(provider)) == theirs
    lab.stack.cli("destroy", lab.issuer, "--yes")
    assert (google.get(pool), google.get(provider)) == theirs
    assert len(lab.trust()["providers"]) == 1


def test_the_pool_outlasts_lost_records_and_its_last_identity(lab):
    stack, google, email = lab.stack, lab.google, lab.account()
    identities = {"web": identity(email=email), "jobs": identity("apps/jobs")}
    outputs = lab.start(**identities)["outputs"]
    jobs = lab.outputs("jobs")
    lab.grant(jobs["principal"])

    before, sound, pool = len(google.writes), lab.trust(), pool_of(lab.provider())
    lose_records(lab)
    assert stack.wait(lab.issuer, timeout=30)["outputs"] == outputs
    assert lab.trust() == sound
    assert google.writes[before:] == [f"PATCH /iam/v1/{pool}"], "its marker gets the new uid"

    stack.cli("apply", lab.file(), "--allow-removal", "--yes")
    assert lab.trust() == {}
    assert lab.apply(**identities)["outputs"] == outputs
    assert lab.reads(lab.sign_in(jobs, "apps/jobs"))
    stack.destroy(lab.issuer)
    assert lab.trust() == {}


@pytest.mark.parametrize(
    "abandoned", [False, pytest.param(True, marks=pytest.mark.slow)], ids=["destroyed", "abandoned"]
)
def test_a_new_issuer_of_the_same_name_inherits_no_grant(lab, abandoned):
    stack = lab.stack
    lab.start(web=identity())
    old, pool = lab.outputs(), pool_of(lab.provider())
    lab.grant(old["principal"])
    if abandoned:
        with stack.cloud.proxy.fail(403, service="google"):
            stack.cli("destroy", lab.issuer, "--abandon", "google", "--yes")
    else:
        stack.destroy(lab.issuer)
    left = lab.google.get(pool)
    assert left["state"] == ("ACTIVE" if abandoned else "DELETED")

    lab.start(web=identity())
    assert pool_of(lab.provider()) != pool
    access_token = lab.sign_in(lab.outputs())
    assert access_token
    assert not lab.reads(access_token)
    outputs = lab.outputs()
    lose_records(lab)
    stack.wait(lab.issuer)
    assert lab.outputs() == outputs
    stack.destroy(lab.issuer)
    assert lab.google.get(pool) == left


def test_a_connection_to_another_project_rewrites_nothing(lab):
    stack, google, name = lab.stack, lab.google, lab.issuer
    login = stack.cloud.proxy.federation.issuer, stack.outputs["RegisterRoleArn"]
    google.add_project("acme-test", "999999999999")
    home = google.connection(*login)
    stack.connect(name, home)
    outputs = lab.start(web=identity(connection=name), jobs=identity("apps/jobs"))["outputs"]
    assert outputs["web"][name]["audience"] != outputs["jobs"]["google"]["audience"]

    before = len(google.writes)
    stack.connect(name, google.connection(*login, project="acme-test"))
    assert condition(lab.sweep(ready=False), "Registered")["reason"] == "OtherServer"
    stack.connect(name, home)
    assert lab.sweep()["outputs"] == outputs
    assert google.writes[before:] == []
    assert lab.sign_in(outputs["web"][name])


@pytest.mark.slow
def test_a_member_goes_although_its_attribute_or_its_pool_went_first(lab):
    google, email = lab.google, lab.account()
    jobs = identity("apps/jobs", email)
    lab.start(web=identity(email=email), jobs=jobs)
    google.edit(lab.provider(), attributeMapping={"google.subject": "assertion.sub"})
    lab.apply(jobs=jobs)
    assert google.members(email) == [lab.outputs("jobs")["principal"]]

    google.delete(pool_of(lab.provider("jobs")))
    lab.stack.destroy(lab.issuer)
    assert (lab.trust(), google.members(email)) == ({}, [])


@pytest.mark.slow
def test_records_lost_in_a_suspension_keep_a_rename_and_what_was_retained(lab):
    stack, email = lab.stack, lab.account()
    web = identity(email=email)
    lab.start(web=web, kept=identity("apps/kept", email, deletionPolicy="retain"))
    outputs, kept = lab.outputs(), lab.outputs("kept")
    lab.apply(site=web | {"renamedFrom": "web"})
    lab.apply(site=web)
    stack.cli("suspend", lab.issuer, "--yes")

    lose_records(lab)
    stack.sweep(lab.issuer)
    assert not lab.sign_in(outputs)
    stack.cli("resume", lab.issuer, "--yes")
    assert lab.outputs("site") == outputs
    assert lab.sign_in(outputs)
    assert lab.sign_in(kept, "apps/kept")
