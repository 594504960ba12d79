//! A custom resource that stops a deployment before it closes the URL of a published issuer.
//!
//! It asks the bucket, since keywell's state may be lost while the documents are in service, and the
//! state, since they may lie in an `ExistingBucket` that the same deployment lets go of.

use std::rc::Rc;

use aws_config::SdkConfig;
use jiff::Timestamp;
use keywell_model::keys::discovery::DISCOVERY_PATH;
use keywell_model::state::{Keyring, Lifecycle, Record};
use keywell_model::text::{join, one_line};
use keywell_model::{Problem, Reason, Result};
use secrecy::{ExposeSecret, SecretString};
use serde::Deserialize;
use serde_json::json;

use crate::io::bucket::s3::S3Bucket;
use crate::io::http::{Http, Method, Repeat};
use crate::io::sdk::SdkResult;
use crate::io::store::Control;

/// CloudFormation takes a response of 4 KB.
const MAX_REASON_CHARS: usize = 900;
const MAX_NAMED: usize = 5;
/// The resource's ID goes on with the domain that was last let through. The old properties would not
/// do: the rollback of a refused change has that change for them, and would be refused in turn.
const ID_PREFIX: &str = "cdn:";

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub(crate) struct Request {
    request_type: RequestType,
    #[serde(rename = "ResponseURL")]
    response_url: SecretString,
    stack_id: String,
    request_id: String,
    logical_resource_id: String,
    physical_resource_id: Option<String>,
    resource_properties: Properties,
}

#[derive(Deserialize)]
enum RequestType {
    Create,
    Update,
    Delete,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Properties {
    bucket: String,
    control_bucket: String,
    #[serde(default)]
    domain_name: String,
}

impl Request {
    /// What the deployment does, if that would close the URLs at which the bucket is served now.
    fn hazard(&self) -> Option<String> {
        let old = self
            .physical_resource_id
            .as_deref()
            .and_then(|id| id.strip_prefix(ID_PREFIX))
            .unwrap_or_default();
        match self.request_type {
            RequestType::Create => Some("turning Cdn on closes the bucket".to_owned()),
            // The distribution's own domain goes on serving beside a new one.
            RequestType::Update
                if !old.is_empty() && old != self.resource_properties.domain_name =>
            {
                Some(format!("changing DomainName takes {old} off the distribution"))
            }
            RequestType::Update | RequestType::Delete => None,
        }
    }
}

pub(crate) async fn handle(http: &Http, sdk: &SdkConfig, request: Request) -> Result<()> {
    let verdict = match request.hazard() {
        Some(hazard) => published(sdk, &request).await.and_then(|paths| judge(&hazard, &paths)),
        None => Ok(()),
    };
    let id = match (request.physical_resource_id, request.request_type, &verdict) {
        (Some(id), RequestType::Delete, _) | (Some(id), _, Err(_)) => id,
        _ => format!("{ID_PREFIX}{}", request.resource_properties.domain_name),
    };
    let response = json!({
        "Status": if verdict.is_ok() { "SUCCESS" } else { "FAILED" },
        "Reason": verdict.err().map(|it| one_line(&format!("{it}: {}", it.hint), MAX_REASON_CHARS)).unwrap_or_default(),
        "PhysicalResourceId": id,
        "StackId": request.stack_id,
        "RequestId": request.request_id,
        "LogicalResourceId": request.logical_resource_id,
    });
    // The URL is signed for a request with no content type.
    let put =
        http.request(Method::PUT, request.response_url.expose_secret()).body(response.to_string());
    match http.send(put, Repeat::Safe).await?.status {
        status if status.is_success() => Ok(()),
        status => Err(Problem::new(
            Reason::Refused,
            format!("CloudFormation answers {status}"),
            "deploy again",
        )),
    }
}

/// The paths of some issuers that are published, if any are.
async fn published(sdk: &SdkConfig, request: &Request) -> Result<Vec<String>> {
    let Properties { bucket, control_bucket, .. } = &request.resource_properties;
    let mut documents = keys(sdk, bucket, "").await?;
    documents.retain(|key| key.ends_with(DISCOVERY_PATH));
    let account = request.stack_id.split(':').nth(4).unwrap_or_default();
    let control = Control {
        bucket: Rc::new(S3Bucket::new(sdk, account, control_bucket)),
        clock: Timestamp::now,
    };
    let mut keyrings = keys(sdk, control_bucket, Keyring::PREFIX).await?.into_iter();
    while documents.is_empty()
        && let Some(key) = keyrings.next()
    {
        let keyring = control.read_at::<Keyring>(&key).await?.map(|stored| stored.value);
        let live = keyring.iter().filter(|it| it.lifecycle != Lifecycle::Destroyed);
        documents
            .extend(live.filter_map(Keyring::pinned_site).map(|site| site.discovery_key.clone()));
    }
    let paths = documents.iter().filter_map(|key| key.strip_suffix(DISCOVERY_PATH));
    Ok(paths.map(|path| format!("/{}", path.trim_end_matches('/'))).collect())
}

/// None if a new stack has yet to make the bucket.
async fn keys(sdk: &SdkConfig, bucket: &str, prefix: &str) -> Result<Vec<String>> {
    let list = aws_sdk_s3::Client::new(sdk)
        .list_objects_v2()
        .bucket(bucket)
        .prefix(prefix)
        .into_paginator();
    let pages =
        list.send().try_collect().await.unless(&["NoSuchBucket"], format_args!("list {bucket}"))?;
    let objects = pages.into_iter().flatten().flat_map(|page| page.contents.unwrap_or_default());
    Ok(objects.filter_map(|object| object.key).collect())
}

fn judge(hazard: &str, paths: &[String]) -> Result<()> {
    if paths.is_empty() {
        return Ok(());
    }
    Err(Problem::new(
        Reason::UrlPinned,
        format!(
            "{hazard}, and issuers are published there, such as {}",
            join(paths.iter().take(MAX_NAMED))
        ),
        "an issuer's URL never changes, so leave the parameter as it was and deploy a second stack, or first `keywell destroy` them",
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn is_hazard(kind: &str, accepted: &str, domain: &str) -> bool {
        let request = json!({
            "RequestType": kind, "ResponseURL": "", "StackId": "", "RequestId": "", "LogicalResourceId": "",
            "PhysicalResourceId": format!("{ID_PREFIX}{accepted}"),
            "ResourceProperties": {"Bucket": "public", "ControlBucket": "control", "DomainName": domain},
        });
        Request::deserialize(request).unwrap().hazard().is_some()
    }

    #[test]
    fn only_what_takes_a_url_away_needs_an_empty_bucket() {
        assert!(is_hazard("Create", "", ""));
        assert!(is_hazard("Update", "a.example", "b.example"));
        assert!(is_hazard("Update", "a.example", ""));
        assert!(!is_hazard("Update", "", "a.example"));
        // The rollback of a refused change.
        assert!(!is_hazard("Update", "a.example", "a.example"));
        assert!(!is_hazard("Delete", "a.example", "a.example"));
    }
}
