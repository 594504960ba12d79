//! An issuer's two documents: how they are written, and where a verifier finds them.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::{Algorithm, PublicKey};
use crate::{Problem, Reason};

pub const DISCOVERY_PATH: &str = ".well-known/openid-configuration";
pub const KEY_SET_PATH: &str = "openid/v1/jwks";
/// An API server answers 406 unless the second type is offered.
pub const ACCEPT: &str = "application/json, application/jwk-set+json";

pub fn discovery_url(issuer: &str) -> String {
    format!("{}/{DISCOVERY_PATH}", issuer.trim_end_matches('/'))
}

/// The values of `path` that could have led to this URL under some base, longest first.
pub fn possible_paths(url: &str) -> impl Iterator<Item = &str> {
    let address = url.trim_start_matches("https://").trim_end_matches('/');
    address.match_indices('/').map(|(slash, _)| &address[slash + 1..]).chain([""])
}

/// Where an issuer with this `path` has a document in the public bucket.
pub fn object_key(path: &str, document: &str) -> String {
    if path.is_empty() { document.to_owned() } else { format!("{path}/{document}") }
}

/// The two members of a discovery document that lead a verifier to the keys.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Pointers {
    pub issuer: String,
    pub jwks_uri: String,
}

/// The discovery document, with the members that AWS STS is known to accept.
pub fn discovery_document(pointers: &Pointers, keys: &[PublicKey]) -> serde_json::Value {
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

pub fn documents_lost() -> Problem {
    Problem::new(
        Reason::NoManifest,
        "the state was lost, and with no valid manifest keywell cannot find the documents",
        "apply the issuer's manifest; until then no revocation takes effect",
    )
}

pub fn no_keys() -> Problem {
    Problem::new(
        Reason::NoKeys,
        "nothing is published until the issuer has a key",
        "upload the cluster's public keys with `keywell keys push`",
    )
}
