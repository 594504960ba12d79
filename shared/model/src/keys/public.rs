//! A public key that is fit to publish.

use aws_lc_rs::signature::{self, ParsedPublicKey, UnparsedPublicKey, VerificationAlgorithm};

use super::asn1::{self, Curve};
use super::{Algorithm, Fingerprint, damaged, invalid};
use crate::Result;

/// An RSA or EC public key with its key ID. It serializes as exactly the JWK that is published.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct PublicKey {
    kid: String,
    fingerprint: Fingerprint,
    numbers: Numbers,
    spki_der: Vec<u8>,
}

impl PublicKey {
    /// The longest key ID that Kubernetes takes from an external signer.
    const MAX_KID_BYTES: usize = 1024;

    /// Reads a SubjectPublicKeyInfo, as KMS returns it. The key ID is the fingerprint.
    pub fn from_spki_der(der: &[u8]) -> Result<Self> {
        Self::new(asn1::spki(der)?)
    }

    pub fn kid(&self) -> &str {
        &self.kid
    }

    pub fn fingerprint(&self) -> &Fingerprint {
        &self.fingerprint
    }

    pub fn spki_der(&self) -> &[u8] {
        &self.spki_der
    }

    pub fn algorithm(&self) -> Algorithm {
        match self.numbers {
            Numbers::Rsa { .. } => Algorithm::Rs256,
            Numbers::Ec { curve, .. } => curve.algorithm,
        }
    }

    /// Whether this key, under its own algorithm, signed `message`.
    pub fn verify(&self, message: &[u8], jws_signature: &[u8]) -> bool {
        let key = UnparsedPublicKey::new(verifier(self.algorithm()), &self.spki_der);
        key.verify(message, jws_signature).is_ok()
    }

    pub(super) fn new(numbers: Numbers) -> Result<Self> {
        // Encoded anew, so that a key has one fingerprint however its file spelled it.
        let spki_der = asn1::encode_spki(&numbers).map_err(|_| damaged("the key is malformed"))?;
        match &numbers {
            Numbers::Rsa { n, e } => check_rsa(n, e)?,
            Numbers::Ec { curve, .. } => {
                ParsedPublicKey::new(verifier(curve.algorithm), &spki_der)
                    .map_err(|_| damaged("the EC key is not a point on its curve"))?;
            }
        }
        let fingerprint = Fingerprint::of(&spki_der);
        Ok(Self { kid: fingerprint.to_string(), fingerprint, numbers, spki_der })
    }

    pub(super) fn with_kid(self, kid: &str) -> Result<Self> {
        let unprintable = |c: char| c.is_control() || c == char::REPLACEMENT_CHARACTER;
        if kid.len() > Self::MAX_KID_BYTES || kid.contains(unprintable) {
            return Err(invalid(
                "`kid` is too long or is not printable UTF-8",
                format!("use a key ID of up to {} printable characters", Self::MAX_KID_BYTES),
            ));
        }
        Ok(Self { kid: kid.to_owned(), ..self })
    }

    pub(super) fn numbers(&self) -> &Numbers {
        &self.numbers
    }
}

/// A key's big-endian numbers, in the widths that RFC 7518 prescribes.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) enum Numbers {
    Rsa { n: Vec<u8>, e: Vec<u8> },
    Ec { curve: &'static Curve, x: Vec<u8>, y: Vec<u8> },
}

impl Numbers {
    pub(super) fn rsa(n: &[u8], e: &[u8]) -> Self {
        Self::Rsa { n: unpadded(n).to_vec(), e: unpadded(e).to_vec() }
    }

    /// Some libraries drop a coordinate's leading zeros, and others add one.
    pub(super) fn ec(curve: &'static Curve, x: &[u8], y: &[u8]) -> Result<Self> {
        let padded = |number| {
            let number = unpadded(number);
            match curve.width.checked_sub(number.len()) {
                Some(zeros) => Ok([&vec![0; zeros], number].concat()),
                None => Err(damaged("the EC key is too long for its curve")),
            }
        };
        Ok(Self::Ec { curve, x: padded(x)?, y: padded(y)? })
    }
}

fn verifier(algorithm: Algorithm) -> &'static dyn VerificationAlgorithm {
    match algorithm {
        Algorithm::Rs256 => &signature::RSA_PKCS1_2048_8192_SHA256,
        Algorithm::Es256 => &signature::ECDSA_P256_SHA256_FIXED,
        Algorithm::Es384 => &signature::ECDSA_P384_SHA384_FIXED,
        Algorithm::Es512 => &signature::ECDSA_P521_SHA512_FIXED,
    }
}

fn check_rsa(n: &[u8], e: &[u8]) -> Result<()> {
    let bits = n.first().map_or(0, |top| n.len() * 8 - top.leading_zeros() as usize);
    if !(2048..=8192).contains(&bits) {
        return Err(invalid(
            format!("the RSA key has {bits} bits"),
            "verifiers take 2048 to 8192 bits: make a new key, or copy this one again if it is cut",
        ));
    }
    let is_odd = |number: &[u8]| number.last().is_some_and(|low| low % 2 == 1);
    // With an exponent of 1, anyone can sign.
    if !is_odd(n) || !is_odd(e) || e == [1] || e.len() > 4 {
        return Err(damaged("the RSA key's modulus or exponent is impossible"));
    }
    Ok(())
}

fn unpadded(number: &[u8]) -> &[u8] {
    &number[number.iter().take_while(|&&byte| byte == 0).count()..]
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::keys::testing::TestKey;

    #[test]
    fn a_key_verifies_its_own_signatures_only() {
        for algorithm in [Algorithm::Rs256, Algorithm::Es256, Algorithm::Es384, Algorithm::Es512] {
            let (key, other) = (TestKey::new(algorithm), TestKey::new(algorithm));
            let public = key.public();
            assert_eq!(public.algorithm(), algorithm);
            assert_eq!(public.fingerprint(), &Fingerprint::of(&key.spki_der()));
            assert!(public.verify(b"message", &key.sign(b"message")));
            assert!(!public.verify(b"massage", &key.sign(b"message")));
            assert!(!public.verify(b"message", &other.sign(b"message")));
            assert!(!public.verify(b"message", b""));
        }
    }

    #[test]
    fn impossible_numbers_are_refused() {
        let refusal = |numbers| PublicKey::new(numbers).unwrap_err().message;
        assert_eq!(refusal(Numbers::rsa(&[0xff; 128], &[3])), "the RSA key has 1024 bits");
        assert!(refusal(Numbers::rsa(&[0xff; 256], &[0, 1])).contains("impossible"));
        assert!(refusal(Numbers::rsa(&[0xfe; 256], &[3])).contains("impossible"));
        assert!(
            refusal(Numbers::ec(&asn1::CURVES[0], &[1], &[2]).unwrap()).contains("not a point")
        );
    }
}
