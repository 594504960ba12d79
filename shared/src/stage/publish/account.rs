//! The account's Block Public Access, which no setting of the bucket overrides.

use std::time::SystemTime;

use aws_credential_types::provider::ProvideCredentials;
use aws_sdk_s3::types::PublicAccessBlockConfiguration as Block;
use aws_sigv4::http_request::{
    PayloadChecksumKind, SignableBody, SignableRequest, SigningSettings, sign,
};
use aws_sigv4::sign::v4::SigningParams;
use keywell_model::stack::Stack;
use keywell_model::{Problem, Reason};

use crate::io::Environment;
use crate::io::http::{Method, Repeat};

const PATH: &str = "v20180820/configuration/publicAccessBlock";
const ACCOUNT_HEADER: &str = "x-amz-account-id";

/// The organization's block shows here too. `None` if there is none, or if it cannot be read:
/// the anonymous check has the last word either way.
///
/// S3 Control's SDK is not used, since it would be the functions' largest, for this one call.
pub(super) async fn read_block(env: &Environment) -> Option<Block> {
    let Stack { account, region, url_suffix, .. } = &env.stack;
    let usual = format!("https://{account}.s3-control.{region}.{url_suffix}");
    let url = format!("{}/{PATH}", env.sdk.endpoint_url().unwrap_or(&usual).trim_end_matches('/'));

    let identity = env.sdk.credentials_provider()?.provide_credentials().await.ok()?.into();
    let mut settings = SigningSettings::default();
    settings.payload_checksum_kind = PayloadChecksumKind::XAmzSha256;
    let signer = SigningParams::builder().identity(&identity).region(region).name("s3");
    let signer = signer.time(SystemTime::now()).settings(settings).build().ok()?.into();
    let headers = [(ACCOUNT_HEADER, account.as_str())];
    let request =
        SignableRequest::new("GET", &url, headers.into_iter(), SignableBody::empty()).ok()?;
    let (signature, _) = sign(request, &signer).ok()?.into_parts();

    let headers = headers.into_iter().chain(signature.headers());
    let request = headers
        .fold(env.http.request(Method::GET, &url), |all, (name, value)| all.header(name, value));
    let reply =
        env.http.send(request, Repeat::Safe).await.ok().filter(|it| it.status.is_success())?;
    let is_on = |flag| String::from_utf8_lossy(&reply.body).contains(&format!("<{flag}>true<"));
    let block = Block::builder().block_public_policy(is_on("BlockPublicPolicy"));
    Some(block.restrict_public_buckets(is_on("RestrictPublicBuckets")).build())
}

/// Why documents that are not public yet never will be. A policy that is there already gets past
/// one of the two flags.
pub(super) fn foresee(block: &Block, needs_policy: bool) -> Option<Problem> {
    let is_in_the_way = block.restrict_public_buckets == Some(true)
        || (needs_policy && block.block_public_policy == Some(true));
    is_in_the_way.then(|| {
        let message = "the account's or the organization's Block Public Access is on, so no verifier could fetch the issuer's keys";
        Problem::new(Reason::NotPublic, message, WAY_OUT)
    })
}

pub(super) const WAY_OUT: &str = "deploy the stack with Cdn=true, which keeps the bucket private and serves it through \
    CloudFront; an issuer that has keys already has to be destroyed first";
