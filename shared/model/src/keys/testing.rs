//! Fresh key pairs for tests, and the encodings that their files come in.
#![allow(clippy::unwrap_used)]

use aws_lc_rs::encoding::AsDer;
use aws_lc_rs::rand::SystemRandom;
use aws_lc_rs::rsa::KeySize;
use aws_lc_rs::signature::{self, EcdsaKeyPair, KeyPair, RsaKeyPair};

use super::{Algorithm, PublicKey};

pub enum TestKey {
    Rsa(RsaKeyPair),
    Ec(EcdsaKeyPair),
}

impl TestKey {
    pub fn new(algorithm: Algorithm) -> Self {
        let curve = match algorithm {
            Algorithm::Rs256 => return Self::Rsa(RsaKeyPair::generate(KeySize::Rsa2048).unwrap()),
            Algorithm::Es256 => &signature::ECDSA_P256_SHA256_FIXED_SIGNING,
            Algorithm::Es384 => &signature::ECDSA_P384_SHA384_FIXED_SIGNING,
            Algorithm::Es512 => &signature::ECDSA_P521_SHA512_FIXED_SIGNING,
        };
        Self::Ec(EcdsaKeyPair::generate(curve).unwrap())
    }

    /// The kind that is quickest to make.
    pub fn ec() -> Self {
        Self::new(Algorithm::Es256)
    }

    pub fn public(&self) -> PublicKey {
        PublicKey::from_spki_der(&self.spki_der()).unwrap()
    }

    pub(super) fn spki_der(&self) -> Vec<u8> {
        match self {
            Self::Rsa(pair) => pair.public_key().as_der().unwrap().as_ref().to_vec(),
            Self::Ec(pair) => pair.public_key().as_der().unwrap().as_ref().to_vec(),
        }
    }

    /// A signature as a JWS carries it.
    pub fn sign(&self, message: &[u8]) -> Vec<u8> {
        let random = SystemRandom::new();
        match self {
            Self::Rsa(pair) => {
                let mut bytes = vec![0; pair.public_modulus_len()];
                pair.sign(&signature::RSA_PKCS1_SHA256, &random, message, &mut bytes).unwrap();
                bytes
            }
            Self::Ec(pair) => pair.sign(&random, message).unwrap().as_ref().to_vec(),
        }
    }
}

/// `text` in UTF-8, UTF-16LE, UTF-16BE, UTF-32LE and UTF-32BE.
pub fn encodings(text: &str) -> [Vec<u8>; 5] {
    [
        text.into(),
        text.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        text.encode_utf16().flat_map(u16::to_be_bytes).collect(),
        text.chars().map(u32::from).flat_map(u32::to_le_bytes).collect(),
        text.chars().map(u32::from).flat_map(u32::to_be_bytes).collect(),
    ]
}
