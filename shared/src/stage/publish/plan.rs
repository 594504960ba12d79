//! What to write in the public bucket, and what to record of it.

use std::collections::BTreeMap;

use aws_sdk_s3::types::PublicAccessBlockConfiguration as Block;
use jiff::Timestamp;
use keywell_model::change::{Action, Change};
use keywell_model::iam::Policy;
use keywell_model::keys::discovery::{Pointers, discovery_document};
use keywell_model::keys::{Fingerprint, KeySet, PublicKey};
use keywell_model::stack::Stack;
use keywell_model::state::{Keyring, Published, Sighting, Site, Versioned, encode};
use keywell_model::text::join;
use keywell_model::{Problem, Reason, Result};

use super::access::{Access, explain};
use crate::io::store::{Headers, Object};

/// The two objects as the bucket holds them.
pub(super) struct Documents {
    pub key_set: Result<Option<Object>>,
    pub discovery: Result<Option<Object>>,
}

#[derive(Debug, Default)]
pub(super) struct Plan {
    /// These come first. If one fails the documents are still written, for a revocation's sake.
    pub access: Vec<(Change, Step)>,
    pub documents: Vec<(Change, Step)>,
    pub access_problem: Option<Problem>,
    pub document_problem: Option<Problem>,
}

#[derive(Debug)]
pub(super) enum Step {
    LiftBlock(Block),
    PutPolicy(Policy),
    Put { key: String, body: Vec<u8>, headers: Headers, replaces: Option<String> },
    Delete { key: String },
}

impl Plan {
    /// `access` is `None` where it is neither managed nor [at risk](Site::may_rely_on_acls).
    pub(super) fn serve(
        stack: &Stack,
        keyring: &Keyring,
        site: &Site,
        access: Option<Result<&Access>>,
        documents: &Documents,
    ) -> Self {
        let mut plan = Self::default();
        // A policy that could not be read is not known to open anything.
        let mut expected = access.clone().map(|access| access.cloned().unwrap_or_default());
        if let Some(access) = access.filter(|_| stack.manages_public_access) {
            plan.access_problem = plan.open(stack, access).err();
            if let Some(expected) = expected.as_mut().filter(|_| plan.access_problem.is_none()) {
                expected.policy = expected.mended_policy(stack).or(expected.policy.take());
            }
        }
        plan.document_problem = plan.write(stack, keyring, site, documents).err();
        // A write drops an object's ACL. Only a revocation is worth taking the issuer down for.
        let would_close =
            site.may_rely_on_acls() && expected.is_some_and(|access| !access.opens(stack, site));
        if would_close
            && !plan.documents.is_empty()
            && !exposes_revoked_key(keyring, documents.stored_keys().as_deref())
        {
            plan.documents.clear();
            let message = "the adopted documents are left as they are: no bucket policy opens both, so writing them would make them private";
            plan.document_problem =
                Some(Problem::new(Reason::NotPublic, message, explain(stack, site, None)));
        }
        plan
    }

    /// Discovery goes first, so that it never points at nothing.
    pub(super) fn withdraw(site: &Site) -> Self {
        let delete = |key: &String| {
            (Change::new(Action::Delete, describe(site, key)), Step::Delete { key: key.clone() })
        };
        let keys = [&site.discovery_key, &site.key_set_key].into_iter().filter(|_| !site.adopted);
        Self { documents: keys.map(delete).collect(), ..Self::default() }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.access.is_empty() && self.documents.is_empty()
    }

    fn open(&mut self, stack: &Stack, access: Result<&Access>) -> Result<()> {
        let (access, bucket) = (access?, &stack.public_bucket);
        if let Some(block) = access.lifted_block()? {
            let change = Change::new(Action::Update, format!("public access block of {bucket}"));
            self.access.push((
                change.field("public policies", "blocked", "allowed"),
                Step::LiftBlock(block),
            ));
        }
        if let Some(policy) = access.mended_policy(stack) {
            let change = Change::new(Action::Update, format!("bucket policy of {bucket}"));
            self.access.push((
                change.note("anyone may read issuers' two documents, and no workload may write"),
                Step::PutPolicy(policy),
            ));
        }
        Ok(())
    }

    fn write(
        &mut self,
        stack: &Stack,
        keyring: &Keyring,
        site: &Site,
        documents: &Documents,
    ) -> Result<()> {
        let is_newer = |set: &Object| {
            keyring.generation_of(&set.body, set.headers.stamp.as_deref()) > keyring.generation
        };
        if let Some(current) = documents.key_set.clone()?.filter(is_newer) {
            // It may lack keys that are in service. Its revocations count all the same.
            let change = Change::new(Action::Update, describe(site, &site.key_set_key));
            self.documents
                .extend(revocation(stack, keyring, site, current).map(|put| (change, put)));
            let message = "the key set is newer than the keyring, which may be a restored one";
            return Err(Problem::new(Reason::Conflict, message, "the next sweep mends that"));
        }
        let mut put = |key: &String,
                       (body, headers): (Vec<u8>, Headers),
                       current: &Option<Object>,
                       detail: &dyn Fn(Change) -> Change| {
            // A new generation alone is not worth a write.
            let is_same = |old: &Object| {
                old.body == body
                    && headers == Headers { stamp: headers.stamp.clone(), ..old.headers.clone() }
            };
            if current.as_ref().is_some_and(is_same) {
                return;
            }
            let action = if current.is_some() { Action::Update } else { Action::Create };
            let caching =
                current.as_ref().and_then(|current| current.headers.cache_control.as_deref());
            let change = detail(Change::new(action, describe(site, key))).field(
                "Cache-Control",
                caching.unwrap_or_default(),
                headers.cache_control.as_deref().unwrap_or_default(),
            );
            let replaces = current.as_ref().map(|current| current.etag.clone());
            self.documents.push((change, Step::Put { key: key.clone(), body, headers, replaces }));
        };

        let keys: Vec<_> = keyring.public_keys().cloned().collect();
        let kids = |keys: &[PublicKey]| join(keys.iter().map(PublicKey::kid));
        let stored = documents.stored_keys().unwrap_or_default();
        let contents = key_set(stack, keyring, site, keys.clone());
        put(&site.key_set_key, contents, &documents.key_set.clone()?, &|change| {
            change.field("keys", kids(&stored), kids(&keys))
        });

        let pointers = Pointers {
            issuer: keyring.url.clone().unwrap_or_default(),
            jwks_uri: site.jwks_uri.clone(),
        };
        let current = documents.discovery.clone()?;
        let old = current
            .as_ref()
            .and_then(|object| serde_json::from_slice::<Pointers>(&object.body).ok());
        let old = old.map(|old| old.issuer).unwrap_or_default();
        let body = encode(&discovery_document(&pointers, &keys));
        put(&site.discovery_key, (body, headers(stack, keyring, site)), &current, &|change| {
            change.field("issuer", &old, &pointers.issuer)
        });
        Ok(())
    }
}

/// The write that takes revoked keys out of the key set `current`, and changes no other key.
pub(super) fn revocation(
    stack: &Stack,
    keyring: &Keyring,
    site: &Site,
    current: Object,
) -> Option<Step> {
    let mut keys = KeySet::from_served(&current.body).ok()?.keys;
    let is_exposed = exposes_revoked_key(keyring, Some(&keys));
    keys.retain(|key| !keyring.revoked.contains_key(key.fingerprint()));
    let (body, mut headers) = key_set(stack, keyring, site, keys);
    // Even with no key to take out, the write fences off a slow run that is about to add one.
    let is_news = !headers.revoked.is_subset(&current.headers.revoked);
    let is_due = is_exposed || (is_news && !site.may_rely_on_acls());
    let generation = keyring
        .generation
        .max(keyring.generation_of(&current.body, current.headers.stamp.as_deref()));
    headers.stamp = Some(keyring.stamp(generation, &body));
    let room = Headers::MAX_REVOKED - headers.revoked.len();
    let earlier = &current.headers.revoked - &headers.revoked;
    headers.revoked.extend(earlier.into_iter().take(room));
    let (key, replaces) = (site.key_set_key.clone(), Some(current.etag));
    is_due.then_some(Step::Put { key, body, headers, replaces })
}

fn key_set(
    stack: &Stack,
    keyring: &Keyring,
    site: &Site,
    keys: Vec<PublicKey>,
) -> (Vec<u8>, Headers) {
    let mut body = encode(&KeySet { keys });
    // An ETag is a hash of the bytes. A blank line for each revocation makes it one that no
    // earlier run has seen, so a delayed write of the revoked key fails its `If-Match`.
    body.resize(body.len() + keyring.revoked.len(), b'\n');
    let revoked = keyring.latest_revocations(Headers::MAX_REVOKED);
    let stamp = Some(keyring.stamp(keyring.generation, &body));
    (body, Headers { revoked, stamp, ..headers(stack, keyring, site) })
}

fn headers(stack: &Stack, keyring: &Keyring, site: &Site) -> Headers {
    let cache_for =
        keyring.manifest().map(|manifest| manifest.cache_for).or(keyring.caching.longest);
    Headers {
        cache_control: cache_for.map(|period| format!("public, max-age={}", period.as_secs())),
        // Without it the documents count as someone else's, even when the state is lost.
        marker: (!site.adopted).then(|| stack.issuer_marker(&keyring.name)),
        ..Headers::json()
    }
}

impl Documents {
    /// The revocations that the key set itself remembers.
    pub(super) fn revoked(&self) -> impl Iterator<Item = Fingerprint> {
        self.key_set.iter().flatten().flat_map(|object| object.headers.revoked.iter().cloned())
    }

    /// `None` if the key set could not be read.
    pub(super) fn stored_keys(&self) -> Option<Vec<PublicKey>> {
        let object = self.key_set.as_ref().ok()?.as_ref();
        Some(
            object
                .and_then(|object| KeySet::from_served(&object.body).ok())
                .map(|set| set.keys)
                .unwrap_or_default(),
        )
    }
}

/// Whether the bucket, holding the keys `stored` if those are known, may serve a revoked one.
pub(super) fn exposes_revoked_key(keyring: &Keyring, stored: Option<&[PublicKey]>) -> bool {
    let is_revoked = |key: &PublicKey| keyring.revoked.contains_key(key.fingerprint());
    stored.map_or(!keyring.revoked.is_empty(), |keys| keys.iter().any(is_revoked))
}

/// What a run has found out.
#[derive(Default)]
pub(crate) struct Findings {
    /// The keys in the bucket before the run, if known.
    pub stored: Option<Vec<PublicKey>>,
    /// Whether the anonymous check passed after the run.
    pub is_served: bool,
    pub problem: Option<Problem>,
    pub withdrawn: bool,
}

/// The record that follows `previous`.
pub(crate) fn record(
    keyring: &Keyring,
    previous: Option<&Published>,
    findings: Findings,
    now: Timestamp,
) -> Published {
    let previous =
        previous.filter(|old| old.keyring.uid == keyring.uid && old.keyring.url == keyring.url);
    let sighting = |key: &PublicKey| {
        // A verifier may have cached the set while the key was missing, so its clock starts again.
        let was_missing = findings.stored.as_ref().is_some_and(|stored| !stored.contains(key));
        let earlier = previous.and_then(|old| old.seen_at(key)).filter(|_| !was_missing);
        let at = earlier.or(findings.is_served.then_some(now))?;
        Some((key.kid().to_owned(), Sighting { fingerprint: key.fingerprint().clone(), at }))
    };
    let sightings: BTreeMap<_, _> = keyring.public_keys().filter_map(sighting).collect();
    let is_listed = |fingerprint| keyring.public_keys().any(|key| key.fingerprint() == fingerprint);
    let seen = previous.iter().flat_map(|old| old.sightings.values()).map(|seen| &seen.fingerprint);
    let replaced = findings.stored.iter().flatten().filter(|_| findings.is_served);
    let has_left = keyring.revokes_more_than(previous.map(|old| &old.keyring))
        || !seen.chain(replaced.map(PublicKey::fingerprint)).all(is_listed);
    let key_left_at = has_left.then_some(now).or(previous.and_then(|old| old.key_left_at));
    Published {
        key_left_at: key_left_at.max(keyring.last_revoked_at()),
        format: Published::FORMAT,
        keyring: keyring.clone(),
        was_served: findings.is_served || previous.is_some_and(|old| old.was_served),
        sightings,
        problem: findings.problem,
        withdrawn: findings.withdrawn,
        repairs: previous.map(|old| old.repairs.clone()).unwrap_or_default(),
    }
}

fn describe(site: &Site, key: &str) -> String {
    format!("document s3://{}/{key}", site.bucket)
}

#[cfg(test)]
mod tests {
    use keywell_model::Name;
    use keywell_model::keys::testing::TestKey;
    use keywell_model::state::{Key, Phase};

    use super::*;

    fn keyring(uid: &str, generation: u64, keys: &[&PublicKey]) -> Keyring {
        let current =
            |&key: &&PublicKey| Key::new(key.clone(), Phase::Current, Timestamp::UNIX_EPOCH);
        let keys = keys.iter().map(current).collect();
        Keyring { generation, keys, ..Keyring::new(Name::literal("home"), uid.to_owned()) }
    }

    /// The keys in the key set that `keyring` writes over that of `earlier`, if it writes one.
    fn written(earlier: &Keyring, keyring: &Keyring) -> Option<Vec<PublicKey>> {
        let stack = Stack::example();
        let [bucket, discovery_key, key_set_key, jwks_uri] =
            ["b", "d", "k", "u"].map(str::to_owned);
        let site = Site { bucket, discovery_key, key_set_key, jwks_uri, adopted: false };
        let (body, headers) =
            key_set(&stack, earlier, &site, earlier.public_keys().cloned().collect());
        let key_set = Ok(Some(Object { body, etag: String::new(), headers }));
        let plan =
            Plan::serve(&stack, keyring, &site, None, &Documents { key_set, discovery: Ok(None) });
        plan.documents.into_iter().find_map(|(_, step)| match step {
            Step::Put { key, body, .. } if key == "k" => {
                Some(KeySet::from_served(&body).unwrap().keys)
            }
            _ => None,
        })
    }

    #[test]
    fn a_restored_keyring_takes_nothing_from_the_key_set_but_revoked_keys() {
        let [old, new] = [(); 2].map(|()| TestKey::ec().public());
        let served = keyring("uid", 9, &[&old, &new]);
        let mut restored = keyring("uid", 3, &[&old]);
        assert_eq!(written(&served, &restored), None);
        restored.revoke([old.fingerprint().clone()], Timestamp::UNIX_EPOCH);
        assert_eq!(written(&served, &restored), Some(vec![new]));
    }

    #[test]
    fn a_key_set_that_only_claims_to_be_newer_is_repaired() {
        let [own, intruder] = [(); 2].map(|()| TestKey::ec().public());
        let forged = keyring("a guess", 99, &[&own, &intruder]);
        assert_eq!(written(&forged, &keyring("uid", 3, &[&own])), Some(vec![own.clone()]));
        assert_eq!(written(&keyring("uid", 2, &[&own]), &keyring("uid", 3, &[&own])), None);
    }
}
