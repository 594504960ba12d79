use keywell::base::Result;
use keywell_shared::party::Kind;
use keywell_shared::party::aws::{AwsConnection, AwsSettings, RoleArn};

use super::draft::NameArgs;
use crate::commands::common::Context;

/// Connect another AWS account, so that identities can have roles there
///
/// First deploy spoke.yaml in that account. The stack's own account needs no connection.
#[derive(Debug, clap::Args)]
#[command(after_help = "\
Examples:
  keywell connect aws --name prod --role-arn arn:aws:iam::444455556666:role/keywell-spoke")]
pub(crate) struct Args {
    /// The role that spoke.yaml has made there
    #[arg(long, value_name = "ARN")]
    role_arn: RoleArn,
    /// The spoke's ExternalId, if you gave it one
    #[arg(long, value_name = "ID")]
    external_id: Option<String>,
    #[command(flatten)]
    name: NameArgs,
}

pub(super) async fn run(context: &Context, args: &Args) -> Result<()> {
    let draft = args.name.draft::<AwsSettings>(&context.ui, Kind::Aws)?;
    let settings =
        AwsConnection { role_arn: args.role_arn.clone(), external_id: args.external_id.clone() };
    context.stack().await?.try_out(&draft.with(&settings), &draft.uses, &context.ui).await??;
    draft.store(context, &settings).await
}
