//! Where an issuer's documents go, and whether anything is there already.

use std::collections::BTreeSet;

use keywell_model::keys::discovery::{DISCOVERY_PATH, KEY_SET_PATH, Pointers, object_key};
use keywell_model::keys::{Fingerprint, KeySet, PublicKey};
use keywell_model::stack::Stack;
use keywell_model::state::{Claim, Site};
use keywell_model::{Name, Period, Problem, Reason, Result, text};

use super::schedule::MAX_KEYS;
use crate::io::store::{Bucket, Object};

/// A place for the documents, and what it holds.
#[derive(Debug, Clone)]
pub(super) struct Location {
    pub url: String,
    pub site: Site,
    pub is_occupied: bool,
    pub keys: Vec<PublicKey>,
    pub revoked: BTreeSet<Fingerprint>,
    pub max_age: Option<Period>,
}

impl Location {
    /// `former_url` is the URL that the issuer is known to have, though its state is lost.
    pub(super) async fn observe(
        bucket: &Bucket,
        stack: &Stack,
        issuer: &Name,
        path: &str,
        may_adopt: bool,
        former_url: Option<&str>,
    ) -> Result<Self> {
        let mut location = Self::standard(stack, path)?;
        let Site { discovery_key, key_set_key, .. } = &location.site;
        let (discovery, mut key_set) =
            tokio::try_join!(bucket.get(discovery_key), bucket.get(key_set_key))?;

        let marker = stack.issuer_marker(issuer);
        let markers = || {
            [&discovery, &key_set]
                .into_iter()
                .flatten()
                .map(|object| object.headers.marker.as_ref())
        };
        if markers().flatten().any(|found| *found != marker) {
            let message = format!("another issuer or stack publishes {}", location.url);
            return Err(Problem::new(Reason::Claimed, message, "choose another `path`"));
        }
        location.is_occupied = markers().count() > 0;
        if location.is_occupied && markers().flatten().count() == 0 {
            if !may_adopt && former_url.is_none() {
                return Err(Problem::new(
                    Reason::Foreign,
                    format!("documents that keywell did not write are already at {}", location.url),
                    "set `adopt: true` to take them over with their keys, or choose another `path`",
                ));
            }
            location.site.adopted = true;
        }
        let has_own_url =
            location.site.adopted || former_url.is_some_and(|url| url != location.url);
        if let Some(discovery) = discovery.filter(|_| has_own_url) {
            location.follow(stack, path, &discovery)?;
            key_set = bucket.get(&location.site.key_set_key).await?;
        }
        if let Some(object) = key_set {
            location.keys = if location.site.adopted {
                take_over(&object).map_err(|problem| {
                    problem.about(format_args!("cannot adopt {}", location.site.jwks_uri))
                })?
            } else {
                KeySet::from_served(&object.body).unwrap_or_default().keys
            };
            location.revoked = object.headers.revoked;
            location.max_age = object.headers.cache_control.as_deref().and_then(max_age);
        }
        Ok(location)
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
        let root = issuer
            .trim_end_matches('/')
            .strip_suffix(path)
            .filter(|_| issuer.starts_with("https://"));
        let root =
            root.ok_or_else(|| refuse("its issuer is not an https URL that ends in the path"))?;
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
    if keys.len() > MAX_KEYS {
        let message = format!("it has {} keys, and the limit is {MAX_KEYS}", keys.len());
        return Err(Problem::new(
            Reason::LimitExceeded,
            message,
            "remove those that no longer sign",
        ));
    }
    Ok(keys)
}

fn max_age(cache_control: &str) -> Option<Period> {
    let seconds = cache_control.split(',').find_map(|part| part.trim().strip_prefix("max-age="))?;
    format!("{seconds}s").parse().ok()
}
