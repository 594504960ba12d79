//! Which servers are trusted, and a refused handshake in plain words.

use std::error::Error;
use std::sync::{Arc, OnceLock};

use der::Decode;
use der::oid::ObjectIdentifier;
use keywell_model::{Problem, Reason, Result};
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{WebPkiServerVerifier, verify_server_name};
use rustls::crypto::aws_lc_rs::kx_group::{SECP256R1, SECP384R1, X25519, X25519MLKEM768};
use rustls::crypto::{CryptoProvider, aws_lc_rs};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{CertificateError, DigitallySignedStruct, RootCertStore, SignatureScheme};
use x509_cert::Certificate;
use x509_cert::ext::pkix::ExtendedKeyUsage;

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
    chains: Arc<WebPkiServerVerifier>,
    pub(super) given: Vec<CertificateDer<'static>>,
    /// The first chain that was not trusted.
    pub(super) refused: OnceLock<Vec<CertificateDer<'static>>>,
}

impl Verifier {
    /// Trusts `given` besides `roots`.
    pub fn new(mut roots: RootCertStore, given: Vec<CertificateDer<'static>>) -> Result<Self> {
        roots.add_parsable_certificates(given.iter().cloned());
        let chains = WebPkiServerVerifier::builder_with_provider(roots.into(), provider()).build();
        Ok(Self { chains: chains.map_err(|_| no_certificate())?, given, refused: OnceLock::new() })
    }
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        own: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        if !self.given.contains(own) {
            let chain = || {
                [own].into_iter().chain(intermediates).map(|it| it.clone().into_owned()).collect()
            };
            let verdict = self.chains.verify_server_cert(own, intermediates, name, ocsp, now);
            return verdict.inspect_err(|_| _ = self.refused.get_or_init(chain));
        }
        verify_server_name(&ParsedCertificate::try_from(own)?, name)?;
        check_alone(own, now)?;
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        self.chains.verify_tls12_signature(message, certificate, signature)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        self.chains.verify_tls13_signature(message, certificate, signature)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.chains.supported_verify_schemes()
    }
}

/// What a server's certificate must meet, whoever signed it.
fn check_alone(der: &[u8], now: UnixTime) -> Result<(), CertificateError> {
    let certificate = Certificate::from_der(der).map_err(|_| CertificateError::BadEncoding)?;
    let (fields, now) = (certificate.tbs_certificate(), now.as_secs());
    let purposes = fields.get_extension::<ExtendedKeyUsage>();
    let purposes = purposes.map_err(|_| CertificateError::BadEncoding)?;
    if now < fields.validity().not_before.to_unix_duration().as_secs() {
        Err(CertificateError::NotValidYet)
    } else if now > fields.validity().not_after.to_unix_duration().as_secs() {
        Err(CertificateError::Expired)
    } else if purposes.is_some_and(|(_, purposes)| !purposes.0.contains(&SERVER_AUTH)) {
        Err(CertificateError::InvalidPurpose)
    } else {
        Ok(())
    }
}

pub(super) fn no_certificate() -> Problem {
    let hint = "give it as PEM, starting with -----BEGIN CERTIFICATE-----";
    Problem::new(Reason::InvalidConnection, "the CA holds no certificate", hint)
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
        Flaw::UnknownIssuer | Flaw::BadSignature => "is not signed by a trusted CA",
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
