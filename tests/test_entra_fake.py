"""The fake of Entra refuses what Entra refuses. The scenarios lean on that."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from fakes.entra import Entra
from fakes.entra_arm import CONCURRENT
from fakes.entra_tenant import AUDIENCE, guid
from fakes.issuer import Issuer
from harness.tls import Authority
from harness.tokens import Key
from harness.tools import http_session

KEY, EC_KEY = Key.rsa(), Key.ec()
SUBJECT = "system:serviceaccount:apps:web"
TRUST = {"issuer": "https://issuer.example", "subject": "s", "audiences": [AUDIENCE]}


@pytest.fixture(scope="module")
def authority(tmp_path_factory):
    return Authority(tmp_path_factory.mktemp("tls"))


@pytest.fixture
def site(authority):
    with Issuer(authority, KEY) as site:
        site.serve_keys(KEY.jwk, EC_KEY.jwk)
        yield site


@pytest.fixture
def entra(authority):
    with Entra(authority) as fake:
        yield fake


@pytest.fixture
def client(entra, site):
    """Gives a function that calls an API as keywell's application."""
    client_id = entra.connection(site.name, SUBJECT)["clientId"]

    def at(origin, resource=None):
        granted = entra.exchange(client_id, site.token(AUDIENCE), resource or origin)
        bearer = {"authorization": f"Bearer {granted.json()['access_token']}"}

        def call(method, path, body=None, version="2024-11-30", **headers):
            url = origin + path.removeprefix(origin)
            query = {"api-version": version} if origin == entra.management_url else {}
            with http_session(entra.authority.path) as http:
                return http.request(method, url, query, json=body, headers=bearer | headers)

        return call

    return at


def outcome(reply):
    return reply.status_code if reply.ok else (reply.status_code, reply.json()["error"]["code"])


def test_each_bad_token_has_its_code(entra, site):
    client_id, url = entra.add_application("web"), site.name
    good, parent = KEY.token(url, "apps/web", AUDIENCE), entra.parent(client_id)

    def code(token, client=client_id):
        return entra.exchange(client, token).json()["error_codes"][0]

    assert (code(good), code(good, guid())) == (70025, 700016)
    entra.tenant.propagation = 300
    entra.tenant.put(parent, "web", issuer=url, subject=SUBJECT)
    assert code(good) == 70021
    entra.tenant.propagate()
    assert entra.admits(client_id, good)

    assert code(KEY.token(f"{url}/", "apps/web", AUDIENCE)) == 700211
    assert code(KEY.token(url, "apps/web", "other")) == 700212
    assert code(KEY.token(url, "apps/other", AUDIENCE)) == 700213
    assert code(KEY.token(url, "apps/Web", AUDIENCE)) == 7002138
    assert code(KEY.token(url, "apps/web", AUDIENCE, lifetime=-60)) == 700024
    assert code(EC_KEY.token(url, "apps/web", AUDIENCE)) == 700027
    unpublished = Key.rsa().token(url, "apps/web", AUDIENCE)
    assert code(unpublished) == 700027
    assert code(f"{good.rpartition('.')[0]}.{unpublished.rpartition('.')[2]}") == 700027
    entra.tenant.put(parent, "gone", issuer=f"{url}/gone", subject=SUBJECT)
    entra.tenant.propagate()
    assert code(KEY.token(f"{url}/gone", "apps/web", AUDIENCE)) == 50166
    said = [entra.exchange(guid(), good).json()["trace_id"] for _ in range(2)]
    assert said[0] != said[1]


def test_arm_keeps_its_rules(entra, client):
    arm, bad = client(entra.management_url), (400, "BadRequest")
    base = f"{entra.add_managed_identity('Web')}/federatedIdentityCredentials"

    def put(name, version="2024-11-30", **changes):
        return outcome(arm("PUT", f"{base}/{name}", {"properties": TRUST | changes}, version))

    assert [put(name) for name in ("ab", "-ab", "a.b", "a" * 121)] == [bad] * 4
    assert [put("one", audiences=[]), put("one", audiences=["a", "b"])] == [bad] * 2
    assert put("one", description="text") == (400, "InvalidRequestContent")
    assert put("one", version=None) == (400, "MissingApiVersionParameter")
    assert [put("one"), put("ONE"), put("two")] == [201, 200, bad]
    entra.tenant.write_takes = 0
    assert [put(f"more-{n}", subject=str(n)) for n in range(20)] == [201] * 19 + [bad]
    first = arm("GET", base.lower()).json()
    assert first["value"][0]["name"] == "one"
    assert arm("GET", first["nextLink"], version=None).json()["value"][0]["name"] == "more-2"

    entra.tenant.write_takes = 1
    with ThreadPoolExecutor() as pool:
        assert set(pool.map(put, ["one", "one"])) == {200, (409, CONCURRENT)}
    entra.tenant.spacing = 60
    assert int(arm("DELETE", f"{base}/one").headers["retry-after"]) > 50


def test_arm_asks_for_a_role_before_it_looks(entra, client):
    arm, denied = client(entra.management_url), (403, "AuthorizationFailed")
    given, beside = entra.add_managed_identity("web"), entra.tenant.add_managed_identity("beside")
    apart = entra.tenant.add_managed_identity("apart", group="Other").resource_id
    body = {"properties": TRUST}

    assert outcome(arm("GET", beside.resource_id)) == 200
    assert (
        outcome(arm("PUT", f"{beside.resource_id}/federatedIdentityCredentials/one", body))
        == denied
    )
    assert [outcome(arm("GET", path)) for path in (apart, f"{apart}-missing")] == [denied] * 2
    listed = arm(
        "GET", f"/subscriptions/{entra.tenant.subscription}/resources", version="2021-04-01"
    )
    assert [each["name"] for each in listed.json()["value"]] == ["web", "beside"]
    with_graphs_token = client(entra.management_url, entra.graph_url)
    assert outcome(with_graphs_token("GET", given)) == (401, "InvalidAuthenticationTokenAudience")

    entra.tenant.delete(entra.parent(given))
    assert outcome(arm("GET", given)) == (404, "ResourceNotFound")
    assert outcome(arm("DELETE", f"{given}/federatedIdentityCredentials/one")) == denied


def test_graph_writes_only_for_an_owner(entra, client):
    graph, denied = client(entra.graph_url), (403, "Authorization_RequestDenied")
    owned, other = entra.add_application("web"), entra.tenant.add_application("other").client_id
    missing = (404, "Request_ResourceNotFound")

    def upsert(client_id, name, call=graph, prefer="create-if-missing"):
        path = f"/v1.0/applications(appId='{client_id}')/federatedIdentityCredentials"
        return outcome(call("PATCH", f"{path}(name='{name}')", TRUST, prefer=prefer))

    assert upsert(owned, "one", prefer="") == missing
    assert [upsert(owned, "one"), upsert(owned, "one")] == [201, 204]
    assert upsert(owned, "two") == (400, "InvalidFederatedIdentityCredentialValue")
    assert [upsert(other, "one"), upsert(guid(), "one")] == [denied, missing]
    with_arms_token = client(entra.graph_url, entra.management_url)
    assert upsert(owned, "one", with_arms_token) == (401, "InvalidAuthenticationToken")

    entra.tenant.parents[0].app_roles.clear()
    assert [upsert(each, "one", client(entra.graph_url)) for each in (owned, guid())] == [
        denied
    ] * 2
