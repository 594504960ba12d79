//! Keys in DER. Of a private key, only the public numbers leave this module.

use aws_lc_rs::signature::{self, EcdsaKeyPair, EcdsaSigningAlgorithm, KeyPair};
use der::asn1::{AnyRef, BitStringRef, ObjectIdentifier, UintRef};
use der::{Decode, Encode};
use pkcs1::{RsaPrivateKeyRef, RsaPublicKeyRef};
use pkcs8::PrivateKeyInfoRef;
use spki::{AlgorithmIdentifierRef, SubjectPublicKeyInfoRef};
use x509_cert::Certificate;

use super::public::Numbers;
use super::{Algorithm, damaged, invalid};
use crate::{Problem, Result};

const RSA: ObjectIdentifier = ObjectIdentifier::new_unwrap("1.2.840.113549.1.1.1");
const EC: ObjectIdentifier = ObjectIdentifier::new_unwrap("1.2.840.10045.2.1");
/// Part of a curve that is spelled out in numbers, and not named.
const PRIME_FIELD: ObjectIdentifier = ObjectIdentifier::new_unwrap("1.2.840.10045.1.1");

/// The first byte of an EC point that is written as both of its coordinates.
const UNCOMPRESSED: u8 = 4;

#[derive(Debug, PartialEq, Eq)]
pub(super) struct Curve {
    pub name: &'static str,
    oid: ObjectIdentifier,
    /// The length of a coordinate in bytes.
    pub width: usize,
    pub algorithm: Algorithm,
    signing: &'static EcdsaSigningAlgorithm,
}

pub(super) static CURVES: [Curve; 3] = [
    Curve {
        name: "P-256",
        oid: ObjectIdentifier::new_unwrap("1.2.840.10045.3.1.7"),
        width: 32,
        algorithm: Algorithm::Es256,
        signing: &signature::ECDSA_P256_SHA256_FIXED_SIGNING,
    },
    Curve {
        name: "P-384",
        oid: ObjectIdentifier::new_unwrap("1.3.132.0.34"),
        width: 48,
        algorithm: Algorithm::Es384,
        signing: &signature::ECDSA_P384_SHA384_FIXED_SIGNING,
    },
    Curve {
        name: "P-521",
        oid: ObjectIdentifier::new_unwrap("1.3.132.0.35"),
        width: 66,
        algorithm: Algorithm::Es512,
        signing: &signature::ECDSA_P521_SHA512_FIXED_SIGNING,
    },
];

/// Reads whichever structure `der` holds. Like Kubernetes, it does not rely on a PEM label.
pub(super) fn any(der: &[u8]) -> Result<Numbers> {
    if SubjectPublicKeyInfoRef::from_der(der).is_ok() {
        spki(der)
    } else if let Ok(certificate) = Certificate::from_der(der) {
        let info = certificate.tbs_certificate().subject_public_key_info();
        spki(&info.to_der().map_err(malformed)?)
    } else if let Ok(key) = RsaPublicKeyRef::from_der(der) {
        Ok(rsa(key))
    } else if let Ok(key) = RsaPrivateKeyRef::from_der(der) {
        Ok(rsa(key.public_key()))
    } else if let Ok(info) = PrivateKeyInfoRef::from_der(der) {
        match info.algorithm.oid {
            RSA => {
                let key = RsaPrivateKeyRef::from_der(info.private_key.as_bytes());
                Ok(rsa(key.map_err(malformed)?.public_key()))
            }
            EC => private_ec(der, named_curve(info.algorithm.parameters_oid().ok())?),
            _ => Err(unsupported()),
        }
    } else if der.windows(PRIME_FIELD.as_bytes().len()).any(|part| part == PRIME_FIELD.as_bytes()) {
        Err(unnamed_curve())
    } else {
        let key = sec1::EcPrivateKey::from_der(der).map_err(malformed)?;
        let oid = key.parameters.and_then(|parameters| parameters.named_curve());
        private_ec(der, named_curve(oid)?)
    }
}

pub(super) fn spki(der: &[u8]) -> Result<Numbers> {
    let info = SubjectPublicKeyInfoRef::from_der(der).map_err(malformed)?;
    let key = info.subject_public_key.raw_bytes();
    match info.algorithm.oid {
        RSA => Ok(rsa(RsaPublicKeyRef::from_der(key).map_err(malformed)?)),
        EC => point(key, named_curve(info.algorithm.parameters_oid().ok())?),
        _ => Err(unsupported()),
    }
}

pub(super) fn encode_spki(numbers: &Numbers) -> der::Result<Vec<u8>> {
    let (oid, parameters, key) = match numbers {
        Numbers::Rsa { n, e } => {
            let key =
                RsaPublicKeyRef { modulus: UintRef::new(n)?, public_exponent: UintRef::new(e)? };
            (RSA, AnyRef::NULL, key.to_der()?)
        }
        Numbers::Ec { curve, x, y } => {
            (EC, AnyRef::from(&curve.oid), [&[UNCOMPRESSED][..], x, y].concat())
        }
    };
    SubjectPublicKeyInfoRef {
        algorithm: AlgorithmIdentifierRef { oid, parameters: Some(parameters) },
        subject_public_key: BitStringRef::from_bytes(&key)?,
    }
    .to_der()
}

fn rsa(key: RsaPublicKeyRef<'_>) -> Numbers {
    Numbers::rsa(key.modulus.as_bytes(), key.public_exponent.as_bytes())
}

/// Computes the public point, which a private key's file may leave out.
fn private_ec(der: &[u8], curve: &'static Curve) -> Result<Numbers> {
    let pair = EcdsaKeyPair::from_private_key_der(curve.signing, der).map_err(malformed)?;
    point(pair.public_key().as_ref(), curve)
}

fn point(bytes: &[u8], curve: &'static Curve) -> Result<Numbers> {
    match bytes {
        [UNCOMPRESSED, both @ ..] if both.len() == 2 * curve.width => {
            let (x, y) = both.split_at(curve.width);
            Numbers::ec(curve, x, y)
        }
        [2 | 3, ..] => Err(invalid(
            "the EC key is a compressed point",
            "convert it with `openssl ec -pubin -in FILE -pubout -conv_form uncompressed`",
        )),
        _ => Err(damaged("the EC key has the wrong length for its curve")),
    }
}

fn named_curve(oid: Option<ObjectIdentifier>) -> Result<&'static Curve> {
    let oid = oid.ok_or_else(unnamed_curve)?;
    CURVES.iter().find(|curve| curve.oid == oid).ok_or_else(unsupported)
}

/// Drops the parser's own error, which may show bytes of a private key.
fn malformed<E>(_: E) -> Problem {
    damaged("the key is damaged or cut short")
}

fn unnamed_curve() -> Problem {
    invalid(
        "the EC key does not name its curve",
        "convert it with `openssl ec -in FILE -pubout -param_enc named_curve`",
    )
}

fn unsupported() -> Problem {
    invalid(
        "the key is neither RSA nor EC on P-256, P-384 or P-521",
        "Kubernetes and AWS take no other kind, such as Ed25519: sign with one of those",
    )
}
