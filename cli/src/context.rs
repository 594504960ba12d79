//! What a command works with. Clients are built on first use, so an offline command needs none.

use aws_config::profile::ProfileFileCredentialsProvider;
use aws_config::provider_config::ProviderConfig;
use aws_config::{Region, SdkConfig};
use aws_sdk_sts::config::SharedCredentialsProvider;
use keywell_shared::io::http::Http;
use keywell_shared::io::sdk;
use tokio::sync::OnceCell;

use crate::args::Globals;
use crate::error::{Error, Result};
use crate::stack::Stack;
use crate::ui::Ui;

pub(crate) struct Context {
    pub ui: Ui,
    globals: Globals,
    http: OnceCell<Http>,
    aws: OnceCell<SdkConfig>,
    stack: OnceCell<Stack>,
}

impl Context {
    pub(crate) fn new(globals: Globals) -> Self {
        Self {
            ui: Ui::new(globals.json, globals.yes),
            globals,
            http: OnceCell::new(),
            aws: OnceCell::new(),
            stack: OnceCell::new(),
        }
    }

    pub(crate) fn globals(&self) -> &Globals {
        &self.globals
    }

    /// The HTTP client, which also trusts the system's CAs.
    pub(crate) async fn http(&self) -> Result<&Http> {
        let build = || async { Ok(Http::new(rustls_native_certs::load_native_certs().certs)?) };
        self.http.get_or_try_init(build).await
    }

    /// The user's AWS settings. They may lack a Region or credentials.
    pub(crate) async fn aws(&self) -> Result<&SdkConfig> {
        let load = || async {
            let mut loader = sdk::loader(self.http().await?);
            if let Some(profile) = &self.globals.profile {
                loader = loader.profile_name(profile);
            }
            if let Some(region) = &self.globals.region {
                loader = loader.region(Region::new(region.clone()));
            }
            let aws = loader.load().await;
            Ok(match &self.globals.profile {
                Some(profile) => with_credentials_of(profile, aws),
                None => aws,
            })
        };
        self.aws.get_or_try_init(load).await
    }

    pub(crate) async fn stack(&self) -> Result<&Stack> {
        let find = || async {
            let aws = self.aws().await?;
            let Some(region) = aws.region() else {
                let message = match &self.globals.profile {
                    Some(name) => format!("the AWS profile `{name}` is missing or has no Region"),
                    None => "no AWS Region is set".to_owned(),
                };
                return Err(Error::usage(message, "pass --region, or set AWS_REGION"));
            };
            Ok(Stack::find(aws, &self.globals.stack, region).await?)
        };
        self.stack.get_or_try_init(find).await
    }
}

/// The SDK prefers keys in the environment even to a named profile, which would let `--profile`
/// act on another account than it says.
fn with_credentials_of(profile: &str, aws: SdkConfig) -> SdkConfig {
    let mut settings = ProviderConfig::without_region().with_region(aws.region().cloned());
    settings = settings.with_behavior_version(aws.behavior_version());
    if let Some(client) = aws.http_client() {
        settings = settings.with_http_client(client);
    }
    let provider =
        ProfileFileCredentialsProvider::builder().configure(&settings).profile_name(profile);
    aws.into_builder()
        .credentials_provider(SharedCredentialsProvider::new(provider.build()))
        .build()
}
