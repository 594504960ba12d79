//! The calls to KMS.

use std::collections::BTreeMap;
use std::time::Duration;

use aws_config::retry::RetryConfig;
use aws_sdk_kms::Client;
use aws_sdk_kms::types::{KeySpec, KeyState, KeyUsageType, Tag};
use backon::{ExponentialBuilder, Retryable};
use futures_util::{StreamExt, TryStreamExt, stream};
use serde_json::json;

use super::schedule::{KmsFacts, KmsKey};
use crate::iam_policy::Policy;
use crate::keys::{Algorithm, PublicKey};
use crate::lambda::Environment;
use crate::memo::{Memo, Recency};
use crate::sdk::{SdkResult, unbuildable};
use crate::stack::{MARKER_TAG, Stack};
use crate::state::Keyring;
use crate::{Name, Problem, Reason, Result};

/// The template lets `rotate` create only keys that have this tag.
const STACK_TAG: &str = "keywell:stack";
/// The shortest that KMS allows. A key is free meanwhile, and never needed again.
const DELETION_DAYS: i32 = 7;

pub(super) struct Kms {
    client: Client,
    stack: Stack,
    /// ARNs by marker.
    marked: Memo<BTreeMap<String, Vec<String>>>,
}

impl Kms {
    pub(super) fn new(env: &Environment) -> Self {
        Self { client: Client::new(&env.sdk), stack: env.stack.clone(), marked: Memo::default() }
    }

    /// Checks the keyring's keys and, if told to `search`, looks for others with its marker.
    pub(super) async fn observe(
        &self,
        keyring: &Keyring,
        search: bool,
        recency: Recency,
    ) -> KmsFacts {
        let mut facts = KmsFacts::default();
        let listed: Vec<_> = keyring.keys.iter().filter_map(|key| key.kms_arn.as_ref()).collect();
        for &arn in &listed {
            // A key that cannot be described may just be new, and is left alone.
            if let Ok(None) = self.created_at(arn).await {
                facts.unusable.insert(arn.clone());
            }
        }
        let unlisted = async {
            let mut arns =
                if search { self.search(&keyring.name, recency).await? } else { Vec::new() };
            arns.retain(|arn| {
                !listed.contains(&arn)
                    && !keyring.kms.spent.contains(arn)
                    && Some(arn) != keyring.kms.unread.as_ref()
            });
            let mut found = Vec::new();
            for arn in arns.into_iter().chain(keyring.kms.unread.clone()) {
                match self.created_at(&arn).await.map_err(pending)? {
                    Some(at) => found.push((at, self.public_key(arn).await?)),
                    None => drop(facts.unusable.insert(arn)),
                }
            }
            found.sort_by_key(|(at, _)| *at);
            Ok(found.into_iter().map(|(_, key)| key).collect())
        };
        match unlisted.await {
            Ok(unlisted) => KmsFacts { unlisted, searched: search, ..facts },
            Err(problem) => KmsFacts { problem: Some(problem), ..facts },
        }
    }

    /// The ARNs of all keys with the issuer's marker, in any state.
    pub(super) async fn search(&self, issuer: &Name, recency: Recency) -> Result<Vec<String>> {
        let marked = self.marked.get(recency, Box::pin(self.list_marked())).await?;
        Ok(marked.get(&self.stack.issuer_marker(issuer)).cloned().unwrap_or_default())
    }

    /// Returns the ARN. This is tried once, since KMS has no way to tell a retry from a new request.
    pub(super) async fn create(&self, issuer: &Name, algorithm: Algorithm) -> Result<String> {
        let tag = |key, value: &str| {
            Tag::builder().tag_key(key).tag_value(value).build().map_err(unbuildable)
        };
        let request = (self.client.create_key().key_usage(KeyUsageType::SignVerify))
            .key_spec(if algorithm == Algorithm::Es256 {
                KeySpec::EccNistP256
            } else {
                KeySpec::Rsa2048
            })
            .description(format!("{}: signs tokens of the issuer {issuer}", self.stack.name))
            .tags(tag(STACK_TAG, &self.stack.name)?)
            .tags(tag(MARKER_TAG, &self.stack.issuer_marker(issuer))?)
            .policy(key_policy(&self.stack).to_string())
            // The check wants the caller able to change the policy. The account's administrators are.
            .bypass_policy_lockout_safety_check(true);
        let once = aws_sdk_kms::config::Builder::new().retry_config(RetryConfig::disabled());
        let reply = Box::pin(request.customize().config_override(once).send())
            .await
            .or_cannot("create a KMS key")?;
        reply.key_metadata.and_then(|metadata| metadata.arn).ok_or_else(|| {
            Problem::new(
                Reason::Unavailable,
                "KMS did not name the key that it created",
                "the next run finds it by its tag",
            )
        })
    }

    /// Waits a moment for a key that was just created.
    pub(super) async fn new_public_key(&self, arn: &str) -> Result<KmsKey> {
        let backoff =
            ExponentialBuilder::new().with_min_delay(Duration::from_millis(200)).with_max_times(3);
        (|| self.public_key(arn.to_owned()))
            .retry(backoff)
            .when(|problem| problem.reason == Reason::Pending)
            .await
    }

    pub(super) async fn schedule_deletion(&self, arn: &str) -> Result<()> {
        let request =
            self.client.schedule_key_deletion().key_id(arn).pending_window_in_days(DELETION_DAYS);
        let is_done = &["KMSInvalidStateException", "NotFoundException"];
        Box::pin(request.send())
            .await
            .unless(is_done, format!("schedule the deletion of {arn}"))
            .map(drop)
    }

    async fn public_key(&self, arn: String) -> Result<KmsKey> {
        let reply = Box::pin(self.client.get_public_key().key_id(&arn).send()).await;
        let der =
            reply.or_cannot(format!("read {arn}")).map_err(pending)?.public_key.unwrap_or_default();
        Ok(KmsKey { public: PublicKey::from_spki_der(der.as_ref())?, arn })
    }

    /// `None` for a key that is disabled or to be deleted.
    async fn created_at(&self, arn: &str) -> Result<Option<i128>> {
        let reply = Box::pin(self.client.describe_key().key_id(arn).send())
            .await
            .or_cannot(format!("describe {arn}"))?;
        let usable = reply.key_metadata.filter(|key| {
            !matches!(key.key_state, Some(KeyState::Disabled | KeyState::PendingDeletion))
        });
        Ok(usable.map(|key| key.creation_date.map_or(0, |date| date.as_nanos())))
    }

    async fn list_marked(&self) -> Result<BTreeMap<String, Vec<String>>> {
        let keys =
            self.client.list_keys().limit(1000).into_paginator().items().send().try_collect().await;
        let arns = keys.or_cannot("list KMS keys")?.into_iter().filter_map(|key| key.key_arn);
        let marker = async |arn: String| {
            let reply = Box::pin(self.client.list_resource_tags().key_id(&arn).send()).await;
            // Only keywell's own keys have a policy that lets it in.
            let not_ours = &["AccessDeniedException", "AccessDenied", "NotFoundException"];
            let tags =
                reply.unless(not_ours, "read a KMS key's tags")?.and_then(|reply| reply.tags);
            Ok::<_, Problem>(
                tags.into_iter()
                    .flatten()
                    .find(|tag| tag.tag_key == MARKER_TAG)
                    .map(|tag| (tag.tag_value, arn)),
            )
        };
        let found: Vec<_> = stream::iter(arns).map(marker).buffered(8).try_collect().await?;
        let mut marked: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for (marker, arn) in found.into_iter().flatten() {
            marked.entry(marker).or_default().push(arn);
        }
        Ok(marked)
    }
}

/// For a while KMS denies, or does not find, a key that it has just created.
fn pending(problem: Problem) -> Problem {
    match problem.reason {
        Reason::Denied | Reason::Refused => Problem::new(
            Reason::Pending,
            problem.message,
            "a new key can take minutes to become usable",
        ),
        _ => problem,
    }
}

/// `rotate` manages the key, `mint` signs, and the account's administrators can take it back.
fn key_policy(stack: &Stack) -> Policy {
    // A role named as a principal would have to exist now, and would lose access on a reinstall.
    let role = |sid: &str, arn: &str, actions: &[&str]| {
        json!({
            "Sid": sid, "Effect": "Allow", "Principal": {"AWS": "*"}, "Action": actions, "Resource": "*",
            "Condition": {"ArnEquals": {"aws:PrincipalArn": arn}},
        })
    };
    let administration = [
        "kms:CancelKeyDeletion",
        "kms:Describe*",
        "kms:DisableKey",
        "kms:EnableKey",
        "kms:Get*",
        "kms:List*",
        "kms:PutKeyPolicy",
        "kms:ScheduleKeyDeletion",
        "kms:TagResource",
        "kms:UntagResource",
    ];
    Policy::of([
        json!({
            "Sid": "Administrators", "Effect": "Allow", "Principal": {"AWS": stack.iam_arn("root")},
            "Action": administration, "Resource": "*",
        }),
        role(
            "Rotate",
            &stack.rotate_role_arn,
            &[
                "kms:DescribeKey",
                "kms:GetPublicKey",
                "kms:ListResourceTags",
                "kms:ScheduleKeyDeletion",
            ],
        ),
        role("Mint", &stack.mint_role_arn, &["kms:Sign"]),
    ])
}
