"""keywell never lifts a restriction that it did not set, and still repairs whatever widens."""

import json
from datetime import UTC, datetime, timedelta

from harness.aws import ACCOUNT, error_code, policy
from harness.stack import condition
from harness.tokens import Key, jwks
from harness.workload import Workload, reads_s3
from safety.world import READ_S3, READ_SSM, complaints, identity, manifest, writes

SUBJECT = "system:serviceaccount:apps:web"
DENY_ALL = "arn:aws:iam::aws:policy/AWSDenyAll"
DENY_S3 = {"Effect": "Deny", "Action": "s3:*", "Resource": "*"}
ALLOW_SQS = {"Effect": "Allow", "Action": "sqs:SendMessage", "Resource": "*"}
ELSEWHERE = "192.0.2.0/24"


def adopting(party, address, account="apps/web", **stated):
    return {"serviceAccount": account, party: {"adopt": address, **stated}}


def restrictions(world, issuer, name="web"):
    """What the status says of an identity's. They must not keep the issuer from being ready."""
    status = world.status(issuer)
    assert status["ready"], complaints(status)
    found = [each for each in status.get("restrictions", []) if each.get("identity") == name]
    return "\n".join(each["restriction"] for each in found)


def assert_idle(world, issuer):
    with world.proxy.record() as calls:
        world.stack.invoke("register", {"issuer": issuer})
    assert writes(calls) == []


def only(fields, found):
    return {name: found[name] for name in fields}


def trusting(world, issuer, audience="sts.amazonaws.com"):
    """A trust statement for `apps/web`, as someone would write it by hand."""
    host = world.stack.url(issuer).removeprefix("https://")
    return {
        "Effect": "Allow",
        "Principal": {"Federated": world.provider_arn(issuer)},
        "Action": "sts:AssumeRoleWithWebIdentity",
        "Condition": {"StringEquals": {f"{host}:sub": SUBJECT, f"{host}:aud": audience}},
    }


def with_mfa(world, issuer, statement):
    host = world.stack.url(issuer).removeprefix("https://")
    extra = {"ForAnyValue:StringEquals": {f"{host}:amr": ["mfa"]}}
    return statement | {"Condition": statement["Condition"] | extra}


def make_role(world, name, *trust, **options):
    path = f"/{world.stack.name}/workloads/"
    world.aws.iam.create_role(
        RoleName=name, Path=path, AssumeRolePolicyDocument=policy(*trust), **options
    )
    world.aws.iam.attach_role_policy(RoleName=name, PolicyArn=READ_S3)


def edit_trust(world, role, edit):
    statements = edit(world.role(role)["trust"]["Statement"])
    world.aws.iam.update_assume_role_policy(RoleName=role, PolicyDocument=policy(*statements))


def test_an_adopted_vault_role_refuses_whom_it_refused(world, issuer, key):
    vault, mount = world.vault, f"theirs-{issuer}"
    theirs = {
        "bound_audiences": ["deployer"],
        "bound_claims": {"env": "prod"},
        "user_claim": "env",
        "token_policies": ["deploy"],
        "token_ttl": 300,
        "token_max_ttl": 600,
        "token_num_uses": 5,
    }
    world.stack.apply(manifest(issuer), key.jwks)
    vault.make_mount(
        mount,
        world.stack.url(issuer),
        web=theirs | {"claim_mappings": {"env": "stage"}},
        office={"token_bound_cidrs": [ELSEWHERE]},
    )
    office = {"office": adopting("vault", f"{mount}/office")}
    web = Workload(world.stack, issuer, key)

    world.stack.apply(manifest(issuer, {"web": adopting("vault", f"{mount}/web")} | office))

    assert not Workload(world.stack, issuer, key, "office").log_in(vault).ok
    assert not web.log_in(vault, env="dev").ok
    assert not web.log_in(vault, env="prod", sub=f"{SUBJECT}-2").ok
    auth = web.log_in(vault, env="prod").json()["auth"]
    assert (auth["policies"], auth["metadata"]["stage"]) == (["default", "deploy"], "prod")
    assert only(theirs, vault.read(f"auth/{mount}/role/web")) == theirs
    assert_idle(world, issuer)

    cleared = adopting("vault", f"{mount}/web", policies=[])
    world.stack.apply(manifest(issuer, {"web": cleared} | office))
    assert only(theirs, vault.read(f"auth/{mount}/role/web")) == theirs | {"token_policies": []}


def test_a_pattern_does_not_turn_an_adopted_roles_claims_into_patterns(world, issuer, key):
    """Vault has one switch for all of a role's claims, and a subject with a `*` needs it on."""
    mount, url = f"theirs-{issuer}", world.stack.url(issuer)
    world.stack.apply(manifest(issuer), key.jwks)
    world.vault.make_mount(mount, url, web={"bound_claims": {"env": "*"}})

    web = adopting("vault", f"{mount}/web", account="apps/web-*")
    world.stack.apply(manifest(issuer, {"web": web}), ready=False)

    assert not world.vault.login(mount, "web", key.token(url, "apps/web-1", "vault", env="dev")).ok


def test_an_adopted_tailscale_identity_keeps_what_the_manifest_leaves_out(world, issuer, key):
    theirs = world.tailscale.create_identity(
        issuer=world.stack.url(issuer),
        subject=SUBJECT,
        scopes=["dns"],
        tags=["tag:keywell"],
        audience="deployer",
        customClaimRules={"env": "prod"},
    )
    web = Workload(world.stack, issuer, key)

    def granted(**stated):
        plan = manifest(issuer, {"web": adopting("tailscale", theirs["id"], **stated)})
        world.stack.apply(plan, key.jwks)
        assert web.exchange(world.tailscale, env="dev").status == 403
        assert web.output("tailscale", "audience") == "deployer"
        reply = web.exchange(world.tailscale, env="prod").json()
        return reply["scope"], reply.get("tags")

    assert granted(scopes=["services"]) == ("services", "tag:keywell")
    assert granted() == ("services", "tag:keywell")
    assert granted(tags=[]) == ("services", None)


def test_an_adopted_iam_role_keeps_what_the_manifest_leaves_out(world, issuer, key):
    iam, role = world.aws.iam, f"theirs-{issuer}"
    machines = {"Effect": "Allow", "Action": "sts:AssumeRole"}
    machines["Principal"] = {"Service": "ec2.amazonaws.com"}
    iam.create_open_id_connect_provider(Url=world.stack.url(issuer), ClientIDList=["deployer"])
    make_role(world, role, with_mfa(world, issuer, trusting(world, issuer, "deployer")), machines)
    iam.put_role_policy(RoleName=role, PolicyName="queue", PolicyDocument=policy(ALLOW_SQS))
    web = Workload(world.stack, issuer, key)

    world.stack.apply(manifest(issuer, {"web": adopting("aws", role)}), key.jwks)

    def in_any_order():
        found = world.role(role)
        return found | {"trust": sorted(found["trust"]["Statement"], key=lambda it: it["Action"])}

    adopted = in_any_order()
    assert adopted["inline"].get("queue") == json.loads(policy(ALLOW_SQS))
    assert machines in adopted["trust"]
    assert web.output("aws", "audience") == "deployer"
    assert not web.assume_role()
    assert reads_s3(web.assume_role(amr=["mfa"]))

    edit_trust(world, role, lambda were: [*were, machines | {"Principal": {"AWS": ACCOUNT}}])
    world.stack.sweep(issuer)
    assert in_any_order() == adopted

    world.stack.apply(manifest(issuer, {"web": adopting("aws", role, policies=[])}))
    assert in_any_order() == adopted | {"attached": []}


def test_an_adopted_grafana_account_keeps_its_role_and_stays_disabled(world, issuer, key):
    grafana = world.grafana
    editor = grafana.create_account(f"{issuer} editor", "Editor")
    leaked = grafana.create_account(f"{issuer} leaked", disabled=True)
    stolen = grafana.create_token(leaked["id"], f"{issuer} stolen")
    identities = {
        "web": adopting("grafana", str(editor["id"])),
        "leaked": adopting("grafana", str(leaked["id"])),
    }

    world.stack.apply(manifest(issuer, identities), key.jwks)

    token = Workload(world.stack, issuer, key).output("grafana", "token")
    assert (grafana.whoami(token)["role"], grafana.whoami(stolen)) == ("Editor", None)


def test_what_cannot_be_adopted_whole_is_refused_and_left_alone(world, issuer, key):
    role, mount = f"theirs-{issuer}", f"theirs-{issuer}"
    world.stack.apply(manifest(issuer, aws={}), key.jwks)
    make_role(world, role, trusting(world, issuer), PermissionsBoundary=READ_S3)
    browser = {"role_type": "oidc", "allowed_redirect_uris": ["https://vault.example/callback"]}
    world.vault.make_mount(mount, world.stack.url(issuer), web=browser)

    def theirs():
        return world.role(role), world.vault.read(f"auth/{mount}/role/web")

    before = theirs()
    web = adopting("aws", role) | adopting("vault", f"{mount}/web")
    status = world.stack.apply(manifest(issuer, {"web": web}, aws={}), ready=False)

    assert theirs() == before
    assert condition(status, "Registered")["reason"] == "Foreign"


def test_a_sweep_leaves_every_way_of_locking_an_iam_role(world, issuer, key):
    iam = world.aws.iam
    soon = (datetime.now(UTC) + timedelta(hours=1)).strftime("%Y-%m-%dT%H:%M:%S.000Z")
    older = {"Effect": "Deny", "Action": ["*"], "Resource": ["*"]}
    older["Condition"] = {"DateLessThan": {"aws:TokenIssueTime": soon}}
    mixed = iam.create_policy(PolicyName=issuer, PolicyDocument=policy(ALLOW_SQS, DENY_S3))
    nobody = trusting(world, issuer) | {"Effect": "Deny"}

    def inline(name, *statements):
        def put(role):
            were = world.role(role)["inline"].get(name, {}).get("Statement", [])
            document = policy(*were, *statements)
            iam.put_role_policy(RoleName=role, PolicyName=name, PolicyDocument=document)

        return put

    def attach(arn):
        return lambda role: iam.attach_role_policy(RoleName=role, PolicyArn=arn)

    def trust(edit):
        return lambda role: edit_trust(world, role, edit)

    locks = {
        "sessions": inline("AWSRevokeOlderSessions", older),
        "mixed": inline("incident", ALLOW_SQS, DENY_S3),
        "guard": inline("keywell-guard", DENY_S3),
        "managed": attach(DENY_ALL),
        "mixed-managed": attach(mixed["Policy"]["Arn"]),
        "trust": trust(lambda were: [*were, nobody]),
        "condition": trust(lambda were: [with_mfa(world, issuer, were[0])]),
        "boundary": lambda role: iam.put_role_permissions_boundary(
            RoleName=role, PermissionsBoundary=DENY_ALL
        ),
    }
    names = [*locks, "untouched"]
    world.stack.apply(manifest(issuer, {name: identity("aws") for name in names}), key.jwks)

    def working():
        workloads = (Workload(world.stack, issuer, key, name) for name in names)
        return [each.identity for each in workloads if reads_s3(each.assume_role())]

    for name, lock in locks.items():
        lock(world.role_name(issuer, name))
        attach(READ_SSM)(world.role_name(issuer, name))
    assert working() == ["untouched"]

    world.stack.sweep(issuer)

    assert working() == ["untouched"]
    for name, role in world.roles(issuer).items():
        assert set(role["attached"]) - {DENY_ALL} == {READ_S3}, name
        assert not any(ALLOW_SQS in each["Statement"] for each in role["inline"].values()), name
    assert [name for name in names if not restrictions(world, issuer, name)] == ["untouched"]
    shown = world.stack.cli("status", issuer).stdout
    assert all(name in shown for name in ("AWSRevokeOlderSessions", "AWSDenyAll")), shown
    assert_idle(world, issuer)

    iam.detach_role_policy(RoleName=world.role_name(issuer, "managed"), PolicyArn=DENY_ALL)
    world.stack.sweep(issuer)
    assert not restrictions(world, issuer, "managed")
    world.stack.destroy(issuer)
    assert world.roles(issuer) == {}


def test_dropping_a_deny_waits_like_any_other_widening(world, issuer, key):
    def plan(*statements):
        web = identity(aws={"inlinePolicy": json.loads(policy(*statements))})
        return manifest(issuer, {"web": web})

    web = Workload(world.stack, issuer, key)
    for before, after in [
        (plan(ALLOW_SQS, DENY_S3), plan(ALLOW_SQS)),
        (plan(DENY_S3), manifest(issuer, {"web": identity("aws")})),
    ]:
        world.stack.apply(before, key.jwks)
        with world.proxy.fail(403, service="public", function="register"):
            world.stack.apply(after, ready=False)
        assert error_code(web.assume_role().s3.list_buckets) == "AccessDenied"

        world.stack.sweep(issuer)
        assert reads_s3(web.assume_role())


def test_a_grafana_account_is_enabled_only_by_whoever_disabled_it(world, issuer, key):
    grafana = world.grafana

    def apply(**settings):
        world.stack.apply(manifest(issuer, {"web": identity(grafana=settings)}), key.jwks)

    apply()
    stolen = Workload(world.stack, issuer, key).output("grafana", "token")
    account = grafana.whoami(stolen)["id"]
    grafana.update_account(account, isDisabled=True, role="Admin")

    world.stack.sweep(issuer)

    assert grafana.whoami(stolen) is None
    assert world.accounts(issuer)[0]["role"] == "Viewer"
    assert "disabled" in restrictions(world, issuer)
    for disabled in (True, False):
        apply(disabled=disabled)
        assert grafana.whoami(stolen) is None

    grafana.update_account(account, isDisabled=False)
    for disabled in (False, True, False):
        apply(disabled=disabled)
        assert (grafana.whoami(stolen) is None) == disabled
    assert not restrictions(world, issuer)


def test_a_claim_rule_at_tailscale_goes_only_if_keywell_set_it(world, issuer, key):
    def apply(**claims):
        world.stack.apply(
            manifest(issuer, {"web": identity(tailscale={"claims": claims})}), key.jwks
        )

    def admits(**claims):
        return Workload(world.stack, issuer, key).exchange(world.tailscale, **claims).status == 200

    apply(team="web")
    [made] = world.identities(issuer)
    by_hand = {"customClaimRules": {"node": "clean"}, "scopes": ["all"]}
    world.tailscale.update_identity(made["id"], **by_hand)

    world.stack.sweep(issuer)

    assert (admits(team="web"), admits(node="clean")) == (False, False)
    assert world.identities(issuer)[0]["scopes"] == made["scopes"]
    assert "node" in restrictions(world, issuer)
    apply()
    assert (admits(), admits(node="clean")) == (False, True)


def test_a_sweep_leaves_the_limits_on_a_vault_role_and_its_mount(world, issuer, key):
    vault, mount = world.vault, world.mount_path(issuer)
    world.stack.apply(manifest(issuer, {"web": identity("vault")}), key.jwks)
    limits = {
        "token_bound_cidrs": [ELSEWHERE],
        "token_num_uses": 3,
        "token_ttl": 60,
        "token_max_ttl": 120,
        "token_explicit_max_ttl": 180,
        "token_no_default_policy": True,
        "bound_claims": {"node": "clean"},
        "expiration_leeway": 5,
        "clock_skew_leeway": -1,
    }
    stated = only(["token_policies", "bound_subject"], vault.read(f"{mount}/role/web"))
    wider = {"token_policies": ["admin"], "bound_subject": ""}
    vault.write(f"{mount}/role/web", role_type="jwt", **limits, **wider)
    vault.write(
        f"{mount}/config", **vault.read(f"{mount}/config") | {"jwt_supported_algs": ["ES256"]}
    )

    world.stack.sweep(issuer)

    assert not Workload(world.stack, issuer, key).log_in(vault, node="clean").ok
    assert only(limits | stated, vault.read(f"{mount}/role/web")) == limits | stated
    assert vault.read(f"{mount}/config")["jwt_supported_algs"] == ["ES256"]
    assert "token_bound_cidrs" in restrictions(world, issuer)
    assert "jwt_supported_algs" in restrictions(world, issuer, None)
    assert_idle(world, issuer)


def test_a_vault_role_that_was_closed_reopens_to_the_same_addresses(world, issuer, key):
    vault, role, leaked = world.vault, f"{world.mount_path(issuer)}/role/web", Key.ec()
    web, addresses = Workload(world.stack, issuer, key), ["127.0.0.0/8", ELSEWHERE]
    world.stack.apply(manifest(issuer, {"web": identity("vault")}), jwks(key, leaked))
    vault.write(role, role_type="jwt", token_bound_cidrs=addresses)

    with world.proxy.fail(403, service="vault", write=True, target=f"{issuer}/config"):
        world.stack.upload(issuer, f"revoke/{leaked.kid}")
        world.stack.settle()
        world.stack.sweep(issuer)
        closed = not web.log_in(vault).ok
    world.stack.wait(issuer, timeout=30)

    assert vault.read(role)["token_bound_cidrs"] == addresses
    assert closed
    assert web.log_in(vault).ok


def test_a_statement_for_another_subject_is_no_way_round_a_condition(world, issuer, key):
    stack, theirs, ours = world.stack, f"theirs-{issuer}", world.role_name(issuer, "api")
    api = {"api": identity("aws")}
    stack.apply(manifest(issuer, api), key.jwks)
    strict = with_mfa(world, issuer, trusting(world, issuer))
    batch = json.loads(json.dumps(trusting(world, issuer)).replace("apps:web", "apps:batch"))
    make_role(world, theirs, strict, batch)
    before = world.role(theirs)
    edit_trust(world, ours, lambda _: [strict, batch])

    status = stack.apply(manifest(issuer, api | {"web": adopting("aws", theirs)}), ready=False)

    assert "several of the issuer's subjects" in complaints(status)
    assert world.role(theirs) == before
    assert world.role(ours)["trust"]["Statement"] == [strict]


def test_an_adopted_roles_audience_has_to_be_the_providers_too(world, issuer, key):
    stack, role = world.stack, f"theirs-{issuer}"
    make_role(world, role, trusting(world, issuer, "deployer"))

    status = stack.apply(manifest(issuer, {"web": adopting("aws", role)}), key.jwks, ready=False)
    assert "takes the audience deployer" in complaints(status)

    stack.apply(manifest(issuer, {"web": adopting("aws", role, audience="deployer")}))
    assert "deployer" in world.audiences(issuer)


def test_a_boundary_with_denies_is_reported_and_not_lifted(world, issuer, key):
    stack, iam, role = world.stack, world.aws.iam, world.role_name(issuer)
    stack.apply(manifest(issuer, {"web": identity("aws")}), key.jwks)
    boundary = world.role(role)["boundary"]
    document = policy({"Effect": "Allow", "Action": "*", "Resource": "*"}, DENY_S3)
    arn = iam.create_policy(PolicyName=issuer, PolicyDocument=document)["Policy"]["Arn"]
    iam.put_role_permissions_boundary(RoleName=role, PermissionsBoundary=arn)

    stack.sweep(issuer)

    assert not reads_s3(Workload(stack, issuer, key).assume_role())
    assert arn in complaints(world.status(issuer))
    iam.delete_role_permissions_boundary(RoleName=role)
    stack.sweep(issuer)
    assert world.role(role)["boundary"] == boundary


def test_a_vault_role_goes_back_to_tokens_that_can_be_revoked(world, issuer, key):
    path = f"{world.mount_path(issuer)}/role/web"
    world.stack.apply(manifest(issuer, {"web": identity("vault")}), key.jwks)
    world.vault.write(path, role_type="jwt", token_type="batch")

    world.stack.sweep(issuer)

    assert world.vault.read(path)["token_type"] == "default"
    assert_idle(world, issuer)


def test_a_role_that_a_boundary_locks_can_be_let_go(world, issuer, key):
    web, role = identity("grafana", aws={"deletionPolicy": "retain"}), world.role_name(issuer)
    world.stack.apply(manifest(issuer, {"web": web}), key.jwks)
    world.aws.iam.put_role_permissions_boundary(RoleName=role, PermissionsBoundary=DENY_ALL)

    world.stack.destroy(issuer)

    assert world.role(role)["boundary"] == DENY_ALL
    assert "keywell-secrets" not in world.role(role)["inline"]
