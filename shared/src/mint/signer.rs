//! Signing a JWT with KMS.

use aws_lc_rs::digest::{SHA256, digest};
use aws_sdk_kms::primitives::Blob;
use aws_sdk_kms::types::{MessageType, SigningAlgorithmSpec};
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use der::asn1::UintRef;
use der::{Decode, Sequence};
use keywell_model::keys::Algorithm;
use keywell_model::state::Keyring;
use keywell_model::{Problem, Reason, Result};
use serde_json::{Value, json};

use crate::io::sdk::SdkResult;

/// The length of each half of an ES256 signature.
const P256_BYTES: usize = 32;

/// A JWT with these claims, signed by the keyring's current key.
pub(super) async fn sign(
    kms: &aws_sdk_kms::Client,
    keyring: &Keyring,
    claims: &Value,
) -> Result<String> {
    let (key, arn) = keyring.signer().ok_or_else(|| {
        let hint =
            "a key signs once it has been served for `publishAhead`: see `keywell keys list`";
        Problem::new(Reason::NoKeys, "no key is ready to sign", hint)
    })?;
    let header = json!({"alg": key.algorithm(), "kid": key.kid(), "typ": "JWT"});
    let message =
        [&header, claims].map(|part| BASE64_URL_SAFE_NO_PAD.encode(part.to_string())).join(".");

    let is_rsa = key.algorithm() == Algorithm::Rs256;
    let algorithm = if is_rsa {
        SigningAlgorithmSpec::RsassaPkcs1V15Sha256
    } else {
        SigningAlgorithmSpec::EcdsaSha256
    };
    let reply = kms
        .sign()
        .key_id(arn)
        .signing_algorithm(algorithm)
        .message_type(MessageType::Digest)
        .message(Blob::new(digest(&SHA256, message.as_bytes()).as_ref()))
        .send()
        .await
        .or_cannot(format_args!("sign with {arn}"))?;

    let signature = reply.signature.map(Blob::into_inner);
    let signature = if is_rsa { signature } else { signature.as_deref().and_then(fixed_width) };
    match signature.filter(|signature| key.verify(message.as_bytes(), signature)) {
        Some(signature) => Ok(format!("{message}.{}", BASE64_URL_SAFE_NO_PAD.encode(signature))),
        None => Err(Problem::new(
            Reason::CorruptState,
            format!("a signature by {arn} does not match the published key {}", key.kid()),
            "revoke that key with `keywell keys revoke`",
        )),
    }
}

/// KMS gives ECDSA's two numbers in DER, and a JWS wants them side by side at full width.
fn fixed_width(der: &[u8]) -> Option<Vec<u8>> {
    #[derive(Sequence)]
    struct Numbers<'a> {
        r: UintRef<'a>,
        s: UintRef<'a>,
    }
    let Numbers { r, s } = Numbers::from_der(der).ok()?;
    let mut signature = Vec::new();
    for number in [r, s] {
        signature.extend(std::iter::repeat_n(0, P256_BYTES.checked_sub(number.as_bytes().len())?));
        signature.extend(number.as_bytes());
    }
    Some(signature)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn short_and_sign_padded_numbers_get_the_full_width() {
        let der = [&[0x30, 38, 2, 1, 7, 2, 33, 0][..], &[0xff; 32]].concat();
        assert_eq!(fixed_width(&der).unwrap(), [&[0; 31][..], &[7], &[0xff; 32]].concat());
        assert_eq!(fixed_width(&der[..20]), None);
    }
}
