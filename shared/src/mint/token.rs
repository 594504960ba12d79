//! The token that a caller presents.

use jsonwebtoken::errors::ErrorKind;
use jsonwebtoken::{Algorithm, DecodingKey, Validation, dangerous};
use serde::Deserialize;
use serde_json::{Value, json};

use super::request::Refusal;
use crate::keys::PublicKey;
use crate::problem::one_line;

/// A fresh token from a cluster whose clock runs ahead has its `nbf` in the future.
const CLOCK_SKEW_SECONDS: u64 = 30;

/// A JWT that is not yet verified. No `Debug`: it is a credential.
pub(super) struct Presented<'a> {
    token: &'a str,
    algorithm: Algorithm,
    kid: Option<String>,
    /// Good only for choosing among the issuers that the rules name.
    pub claimed_issuer: String,
}

impl<'a> Presented<'a> {
    pub(super) fn parse(token: &'a str) -> Result<Self, Refusal> {
        #[derive(Deserialize)]
        struct Claims {
            iss: String,
        }
        let jsonwebtoken::TokenData { header, claims } =
            dangerous::insecure_decode::<Claims>(token)
                .map_err(|_| Refusal::token("it is not a signed JWT with an `iss`"))?;
        if !matches!(header.alg, Algorithm::RS256 | Algorithm::ES256 | Algorithm::ES384) {
            return Err(Refusal::token("its `alg` is not RS256, ES256 or ES384"));
        }
        if header.crit.is_some() {
            return Err(Refusal::token("it has a critical header extension"));
        }
        Ok(Self { token, algorithm: header.alg, kid: header.kid, claimed_issuer: claims.iss })
    }

    /// The key that the token names. A token that names none needs an issuer with just one.
    pub(super) fn key_among<'k>(&self, keys: &'k [PublicKey]) -> Option<&'k PublicKey> {
        let key = match (&self.kid, keys) {
            (None, [only]) => Some(only),
            (None, _) => None,
            (Some(kid), _) => keys.iter().find(|key| key.kid() == kid),
        };
        key.filter(|key| key.algorithm().as_str().parse() == Ok(self.algorithm))
    }

    pub(super) fn unknown_key(&self) -> Refusal {
        let kid = one_line(self.kid.as_deref().unwrap_or_default(), 100);
        Refusal::Token(format!("its issuer has no {:?} key with the ID `{kid}`", self.algorithm))
    }

    /// The claims, if `key` signed them, they are for `audience`, and they are valid right now.
    pub(super) fn verify(&self, key: &PublicKey, audience: &str) -> Result<Value, Refusal> {
        let mut validation = Validation::new(self.algorithm);
        validation.set_required_spec_claims(&["aud", "exp"]);
        validation.set_audience(&[audience]);
        validation.validate_nbf = true;
        validation.leeway = CLOCK_SKEW_SECONDS;
        // Takes the leeway off `exp` again, along with the second of `exp` itself.
        validation.reject_tokens_expiring_in_less_than = CLOCK_SKEW_SECONDS + 1;

        let jwk = serde_json::from_value(json!(key)).map_err(Refusal::token)?;
        let verified = DecodingKey::from_jwk(&jwk)
            .and_then(|key| jsonwebtoken::decode(self.token, &key, &validation));
        verified.map(|token| token.claims).map_err(|error| match error.kind() {
            ErrorKind::InvalidSignature => Refusal::token("its signature is wrong"),
            ErrorKind::ExpiredSignature => Refusal::token("it has expired"),
            ErrorKind::ImmatureSignature => Refusal::token("its `nbf` is in the future"),
            ErrorKind::InvalidAudience => Refusal::Token(format!("its audience is not {audience}")),
            ErrorKind::MissingRequiredClaim(claim) => {
                Refusal::Token(format!("it has no `{claim}`"))
            }
            _ => Refusal::token("it is malformed"),
        })
    }
}
