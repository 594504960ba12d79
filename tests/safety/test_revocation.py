"""Nothing undoes, blocks or delays a revocation."""

import json
from contextlib import suppress
from itertools import combinations
from urllib.parse import quote_plus

import pytest

from fakes.server import Response
from harness.minting import Minting, kids
from harness.stack import STAGES, FunctionError, condition
from harness.tokens import Key, jwks
from harness.waiting import until
from safety.world import KEY_SET, complaints, identity, key_states, manifest

# The copies of the keyring, and all the records that say which keys there are.
COPIES = ("state/published/", "recovery/keyring/", "state/keyring/")
RECORDS = ("status/", *COPIES)


@pytest.fixture
def leaked():
    return Key.ec()


def revoke(world, issuer, key):
    world.stack.upload(issuer, f"revoke/{key.kid}")
    world.stack.settle()


def under(prefixes, objects):
    return {name: body for name, body in objects.items() if name.startswith(prefixes)}


def put_all(world, objects):
    for name, body in objects.items():
        world.put(name, body)


def published_again(world, calls, key):
    writes = [call for call in calls if call.write and world.stack.public_bucket in call.target]
    return any(key.kid.encode() in call.request.body for call in writes)


def test_no_order_of_restoring_brings_a_revoked_key_back(world, issuer):
    stack, minting = world.stack, Minting(world.stack, issuer, {})
    cluster, leaked = minting.upstream, minting.spare_key
    stack.wait(issuer)
    assert minting.answer(leaked).ok
    old = world.backup(cluster, *RECORDS)
    revoke(world, cluster, leaked)
    new = world.backup(cluster, *RECORDS)

    # Whatever the order, a function that runs meanwhile finds some of the copies restored.
    with stack.events_paused():
        for restored in (some for n in (1, 2, 3) for some in combinations(COPIES, n)):
            put_all(world, new | under(("status/", *restored), old))
            if "state/keyring/" in restored:
                stack.restart("mint")
                assert minting.answer(leaked).status_code == 400, restored
            stack.invoke("publish", {"issuer": cluster})
            assert world.served(cluster) == {minting.key.kid}, restored
        put_all(world, new)

    for order in (RECORDS, RECORDS[::-1]):
        with world.proxy.record() as calls:
            for record in order:
                put_all(world, under(record, old))
                stack.settle()
            stack.sweep(cluster)
        assert not published_again(world, calls, leaked), order
        assert key_states(stack.wait(cluster, timeout=30))[leaked.kid] == "revoked"
    assert (minting.answer().status_code, minting.answer(leaked).status_code) == (200, 400)


def test_a_revocation_outlasts_the_whole_control_bucket(world, issuer):
    """Nothing in the bucket tells of it any more: not even a version of its own object."""
    stack, minting = world.stack, Minting(world.stack, issuer, {})
    cluster, leaked = minting.upstream, minting.spare_key
    stack.wait(issuer)
    backup = world.backup(cluster)
    revoke(world, cluster, leaked)

    def restore():
        """The inputs go first, so that `rotate` hears nothing of the older records."""
        for folders in ("input/", ("state/", "recovery/", "status/")):
            put_all(world, under(folders, backup))
            stack.settle()

    def apply_again():
        stack.apply({"name": cluster}, jwks(minting.key, leaked), ready=False)

    for refill in (restore, apply_again):
        world.erase(cluster)
        with world.proxy.record() as calls:
            refill()
            stack.restart("mint")
            assert minting.answer(leaked).status_code == 400, refill.__name__
            stack.sweep(cluster)
        assert not published_again(world, calls, leaked), refill.__name__
        assert world.served(cluster) == {minting.key.kid}
        assert key_states(stack.wait(cluster, timeout=30))[leaked.kid] == "revoked"
    stack.restart("mint")
    assert (minting.answer().status_code, minting.answer(leaked).status_code) == (200, 400)


def revoke_with_no_manifest(world, issuer, kid):
    """The key leaves, but no party can be told until the manifest says which there are."""
    done = world.stack.cli("keys", "revoke", issuer, kid, "--yes", "--timeout", "30s", code=4)
    assert "manifest" in done.stderr


@pytest.mark.parametrize("by", ["upload", "cli"])
def test_a_revocation_takes_effect_after_the_control_bucket_was_emptied(
    world, issuer, key, leaked, by
):
    world.stack.apply(manifest(issuer, {"web": identity("tailscale")}), jwks(key, leaked))
    before = world.inventory(issuer)
    world.erase(issuer)

    if by == "cli":
        revoke_with_no_manifest(world, issuer, leaked.kid)
    else:
        revoke(world, issuer, leaked)

    assert world.served(issuer) == {key.kid}
    world.stack.settle()
    assert world.inventory(issuer) == before
    assert world.accepting(issuer, key) == {"tailscale"}


def test_a_kms_signer_is_revoked_after_the_control_bucket_was_emptied(world, issuer):
    minting = Minting(world.stack, issuer, {})
    status = minting.wait_for_standby()
    [signer], [standby], arns = kids(status, "current"), kids(status, "next"), minting.arns()
    world.erase(issuer)

    revoke_with_no_manifest(world, issuer, signer)
    assert world.served(issuer) == {standby}

    world.stack.apply(minting.manifest, ready=False)
    world.stack.wait(issuer, timeout=30)
    assert minting.signer() == standby
    revoked = world.aws.kms.describe_key(KeyId=arns[signer])["KeyMetadata"]
    assert revoked["KeyState"] == "PendingDeletion"


def test_keys_revoke_does_not_succeed_while_the_key_is_served(world, issuer, leaked):
    world.stack.apply(manifest(issuer), leaked.jwks)
    command = ("keys", "revoke", issuer, leaked.kid, "--yes")
    cached = Response.of({"keys": [leaked.jwk]})

    with world.proxy.answer(cached, service="public", target=f"{issuer}/{KEY_SET}"):
        world.stack.cli(*command, "--timeout", "3s", code=4)
        assert key_states(world.stack.wait(issuer, bool)) == {leaked.kid: "revoked"}

    world.stack.cli(*command)
    assert world.stack.served_keys(issuer) == []


def test_a_teardown_after_the_control_bucket_was_emptied_fails_until_it_can_work(
    world, issuer, key
):
    stack, plan = world.stack, manifest(issuer, {"web": identity("tailscale", "aws")})
    stack.apply(plan, key.jwks)
    before = world.inventory(issuer)
    world.erase(issuer)
    revoke(world, issuer, Key.ec())

    refused = stack.cli("destroy", issuer, "--yes", "--json", "--timeout", "30s", code=1)
    assert json.loads(refused.stdout)["error"]["reason"] == "NoManifest"
    assert world.inventory(issuer) == before

    # The refused request does not come to life with the manifest.
    stack.apply(plan, key.jwks, ready=False)
    stack.sweep(issuer)
    assert world.status(issuer)["lifecycle"] == "active"
    assert world.accepting(issuer, key) == {"tailscale", "aws"}

    stack.cli("destroy", issuer, "--yes")
    assert world.inventory(issuer) == {}


def with_old_versions(world, name, count):
    """Lists `count` older versions of the object `name` among the real ones, in S3's pages."""
    s3, bucket = world.aws.s3, world.stack.control_bucket
    body = world.stack.read(name)

    def listing(call, _):
        asked = call.request.query
        real = s3.list_object_versions(Bucket=bucket, Prefix=asked["prefix"])["Versions"]
        rows = [(v["Key"], v["VersionId"], v["IsLatest"], v["Size"]) for v in real]
        rows += [(name, f"old-{n}", False, len(body)) for n in range(count)]
        rows.sort(key=lambda row: row[0])
        after_key, after_id = asked.get("key-marker", ""), asked.get("version-id-marker")
        if after_id:
            rows = rows[[row[:2] for row in rows].index((after_key, after_id)) + 1 :]
        else:
            rows = [row for row in rows if row[0] > after_key]
        page = rows[: min(int(asked.get("max-keys", 1000)), 1000)]
        is_encoded = asked.get("encoding-type") == "url"
        show = (lambda key: quote_plus(key, "/")) if is_encoded else str
        xml = "<EncodingType>url</EncodingType>" * is_encoded
        xml += f"<IsTruncated>{str(page != rows).lower()}</IsTruncated>"
        if page != rows:
            xml += f"<NextKeyMarker>{show(page[-1][0])}</NextKeyMarker>"
            xml += f"<NextVersionIdMarker>{page[-1][1]}</NextVersionIdMarker>"
        xml += "".join(
            f"<Version><Key>{show(key)}</Key><VersionId>{version}</VersionId>"
            f"<IsLatest>{str(is_latest).lower()}</IsLatest><Size>{size}</Size>"
            "<LastModified>2026-01-01T00:00:00.000Z</LastModified></Version>"
            for key, version, is_latest, size in page
        )
        return Response(200, f"<ListVersionsResult>{xml}</ListVersionsResult>".encode())

    def effect(call, send):
        if call.operation == "ListObjectVersions":
            return listing(call, send)
        return Response(200, body)

    def concerns_them(call):
        asked = call.request.query
        if call.operation == "ListObjectVersions":
            return name.startswith(asked["prefix"])
        return call.operation == "GetObject" and asked.get("versionId", "").startswith("old-")

    return world.proxy.inject("", effect, service="s3", where=concerns_them)


def test_fifty_thousand_old_versions_hold_up_nothing(world, issuer, key, leaked):
    stack, added = world.stack, Key.ec()
    stack.apply(manifest(issuer), jwks(key, leaked))

    with with_old_versions(world, f"input/{issuer}/keys/cluster", 51_000):
        stack.cli("keys", "revoke", issuer, leaked.kid, "--yes")
        assert world.served(issuer) == {key.kid}
        stack.settle()

        with world.proxy.record() as calls:
            stack.upload(issuer, "keys/next", added.jwks)
            stack.settle()

    assert world.served(issuer) == {key.kid, added.kid}
    assert world.status(issuer)["ready"]
    assert len([call for call in calls if call.operation == "ListObjectVersions"]) < 50


@pytest.mark.parametrize("stage", STAGES)
def test_a_revocation_gets_past_the_lease_of_a_killed_run(world, issuer, key, leaked, stage):
    """The dead run was invoked directly, so Lambda does not retry it. No sweep comes either."""
    stack, added, lease = world.stack, Key.ec(), f"state/leases/{stage}/{issuer}.json"
    stack.apply(manifest(issuer), jwks(key, leaked))
    with stack.events_paused(), world.proxy.kill(operation="PutObject", target=lease) as killed:
        stack.upload(issuer, "keys/next", added.jwks)
        for each in STAGES[: STAGES.index(stage) + 1]:
            with suppress(FunctionError):
                stack.invoke(each, {"issuer": issuer})
    assert killed.hits
    dead = stack.read(lease)

    def turned_away():
        return any(lease in c.target and c.operation == "GetObject" and c.ended for c in calls)

    with world.proxy.record() as calls:
        stack.upload(issuer, f"revoke/{leaked.kid}")
        until(lambda: leaked.kid not in world.served(issuer), "the key to go", timeout=15)
        until(turned_away, "the next run to find the lease taken", timeout=15)
    assert stack.read(lease) == dead

    world.put(lease, json.dumps(json.loads(dead) | {"expiresAt": "2020-01-01T00:00:00Z"}))
    stack.settle()
    status = world.status(issuer)
    assert (key_states(status)[leaked.kid], status["ready"]) == ("revoked", True)
    assert world.served(issuer) == {key.kid, added.kid}


def test_a_damaged_lease_holds_up_nothing(world, issuer, key, leaked):
    world.stack.apply(manifest(issuer), jwks(key, leaked))
    for stage in STAGES:
        world.put(f"state/leases/{stage}/{issuer}.json", "{")
    revoke(world, issuer, leaked)
    assert world.served(issuer) == {key.kid}
    assert key_states(world.status(issuer))[leaked.kid] == "revoked"


@pytest.mark.parametrize("record", ["state/keyring", "state/published", "recovery/keyring"])
def test_a_damaged_record_does_not_stop_a_revocation(world, issuer, key, leaked, record):
    stack, name = world.stack, f"{record}/{issuer}.json"
    stack.apply(manifest(issuer), jwks(key, leaked))
    good = stack.read(name)
    with stack.events_paused():
        world.put(name, good[:40])

    revoke(world, issuer, leaked)
    assert world.served(issuer) == {key.kid}

    world.put(name, good)
    stack.sweep(issuer)
    assert key_states(stack.wait(issuer, timeout=30))[leaked.kid] == "revoked"
    assert world.served(issuer) == {key.kid}


def test_inputs_that_cannot_be_listed_do_not_stop_a_revocation(world, issuer, key, leaked):
    world.stack.apply(manifest(issuer), jwks(key, leaked))

    def lists_all(call):
        query = call.request.query
        return query.get("prefix") == f"input/{issuer}/" and "key-marker" not in query

    with world.proxy.fail(403, service="s3", where=lists_all) as fault:
        revoke(world, issuer, leaked)
        assert world.served(issuer) == {key.kid}
    assert fault.hits


def test_a_control_character_in_a_name_stops_nothing(world, issuer, key, leaked):
    stack, added = world.stack, Key.ec()
    stack.apply(manifest(issuer), jwks(key, leaked))
    odd = ["keys/a\x01b", "revoke/a\x01b", "keys/a b+c%41\x1b[2J"]
    for name in odd:
        stack.upload(issuer, name, "x")

    stack.cli("keys", "revoke", issuer, leaked.kid, "--yes", "--timeout", "20s")
    assert world.served(issuer) == {key.kid}

    stack.upload(issuer, "keys/next", added.jwks)
    stack.settle()
    assert world.served(issuer) == {key.kid, added.kid}
    inputs = world.status(issuer)["inputs"]
    assert {name for name, verdict in inputs.items() if not verdict["accepted"]} == set(odd)
    assert "\x1b" not in stack.cli("status", issuer, code=4).stdout

    stack.destroy(issuer)
    assert stack.objects(f"input/{issuer}/keys/") == []


def logs_in(world, issuer, key, mount=None, role="web"):
    token = key.token(world.stack.url(issuer), "apps/web", "vault")
    return world.vault.login(mount or f"{world.stack.name}-{issuer}", role, token).ok


def retire(world, issuer, gone, *remaining):
    world.stack.upload(issuer, "keys/cluster", jwks(*remaining))
    world.stack.wait(issuer, lambda status: gone.kid not in key_states(status))


@pytest.mark.parametrize("how", ["revoked", "revoked last", "retired"])
def test_vault_refuses_a_key_as_soon_as_it_leaves(world, issuer, key, leaked, how):
    """Vault fetches the key set again only for a token that its cached keys do not verify."""
    others = [] if how == "revoked last" else [key]
    plan = manifest(issuer, {"web": identity("vault")}, keys={"retain": "0s"})
    world.stack.apply(plan, jwks(leaked, *others))
    assert logs_in(world, issuer, leaked)

    if how == "retired":
        retire(world, issuer, leaked, key)
    else:
        revoke(world, issuer, leaked)

    assert not logs_in(world, issuer, leaked)
    assert all(logs_in(world, issuer, other) for other in others)
    with world.proxy.record() as calls:
        world.stack.sweep(issuer)
    assert [str(call) for call in calls if call.write] == []


def test_vault_roles_are_closed_while_vault_cannot_be_made_to_fetch(world, issuer, key, leaked):
    world.stack.apply(manifest(issuer, {"web": identity("vault")}), jwks(key, leaked))
    assert logs_in(world, issuer, leaked)

    with world.proxy.fail(403, service="vault", write=True, target=f"{issuer}/config"):
        revoke(world, issuer, leaked)
        assert not logs_in(world, issuer, leaked)
        assert condition(world.status(issuer), "Registered")["status"] == "False"

    world.stack.wait(issuer, timeout=30)
    assert (logs_in(world, issuer, leaked), logs_in(world, issuer, key)) == (False, True)


class TheirMount:
    """A mount that others made, with the role `web`, which keywell adopts, and the role `own`."""

    def __init__(self, world, issuer, keys, config):
        self.world, self.issuer, self.path = world, issuer, f"theirs-{issuer}"
        plan = manifest(issuer, keys={"retain": "0s"})
        world.stack.apply(plan, jwks(*keys))
        self.write(f"sys/auth/{self.path}", type="jwt")
        self.configure(config)
        role = {"role_type": "jwt", "user_claim": "sub", "bound_audiences": ["vault"]}
        for name in ("web", "own"):
            self.write(f"auth/{self.path}/role/{name}", **role)
        web = identity(vault={"adopt": f"{self.path}/web"})
        world.stack.apply(plan | {"identities": {"web": web}})

    def write(self, path, **body):
        reply = self.world.vault.request("POST", path, **body)
        assert reply.ok, reply.text

    def configure(self, config):
        self.write(f"auth/{self.path}/config", **config)

    def theirs(self):
        paths = (f"auth/{self.path}/{name}" for name in ("config", "role/own"))
        return [self.world.vault.request("GET", path).json()["data"] for path in paths]

    def accepts(self, key):
        return logs_in(self.world, self.issuer, key, self.path)


def discovering(world, issuer):
    url, authority = world.stack.url(issuer), world.stack.cloud.authority
    return {"oidc_discovery_url": url, "oidc_discovery_ca_pem": authority.pem, "bound_issuer": url}


def test_a_mount_that_others_made_refuses_a_revoked_key_and_keeps_its_settings(
    world, issuer, key, leaked
):
    config = discovering(world, issuer) | {
        "default_role": "own",
        "jwt_supported_algs": ["ES256", "PS512"],
        "namespace_in_state": False,
        "oidc_response_mode": "form_post",
        "oidc_response_types": ["code"],
        "unsupported_critical_cert_extensions": ["2.5.29.54"],
    }
    mount = TheirMount(world, issuer, [key, leaked], config)
    before = mount.theirs()
    assert mount.accepts(leaked)

    revoke(world, issuer, leaked)

    assert (mount.accepts(leaked), mount.accepts(key)) == (False, True)
    assert mount.theirs() == before
    assert world.status(issuer)["ready"]


def test_a_mount_that_others_made_hears_before_a_large_issuer_says_revoked(
    world, issuer, key, leaked
):
    mount = TheirMount(world, issuer, [key, leaked], discovering(world, issuer))
    identities = {f"other{number}": identity("tailscale") for number in range(21)}
    identities["web"] = identity(vault={"adopt": f"{mount.path}/web"})
    world.stack.apply(manifest(issuer, identities, keys={"retain": "0s"}))
    assert mount.accepts(leaked)

    with world.proxy.record() as calls:
        revoke(world, issuer, leaked)

    writes = [call for call in calls if call.write and call.function == "register"]
    refresh = next(call for call in writes if call.target.endswith(f"{mount.path}/config"))
    statuses = (call for call in writes if call.target.endswith(f"/status/{issuer}.json"))
    told = next(it for it in statuses if "revoked" in key_states(it.request.json()).values())
    assert writes.index(refresh) < writes.index(told)
    assert (mount.accepts(leaked), mount.accepts(key)) == (False, True)


@pytest.mark.parametrize("setting", ["provider_config", "jwt_validation_pubkeys"])
def test_a_mount_that_keywell_cannot_refresh_is_closed_until_its_owner_has(
    world, issuer, key, leaked, setting
):
    def config(*keys):
        if setting == "jwt_validation_pubkeys":
            pems = [each.public_pem.decode() for each in keys]
            return {setting: pems, "bound_issuer": world.stack.url(issuer)}
        return discovering(world, issuer) | {setting: {"provider": "azure"}}

    old = Key.ec()
    mount = TheirMount(world, issuer, [key, leaked, old], config(key, leaked, old))
    before = mount.theirs()
    assert mount.accepts(leaked)

    with world.proxy.record() as calls:
        retire(world, issuer, old, key, leaked)
        assert mount.accepts(key), "a routine retirement closes nothing"

        revoke(world, issuer, leaked)
        assert not mount.accepts(leaked)
        world.stack.sweep(issuer)
        assert not mount.accepts(leaked)
    assert not [call for call in calls if call.write and call.target.endswith("/config")]
    assert mount.theirs() == before
    said = complaints(world.status(issuer))
    assert all(words in said for words in ("Registered", mount.path)), said

    mount.configure(config(key))
    # keywell can see that a listed key is gone, but not that a cache was emptied.
    if setting == "provider_config":
        assert "token_bound_cidrs" in said
        mount.write(f"auth/{mount.path}/role/web", role_type="jwt", token_bound_cidrs=[])
    world.stack.sweep(issuer)
    assert world.status(issuer)["ready"], complaints(world.status(issuer))
    assert (mount.accepts(leaked), mount.accepts(key)) == (False, True)
