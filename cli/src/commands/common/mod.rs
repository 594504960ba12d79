//! What the commands share, so that none imports another.

mod args;
pub(super) mod files;
pub(super) mod manifests;
mod replaced;
pub(super) mod secrets;
mod sign_in;
pub(super) mod signals;
pub(super) mod survey;

use aws_config::SdkConfig;
use keywell::base::{Error, ErrorKind, Result};
use keywell::client::{Issuer, SignIn, Stack, aws_config};
use keywell_model::Name;
use keywell_shared::io::http::Http;
use tokio::sync::OnceCell;

pub(super) use self::args::{
    Globals, SourceArgs, Timeout, USUAL_STACK, is_plain_word, parse_source,
};
pub(super) use self::replaced::offer_revocation;
pub(super) use self::sign_in::{SignInArgs, absolute};
use crate::ui::Ui;

/// The exit codes. Scripts depend on them.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Exit {
    Fine = 0,
    Failed = 1,
    Usage = 2,
    /// `plan` found changes.
    Changes = 3,
    NotReady = 4,
}

impl From<ErrorKind> for Exit {
    fn from(kind: ErrorKind) -> Self {
        match kind {
            ErrorKind::Failed => Self::Failed,
            ErrorKind::Usage => Self::Usage,
            ErrorKind::NotReady => Self::NotReady,
        }
    }
}

/// Clients are built on first use, so an offline command needs none.
pub(crate) struct Context {
    pub ui: Ui,
    pub globals: Globals,
    http: OnceCell<Http>,
    aws: OnceCell<SdkConfig>,
    stack: OnceCell<Stack>,
}

impl Context {
    pub(crate) fn new(globals: Globals) -> Self {
        let mut ui = Ui::new(globals.json);
        ui.assumes_yes = globals.yes;
        Self { ui, globals, http: OnceCell::new(), aws: OnceCell::new(), stack: OnceCell::new() }
    }

    /// The HTTP client, which also trusts the system's CAs.
    pub(crate) async fn http(&self) -> Result<&Http> {
        let build = || async { Ok(Http::new(rustls_native_certs::load_native_certs().certs)?) };
        self.http.get_or_try_init(build).await
    }

    pub(crate) async fn aws(&self) -> Result<&SdkConfig> {
        let (http, Globals { profile, region, .. }) = (self.http().await?, &self.globals);
        Ok(self.aws.get_or_init(|| aws_config(http, profile.as_deref(), region.as_deref())).await)
    }

    /// Has every later call to AWS go through Roles Anywhere, as this source.
    pub(crate) async fn sign_in(&self, sign_in: &SignIn, source: &str) -> Result<()> {
        let (http, Globals { profile, region, .. }) = (self.http().await?, &self.globals);
        let usual = aws_config(http, profile.as_deref(), region.as_deref());
        let start = async || sign_in.as_source(http, &usual.await, source).await;
        Ok(self.aws.get_or_try_init(start).await.map(drop)?)
    }

    pub(crate) async fn stack(&self) -> Result<&Stack> {
        let aws = self.aws().await?;
        let Some(region) = aws.region() else {
            let message = match &self.globals.profile {
                Some(name) => format!("the AWS profile `{name}` is missing or has no Region"),
                None => "no AWS Region is set".to_owned(),
            };
            return Err(Error::usage(message, "pass --region, or set AWS_REGION"));
        };
        Ok(self.stack.get_or_try_init(|| Stack::find(aws, &self.globals.stack, region)).await?)
    }

    pub(crate) async fn issuer<'a>(&'a self, name: &'a Name) -> Result<Issuer<'a>> {
        Ok(Issuer { stack: self.stack().await?, name, progress: &self.ui })
    }
}
