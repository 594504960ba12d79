//! Keys in JSON (RFC 7517).

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use serde::ser::SerializeMap;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};
use serde_json::Value;

use super::asn1::CURVES;
use super::public::Numbers;
use super::{Entry, PublicKey, damaged, invalid};
use crate::{Problem, Result, text};

/// Takes the public numbers and the key ID from a JWK, and nothing else.
///
/// A key is skipped only for a value that is known. To skip it for a typing error would retire it.
pub(super) fn read(jwk: &Value) -> Result<Entry> {
    if !is_for_signatures(jwk)? {
        return Ok(Entry::Skipped("is not for signatures"));
    }
    let numbers = match &*word(&jwk["kty"]) {
        "RSA" => Numbers::rsa(&number(jwk, "n")?, &number(jwk, "e")?),
        "EC" if word(&jwk["crv"]) == "SECP256K1" => return Ok(Entry::Skipped("is on secp256k1")),
        "EC" => {
            let curve = CURVES.iter().find(|curve| curve.name == word(&jwk["crv"]));
            let curve = curve.ok_or_else(|| unknown("crv", "P-256, P-384 or P-521"))?;
            Numbers::ec(curve, &number(jwk, "x")?, &number(jwk, "y")?)?
        }
        "OCT" => return Ok(Entry::Skipped("is a symmetric key")),
        "OKP" | "AKP" => return Ok(Entry::Skipped("is neither RSA nor EC")),
        _ => return Err(unknown("kty", "RSA or EC")),
    };
    let key = PublicKey::new(numbers)?;
    match &*word(&jwk["alg"]) {
        alg if alg.is_empty() || alg == key.algorithm().as_str() => {}
        "RS384" | "RS512" | "PS256" | "PS384" | "PS512" => {
            return Ok(Entry::Skipped("is for an RSA algorithm other than RS256"));
        }
        _ => return Err(unknown("alg", key.algorithm().as_str())),
    }
    Ok(Entry::Key(match &jwk["kid"] {
        Value::String(kid) if !kid.is_empty() => key.with_kid(kid)?,
        Value::String(_) | Value::Null => key,
        _ => return Err(invalid("`kid` is not a string", "put it in quotes")),
    }))
}

/// What a sound signing key is for, even if [`read`] skips it.
pub(super) fn algorithm(jwk: &Value) -> Option<String> {
    match read(jwk).ok()? {
        Entry::Key(key) => Some(key.algorithm().to_string()),
        Entry::Skipped(_) if !is_for_signatures(jwk).ok()? => None,
        Entry::Skipped(_) if word(&jwk["crv"]) == "ED25519" => Some("EdDSA".to_owned()),
        Entry::Skipped(_) => (word(&jwk["kty"]) == "RSA").then(|| word(&jwk["alg"])),
    }
}

impl Serialize for PublicKey {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let (kty, curve, numbers) = match self.numbers() {
            Numbers::Rsa { n, e } => ("RSA", None, [("n", n), ("e", e)]),
            Numbers::Ec { curve, x, y } => ("EC", Some(curve.name), [("x", x), ("y", y)]),
        };
        // In the API server's order, so that the two key sets can be compared by eye.
        let mut jwk = serializer.serialize_map(None)?;
        jwk.serialize_entry("use", "sig")?;
        jwk.serialize_entry("kty", kty)?;
        jwk.serialize_entry("kid", self.kid())?;
        if let Some(curve) = curve {
            jwk.serialize_entry("crv", curve)?;
        }
        jwk.serialize_entry("alg", &self.algorithm())?;
        for (name, number) in numbers {
            jwk.serialize_entry(name, &BASE64_URL_SAFE_NO_PAD.encode(number))?;
        }
        jwk.end()
    }
}

impl<'de> Deserialize<'de> for PublicKey {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        match read(&Value::deserialize(deserializer)?).map_err(de::Error::custom)? {
            Entry::Key(key) => Ok(key),
            Entry::Skipped(why) => Err(de::Error::custom(format_args!("the key {why}"))),
        }
    }
}

fn is_for_signatures(jwk: &Value) -> Result<bool> {
    let alg = word(&jwk["alg"]);
    let encrypts = ["RSA-OAEP", "RSA1_5", "ECDH-"].iter().any(|family| alg.starts_with(family));
    let signs = |operation: &Value| matches!(&*word(operation), "SIGN" | "VERIFY");
    let may_sign =
        jwk["key_ops"].as_array().is_none_or(|all| all.is_empty() || all.iter().any(signs));
    match &*word(&jwk["use"]) {
        "" | "SIG" => Ok(may_sign && !encrypts),
        "ENC" => Ok(false),
        _ => Err(unknown("use", "sig or enc")),
    }
}

/// A member that holds one of a few words, in capitals. Empty if it is absent.
fn word(member: &Value) -> String {
    member.as_str().unwrap_or_default().trim().to_ascii_uppercase()
}

fn number(jwk: &Value, member: &str) -> Result<Vec<u8>> {
    let number = jwk[member].as_str().and_then(text::base64);
    number.ok_or_else(|| damaged(format!("`{member}` is missing or is not base64url")))
}

fn unknown(member: &str, expected: &str) -> Problem {
    invalid(format!("`{member}` is not {expected}"), "correct it, or remove that key from the file")
}
