//! A key that lives in memory alone, so that nothing a killed run leaves behind can be used.

use std::rc::Rc;

use aws_lc_rs::encoding::AsDer;
use aws_lc_rs::rand::SystemRandom;
use aws_lc_rs::rsa::{KeyPair, KeySize};
use aws_lc_rs::signature::{KeyPair as _, RSA_PKCS1_SHA256};
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use jiff::Timestamp;
use keywell_model::keys::{KeySet, PublicKey};
use keywell_model::{Problem, Reason, Result};
use secrecy::SecretString;
use serde_json::json;

use crate::base::{ClusterId, Keys};
use crate::client::Source;

const LIFETIME_SECONDS: i64 = 600;
/// For a party whose clock is behind this machine's.
const BACKDATED_SECONDS: i64 = 60;

/// RS256, which every party takes.
#[derive(Clone)]
pub(super) struct Signer {
    private: Rc<KeyPair>,
    /// The key that its tokens name.
    pub public: PublicKey,
}

impl Signer {
    pub(super) fn generate() -> Result<Self> {
        let private = KeyPair::generate(KeySize::Rsa2048).map_err(unusable)?;
        let public =
            PublicKey::from_spki_der(private.public_key().as_der().map_err(unusable)?.as_ref())?;
        Ok(Self { private: Rc::new(private), public })
    }

    /// Names this key, and signs with another.
    pub(super) fn forgery(&self) -> Result<Self> {
        Ok(Self { public: self.public.clone(), ..Self::generate()? })
    }

    pub(super) fn source(&self, name: &str) -> Source {
        let keys =
            Keys { set: KeySet { keys: vec![self.public.clone()] }, cluster: ClusterId::default() };
        Source { name: name.to_owned(), keys, replace: false }
    }

    pub(super) fn token(
        &self,
        issuer: &str,
        subject: &str,
        audience: &str,
    ) -> Result<SecretString> {
        let since = Timestamp::now().as_second() - BACKDATED_SECONDS;
        let header = json!({"alg": "RS256", "typ": "JWT", "kid": self.public.kid()});
        let claims = json!({"iss": issuer, "sub": subject, "aud": audience, "iat": since, "nbf": since, "exp": since + LIFETIME_SECONDS});
        let signed =
            [header, claims].map(|part| BASE64_URL_SAFE_NO_PAD.encode(part.to_string())).join(".");
        let mut signature = vec![0; self.private.public_modulus_len()];
        self.private
            .sign(&RSA_PKCS1_SHA256, &SystemRandom::new(), signed.as_bytes(), &mut signature)
            .map_err(unusable)?;
        Ok(format!("{signed}.{}", BASE64_URL_SAFE_NO_PAD.encode(signature)).into())
    }
}

fn unusable(_: aws_lc_rs::error::Unspecified) -> Problem {
    Problem::new(
        Reason::Refused,
        "this machine cannot make or use an RSA key",
        "run the test on another",
    )
}
