//! AWS credentials from IAM Roles Anywhere, for a certificate that is made on the spot.
//!
//! The SDK has no `CreateSession`. Its signature is SigV4's, with a private key in the HMAC's place.

use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use aws_config::SdkConfig;
use aws_credential_types::Credentials;
use aws_credential_types::provider::error::CredentialsError;
use aws_credential_types::provider::{ProvideCredentials, SharedCredentialsProvider, future};
use aws_lc_rs::digest::{SHA256, digest};
use base64::prelude::{BASE64_STANDARD, Engine};
use jiff::Timestamp;
use keywell_model::text::one_line;
use keywell_model::{Problem, Reason, Result};
use keywell_shared::io::http::{Http, Method, Repeat, Reply, check_private_channel};
use rcgen::{CertificateParams, DistinguishedName, DnType, IsCa, KeyPair, KeyUsagePurpose};
use rcgen::{Issuer, SigningKey};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use serde::{Deserialize, Serialize};
use serde_json::json;
use url::{Position, Url};

/// `node.yaml` trusts no other.
const ORGANIZATION: &str = "keywell";
const ALGORITHM: &str = "AWS4-X509-ECDSA-SHA256";
/// Either side of now, which is also how far AWS lets a clock be off.
const VALIDITY: Duration = Duration::from_secs(300);
/// The shortest that AWS gives.
const SESSION: Duration = Duration::from_secs(900);

/// The outputs of `node.yaml`, and the CA that its trust anchor holds.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct SignIn {
    pub trust_anchor_arn: String,
    pub profile_arn: String,
    pub role_arn: String,
    pub ca_cert: PathBuf,
    pub ca_key: PathBuf,
}

impl SignIn {
    /// `aws` with a first session that may write this one source, and more as they are needed.
    pub async fn as_source(&self, http: &Http, aws: &SdkConfig, source: &str) -> Result<SdkConfig> {
        let region = self.trust_anchor_arn.split(':').nth(3).unwrap_or_default().to_owned();
        let suffix = if region.starts_with("cn-") { ".cn" } else { "" };
        let own = std::env::var("AWS_ENDPOINT_URL_ROLESANYWHERE").ok();
        let endpoint = own.as_deref().or(aws.endpoint_url()).map_or_else(
            || format!("https://rolesanywhere.{region}.amazonaws.com{suffix}"),
            |url| url.trim_end_matches('/').to_owned(),
        );
        check_private_channel(&endpoint)?;
        let url = Url::parse(&format!("{endpoint}/sessions")).map_err(unusable)?;
        let (sign_in, http, source) = (self.clone(), http.clone(), source.to_owned());
        let sessions = Sessions { sign_in, http, url, region, source };
        // Here a refusal keeps its reason and hint, which the SDK would bury.
        let first = sessions.create().await?;
        let provider = SharedCredentialsProvider::new(Renewing { first, sessions });
        Ok(aws.to_builder().credentials_provider(provider).build())
    }

    /// The certificate's DER, its serial number, and its key, which never leaves memory.
    fn certify(&self, source: &str, now: SystemTime) -> Result<(Vec<u8>, u64, KeyPair)> {
        let key = PrivateKeyDer::from_pem_slice(&read(&self.ca_key)?).ok();
        let key = key.and_then(|key| KeyPair::try_from(&key).ok());
        let key = key.ok_or_else(|| not_a(&self.ca_key, "an unencrypted private key"))?;
        let authority = CertificateDer::from_pem_slice(&read(&self.ca_cert)?).ok();
        let authority = authority.and_then(|der| Issuer::from_ca_cert_der(&der, key).ok());
        let authority = authority.ok_or_else(|| not_a(&self.ca_cert, "a CA's certificate"))?;

        let serial = getrandom::u64().map_err(unusable)?;
        let mut leaf = CertificateParams::default();
        leaf.distinguished_name = DistinguishedName::new();
        leaf.distinguished_name.push(DnType::OrganizationName, ORGANIZATION);
        leaf.distinguished_name.push(DnType::CommonName, source);
        (leaf.not_before, leaf.not_after) = ((now - VALIDITY).into(), (now + VALIDITY).into());
        (leaf.serial_number, leaf.is_ca) = (Some(serial.into()), IsCa::ExplicitNoCa);
        leaf.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        let own = KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256).map_err(unusable)?;
        Ok((leaf.signed_by(&own, &authority).map_err(unusable)?.der().to_vec(), serial, own))
    }
}

#[derive(Debug)]
struct Sessions {
    sign_in: SignIn,
    http: Http,
    url: Url,
    region: String,
    source: String,
}

impl Sessions {
    async fn create(&self) -> Result<Credentials> {
        let Self { sign_in, http, url, region, source } = self;
        let now = Timestamp::now();
        let (certificate, serial, key) = sign_in.certify(source, now.into())?;
        let body = json!({
            "durationSeconds": SESSION.as_secs(),
            "profileArn": sign_in.profile_arn,
            "roleArn": sign_in.role_arn,
            "trustAnchorArn": sign_in.trust_anchor_arn,
        });
        let (body, date) = (body.to_string(), now.strftime("%Y%m%dT%H%M%SZ").to_string());
        let headers = [
            ("content-type", "application/json"),
            ("host", &url[Position::BeforeHost..Position::AfterPort]),
            ("x-amz-date", &date),
            ("x-amz-x509", &BASE64_STANDARD.encode(certificate)),
        ];
        let hash = |text: &str| hex::encode(digest(&SHA256, text.as_bytes()));
        let names = headers.map(|(name, _)| name).join(";");
        let lines = headers.map(|(name, value)| format!("{name}:{value}\n")).concat();
        let canonical = format!("POST\n{}\n\n{lines}\n{names}\n{}", url.path(), hash(&body));
        let scope = format!("{}/{region}/rolesanywhere/aws4_request", now.strftime("%Y%m%d"));
        let signed = format!("{ALGORITHM}\n{date}\n{scope}\n{}", hash(&canonical));
        let signature = hex::encode(key.sign(signed.as_bytes()).map_err(unusable)?);
        let authorization = format!(
            "{ALGORITHM} Credential={serial}/{scope}, SignedHeaders={names}, Signature={signature}"
        );

        let request = http.request(Method::POST, url.as_str()).body(body);
        let request = headers.iter().fold(request, |all, &(name, value)| all.header(name, value));
        let reply = http.send(request.header("authorization", authorization), Repeat::Safe).await;
        let expiry = SystemTime::from(now) + SESSION;
        reply.and_then(|reply| credentials(&reply, expiry)).map_err(|problem| {
            problem.about(format_args!("cannot sign in to IAM Roles Anywhere as `{source}`"))
        })
    }
}

#[derive(Debug)]
struct Renewing {
    first: Credentials,
    sessions: Sessions,
}

impl ProvideCredentials for Renewing {
    fn provide_credentials<'a>(&'a self) -> future::ProvideCredentials<'a>
    where
        Self: 'a,
    {
        future::ProvideCredentials::new(async {
            if self.first.expiry() > Some(SystemTime::now() + SESSION / 2) {
                return Ok(self.first.clone());
            }
            self.sessions.create().await.map_err(CredentialsError::provider_error)
        })
    }
}

fn credentials(reply: &Reply, expiry: SystemTime) -> Result<Credentials> {
    let body = reply.json::<serde_json::Value>().unwrap_or_default();
    let field = |name| body["credentialSet"][0]["credentials"][name].as_str().map(str::to_owned);
    if let (Some(id), Some(secret)) = (field("accessKeyId"), field("secretAccessKey")) {
        return Ok(Credentials::new(id, secret, field("sessionToken"), Some(expiry), "keywell"));
    }
    let (reason, hint) = match reply.status.as_u16() {
        _ if reply.is_passing_fault() => (Reason::Unavailable, "the next run tries again"),
        403 => (
            Reason::Denied,
            "check that the trust anchor is enabled and holds the CA of --ca-cert and --ca-key, \
             and that this machine's clock is right",
        ),
        _ => (Reason::Refused, "pass the output SignInFlags of node.yaml's stack, as it stands"),
    };
    let detail = one_line(body["message"].as_str().unwrap_or("it gave no session"), 300);
    Err(Problem::new(reason, format!("{}: {detail}", reply.status), hint))
}

const WHICH_FILES: &str = "give --ca-cert and --ca-key the PEM files of the trust anchor's CA";

fn read(path: &Path) -> Result<Vec<u8>> {
    let bytes = std::fs::read(path).map_err(|error| {
        let message = format!("cannot read {}: {error}", path.display());
        Problem::new(Reason::InvalidInput, message, WHICH_FILES)
    })?;
    Ok(keywell_model::text::decode(&bytes).into_bytes())
}

fn not_a(path: &Path, what: &str) -> Problem {
    Problem::new(Reason::InvalidInput, format!("{} is not {what}", path.display()), WHICH_FILES)
}

fn unusable(error: impl std::fmt::Display) -> Problem {
    let message = format!("cannot make a request to IAM Roles Anywhere: {error}");
    Problem::new(Reason::InvalidInput, message, "check the trust anchor's ARN, and the CA's key")
}
