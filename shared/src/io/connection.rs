//! The SecureString parameters that hold an address together with its credential.

use keywell_model::{Problem, Reason, Result};
use secrecy::{ExposeSecret, SecretString};
use serde::de::DeserializeOwned;
use serde::{Serialize, Serializer};
use serde_json::Value;

/// Whether either kind of connection has a credential. JSON that cannot be read may have one.
pub fn holds_secret(json: &str) -> bool {
    let has_none = |members: serde_json::Map<_, _>| {
        ["token", "clientSecret"].iter().all(|&name| members.get(name).is_none_or(Value::is_null))
    };
    !parse(json, "its fields").is_ok_and(has_none)
}

pub(crate) fn parse<T: DeserializeOwned>(json: &str, fields: &str) -> Result<T> {
    // serde's own message can quote the secret.
    serde_json::from_str(json.trim_start_matches('\u{feff}')).map_err(|error| {
        Problem::new(
            Reason::InvalidConnection,
            format!("its JSON is wrong at line {}, column {}", error.line(), error.column()),
            format!("store a JSON object with {fields}, or run `keywell connect`"),
        )
    })
}

/// For a member named `token` or `clientSecret`: [`holds_secret`] knows no other.
pub(crate) fn expose<S: Serializer>(
    secret: &Option<SecretString>,
    serializer: S,
) -> Result<S::Ok, S::Error> {
    secret.as_ref().map(ExposeSecret::expose_secret).serialize(serializer)
}
