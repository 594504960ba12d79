"""The fake Google refuses what Google refuses. Otherwise the scenarios would prove little."""

import json
import time

import pytest

from fakes.google import NUMBER, PROJECT, Google
from fakes.google_access import TOKEN_CREATOR, USER, VIEWER
from fakes.issuer import Issuer
from harness.tls import Authority
from harness.tokens import Key

POOLS = f"projects/{NUMBER}/locations/global/workloadIdentityPools"
ACCOUNTS = f"projects/{PROJECT}/serviceAccounts"
SUBJECT = "system:serviceaccount:apps:web"
MAPPING = {"google.subject": "assertion.sub"}
PROVIDER = {"oidc": {"issuerUri": "https://127.0.0.1/id"}, "attributeMapping": MAPPING}


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with Issuer(Authority(tmp_path_factory.mktemp("google") / "tls"), Key.rsa()) as site:
        yield site


@pytest.fixture
def google(site):
    with Google(site.authority) as fake:
        yield fake


def client(google, token=None):
    """Calls IAM, and returns the reply, or the name of the error."""

    def call(method, path, body=None):
        reply = google.call(token or google.owner_token, method, f"/iam/v1/{path}", body).json()
        return reply.get("error", {}).get("status", reply)

    return call


def signed_in(google, site):
    """A client with keywell's rights, and the name of its provider."""
    pool, provider = google.connection(site.name, SUBJECT)["provider"].split("/")
    name = f"{POOLS}/{pool}/providers/{provider}"
    audience = f"//iam.googleapis.com/{name}"
    reply = google.exchange(audience, site.token(audience)).json()
    return client(google, reply["access_token"]), name


def test_requests_must_fit_the_schemas_and_the_limits(google):
    iam, pool = client(google), google.create_pool("pool")
    create = f"{pool}/providers?workloadIdentityPoolProviderId="
    for wrong in (
        {"labels": {}},
        {"state": "ACTIVE"},
        {"disabled": "true"},
        {"displayName": "x" * 33},
        {"oidc": {"issuerUri": "http://127.0.0.1/id"}},
        {"attributeCondition": "assertion.sub == 'a"},
        {"attributeMapping": {"attribute.a": "'a'"}},
        {"attributeMapping": MAPPING | {"attribute.a-b": "'a'"}},
        {"attributeMapping": MAPPING | {"attribute.a": repr("a" * 2047)}},
        {"attributeMapping": MAPPING | {f"attribute.a{n}": "'a'" for n in range(51)}},
    ):
        assert iam("POST", f"{create}good", PROVIDER | wrong) == "INVALID_ARGUMENT", wrong
    for wrong in ("abc", "gcp-abc", "Upper", "a" * 33, "good&force=true"):
        assert iam("POST", create + wrong, PROVIDER) == "INVALID_ARGUMENT", wrong
    for wrong in ("", "?updateMask=state", "?updateMask=display_name", "?updateMask=mode"):
        assert iam("PATCH", pool + wrong, {}) == "INVALID_ARGUMENT", wrong
    assert "name" in iam("POST", f"{create}good", PROVIDER)


def test_operations_take_time_and_deletion_is_soft(google):
    iam, pool, create = client(google), f"{POOLS}/pool", f"{POOLS}?workloadIdentityPoolId=pool"
    google.pools.slowness = 1
    operation = iam("POST", create, {"disabled": False})
    assert iam("GET", operation["name"]) == operation
    assert iam("GET", pool) == "NOT_FOUND"
    assert iam("GET", operation["name"])["done"]
    assert iam("GET", pool) == {"name": pool, "state": "ACTIVE"}

    google.pools.slowness, google.pools.failure = 0, "an organization policy"
    assert iam("GET", iam("DELETE", pool)["name"])["error"]["code"] == 9
    google.pools.failure = None
    iam("GET", iam("DELETE", pool)["name"])
    assert iam("GET", POOLS) == {}
    assert iam("POST", create, {}) == "ALREADY_EXISTS"
    assert iam("PATCH", f"{pool}?updateMask=disabled", {}) == "FAILED_PRECONDITION"

    for number in range(3):
        google.create_pool(f"more-{number}")
    assert len(iam("GET", f"{POOLS}?showDeleted=true&pageSize=99")["workloadIdentityPools"]) == 3
    google.purge(pool)
    assert iam("POST", f"{pool}:undelete", {}) == "NOT_FOUND"


def test_policies_have_etags_versions_and_limits_on_who_grants_what(google, site):
    iam, _ = signed_in(google, site)
    given, other = google.add_service_account("given"), google.add_service_account("b", given=False)
    read = "getIamPolicy?options.requestedPolicyVersion=3"

    def add(email, role=USER, member="user:a@example.com", **changes):
        policy = iam("POST", f"{ACCOUNTS}/{email}:{read}")
        policy["bindings"] = [*policy.get("bindings", []), {"role": role, "members": [member]}]
        return iam("POST", f"{ACCOUNTS}/{email}:setIamPolicy", {"policy": policy | changes})

    assert iam("POST", f"{ACCOUNTS}/{other}:{read}") == {"etag": "ACAB"}
    assert "_withcond_" in json.dumps(iam("POST", f"{ACCOUNTS}/{given}:getIamPolicy"))
    assert add(other) == add(given, TOKEN_CREATOR) == "PERMISSION_DENIED"
    assert add(given, etag="ACAB") == "ABORTED"
    assert add(given, version=1) == "INVALID_ARGUMENT"
    assert (
        add(given, member=f"principalSet://iam.googleapis.com/{POOLS}/none/*") == "INVALID_ARGUMENT"
    )
    assert add(given)["version"] == 3
    assert google.members(given) == ["user:a@example.com"]

    google.delete_service_account(other)
    assert iam("POST", f"{ACCOUNTS}/{other}:{read}") == "NOT_FOUND"
    google.revoke(PROJECT, VIEWER, *google.members(PROJECT, VIEWER))
    assert iam("POST", f"{ACCOUNTS}/{other}:{read}") == "PERMISSION_DENIED"


def test_an_exchange_checks_the_token_and_a_stopped_pool_stops_what_it_issued(google, site):
    iam, provider = signed_in(google, site)
    audience, p384 = f"https://iam.googleapis.com/{provider}", Key.ec("ES384")
    site.serve_keys(site.key.jwk, p384.jwk)

    def error(token):
        return google.exchange(audience, token).json().get("error")

    assert error(site.token(audience)) is None
    for token in (
        site.token("another"),
        site.token(audience, iss=f"{site.name}/"),
        site.token(audience, lifetime=-60),
        site.token(audience, iat=int(time.time()) - 25 * 3600),
        Key.ec().token(site.name, "apps/web", audience),
        p384.token(site.name, "apps/web", audience),
    ):
        assert error(token) == "invalid_grant"
    assert error(site.token(audience, sub="é" * 64)) == "invalid_request"
    assert error(site.token(audience, sub="other")) == "unauthorized_client"

    google.edit(provider, disabled=True)
    assert error(site.token(audience)) == "invalid_target"
    assert "workloadIdentityPools" in iam("GET", POOLS)
    google.edit(provider.partition("/providers/")[0], disabled=True)
    assert iam("GET", POOLS) == "UNAUTHENTICATED"
