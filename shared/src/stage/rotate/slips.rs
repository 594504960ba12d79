//! What people and KMS do by mistake, and that no key is lost by it.

use jiff::Timestamp;
use keywell_model::keys::testing::TestKey;
use keywell_model::manifest::Manifest;
use keywell_model::state::{IMPORTED, Key, Keyring, Phase};
use keywell_model::{Name, Period, Problem, Reason, Result};

use super::draft::Draft;
use super::edit::Object;
use super::schedule::{Fitness, KmsFacts, KmsKey};
use super::sources::Offers;
use crate::stage::publish::{Findings, record};

const HOUR: u64 = 3600;
const KMS: &str = "keys: {source: kms, algorithm: ES256}";
const USABLE: Result<Fitness> = Ok(Fitness::Usable);

#[test]
fn a_manifest_that_lost_its_keys_block_is_held() {
    let draft = in_service();
    assert_eq!(draft.hold(&manifest("")).unwrap().reason, Reason::RemovalHeld);
    assert_eq!(draft.hold(&manifest(KMS)), None);
}

#[test]
fn with_the_manifest_lost_its_traces_hold_the_same() {
    let mut draft = blank();
    assert_eq!(draft.hold(&manifest("")), None);
    (draft.keyring.pinned, draft.traces.has_kms_keys) = (true, true);
    assert!(draft.hold(&manifest("")).is_some());
    draft.traces.objects = [Object::new(&Name::literal("web"), &Name::literal("aws"))].into();
    assert!(draft.hold(&manifest(KMS)).unwrap().message.contains("removes 1 of 1"));
}

#[test]
fn kms_keys_outlast_a_change_of_source_until_their_successor_has_had_retain() {
    let mut draft = in_service();
    draft.accept(manifest(""), Vec::new(), None).unwrap();
    sweep(&mut draft, 1000 * HOUR, [USABLE, USABLE]);
    assert_eq!(signer(&draft), Some("first"));

    draft.take_offers(offer("cluster"), &Default::default());
    sweep(&mut draft, 0, [USABLE, USABLE]);
    sweep(&mut draft, 48 * HOUR, [USABLE, USABLE]);
    assert_eq!((signer(&draft), draft.keyring.kms.spent.len()), (None, 0));

    let mut undone = blank();
    (undone.keyring, undone.now) = (draft.keyring.clone(), draft.now);
    undone.published.clone_from(&draft.published);
    undone.accept(manifest(KMS), Vec::new(), None).unwrap();
    assert!(!sweep(&mut undone, 0, [USABLE, USABLE]), "the standby is back too");
    assert_eq!((signer(&undone), undone.keyring.kms.spent.len()), (Some("first"), 0));

    sweep(&mut draft, HOUR, [USABLE, USABLE]);
    assert_eq!((draft.keyring.keys.len(), draft.keyring.kms.spent.len()), (1, 2));
}

#[test]
fn keys_that_are_disabled_for_a_while_keep_their_places() {
    let mut draft = in_service();
    let keys = draft.keyring.keys.clone();
    assert!(!sweep(&mut draft, HOUR, [Ok(Fitness::Disabled), Ok(Fitness::Disabled)]));
    assert!(draft.keyring.key_problem.as_ref().unwrap().hint.contains("enable"));
    sweep(&mut draft, HOUR, [USABLE, USABLE]);
    assert_eq!((&draft.keyring.keys, &draft.keyring.key_problem), (&keys, &None));
    assert!(draft.keyring.kms.spent.is_empty());
}

#[test]
fn only_a_standby_that_is_known_to_work_takes_over() {
    let unreadable = Err(Problem::new(Reason::Unavailable, "", ""));
    for (standby, is_replaced) in [
        (Ok(Fitness::Missing), true),
        (Ok(Fitness::Doomed), true),
        (Ok(Fitness::Disabled), false),
        (unreadable, false),
    ] {
        let mut draft = in_service();
        assert_eq!(sweep(&mut draft, 1000 * HOUR, [USABLE, standby.clone()]), is_replaced);
        assert_eq!(signer(&draft), Some("first"), "{standby:?}");
        assert!(!draft.keyring.kms.spent.contains("first"), "{standby:?}");
    }
    let mut draft = in_service();
    sweep(&mut draft, 0, [Ok(Fitness::Disabled), USABLE]);
    assert_eq!(signer(&draft), Some("second"));
}

#[test]
fn a_lost_algorithm_line_can_be_put_back() {
    let mut draft = in_service();
    draft.accept(manifest("keys: {source: kms}"), Vec::new(), None).unwrap();
    assert!(sweep(&mut draft, 0, [USABLE, USABLE]));
    draft.accept(manifest(KMS), Vec::new(), None).unwrap();
    assert!(!sweep(&mut draft, HOUR, [USABLE, USABLE]), "the old standby is back");
    assert!(draft.keyring.kms.spent.is_empty());
}

#[test]
fn revoking_the_last_key_lets_no_held_manifest_through() {
    let mut draft = in_service();
    let all = Vec::from_iter(draft.keyring.public_keys().map(|key| key.fingerprint().clone()));
    draft.keyring.revoke(all, draft.now);
    assert!(draft.hold(&manifest("")).is_some());
}

#[test]
fn an_imported_key_waits_for_its_own_cluster() {
    let mut draft = blank();
    draft.accept(manifest(""), Vec::new(), None).unwrap();
    let mut offers = offer("cluster");
    let pushed = offers["cluster"].clone().unwrap().unwrap().remove(0);
    for public in [pushed, TestKey::ec().public()] {
        let sources = [IMPORTED.to_owned()].into();
        draft.keyring.keys.push(Key { sources, ..Key::new(public, Phase::Current, draft.now) });
    }
    draft.keep_imported(&mut offers, &Default::default());
    draft.take_offers(offers, &Default::default());
    draft.advance(KmsFacts::default());
    let keys =
        draft.keyring.keys.iter().map(|key| (key.phase, keywell_model::text::join(&key.sources)));
    let expected = ["cluster", IMPORTED].map(|source| (Phase::Current, source.to_owned()));
    assert_eq!(Vec::from_iter(keys), expected);
}

fn manifest(fields: &str) -> Manifest {
    crate::party::reader().parse(format!("version: 1\nname: home\n{fields}").as_bytes()).unwrap().0
}

fn blank() -> Draft {
    let keyring = Keyring::new(Name::literal("home"), "uid".to_owned());
    Draft::begin(keyring, None, None, Timestamp::UNIX_EPOCH)
}

fn offer(source: &str) -> Offers {
    [(source.to_owned(), Some(Ok(vec![TestKey::ec().public()])))].into()
}

/// A KMS issuer whose key `first` signs, and whose standby `second` is ready.
fn in_service() -> Draft {
    let mut draft = blank();
    draft.accept(manifest(KMS), Vec::new(), None).unwrap();
    for arn in ["first", "second"] {
        draft.add_standby(KmsKey { arn: arn.to_owned(), public: TestKey::ec().public() });
        sweep(&mut draft, 0, [USABLE, USABLE]);
        sweep(&mut draft, 24 * HOUR, [USABLE, USABLE]);
    }
    draft
}

/// Runs `rotate` and `publish`, with KMS saying this of the two keys. Returns whether it wants a new one.
fn sweep(draft: &mut Draft, seconds_later: u64, fitness: [Result<Fitness>; 2]) -> bool {
    draft.now = Period::from_secs(seconds_later).after(draft.now);
    let listed = ["first", "second"].map(str::to_owned).into_iter().zip(fitness).collect();
    let wants_key = draft.advance(KmsFacts { listed, ..KmsFacts::default() }).is_some();

    draft.published =
        Some(record(&draft.keyring, draft.published.as_ref(), None, Findings::Served, draft.now));
    wants_key
}

fn signer(draft: &Draft) -> Option<&str> {
    draft.keyring.signer().map(|(_, arn)| arn)
}
