//! Connections in SSM, and the logins that `register` makes with them.

use aws_sdk_ssm::types::{ParameterTier, ParameterType};
use jiff::Timestamp;
use keywell_model::event::CheckReply;
use keywell_model::stack::{StageName, layout};
use keywell_model::{Name, Problem, Reason, Result};
use keywell_shared::io::connection::holds_secret;
use keywell_shared::io::sdk::SdkResult;
use serde::Serialize;
use serde_json::json;

use super::stack::Stack;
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

    /// Checks a connection that has no secret and is not stored. `register` uses stored ones only,
    /// since an event must not be able to send its token anywhere; a passing name keeps a connection
    /// that works from being replaced on trust.
    pub async fn try_out(
        &self,
        connection: &impl Serialize,
        progress: &dyn Progress,
    ) -> Result<CheckReply> {
        let name: Name = format!("trial-{}", Timestamp::now().as_microsecond()).parse()?;
        let parameter = layout::connection_parameter(&self.name, &name);
        let _waiting = Waiting::start(progress, "having the register function log in");
        self.store(&parameter, connection, Existing::Keep).await?;
        let reply = self.check(&name).await;

        let ssm = aws_sdk_ssm::Client::new(&self.aws);
        let removal = ssm.delete_parameter().name(&parameter).send().await;
        if let Err(problem) = removal.unless(&["ParameterNotFound"], format!("delete {parameter}"))
        {
            progress.warn(&format!("{problem}; it holds no secret, and nothing uses it"));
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
