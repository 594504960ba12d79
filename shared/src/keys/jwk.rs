//! Keys in JSON (RFC 7517).

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use serde::ser::SerializeMap;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};
use serde_json::Value;

use super::public::{Curve, Numbers};
use super::{Entry, PublicKey, damaged, invalid, pem};
use crate::Result;

/// Takes the public numbers and the key ID from a JWK, and nothing else.
pub(super) fn read(jwk: &Value) -> Result<Entry> {
    if !is_for_signatures(jwk) {
        return Ok(Entry::Skipped("is not for signatures"));
    }
    let numbers = match text(jwk, "kty")? {
        "RSA" => Numbers::rsa(&number(jwk, "n")?, &number(jwk, "e")?),
        "EC" => {
            let name = text(jwk, "crv")?;
            let Some(curve) = Curve::ALL.into_iter().find(|curve| curve.name() == name) else {
                return Ok(Entry::Skipped("is not on P-256, P-384 or P-521"));
            };
            Numbers::ec(curve, &number(jwk, "x")?, &number(jwk, "y")?)?
        }
        "oct" => return Ok(Entry::Skipped("is a symmetric key")),
        _ => return Ok(Entry::Skipped("has a `kty` other than RSA or EC")),
    };
    let key = PublicKey::new(numbers)?;
    if jwk["alg"].as_str().is_some_and(|alg| !alg.is_empty() && alg != key.algorithm().as_str()) {
        return Ok(Entry::Skipped("has an `alg` other than RS256 or its curve's own"));
    }
    Ok(Entry::Key(match &jwk["kid"] {
        Value::String(kid) if !kid.is_empty() => key.with_kid(kid)?,
        Value::String(_) | Value::Null => key,
        _ => return Err(invalid("`kid` is not a string", "put it in quotes")),
    }))
}

impl Serialize for PublicKey {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let (kty, curve, numbers) = match self.numbers() {
            Numbers::Rsa { n, e } => ("RSA", None, [("n", n), ("e", e)]),
            Numbers::Ec { curve, x, y } => ("EC", Some(curve.name()), [("x", x), ("y", y)]),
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

fn is_for_signatures(jwk: &Value) -> bool {
    let signs = |operation: &Value| operation == "verify" || operation == "sign";
    jwk["use"].as_str().is_none_or(|usage| usage == "sig")
        && jwk["key_ops"].as_array().is_none_or(|all| all.is_empty() || all.iter().any(signs))
}

fn text<'a>(jwk: &'a Value, member: &str) -> Result<&'a str> {
    jwk[member].as_str().ok_or_else(|| damaged(format!("`{member}` is missing or is not a string")))
}

fn number(jwk: &Value, member: &str) -> Result<Vec<u8>> {
    pem::base64(text(jwk, member)?).ok_or_else(|| damaged(format!("`{member}` is not base64url")))
}
