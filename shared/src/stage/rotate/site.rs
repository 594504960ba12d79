//! Where an issuer's documents go, and whether anything is there already.

use std::collections::BTreeSet;

use headers::{CacheControl, Header, HeaderValue};
use keywell_model::keys::discovery::{DISCOVERY_PATH, KEY_SET_PATH, Pointers, object_key};
use keywell_model::keys::{Fingerprint, KeySet, PublicKey};
use keywell_model::stack::Stack;
use keywell_model::state::{Claim, Keyring, Site};
use keywell_model::{Name, Period, Problem, Reason, Result, text};

use crate::io::bucket::Object;

/// Where an issuer wants its documents, and on what terms.
pub(super) struct Search<'a> {
    pub issuer: &'a Name,
    pub path: &'a str,
    pub may_adopt: bool,
    /// The URL that the issuer is known to have, though its state is lost.
    pub former_url: Option<&'a str>,
}

/// A place for the documents, and what it holds.
#[derive(Debug, Clone)]
pub(crate) struct Location {
    pub url: String,
    pub site: Site,
    pub is_occupied: bool,
    pub keys: Vec<PublicKey>,
    pub revoked: BTreeSet<Fingerprint>,
    pub max_age: Option<Period>,
}

impl Location {
    /// Works out whose the documents at the standard place are, and where their key set lies.
    pub(super) fn judge(
        &mut self,
        stack: &Stack,
        search: &Search<'_>,
        discovery: Option<&Object>,
        key_set: Option<&Object>,
    ) -> Result<()> {
        let documents = discovery.into_iter().chain(key_set);
        let markers = Vec::from_iter(documents.filter_map(|object| object.headers.marker.as_ref()));
        if markers.iter().any(|&marker| *marker != stack.issuer_marker(search.issuer)) {
            let message = format!("another issuer or stack publishes {}", self.url);
            return Err(Problem::new(Reason::Claimed, message, "choose another `path`"));
        }
        self.is_occupied = discovery.is_some() || key_set.is_some();
        self.site.adopted = self.is_occupied && markers.is_empty();
        if self.site.adopted && !search.may_adopt && search.former_url.is_none() {
            return Err(Problem::new(
                Reason::Foreign,
                format!("documents that keywell did not write are already at {}", self.url),
                "set `adopt: true` to take them over with their keys, or choose another `path`",
            ));
        }
        if search.may_adopt && !self.is_occupied && search.former_url.is_none() {
            let Site { bucket, discovery_key, .. } = &self.site;
            return Err(Problem::new(
                Reason::NotFound,
                format!("there is nothing to adopt: the bucket {bucket} has no {discovery_key}"),
                "correct `path`, or make a stack with the documents' bucket as ExistingBucket; for a new issuer, remove `adopt`",
            ));
        }
        let has_own_url = self.site.adopted || search.former_url.is_some_and(|url| url != self.url);
        if has_own_url && let Some(discovery) = discovery {
            self.follow(stack, search.path, discovery)?;
        }
        Ok(())
    }

    pub(super) fn take_in(&mut self, key_set: Object) -> Result<()> {
        self.keys = if self.site.adopted {
            let subject = format!("cannot adopt {}", self.site.jwks_uri);
            take_over(&key_set).map_err(|problem| problem.about(subject))?
        } else {
            KeySet::from_served(&key_set.body).unwrap_or_default().keys
        };
        self.revoked = key_set.headers.revoked;
        self.max_age = key_set.headers.cache_control.as_deref().and_then(max_age);
        Ok(())
    }

    pub(super) fn standard(stack: &Stack, path: &str) -> Result<Self> {
        let bucket = &stack.public_bucket;
        if bucket.contains('.') && stack.base_url.starts_with(&format!("https://{bucket}.s3")) {
            return Err(Problem::new(
                Reason::InvalidStack,
                format!(
                    "S3's certificate cannot match {}, since the bucket's name has dots",
                    stack.base_url
                ),
                format!(
                    "set BaseUrl to {}/{bucket}, or to a CDN",
                    stack.base_url.replacen(&format!("{bucket}."), "", 1)
                ),
            ));
        }
        let key = |document| object_key(path, document);
        let site = Site {
            bucket: bucket.clone(),
            discovery_key: key(DISCOVERY_PATH),
            key_set_key: key(KEY_SET_PATH),
            jwks_uri: format!("{}/{}", stack.base_url, key(KEY_SET_PATH)),
            adopted: false,
        };
        let url = format!("{}/{path}", stack.base_url).trim_end_matches('/').to_owned();
        let (keys, revoked) = Default::default();
        Ok(Self { url, site, is_occupied: false, keys, revoked, max_age: None })
    }

    /// Keeps the issuer string and the key set's path of a document that someone else wrote.
    fn follow(&mut self, stack: &Stack, path: &str, discovery: &Object) -> Result<()> {
        let refuse = |why: &str| {
            let message = format!("cannot adopt {}: {why}", self.site.discovery_key);
            Problem::new(
                Reason::Foreign,
                message,
                "correct that document, `path` or the stack's BaseUrl",
            )
        };
        let text = text::decode(&discovery.body);
        let Pointers { issuer, jwks_uri } =
            serde_json::from_str(&text).map_err(|_| refuse("it has no `issuer` and `jwks_uri`"))?;
        let root = match issuer.trim_end_matches('/').strip_suffix(path) {
            Some(root) if issuer.starts_with("https://") => root,
            _ => return Err(refuse("its issuer is not an https URL that ends in the path")),
        };
        let roots = [root.trim_end_matches('/'), &stack.base_url];
        let key = roots.iter().find_map(|root| jwks_uri.strip_prefix(root)?.strip_prefix('/'));
        let key = key.filter(|key| {
            !key.is_empty() && !key.contains(['?', '#', '%']) && !key.ends_with(DISCOVERY_PATH)
        });
        self.site.key_set_key =
            key.ok_or_else(|| refuse("its `jwks_uri` is not an object in this bucket"))?.to_owned();
        self.site.jwks_uri = jwks_uri;
        self.url = issuer;
        Ok(())
    }
}

pub(super) fn claims(site: &Site) -> [Claim; 2] {
    [&site.discovery_key, &site.key_set_key].map(|key| Claim::path(&site.bucket, key))
}

fn take_over(key_set: &Object) -> Result<Vec<PublicKey>> {
    let keys = KeySet::take_over(&key_set.body)?.keys;
    if keys.len() > Keyring::MAX_KEYS {
        let message = format!("it has {} keys, and the limit is {}", keys.len(), Keyring::MAX_KEYS);
        let hint = "remove those that no longer sign";
        return Err(Problem::new(Reason::LimitExceeded, message, hint));
    }
    Ok(keys)
}

fn max_age(cache_control: &str) -> Option<Period> {
    let value = HeaderValue::from_str(cache_control).ok()?;
    let max_age = CacheControl::decode(&mut [&value].into_iter()).ok()?.max_age()?;
    // Through the parser, since a keyring with a longer period than it takes would not open again.
    format!("{}s", max_age.as_secs()).parse().ok()
}
