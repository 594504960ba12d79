//! What the unit tests share: a sound token, and the key that signs it.

use std::sync::LazyLock;
use std::time::Duration;

use aws_lc_rs::rand::SystemRandom;
use aws_lc_rs::signature::{ECDSA_P256_SHA256_FIXED_SIGNING, EcdsaKeyPair, KeyPair};
use base64::prelude::{BASE64_URL_SAFE_NO_PAD as BASE64, Engine};
use jiff::Timestamp;
use keywell_shared::io::http::Reply;
use serde_json::{Value, json};

use super::check::{Check, Outcome};
use super::fetch::Fetched;
use super::token::Token;

pub(super) const ISSUER: &str = "https://id.example/home";
pub(super) const SUBJECT: &str = "system:serviceaccount:crossplane:provider-terraform-bb61cbfc5270";
pub(super) const NOW: i64 = 1_800_000_000;

static SIGNER: LazyLock<EcdsaKeyPair> = LazyLock::new(new_key);

pub(super) fn now() -> Timestamp {
    Timestamp::from_second(NOW).unwrap()
}

pub(super) fn token(claims: Value) -> Token {
    token_with(json!({}), claims)
}

/// A sound token, with these changes to its header and claims.
pub(super) fn token_with(header: Value, claims: Value) -> Token {
    let sound = json!({"iss": ISSUER, "sub": SUBJECT, "aud": ["sts.amazonaws.com"], "iat": NOW, "exp": NOW + 600});
    let parts = [changed(json!({"alg": "ES256", "kid": "a"}), header), changed(sound, claims)];
    let message = parts.map(|part| BASE64.encode(part.to_string())).join(".");
    let signature = SIGNER.sign(&SystemRandom::new(), message.as_bytes()).unwrap();
    Token::parse(format!("{message}.{}", BASE64.encode(signature))).unwrap()
}

/// The key that signs the tokens, with these changes.
pub(super) fn signing_jwk(changes: Value) -> Value {
    changed(jwk(&SIGNER, "a"), changes)
}

pub(super) fn other_jwk(kid: &str) -> Value {
    jwk(&new_key(), kid)
}

pub(super) fn canned(url: &str, status: u16, headers: &[(&str, &str)], body: &[u8]) -> Fetched {
    let header = |(name, value): &(&str, &str)| (name.parse().unwrap(), value.parse().unwrap());
    let headers = headers.iter().map(header).collect();
    let reply = Reply { status: status.try_into().unwrap(), headers, body: body.to_vec() };
    Fetched { url: url.to_owned(), reply: Ok(reply), took: Duration::ZERO }
}

/// Sets members of an object. `null` removes one.
pub(super) fn changed(mut object: Value, changes: Value) -> Value {
    let members = object.as_object_mut().unwrap();
    members.extend(changes.as_object().unwrap().clone());
    members.retain(|_, value| !value.is_null());
    object
}

/// The checks that did not simply pass, as text.
pub(super) fn findings(checks: impl IntoIterator<Item = Check>) -> String {
    let findings = checks.into_iter().filter(|check| check.outcome != Outcome::Pass);
    let describe = |Check { name, outcome, message, hint, .. }| {
        format!("{outcome:?} {name}: {message}\n  {hint}\n")
    };
    findings.map(describe).collect()
}

fn new_key() -> EcdsaKeyPair {
    EcdsaKeyPair::generate(&ECDSA_P256_SHA256_FIXED_SIGNING).unwrap()
}

fn jwk(key: &EcdsaKeyPair, kid: &str) -> Value {
    let (x, y) = key.public_key().as_ref()[1..].split_at(32);
    json!({"kty": "EC", "crv": "P-256", "kid": kid, "x": BASE64.encode(x), "y": BASE64.encode(y)})
}
