//! A deployed stack: its outputs, its control bucket and its functions.

use std::collections::HashMap;
use std::time::Duration;

use aws_config::timeout::TimeoutConfig;
use aws_config::{Region, SdkConfig};
use aws_sdk_cloudformation::error::SdkError;
use aws_sdk_lambda::primitives::Blob;
use keywell_model::stack::layout::{self, Input, STATUS_PREFIX};
use keywell_model::state::{self, Lifecycle, Status};
use keywell_model::{Name, Problem, Reason, Result};
use keywell_shared::io::sdk::SdkResult;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::error::suggest;

/// A little over a stage's own time limit.
const INVOKE_TIMEOUT: Duration = Duration::from_secs(310);

pub(crate) struct Stack {
    /// The `Name` parameter, which need not be the stack's name in CloudFormation.
    pub name: String,
    pub register_role_arn: String,
    /// `None` unless the stack has `mint`.
    pub mint_url: Option<String>,
    control_bucket: String,
    /// By [`Stage`].
    functions: [String; 3],
    s3: aws_sdk_s3::Client,
    lambda: aws_sdk_lambda::Client,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Stage {
    Rotate,
    Publish,
    Register,
}

/// The newest version of an object in the control bucket.
pub(crate) struct Object {
    pub body: Vec<u8>,
    pub version_id: String,
    pub etag: String,
    pub metadata: HashMap<String, String>,
}

/// What an upload may replace.
#[derive(Debug, Clone, Copy)]
pub(crate) enum Replaces<'a> {
    Anything,
    Nothing,
    Etag(&'a str),
}

impl Stack {
    pub(crate) async fn find(aws: &SdkConfig, stack: &str, region: &Region) -> Result<Self> {
        let mut outputs = outputs(aws, stack, region).await?;
        let mint_url = outputs.remove("MintUrl");
        let mut output = |key| {
            outputs.remove(key).ok_or_else(|| {
                Problem::new(
                    Reason::InvalidStack,
                    format!("the stack `{stack}` has no output {key}"),
                    "let its deployment finish, or name a keywell stack with --stack",
                )
            })
        };
        let timeouts = TimeoutConfig::builder().read_timeout(INVOKE_TIMEOUT).build();
        let lambda = aws_sdk_lambda::config::Builder::from(aws).timeout_config(timeouts).build();
        Ok(Self {
            control_bucket: output("ControlBucket")?,
            name: output("Name")?,
            register_role_arn: output("RegisterRoleArn")?,
            mint_url,
            functions: [
                output("RotateFunction")?,
                output("PublishFunction")?,
                output("RegisterFunction")?,
            ],
            s3: aws_sdk_s3::Client::new(aws),
            lambda: aws_sdk_lambda::Client::from_conf(lambda),
        })
    }

    /// The issuers that have a status, tombstones included.
    pub(crate) async fn issuers(&self) -> Result<Vec<Name>> {
        let list = self.s3.list_objects_v2().bucket(&self.control_bucket).prefix(STATUS_PREFIX);
        let mut pages = list.into_paginator().send();
        let mut issuers = Vec::new();
        while let Some(page) = pages.try_next().await.or_cannot("list the issuers")? {
            let keys = page.contents().iter().filter_map(|object| object.key());
            issuers.extend(keys.filter_map(|key| layout::issuer_of(STATUS_PREFIX, key)));
        }
        issuers.sort();
        Ok(issuers)
    }

    /// The status of an issuer that should exist.
    pub(crate) async fn status(&self, issuer: &Name) -> Result<Status> {
        let status = self.status_or_tombstone(issuer).await?;
        if status.lifecycle == Lifecycle::Destroyed {
            let hint = "`keywell apply` starts a new issuer of that name";
            return Err(Problem::new(Reason::Destroyed, format!("{issuer} was destroyed"), hint));
        }
        Ok(status)
    }

    /// An issuer whose status is missing or damaged may still be served and trusted. The functions
    /// then write it again; if they cannot, reading it says what is wrong.
    pub(crate) async fn recall(&self, issuer: &Name) {
        if !matches!(self.status_if_any(issuer).await, Ok(Some(_))) {
            self.reconcile(issuer).await.ok();
        }
    }

    pub(crate) async fn status_or_tombstone(&self, issuer: &Name) -> Result<Status> {
        if let Some(status) = self.status_if_any(issuer).await? {
            return Ok(status);
        }
        let hint = suggest(issuer.as_str(), self.issuers().await.unwrap_or_default());
        Err(Problem::new(
            Reason::NotFound,
            format!("there is no issuer `{issuer}`"),
            hint.as_deref().unwrap_or("create it with `keywell apply`"),
        ))
    }

    pub(crate) async fn status_if_any(&self, issuer: &Name) -> Result<Option<Status>> {
        let key = layout::status_key(issuer);
        self.read(&key).await?.map(|object| state::decode(&key, &object.body)).transpose()
    }

    pub(crate) async fn read(&self, key: &str) -> Result<Option<Object>> {
        let reply = self.s3.get_object().bucket(&self.control_bucket).key(key).send().await;
        let Some(reply) = reply.unless(&["NoSuchKey"], format_args!("read {key}"))? else {
            return Ok(None);
        };
        let body = reply.body.collect().await.map_err(|error| {
            Problem::new(Reason::Unavailable, format!("cannot read {key}: {error}"), "try again")
        })?;
        Ok(Some(Object {
            body: body.to_vec(),
            version_id: reply.version_id.unwrap_or_default(),
            etag: reply.e_tag.unwrap_or_default(),
            metadata: reply.metadata.unwrap_or_default(),
        }))
    }

    /// Writes an input, and returns the ID of the new version. `None` if something else was there.
    pub(crate) async fn upload(
        &self,
        key: &str,
        body: &[u8],
        metadata: &HashMap<String, String>,
        replaces: Replaces<'_>,
    ) -> Result<Option<String>> {
        const LOST_RACE: &[&str] =
            &["PreconditionFailed", "ConditionalRequestConflict", "NoSuchKey"];
        let put = self.s3.put_object().bucket(&self.control_bucket).key(key);
        let put = match replaces {
            Replaces::Anything => put,
            Replaces::Nothing => put.if_none_match("*"),
            Replaces::Etag(etag) => put.if_match(etag),
        };
        let reply =
            put.body(body.to_vec().into()).set_metadata(Some(metadata.clone())).send().await;
        let Some(reply) = reply.unless(LOST_RACE, format_args!("upload {key}"))? else {
            // A retried write can lose to its own first attempt.
            let same = |found: &Object| found.body == body && found.metadata == *metadata;
            return Ok(self.read(key).await?.filter(same).map(|found| found.version_id));
        };
        reply.version_id.map(Some).ok_or_else(|| {
            let message = format!("the bucket {} keeps no versions", self.control_bucket);
            Problem::new(Reason::InvalidStack, message, "turn its versioning back on")
        })
    }

    pub(crate) async fn delete(&self, issuer: &Name, input: Input<'_>) -> Result<()> {
        let key = input.key(issuer);
        let reply = self.s3.delete_object().bucket(&self.control_bucket).key(&key).send().await;
        reply.or_cannot(format_args!("delete {key}")).map(drop)
    }

    /// Runs the three stages for one issuer, as sweeps would. A step that waits on a later stage
    /// takes another round, and a teardown has two such steps. A stage that fails does not keep
    /// the next from running, which may have a revocation to pass on.
    pub(crate) async fn reconcile(&self, issuer: &Name) -> Result<()> {
        const ROUNDS: usize = 3;
        for _ in 0..ROUNDS {
            let (mut is_quiet, mut failure) = (true, None);
            for stage in [Stage::Rotate, Stage::Publish, Stage::Register] {
                match self.invoke::<Value>(stage, &json!({"issuer": issuer})).await {
                    Ok(reply) => is_quiet &= reply["changed"] == 0,
                    Err(problem) => failure = failure.or(Some(problem)),
                }
            }
            failure.map_or(Ok(()), Err)?;
            if is_quiet {
                break;
            }
        }
        Ok(())
    }

    pub(crate) async fn invoke<T: DeserializeOwned>(
        &self,
        stage: Stage,
        event: &Value,
    ) -> Result<T> {
        let function = &self.functions[stage as usize];
        let invoke = self.lambda.invoke().function_name(function);
        let reply = invoke.payload(Blob::new(event.to_string())).send().await;
        let reply = reply.or_cannot(format_args!("invoke {function}"))?;
        let payload = reply.payload.map(Blob::into_inner).unwrap_or_default();
        if reply.function_error.is_some() {
            let error: Value = serde_json::from_slice(&payload).unwrap_or_default();
            let cause = error["errorMessage"].as_str().unwrap_or("it gave no cause");
            let hint = "its log in CloudWatch has the details";
            let is_passing =
                Reason::deserialize(&error["errorType"]).is_ok_and(Reason::is_transient);
            let reason = if is_passing { Reason::Unavailable } else { Reason::Refused };
            return Err(Problem::new(reason, format!("{function} failed: {cause}"), hint));
        }
        serde_json::from_slice(&payload).map_err(|error| {
            let message = format!("cannot understand the reply of {function}: {error}");
            Problem::new(Reason::InvalidStack, message, "use the CLI of the stack's own release")
        })
    }
}

async fn outputs(aws: &SdkConfig, stack: &str, region: &Region) -> Result<HashMap<String, String>> {
    let cloudformation = aws_sdk_cloudformation::Client::new(aws);
    let reply = cloudformation.describe_stacks().stack_name(stack).send().await;
    // This is a command's first call to AWS, so it is where wrong settings show.
    let hint = match &reply {
        Err(SdkError::DispatchFailure(failure)) if failure.is_io() || failure.is_timeout() => {
            "check the network, the Region and AWS_ENDPOINT_URL"
        }
        _ => {
            "check your AWS credentials: pass --profile, or sign in again; for a profile that needs \
             MFA, first run `eval \"$(aws configure export-credentials --format env)\"`"
        }
    };
    let found = reply.unless(&["ValidationError"], format_args!("look up the stack `{stack}`"));
    let found = found.map_err(|Problem { reason, message, .. }| {
        // The SDK goes on to list every place where it has looked.
        let cause = message.split(" in chain. Attempted:").next().unwrap_or_default();
        Problem::new(reason, cause, hint)
    })?;
    let found = found.and_then(|reply| reply.stacks?.pop()).ok_or_else(|| {
        Problem::new(
            Reason::NotFound,
            format!("there is no stack `{stack}` in {region}"),
            "deploy it with `sam deploy`, or check --stack, --region and --profile",
        )
    })?;
    let outputs = found.outputs.into_iter().flatten();
    Ok(outputs.filter_map(|output| output.output_key.zip(output.output_value)).collect())
}
