//! Objects in one S3 bucket.

use aws_sdk_s3::Client;
use aws_sdk_s3::config::{RequestChecksumCalculation, ResponseChecksumValidation};
use aws_sdk_s3::types::ServerSideEncryption;

use crate::lambda::Environment;
use crate::sdk::SdkResult;
use crate::{Problem, Reason, Result};

const MARKER_METADATA: &str = "keywell-marker";
/// S3's answers to a conditional write that lost. `If-Match` on an absent key is a 404.
const LOST_RACE: &[&str] = &["PreconditionFailed", "ConditionalRequestConflict", "NoSuchKey"];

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

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Headers {
    pub content_type: Option<String>,
    pub cache_control: Option<String>,
    pub marker: Option<String>,
    /// Such an object cannot be read anonymously.
    pub kms_encrypted: bool,
}

impl Headers {
    pub(crate) fn json() -> Self {
        let content_type = Some("application/json".to_owned());
        Self { content_type, cache_control: None, marker: None, kms_encrypted: false }
    }
}

/// What a write expects to replace: the object with this ETag, or none.
pub(crate) type Expect<'a> = Option<&'a str>;

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Version {
    pub key: String,
    pub id: String,
    pub is_latest: bool,
    /// `None` for a delete marker.
    pub size: Option<u64>,
}

impl Bucket {
    pub(crate) fn new(env: &Environment, name: &str) -> Self {
        let config = aws_sdk_s3::config::Builder::from(&env.sdk)
            // TLS and the signed payload hash already guard these small objects.
            .request_checksum_calculation(RequestChecksumCalculation::WhenRequired)
            .response_checksum_validation(ResponseChecksumValidation::WhenRequired);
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

    /// Reads a version, or only its first `limit + 1` bytes if it is larger than `limit`.
    pub(crate) async fn get_version(
        &self,
        version: &Version,
        limit: u64,
    ) -> Result<Option<Object>> {
        let is_large = version.size.is_some_and(|size| size > limit);
        let range = is_large.then(|| format!("bytes=0-{limit}"));
        self.fetch(&version.key, Some(version.id.clone()), range).await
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
        let headers = Headers {
            content_type: reply.content_type,
            cache_control: reply.cache_control,
            marker: reply.metadata.and_then(|mut metadata| metadata.remove(MARKER_METADATA)),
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

    /// The keys and folders directly under `prefix`.
    pub(crate) async fn list(&self, prefix: &str) -> Result<Vec<String>> {
        let request = self.client.list_objects_v2().bucket(&self.name).prefix(prefix);
        let request = request.expected_bucket_owner(&self.owner).delimiter("/");
        let mut pages = request.into_paginator().send();
        let mut names = Vec::new();
        while let Some(page) = pages.next().await {
            let page = page.or_cannot(format!("list {prefix}"))?;
            names.extend(page.contents.into_iter().flatten().filter_map(|object| object.key));
            names.extend(page.common_prefixes.into_iter().flatten().filter_map(|dir| dir.prefix));
        }
        Ok(names)
    }

    /// Every version under `prefix`. The versions of one key come newest first.
    pub(crate) async fn list_versions(&self, prefix: &str) -> Result<Vec<Version>> {
        const MAX_VERSIONS: usize = 50_000;
        let mut request = (self.client.list_object_versions().bucket(&self.name).prefix(prefix))
            .expected_bucket_owner(&self.owner);
        let mut versions = Vec::new();
        while versions.len() < MAX_VERSIONS {
            let page =
                Box::pin(request.clone().send()).await.or_cannot(format!("list {prefix}"))?;
            let objects = page.versions.into_iter().flatten().map(|object| {
                let size = object.size.and_then(|size| size.try_into().ok()).unwrap_or(0);
                (object.key, object.version_id, object.is_latest, Some(size))
            });
            let markers = page.delete_markers.into_iter().flatten();
            let markers = markers.map(|m| (m.key, m.version_id, m.is_latest, None));
            versions.extend(objects.chain(markers).filter_map(|(key, id, is_latest, size)| {
                Some(Version { key: key?, id: id?, is_latest: is_latest == Some(true), size })
            }));
            if page.is_truncated != Some(true) {
                return Ok(versions);
            }
            request = (request.set_key_marker(page.next_key_marker))
                .set_version_id_marker(page.next_version_id_marker);
        }
        Err(Problem::new(
            Reason::LimitExceeded,
            format!("{prefix} holds more than {MAX_VERSIONS} object versions"),
            "delete old versions, and upload only when something changes",
        ))
    }
}
