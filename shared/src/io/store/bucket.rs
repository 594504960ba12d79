//! Objects in one S3 bucket.

use std::collections::BTreeSet;
use std::ops::Range;

use aws_sdk_s3::Client;
use aws_sdk_s3::config::{RequestChecksumCalculation, ResponseChecksumValidation};
use aws_sdk_s3::types::ServerSideEncryption;
use aws_smithy_runtime_api::client::interceptors::context::InterceptorContext;
use aws_smithy_runtime_api::client::retries::classifiers::{ClassifyRetry, RetryAction};
use keywell_model::keys::Fingerprint;
use keywell_model::text::join;
use keywell_model::{Problem, Reason, Result};

use super::Version;
use crate::io::Environment;
use crate::io::sdk::SdkResult;

const MARKER_METADATA: &str = "keywell-marker";
const STAMP_METADATA: &str = "keywell-stamp";
const REVOKED_METADATA: &str = "keywell-revoked";
/// S3's answers to a conditional write that lost. `If-Match` on an absent key is a 404.
const LOST_RACE: &[&str] = &["PreconditionFailed", "NoSuchKey"];

#[derive(Debug, Clone)]
pub(crate) struct Bucket {
    pub client: Client,
    pub name: String,
    /// Sent with each request, in case the name has passed to another account.
    pub owner: String,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Object {
    pub body: Vec<u8>,
    pub etag: String,
    pub headers: Headers,
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub(crate) struct Headers {
    pub content_type: Option<String>,
    pub cache_control: Option<String>,
    pub marker: Option<String>,
    /// On a key set: revocations, which so outlast whatever happens to the control bucket.
    pub revoked: BTreeSet<Fingerprint>,
    /// On a key set: [which keyring](keywell_model::state::Keyring::stamp) it was written from.
    pub stamp: Option<String>,
    /// Such an object cannot be read anonymously.
    pub kms_encrypted: bool,
}

impl Headers {
    /// S3 takes 2 KB of metadata.
    pub(crate) const MAX_REVOKED: usize = 40;

    pub(crate) fn json() -> Self {
        Self { content_type: Some("application/json".to_owned()), ..Self::default() }
    }
}

/// What a write expects to replace: the object with this ETag, or none.
pub(crate) type Expect<'a> = Option<&'a str>;

impl Bucket {
    pub(crate) fn new(env: &Environment, name: &str) -> Self {
        let config = aws_sdk_s3::config::Builder::from(&env.sdk)
            // TLS and the signed payload hash already guard these small objects.
            .request_checksum_calculation(RequestChecksumCalculation::WhenRequired)
            .response_checksum_validation(ResponseChecksumValidation::WhenRequired)
            .retry_classifier(RetryConflicts);
        let client = Client::from_conf(config.build());
        Self { client, name: name.to_owned(), owner: env.stack.account.clone() }
    }

    /// Another bucket of the same account.
    pub(crate) fn sibling(&self, name: &str) -> Self {
        Self { name: name.to_owned(), ..self.clone() }
    }

    pub(crate) async fn get(&self, key: &str) -> Result<Option<Object>> {
        self.fetch(key, None, None).await
    }

    /// Reads what a version has of `bytes`. `None` if it is gone.
    pub(crate) async fn get_part(
        &self,
        version: &Version,
        bytes: Range<u64>,
    ) -> Result<Option<Vec<u8>>> {
        let is_whole = bytes.start == 0 && version.size <= Some(bytes.end);
        let range = (!is_whole).then(|| format!("bytes={}-{}", bytes.start, bytes.end - 1));
        let object = self.fetch(&version.key, Some(version.id.clone()), range).await?;
        Ok(object.map(|object| object.body))
    }

    async fn fetch(
        &self,
        key: &str,
        version: Option<String>,
        range: Option<String>,
    ) -> Result<Option<Object>> {
        let request = self.client.get_object().bucket(&self.name).key(key);
        let request = request.expected_bucket_owner(&self.owner).set_version_id(version);
        let reply = Box::pin(request.set_range(range).send()).await;
        let Some(reply) = reply.unless(&["NoSuchKey", "NoSuchVersion"], format!("read {key}"))?
        else {
            return Ok(None);
        };
        let body = reply.body.collect().await.map_err(|error| {
            let message = format!("cannot read {key}: {error}");
            Problem::new(Reason::Unavailable, message, "the next run tries again")
        })?;
        let encryption = reply.server_side_encryption;
        let mut metadata = reply.metadata.unwrap_or_default();
        let revoked = metadata.remove(REVOKED_METADATA).unwrap_or_default();
        let headers = Headers {
            content_type: reply.content_type,
            cache_control: reply.cache_control,
            marker: metadata.remove(MARKER_METADATA),
            revoked: revoked.split(',').filter_map(|key| key.trim().parse().ok()).collect(),
            stamp: metadata.remove(STAMP_METADATA),
            kms_encrypted: encryption.is_some_and(|kind| kind != ServerSideEncryption::Aes256),
        };
        Ok(Some(Object { body: body.to_vec(), etag: reply.e_tag.unwrap_or_default(), headers }))
    }

    /// Writes if the object is still as expected, and returns the new ETag.
    pub(crate) async fn put(
        &self,
        key: &str,
        body: &[u8],
        headers: &Headers,
        expect: Expect<'_>,
    ) -> Result<String> {
        let mut request = (self.client.put_object().bucket(&self.name).key(key))
            .expected_bucket_owner(&self.owner)
            .body(body.to_vec().into())
            .set_content_type(headers.content_type.clone())
            .set_cache_control(headers.cache_control.clone())
            .server_side_encryption(ServerSideEncryption::Aes256);
        if let Some(marker) = &headers.marker {
            request = request.metadata(MARKER_METADATA, marker);
        }
        if !headers.revoked.is_empty() {
            request = request.metadata(REVOKED_METADATA, join(&headers.revoked));
        }
        if let Some(stamp) = &headers.stamp {
            request = request.metadata(STAMP_METADATA, stamp);
        }
        request = match expect {
            Some(etag) => request.if_match(etag),
            None => request.if_none_match("*"),
        };
        if let Some(reply) =
            Box::pin(request.send()).await.unless(LOST_RACE, format!("write {key}"))?
        {
            return Ok(reply.e_tag.unwrap_or_default());
        }
        // A retried write can lose to its own first attempt.
        match self.get(key).await? {
            Some(object) if object.body == body => Ok(object.etag),
            _ => Err(Problem::new(
                Reason::Conflict,
                format!("{key} changed while it was being written"),
                "the next run tries again",
            )),
        }
    }

    /// Deletes the object, or with an ETag only if it is still that one.
    pub(crate) async fn delete(&self, key: &str, etag: Option<&str>) -> Result<()> {
        let request = self.delete_request(key).set_if_match(etag.map(str::to_owned));
        Box::pin(request.send()).await.unless(LOST_RACE, format!("delete {key}")).map(drop)
    }

    /// Deletes a version for good.
    pub(crate) async fn delete_version(&self, version: &Version) -> Result<()> {
        let reply =
            Box::pin(self.delete_request(&version.key).version_id(&version.id).send()).await;
        reply.unless(&["NoSuchVersion"], format!("delete {}", version.key)).map(drop)
    }

    fn delete_request(
        &self,
        key: &str,
    ) -> aws_sdk_s3::operation::delete_object::builders::DeleteObjectFluentBuilder {
        self.client.delete_object().bucket(&self.name).expected_bucket_owner(&self.owner).key(key)
    }
}

/// S3 answers 409 when two writes meet. That says nothing of who won, and asks for a retry.
#[derive(Debug)]
struct RetryConflicts;

impl ClassifyRetry for RetryConflicts {
    fn classify_retry(&self, context: &InterceptorContext) -> RetryAction {
        match context.response().map(|reply| reply.status().as_u16()) {
            Some(409) => RetryAction::transient_error(),
            _ => RetryAction::NoActionIndicated,
        }
    }

    fn name(&self) -> &'static str {
        "conflicting writes"
    }
}
