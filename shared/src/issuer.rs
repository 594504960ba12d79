//! An issuer's two documents: how they are written, and how a verifier finds them.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use crate::http::{Http, Method, Repeat, Reply, StatusCode, check_private_channel};
use crate::keys::{Algorithm, KeySet, PublicKey};
use crate::preview::join;
use crate::problem::one_line;
use crate::state::Keyring;
use crate::{Problem, Reason, Result};

pub const DISCOVERY_PATH: &str = ".well-known/openid-configuration";
pub const KEY_SET_PATH: &str = "openid/v1/jwks";
/// An API server answers 406 unless the second type is offered.
pub const ACCEPT: &str = "application/json, application/jwk-set+json";

pub fn discovery_url(issuer: &str) -> String {
    format!("{}/{DISCOVERY_PATH}", issuer.trim_end_matches('/'))
}

/// The values of `path` that could have led to this URL under some base, longest first.
pub(crate) fn possible_paths(url: &str) -> impl Iterator<Item = &str> {
    let address = url.trim_start_matches("https://").trim_end_matches('/');
    address.match_indices('/').map(|(slash, _)| &address[slash + 1..]).chain([""])
}

/// Where an issuer with this `path` has a document in the public bucket.
pub(crate) fn object_key(path: &str, document: &str) -> String {
    if path.is_empty() { document.to_owned() } else { format!("{path}/{document}") }
}

/// The two members of a discovery document that lead a verifier to the keys.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Pointers {
    pub issuer: String,
    pub jwks_uri: String,
}

/// The discovery document, with the members that AWS STS is known to accept.
pub(crate) fn discovery_document(pointers: &Pointers, keys: &[PublicKey]) -> serde_json::Value {
    // The specification requires RS256, whatever the keys are.
    let algorithms = keys.iter().map(PublicKey::algorithm).chain([Algorithm::Rs256]);
    let algorithms: BTreeSet<_> = algorithms.map(|algorithm| algorithm.to_string()).collect();
    serde_json::json!({
        "issuer": pointers.issuer,
        "jwks_uri": pointers.jwks_uri,
        "response_types_supported": ["id_token"],
        "subject_types_supported": ["public"],
        "id_token_signing_alg_values_supported": algorithms,
        "claims_supported": ["aud", "exp", "iat", "iss", "sub"],
    })
}

/// Fetches an issuer's keys as a verifier does: anonymously, through `jwks_uri`.
pub(crate) async fn fetch(http: &Http, issuer: &str) -> Result<KeySet> {
    let url = discovery_url(issuer);
    let Pointers { issuer: served, jwks_uri } =
        get(http, &url).await?.json().map_err(|_| not_served(&url, "no discovery document"))?;
    if served != issuer {
        let what = format!("the issuer `{}`, not `{issuer}`", one_line(&served, 300));
        return Err(not_served(&url, what).with_hint("the two must be the same to the letter"));
    }
    let without_query = jwks_uri.split('?').next().unwrap_or_default();
    // Plain http passes on loopback, where a stranger's document must not be able to point.
    if !jwks_uri.starts_with("https://") || check_private_channel(without_query).is_err() {
        return Err(not_served(&url, "a `jwks_uri` that is not a plain https address"));
    }
    let reply = get(http, &jwks_uri).await?;
    KeySet::from_served(&reply.body).map_err(|_| not_served(&jwks_uri, "no key set"))
}

/// Checks that the public URL serves what the keyring says, and returns the keys that it serves.
pub(crate) async fn verify(http: &Http, keyring: &Keyring) -> Result<KeySet> {
    let url = keyring
        .url
        .as_deref()
        .filter(|_| keyring.pinned || keyring.site.is_none())
        .ok_or_else(no_keys)?;
    if keyring.manifest.is_none() && keyring.site.is_none() {
        return Err(documents_lost());
    }
    let served = fetch(http, url).await?;
    if keyring.site.is_some() {
        let missing = keyring.public_keys().filter(|key| !served.keys.contains(key));
        let surplus = served.keys.iter().filter(|&key| keyring.public_keys().all(|k| k != key));
        let differing: BTreeSet<_> = missing.chain(surplus).map(PublicKey::kid).collect();
        if !differing.is_empty() {
            return Err(not_served(url, format!("a key set that differs in {}", join(differing))));
        }
    }
    if served.keys.is_empty() {
        let hint = "give the issuer a key that is not revoked";
        return Err(Problem::new(Reason::NoKeys, format!("{url} serves no usable key"), hint));
    }
    Ok(served)
}

pub(crate) fn documents_lost() -> Problem {
    Problem::new(
        Reason::NoManifest,
        "the state was lost, and with no valid manifest keywell cannot find the documents",
        "apply the issuer's manifest; until then no revocation takes effect",
    )
}

pub(crate) fn no_keys() -> Problem {
    Problem::new(
        Reason::NoKeys,
        "nothing is published until the issuer has a key",
        "upload the cluster's public keys with `keywell keys push`",
    )
}

async fn get(http: &Http, url: &str) -> Result<Reply> {
    let request = http.request(Method::GET, url).header("accept", ACCEPT);
    let reply = http.send(request, Repeat::Safe).await?;
    let message = format!("an anonymous GET of {url} answers {}", reply.status);
    match reply.status {
        StatusCode::OK => Ok(reply),
        StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN => Err(Problem::new(
            Reason::NotPublic,
            message,
            "let anyone read it; S3 also answers 403 for an object that does not exist",
        )),
        _ if reply.is_passing_fault() => {
            Err(Problem::new(Reason::Unavailable, message, "the next run tries again"))
        }
        _ => Err(Problem::new(
            Reason::NotServed,
            message,
            "check the issuer's URL and the stack's BaseUrl; verifiers follow no redirect",
        )),
    }
}

fn not_served(url: &str, what: impl std::fmt::Display) -> Problem {
    Problem::new(
        Reason::NotServed,
        format!("{url} serves {what}"),
        "check that the URL leads to the right place; a CDN's copy has to expire or be purged",
    )
}
