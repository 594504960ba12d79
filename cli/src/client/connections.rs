//! Connections in SSM, and the logins that `register` makes with them.

use std::collections::BTreeSet;

use aws_sdk_ssm::types::{ParameterStringFilter, ParameterTier, ParameterType};
use jiff::Timestamp;
use keywell_model::event::{CheckReply, ReplaceReply, Replacement, Survey};
use keywell_model::hash::short_hash;
use keywell_model::manifest::{Grant, KeySource};
use keywell_model::stack::StageName;
use keywell_model::stack::layout::{self, Input};
use keywell_model::text::join;
use keywell_model::{Name, Problem, Reason, Result};
use keywell_shared::io::connection::holds_secret;
use keywell_shared::io::sdk::{SdkResult, unbuildable};
use serde::Serialize;
use serde_json::json;

use super::stack::{Issuer, Stack};
use super::upload::{Receipt, Upload};
use crate::base::{Progress, Waiting};

/// What a party has to trust, for `register` to prove itself with no secret.
pub struct OwnIdentity {
    pub issuer: String,
    pub subject: String,
}

impl OwnIdentity {
    /// For names at a party. It differs by stack, and cannot be guessed.
    pub fn hash(&self) -> String {
        short_hash(&format!("{} {}", self.issuer, self.subject), 12)
    }
}

/// What to do with a parameter that exists.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Existing {
    Keep,
    Replace,
}

/// A stored connection, with nothing of what it holds.
#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Stored {
    pub name: Name,
    pub parameter: String,
    /// Whether it leads to a cluster's keys, and not to a party.
    pub key_source: bool,
    /// Known only from an issuer that uses it.
    pub party: Option<Name>,
    pub changed_at: Option<Timestamp>,
    pub used_by: BTreeSet<Name>,
}

impl Stored {
    /// Without its connection, keywell could neither close nor remove what it made at a party.
    pub fn check_unused(&self) -> Result<()> {
        if self.used_by.is_empty() {
            return Ok(());
        }
        let message = format!("the connection {} is used by {}", self.name, join(&self.used_by));
        let hint = "first take it out of their manifests, and apply; `keywell connect` replaces a credential";
        Err(Problem::new(Reason::Conflict, message, hint))
    }
}

impl Stack {
    /// The connections to parties. It reads no value.
    pub async fn parties(&self) -> Result<Vec<Stored>> {
        self.stored_under(&layout::connections_path(&self.name), false).await
    }

    /// Every connection with the issuers that use it, and why any of those may be left out. Those
    /// of a key source are known only from manifests, and are looked for only with `traces_keys`.
    pub async fn connections(
        &self,
        traces_keys: bool,
        progress: &dyn Progress,
    ) -> Result<(Vec<Stored>, Vec<Problem>)> {
        let path = layout::key_sources_path(&self.name);
        let (mut all, key_sources, (statuses, mut doubts)) =
            tokio::try_join!(self.parties(), self.stored_under(&path, true), self.statuses())?;
        all.extend(key_sources);
        for status in statuses {
            let mut key_source = None;
            if traces_keys && status.key_source == Some(KeySource::Url) {
                let issuer = Issuer { stack: self, name: &status.name, progress };
                key_source =
                    issuer.manifest(&status).await?.map(|it| it.keys.connection.unwrap_or(it.name));
                doubts.extend(key_source.is_none().then(|| {
                    let message =
                        format!("the uploaded manifest of {} is not the one in force", status.name);
                    Problem::new(Reason::NoManifest, message, "apply a valid one")
                }));
            }
            for stored in &mut all {
                let party = status.parties.get(&stored.name).filter(|_| !stored.key_source);
                if party.is_some()
                    || (stored.key_source && key_source.as_ref() == Some(&stored.name))
                {
                    stored.party = party.cloned();
                    stored.used_by.insert(status.name.clone());
                }
            }
        }
        Ok((all, doubts))
    }

    pub async fn remove(&self, parameter: &str) -> Result<()> {
        let reply =
            aws_sdk_ssm::Client::new(&self.aws).delete_parameter().name(parameter).send().await;
        reply.unless(&["ParameterNotFound"], format!("delete {parameter}")).map(drop)
    }

    /// Has `register` read who can get in there.
    pub async fn survey(&self, connection: &Name) -> Result<Survey> {
        self.invoke::<Result<Survey>>(StageName::Register, json!({"survey": connection})).await?
    }

    async fn stored_under(&self, path: &str, key_source: bool) -> Result<Vec<Stored>> {
        let filter = ParameterStringFilter::builder().key("Path").option("OneLevel").values(path);
        let list = aws_sdk_ssm::Client::new(&self.aws).describe_parameters();
        let list = list.parameter_filters(filter.build().map_err(unbuildable)?).max_results(50);
        let pages =
            list.into_paginator().send().try_collect().await.or_cannot("list the connections")?;
        let found = pages.into_iter().flat_map(|page| page.parameters.unwrap_or_default());
        let mut all = Vec::from_iter(found.filter_map(|it| {
            let parameter = it.name?;
            Some(Stored {
                name: parameter.strip_prefix(path)?.strip_prefix('/')?.parse().ok()?,
                parameter,
                key_source,
                party: None,
                changed_at: it
                    .last_modified_date
                    .and_then(|at| Timestamp::from_second(at.secs()).ok()),
                used_by: BTreeSet::new(),
            })
        }));
        all.sort_by(|one, other| one.name.cmp(&other.name));
        Ok(all)
    }

    pub async fn own_identity(&self) -> Result<OwnIdentity> {
        let iam = aws_sdk_iam::Client::new(&self.aws);
        let reply = iam.get_outbound_web_identity_federation_info().send().await;
        let info = reply.unless(&["FeatureDisabled"], "look up the account's own token issuer")?;
        let info = info.filter(|info| info.jwt_vending_enabled);
        match info.and_then(|info| info.issuer_identifier) {
            Some(issuer) => Ok(OwnIdentity { issuer, subject: self.register_role_arn.clone() }),
            None => Err(Problem::new(
                Reason::Denied,
                "outbound identity federation is off in this AWS account, so keywell cannot prove \
                 itself without a secret",
                "run `aws iam enable-outbound-web-identity-federation` once, or pass --with-secret if the party takes one",
            )),
        }
    }

    /// Has `register`, which alone may read a stored connection, log in with it.
    pub async fn check(&self, connection: &Name) -> Result<CheckReply> {
        self.invoke(StageName::Register, json!({"check": connection})).await
    }

    /// Checks a connection that has no secret and is not stored, and that it reaches what `grants` name.
    pub async fn try_out(
        &self,
        connection: &impl Serialize,
        grants: &[Grant<impl Serialize>],
        progress: &dyn Progress,
    ) -> Result<CheckReply> {
        let _waiting = Waiting::start(progress, "having the register function log in");
        let ask = async |trial| {
            self.invoke(StageName::Register, json!({"check": trial, "grants": grants})).await
        };
        self.on_trial(connection, progress, ask).await
    }

    /// The issuers that have objects at the connection `name` which `replacement` does not lead to.
    pub async fn stranded_by(
        &self,
        name: &Name,
        replacement: &impl Serialize,
        progress: &dyn Progress,
    ) -> ReplaceReply {
        let _waiting = Waiting::start(progress, "looking for the issuers' objects there");
        let ask = async |with| {
            let event = json!({"replace": Replacement { connection: name.clone(), with }});
            self.invoke(StageName::Register, event).await
        };
        self.on_trial(replacement, progress, ask).await?
    }

    /// `register` uses stored connections only, since an event must not be able to send its token
    /// anywhere. A passing name keeps one that works from being replaced on trust.
    async fn on_trial<T>(
        &self,
        connection: &impl Serialize,
        progress: &dyn Progress,
        ask: impl AsyncFnOnce(Name) -> Result<T>,
    ) -> Result<T> {
        let name: Name = format!("trial-{}", Timestamp::now().as_microsecond()).parse()?;
        let parameter = layout::connection_parameter(&self.name, &name);
        self.store(&parameter, connection, Existing::Keep).await?;
        let reply = ask(name).await;

        if let Err(problem) = self.remove(&parameter).await {
            progress.warn(&format!("{problem}; nothing uses it, so delete it yourself"));
        }
        reply
    }

    /// Whether the parameter was written.
    pub async fn store(
        &self,
        parameter: &str,
        connection: &impl Serialize,
        existing: Existing,
    ) -> Result<bool> {
        let value = json!(connection).to_string();
        let mut put = aws_sdk_ssm::Client::new(&self.aws).put_parameter().name(parameter);
        if holds_secret(&value) {
            let key: String = self.invoke(StageName::Register, json!({"secretsKey": true})).await?;
            put = put.key_id(key);
        }
        // A CA can take a connection past the free tier's 4 KB.
        let put = put.r#type(ParameterType::SecureString).tier(ParameterTier::IntelligentTiering);
        let reply = put.value(value).overwrite(existing == Existing::Replace).send().await;
        Ok(reply.unless(&["ParameterAlreadyExists"], format_args!("store {parameter}"))?.is_some())
    }
}

impl Issuer<'_> {
    /// Has the issuer forget what it cannot reach through this connection.
    pub async fn abandon(&self, connection: &Name) -> Result<Receipt> {
        Upload::new(Input::Abandon(connection.as_str()), []).send(self).await
    }
}
