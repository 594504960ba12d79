//! Connections in which `register` proves itself with its own AWS identity.

use jiff::Timestamp;
use keywell_model::event::CheckReply;
use keywell_model::stack::layout;
use keywell_model::{Name, Reason};
use keywell_shared::io::sdk::SdkResult;
use keywell_shared::party::Connection;
use serde_json::json;

use crate::context::Context;
use crate::error::{Error, Result};
use crate::stack::Stage;

/// What a party has to trust.
pub(super) struct OwnIdentity {
    pub issuer: String,
    pub subject: String,
}

impl OwnIdentity {
    pub(super) async fn find(context: &Context) -> Result<Self> {
        let subject = context.stack().await?.register_role_arn.clone();
        let iam = aws_sdk_iam::Client::new(context.aws().await?);
        let reply = iam.get_outbound_web_identity_federation_info().send().await;
        let info = reply.unless(&["FeatureDisabled"], "look up the account's own token issuer")?;
        let issuer =
            info.filter(|info| info.jwt_vending_enabled).and_then(|info| info.issuer_identifier);
        let issuer = issuer.ok_or_else(|| {
            Error::failed(
                Reason::Denied,
                "outbound identity federation is off in this AWS account, so keywell cannot prove \
                 itself without a secret",
                "run `aws iam enable-outbound-web-identity-federation` once, or pass --with-secret",
            )
        })?;
        Ok(Self { issuer, subject })
    }
}

/// Has `register` log in. It uses stored connections only, since an event must not be able to send
/// its token anywhere; a passing name keeps a connection that works from being replaced on trust.
pub(super) async fn check(
    context: &Context,
    connection: &Connection<impl serde::Serialize>,
) -> Result<CheckReply> {
    let stack = context.stack().await?;
    let name: Name = format!("trial-{}", Timestamp::now().as_microsecond()).parse()?;
    let parameter = layout::connection_parameter(&stack.name, &name);
    let _progress = context.ui.progress("having the register function log in");
    super::put(context, &parameter, connection, false).await?;
    let reply = stack.invoke(Stage::Register, &json!({"check": name})).await;

    let ssm = aws_sdk_ssm::Client::new(context.aws().await?);
    let removal = ssm.delete_parameter().name(&parameter).send().await;
    if let Err(problem) = removal.unless(&["ParameterNotFound"], format_args!("delete {parameter}"))
    {
        context.ui.warn(format!("{problem}; it holds no secret, and nothing uses it"));
    }
    Ok(reply?)
}
