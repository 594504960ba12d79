//! Connections in SSM, and the logins that `register` makes with them.

use aws_sdk_ssm::types::{ParameterTier, ParameterType};
use jiff::Timestamp;
use keywell_model::event::{CheckReply, ReplaceReply, Replacement};
use keywell_model::stack::StageName;
use keywell_model::stack::layout::{self, Input};
use keywell_model::{Name, Problem, Reason, Result};
use keywell_shared::io::connection::holds_secret;
use keywell_shared::io::sdk::SdkResult;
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

/// What to do with a parameter that exists.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Existing {
    Keep,
    Replace,
}

impl Stack {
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
                "run `aws iam enable-outbound-web-identity-federation` once, or pass --with-secret",
            )),
        }
    }

    /// Has `register`, which alone may read a stored connection, log in with it.
    pub async fn check(&self, connection: &Name) -> Result<CheckReply> {
        self.invoke(StageName::Register, json!({"check": connection})).await
    }

    /// Checks a connection that has no secret and is not stored.
    pub async fn try_out(
        &self,
        connection: &impl Serialize,
        progress: &dyn Progress,
    ) -> Result<CheckReply> {
        let _waiting = Waiting::start(progress, "having the register function log in");
        self.on_trial(connection, progress, async |trial| self.check(&trial).await).await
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

        let ssm = aws_sdk_ssm::Client::new(&self.aws);
        let removal = ssm.delete_parameter().name(&parameter).send().await;
        if let Err(problem) = removal.unless(&["ParameterNotFound"], format!("delete {parameter}"))
        {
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
