//! `publish`'s planner, from plain values.

use std::rc::Rc;

use aws_sdk_s3::types::PublicAccessBlockConfiguration as Block;
use jiff::Timestamp;
use keywell_model::iam::Policy;
use keywell_model::keys::testing::TestKey;
use keywell_model::keys::{KeySet, PublicKey};
use keywell_model::stack::Stack;
use keywell_model::state::{Key, Keyring, Lifecycle, Phase, Registered, Site};
use keywell_model::text::join;
use keywell_model::{Period, Problem, Reason, Result};
use serde_json::{Value, json};

use super::access::{Access, Readers};
use super::documents::{self, Documents, Put};
use super::plan::{Duty, Observed, Plan, Step};
use super::record::{Findings, record};
use crate::io::bucket::Object;

const NOW: Timestamp = Timestamp::UNIX_EPOCH;
const KEY_SET: &str = "put home/openid/v1/jwks";
const DISCOVERY: &str = "put home/.well-known/openid-configuration";

#[test]
fn the_bucket_is_opened_first_and_the_key_set_precedes_discovery() {
    let keyring = keyring(1, &[&new_key()]);
    let plan = serve(&keyring, Ok(blocked([])), nothing());
    assert_eq!(steps(&plan), ["lift the block", "put the policy", KEY_SET, DISCOVERY]);
    assert_eq!(steps(&serve(&keyring, Ok(open()), written_from(&keyring))), [""; 0]);
}

#[test]
fn access_that_cannot_be_mended_does_not_hold_up_the_documents() {
    let foreign = json!({"Effect": "Allow", "Principal": "*", "Action": "s3:*", "Resource": "*"});
    for (access, reason) in
        [(Ok(blocked([foreign])), Reason::Foreign), (Err(down()), down().reason)]
    {
        let plan = serve(&keyring(1, &[&new_key()]), access, nothing());
        assert_eq!(steps(&plan), [KEY_SET, DISCOVERY]);
        assert_eq!(plan.access.problem.unwrap().reason, reason);
    }
}

#[test]
fn a_document_that_cannot_be_read_is_not_written_and_nor_is_what_follows_it() {
    let keyring = keyring(1, &[&new_key()]);
    let plan = serve(&keyring, Ok(open()), Documents { key_set: Err(down()), ..nothing() });
    assert_eq!((steps(&plan), plan.documents.problem), (Vec::new(), Some(down())));
    let plan = serve(&keyring, Ok(open()), Documents { discovery: Err(down()), ..nothing() });
    assert_eq!(steps(&plan), [KEY_SET]);
}

#[test]
fn adopted_documents_are_rewritten_only_if_a_policy_opens_them_or_to_revoke() {
    let (old, new) = (new_key(), new_key());
    let adopted = |generation, keys: &[&PublicKey]| Keyring {
        site: Some(Site { adopted: true, ..site() }),
        ..keyring(generation, keys)
    };
    let documents = written_from(&adopted(1, &[&old]));
    let unmanaged = Stack { manages_public_access: false, ..Stack::example() };
    let plan = |stack: &Stack, keyring: &Keyring, access| {
        Plan::new(stack, observed(keyring, access, documents.clone()), NOW)
    };
    let mut keyring = adopted(2, &[&old, &new]);

    for access in [Ok(Access::default()), Err(down())] {
        let plan = plan(&unmanaged, &keyring, access);
        assert_eq!(steps(&plan), [""; 0]);
        assert_eq!(plan.documents.problem.unwrap().reason, Reason::NotPublic);
    }
    assert_eq!(steps(&plan(&unmanaged, &keyring, Ok(open()))), [KEY_SET]);
    let managed = plan(&Stack::example(), &keyring, Ok(Access::default()));
    assert_eq!(steps(&managed), ["put the policy", KEY_SET]);

    keyring.revoke([old.fingerprint().clone()], NOW);
    assert_eq!(steps(&plan(&unmanaged, &keyring, Ok(Access::default()))), [KEY_SET]);
}

#[test]
fn documents_are_withdrawn_once_no_party_trusts_this_issuer_and_discovery_goes_first() {
    let mut keyring = Keyring { lifecycle: Lifecycle::Destroying, ..keyring(1, &[&new_key()]) };
    let cleared = Registered { uid: keyring.uid.clone(), cleared: true, ..Registered::default() };
    let trusting = Registered { cleared: false, ..cleared.clone() };
    let of_another = Registered { uid: "earlier".to_owned(), ..cleared.clone() };
    for registered in [None, Some(&trusting), Some(&of_another)] {
        assert_eq!(Duty::of(&keyring, None, registered), Duty::Serve(site()));
    }
    let withdrawal = |keyring: &Keyring| {
        let duty = Duty::of(keyring, None, Some(&cleared));
        let observed = Observed { duty, ..observed(keyring, Ok(open()), nothing()) };
        steps(&Plan::new(&Stack::example(), observed, NOW))
    };
    let expected = [DISCOVERY, KEY_SET].map(|put| put.replace("put", "delete"));
    assert_eq!(withdrawal(&keyring), expected);

    let done = record(&keyring, None, None, Findings::Withdrawn, NOW);
    assert_eq!(Duty::of(&keyring, Some(&done), None), Duty::Withdraw(None));
    keyring.site = Some(Site { adopted: true, ..site() });
    assert_eq!(withdrawal(&keyring), [""; 0]);
}

#[test]
fn a_revocation_that_only_the_key_set_remembers_keeps_its_key_out() {
    let (kept, leaked) = (new_key(), new_key());
    let restored = keyring(3, &[&kept, &leaked]);
    let mut earlier = Keyring { uid: "lost".to_owned(), ..restored.clone() };
    earlier.revoke([leaked.fingerprint().clone()], NOW);
    assert_eq!(written(&earlier, &restored), None);
}

#[test]
fn a_restored_keyring_takes_nothing_from_the_key_set_but_revoked_keys() {
    let (old, new) = (new_key(), new_key());
    let served = keyring(9, &[&old, &new]);
    let mut restored = keyring(3, &[&old]);
    assert_eq!(written(&served, &restored), None);
    restored.revoke([old.fingerprint().clone()], NOW);
    assert_eq!(written(&served, &restored), Some(vec![new]));
}

#[test]
fn a_key_set_that_only_claims_to_be_newer_is_repaired() {
    let (own, intruder) = (new_key(), new_key());
    let forged = Keyring { uid: "a guess".to_owned(), ..keyring(99, &[&own, &intruder]) };
    assert_eq!(written(&forged, &keyring(3, &[&own])), Some(vec![own.clone()]));
    assert_eq!(written(&keyring(2, &[&own]), &keyring(3, &[&own])), None);
}

#[test]
fn a_key_that_went_missing_is_timed_anew() {
    let key = new_key();
    let (keyring, later) = (keyring(1, &[&key]), Period::from_secs(60).after(NOW));
    let first = record(&keyring, None, None, Findings::Served, NOW);
    let seen_at = |stored, findings| {
        record(&keyring, Some(&first), Some(stored), findings, later).seen_at(&key)
    };
    assert_eq!(seen_at(std::slice::from_ref(&key), Findings::Failed(down())), Some(NOW));
    assert_eq!(seen_at(&[], Findings::Served), Some(later));
    assert_eq!(seen_at(&[], Findings::Failed(down())), None);
}

#[test]
fn a_distribution_is_let_in_behind_the_block_and_is_never_locked_out() {
    let (mut keyring, stack) = (keyring(1, &[&new_key()]), Stack::example());
    keyring.site =
        Some(Site { jwks_uri: format!("{}/home/openid/v1/jwks", stack.base_url), ..site() });
    let policy_under = |stack: &Stack, access: Access| {
        let plan = Plan::new(stack, observed(&keyring, Ok(access), written_from(&keyring)), NOW);
        let policy =
            |(_, step): (_, Step)| if let Step::PutPolicy(it) = step { Some(it) } else { None };
        (steps(&plan), plan.access.steps.into_iter().find_map(policy))
    };
    let sids = |policy: &Option<Policy>| {
        join(policy.iter().flat_map(Policy::statements).filter_map(|it| it.sid()))
    };
    let arn = Some("arn:aws:cloudfront::111122223333:distribution/E1".to_owned());
    let cdn = Stack { manages_public_access: false, distribution_arn: arn, ..stack.clone() };

    let (done, policy) = policy_under(&cdn, Access { policy: open().policy, ..blocked([]) });
    assert_eq!(done, ["put the policy"]);
    assert_eq!(sids(&policy), "KeywellCdnE1, KeywellNoWorkloads");
    let behind_cdn = Access { policy, ..blocked([]) };
    assert_eq!(policy_under(&cdn, behind_cdn.clone()).0, [""; 0]);

    let elsewhere = Stack { base_url: "https://public.s3.example".into(), ..stack.clone() };
    assert_eq!(policy_under(&elsewhere, behind_cdn.clone()).0, [""; 0]);
    assert!(sids(&policy_under(&stack, behind_cdn).1).contains("KeywellCdnE1"));
}

fn new_key() -> PublicKey {
    TestKey::ec().public()
}

fn down() -> Problem {
    Problem::new(Reason::Unavailable, "no answer", "wait")
}

/// Straight from S3, where an ACL may be what makes a document public.
fn site() -> Site {
    Site {
        bucket: "public".to_owned(),
        discovery_key: "home/.well-known/openid-configuration".to_owned(),
        key_set_key: "home/openid/v1/jwks".to_owned(),
        jwks_uri: "https://public.s3.amazonaws.com/home/openid/v1/jwks".to_owned(),
        adopted: false,
    }
}

fn keyring(generation: u64, keys: &[&PublicKey]) -> Keyring {
    let keys = keys.iter().map(|&key| Key::new(key.clone(), Phase::Current, NOW)).collect();
    let blank = Keyring::new("home".parse().unwrap(), "uid".to_owned());
    Keyring { generation, keys, site: Some(site()), pinned: true, ..blank }
}

fn blocked<const N: usize>(statements: [Value; N]) -> Access {
    let block = Block::builder().block_public_policy(true).build();
    Access { block: Some(block), policy: Some(Policy::of(statements)) }
}

fn open() -> Access {
    Access {
        block: None,
        policy: Access::default().mended_policy(&Stack::example(), Readers::Anyone),
    }
}

fn nothing() -> Documents {
    Documents { key_set: Ok(None), discovery: Ok(None) }
}

fn written_from(keyring: &Keyring) -> Documents {
    let (stack, site) = (&Stack::example(), keyring.site.as_ref().unwrap());
    let keys = Vec::from_iter(keyring.public_keys().cloned());
    let object =
        |Put { body, headers, .. }| Ok(Some(Object { body, etag: String::new(), headers }));
    Documents {
        discovery: object(documents::discovery(stack, keyring, site, &keys)),
        key_set: object(documents::key_set(stack, keyring, site, keys)),
    }
}

fn observed(keyring: &Keyring, access: Result<Access>, documents: Documents) -> Observed {
    Observed {
        account_block: None,
        keyring: keyring.clone(),
        own: None,
        duty: Duty::of(keyring, None, None),
        access: Some(access.map(Rc::new)),
        documents: Some(documents),
        findings: None,
    }
}

fn serve(keyring: &Keyring, access: Result<Access>, documents: Documents) -> Plan {
    Plan::new(&Stack::example(), observed(keyring, access, documents), NOW)
}

fn steps(plan: &Plan) -> Vec<String> {
    let words = |(_, step): &(_, Step)| match step {
        Step::LiftBlock(_) => "lift the block".to_owned(),
        Step::PutPolicy(_) => "put the policy".to_owned(),
        Step::Put(put) => format!("put {}", put.key),
        Step::Delete { key } => format!("delete {key}"),
    };
    plan.access.steps.iter().chain(&plan.documents.steps).map(words).collect()
}

/// The keys in the key set that `keyring` writes over that of `earlier`, if it writes one.
fn written(earlier: &Keyring, keyring: &Keyring) -> Option<Vec<PublicKey>> {
    match &serve(keyring, Ok(open()), written_from(earlier)).documents.steps[..] {
        [(_, Step::Put(put))] => Some(KeySet::from_served(&put.body).unwrap().keys),
        [] => None,
        more => panic!("{more:?}"),
    }
}
