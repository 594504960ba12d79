//! The user's AWS settings.

use aws_config::profile::ProfileFileCredentialsProvider;
use aws_config::provider_config::ProviderConfig;
use aws_config::{Region, SdkConfig};
use aws_sdk_sts::config::SharedCredentialsProvider;
use keywell_shared::io::http::Http;
use keywell_shared::io::sdk;

/// The result may lack a Region or credentials.
pub async fn aws_config(http: &Http, profile: Option<&str>, region: Option<&str>) -> SdkConfig {
    let mut loader = sdk::loader(http);
    if let Some(region) = region {
        loader = loader.region(Region::new(region.to_owned()));
    }
    let Some(profile) = profile else {
        return loader.load().await;
    };
    let aws = loader.profile_name(profile).load().await;

    // The SDK prefers keys in the environment even to a named profile, which would let `--profile`
    // act on another account than it says.
    let mut settings = ProviderConfig::without_region().with_region(aws.region().cloned());
    settings = settings.with_behavior_version(aws.behavior_version());
    if let Some(client) = aws.http_client() {
        settings = settings.with_http_client(client);
    }
    let provider = ProfileFileCredentialsProvider::builder().configure(&settings);
    let provider = SharedCredentialsProvider::new(provider.profile_name(profile).build());
    aws.into_builder().credentials_provider(provider).build()
}
