//! Which servers are trusted, and a refused handshake in plain words.

use std::error::Error;
use std::sync::{Arc, OnceLock};

use der::Decode;
use der::oid::ObjectIdentifier;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{verify_server_cert_signed_by_trust_anchor, verify_server_name};
use rustls::crypto::aws_lc_rs::kx_group::{SECP256R1, SECP384R1, X25519, X25519MLKEM768};
use rustls::crypto::{self, CryptoProvider, WebPkiSupportedAlgorithms, aws_lc_rs};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{CertificateError, DigitallySignedStruct, RootCertStore, SignatureScheme};
use x509_cert::ext::pkix::{BasicConstraints, ExtendedKeyUsage};
use x509_cert::{Certificate, TbsCertificate, Version};

const SERVER_AUTH: ObjectIdentifier = ObjectIdentifier::new_unwrap("1.3.6.1.5.5.7.3.1");

pub fn provider() -> Arc<CryptoProvider> {
    // Every handshake also sends a share of the first classical group. X25519's comes free with
    // the hybrid; the default, P-384, is much of a cold start.
    let kx_groups = vec![X25519MLKEM768, X25519, SECP256R1, SECP384R1];
    Arc::new(CryptoProvider { kx_groups, ..aws_lc_rs::default_provider() })
}

/// Trusts chains that end in a CA, and also a server whose own certificate was given as one.
/// kubectl, Vault's CLI and all other Go programs do both, so users' CA files count on it.
#[derive(Debug)]
pub struct Verifier {
    roots: RootCertStore,
    algorithms: WebPkiSupportedAlgorithms,
    pub(super) given: Vec<CertificateDer<'static>>,
    /// The first chain that was not trusted.
    pub(super) refused: OnceLock<Vec<CertificateDer<'static>>>,
}

impl Verifier {
    /// Trusts `given` besides `roots`.
    pub fn new(mut roots: RootCertStore, given: Vec<CertificateDer<'static>>) -> Self {
        roots.add_parsable_certificates(
            given.iter().filter(|it| may_sign(it, UnixTime::now())).cloned(),
        );
        let algorithms = provider().signature_verification_algorithms;
        Self { roots, algorithms, given, refused: OnceLock::new() }
    }
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        own: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        _ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        let parsed = ParsedCertificate::try_from(own)?;
        if self.given.contains(own) {
            check_alone(own, now)?;
        } else {
            let chain = || {
                [own].into_iter().chain(intermediates).map(|it| it.clone().into_owned()).collect()
            };
            verify_server_cert_signed_by_trust_anchor(
                &parsed,
                &self.roots,
                intermediates,
                now,
                self.algorithms.all,
            )
            .inspect_err(|_| _ = self.refused.get_or_init(chain))?;
        }
        verify_server_name(&parsed, name)?;
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        crypto::verify_tls12_signature(message, certificate, signature, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        crypto::verify_tls13_signature(message, certificate, signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}

/// rustls takes any certificate for a root, even an expired one or a server's. One that is too odd
/// to be read here is left to it.
fn may_sign(der: &[u8], now: UnixTime) -> bool {
    let Ok(certificate) = Certificate::from_der(der) else { return true };
    let fields = certificate.tbs_certificate();
    let is_authority =
        matches!(fields.get_extension(), Ok(Some((_, BasicConstraints { ca: true, .. }))));
    (is_authority || fields.version() == Version::V1) && check_dates(fields, now).is_ok()
}

/// What a server's certificate must meet, whoever signed it.
fn check_alone(der: &[u8], now: UnixTime) -> Result<(), CertificateError> {
    let certificate = Certificate::from_der(der).map_err(|_| CertificateError::BadEncoding)?;
    match certificate.tbs_certificate().get_extension() {
        Err(_) => Err(CertificateError::BadEncoding),
        Ok(Some((_, ExtendedKeyUsage(purposes)))) if !purposes.contains(&SERVER_AUTH) => {
            Err(CertificateError::InvalidPurpose)
        }
        Ok(_) => check_dates(certificate.tbs_certificate(), now),
    }
}

fn check_dates(fields: &TbsCertificate, now: UnixTime) -> Result<(), CertificateError> {
    if now.as_secs() < fields.validity().not_before.to_unix_duration().as_secs() {
        Err(CertificateError::NotValidYet)
    } else if now.as_secs() > fields.validity().not_after.to_unix_duration().as_secs() {
        Err(CertificateError::Expired)
    } else {
        Ok(())
    }
}

/// The TLS error among an error's causes.
pub fn error_in<'a>(error: &'a (dyn Error + 'static)) -> Option<&'a rustls::Error> {
    match error.downcast_ref::<std::io::Error>() {
        // Its `source` skips the error that it wraps.
        Some(wrapper) => error_in(wrapper.get_ref()?),
        None => error.downcast_ref().or_else(|| error_in(error.source()?)),
    }
}

/// Holds no time of day, which would make each status differ.
pub(super) fn explain(error: &rustls::Error) -> String {
    use CertificateError as Flaw;
    let flaw = match error {
        rustls::Error::InvalidCertificate(flaw) => flaw,
        rustls::Error::InvalidMessage(_) => return "the server does not speak TLS".to_owned(),
        rustls::Error::AlertReceived(_) => {
            return "the server broke the TLS handshake off: it may want another client certificate, or another host name".to_owned();
        }
        _ => return "the server has no TLS version or cipher that is still safe".to_owned(),
    };
    let what = match flaw {
        Flaw::UnknownIssuer | Flaw::BadSignature => {
            "is not signed by a trusted CA that is still valid"
        }
        Flaw::Expired | Flaw::ExpiredContext { .. } => "has expired",
        Flaw::NotValidYet | Flaw::NotValidYetContext { .. } => "is not valid yet",
        Flaw::NotValidForNameContext { expected, presented } if presented.is_empty() => {
            &format!("has no subjectAltName, so it is not valid for the name {}", expected.to_str())
        }
        Flaw::NotValidForNameContext { expected, .. } => {
            &format!("is not valid for the name {}", expected.to_str())
        }
        Flaw::InvalidPurpose | Flaw::InvalidPurposeContext { .. } => "is not meant for a server",
        // rustls has no variant for this one.
        Flaw::Other(cause) if cause.to_string() == "CaUsedAsEndEntity" => {
            "is self-signed or a CA's own, and is not the one that is trusted"
        }
        _ => "is malformed, older than X.509 v3, or signed with an algorithm that is not safe",
    };
    format!("the server's certificate {what}")
}
