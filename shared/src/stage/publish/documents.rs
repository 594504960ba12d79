//! The two documents: as the bucket holds them, and as a keyring would have them.

use keywell_model::Result;
use keywell_model::keys::discovery::{Pointers, discovery_document};
use keywell_model::keys::{Fingerprint, KeySet, PublicKey};
use keywell_model::stack::Stack;
use keywell_model::state::{Keyring, Site, encode};

use crate::io::bucket::{Headers, Object};

#[derive(Clone)]
pub(crate) struct Documents {
    pub key_set: Result<Option<Object>>,
    pub discovery: Result<Option<Object>>,
}

impl Documents {
    /// The revocations that the key set itself remembers.
    pub(super) fn revoked(&self) -> impl Iterator<Item = Fingerprint> {
        self.key_set.iter().flatten().flat_map(|object| object.headers.revoked.iter().cloned())
    }

    /// `None` if the key set could not be read.
    pub(super) fn stored_keys(&self) -> Option<Vec<PublicKey>> {
        let object = self.key_set.as_ref().ok()?.as_ref();
        let key_set = object.and_then(|object| KeySet::from_served(&object.body).ok());
        Some(key_set.unwrap_or_default().keys)
    }
}

#[derive(Debug)]
pub(crate) struct Put {
    pub key: String,
    pub body: Vec<u8>,
    pub headers: Headers,
    /// The ETag of the object that is there.
    pub replaces: Option<String>,
}

pub(super) fn key_set(stack: &Stack, keyring: &Keyring, site: &Site, keys: Vec<PublicKey>) -> Put {
    let mut body = encode(&KeySet { keys });
    // An ETag is a hash of the bytes. A blank line for each revocation makes it one that no
    // earlier run has seen, so a delayed write of the revoked key fails its `If-Match`.
    body.resize(body.len() + keyring.revoked.len(), b'\n');
    let revoked = keyring.latest_revocations(Headers::MAX_REVOKED);
    let stamp = Some(keyring.stamp(keyring.generation, &body));
    let headers = Headers { revoked, stamp, ..headers(stack, keyring, site) };
    Put { key: site.key_set_key.clone(), body, headers, replaces: None }
}

pub(super) fn discovery(stack: &Stack, keyring: &Keyring, site: &Site, keys: &[PublicKey]) -> Put {
    let issuer = keyring.url.clone().unwrap_or_default();
    let pointers = Pointers { issuer, jwks_uri: site.jwks_uri.clone() };
    let body = encode(&discovery_document(&pointers, keys));
    let headers = headers(stack, keyring, site);
    Put { key: site.discovery_key.clone(), body, headers, replaces: None }
}

/// The write that takes revoked keys out of the key set `current`, and changes no other key.
pub(super) fn revocation(
    stack: &Stack,
    keyring: &Keyring,
    site: &Site,
    current: &Object,
) -> Option<Put> {
    let mut keys = KeySet::from_served(&current.body).ok()?.keys;
    let is_exposed = exposes_revoked_key(keyring, Some(&keys));
    keys.retain(|key| !keyring.revoked.contains_key(key.fingerprint()));
    let Put { key, body, mut headers, .. } = key_set(stack, keyring, site, keys);
    // Even with no key to take out, the write fences off a slow run that is about to add one.
    let is_news = !headers.revoked.is_subset(&current.headers.revoked);
    let is_due = is_exposed || (is_news && !site.may_rely_on_acls());
    let generation = keyring.generation.max(current.generation(keyring));
    headers.stamp = Some(keyring.stamp(generation, &body));
    let room = Headers::MAX_REVOKED - headers.revoked.len();
    let earlier = &current.headers.revoked - &headers.revoked;
    headers.revoked.extend(earlier.into_iter().take(room));
    is_due.then_some(Put { key, body, headers, replaces: Some(current.etag.clone()) })
}

/// Whether the bucket, holding the keys `stored` if those are known, may serve a revoked one.
pub(super) fn exposes_revoked_key(keyring: &Keyring, stored: Option<&[PublicKey]>) -> bool {
    match stored {
        Some(keys) => keys.iter().any(|key| keyring.revoked.contains_key(key.fingerprint())),
        None => !keyring.revoked.is_empty(),
    }
}

pub(super) fn describe(site: &Site, key: &str) -> String {
    format!("document s3://{}/{key}", site.bucket)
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
