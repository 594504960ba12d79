//! One module for each command: its `Args`, and `run`.

mod apply;
mod completions;
mod connect;
mod destroy;
mod doctor;
mod init;
mod keys;
mod outputs;
mod plan;
mod schema;
mod snippet;
mod status;
mod token;
mod validate;

use clap::Subcommand;

use crate::context::Context;
use crate::error::{Exit, Result};

#[derive(Debug, Subcommand)]
pub(crate) enum Command {
    Init(init::Args),
    Validate(validate::Args),
    Connect(connect::Args),
    Plan(plan::Args),
    Apply(apply::Args),
    Status(status::Args),
    Outputs(outputs::Args),
    Keys(keys::Args),
    Snippet(snippet::Args),
    Doctor(doctor::Args),
    Token(token::Args),
    Destroy(destroy::Args),
    Schema(schema::Args),
    Completions(completions::Args),
}

impl Command {
    pub(crate) async fn run(self, context: &Context) -> Result<Exit> {
        match self {
            Self::Init(args) => init::run(context, &args),
            Self::Validate(args) => validate::run(context, &args),
            Self::Connect(args) => connect::run(context, &args).await,
            Self::Plan(args) => plan::run(context, &args).await,
            Self::Apply(args) => apply::run(context, &args).await,
            Self::Status(args) => status::run(context, &args).await,
            Self::Outputs(args) => outputs::run(context, &args).await,
            Self::Keys(args) => keys::run(context, &args).await,
            Self::Snippet(args) => snippet::run(context, &args).await,
            Self::Doctor(args) => doctor::run(context, &args).await,
            Self::Token(args) => token::run(context, &args).await,
            Self::Destroy(args) => destroy::run(context, &args).await,
            Self::Schema(args) => schema::run(context, &args),
            Self::Completions(args) => completions::run(context, &args),
        }
    }
}
