//! What every function sets up when its process starts.

use aws_config::environment::EnvironmentVariableCredentialsProvider;
use aws_config::{Region, SdkConfig};
use lambda_runtime::Diagnostic;
pub use lambda_runtime::Error;

use crate::http::Http;
use crate::stack::Stack;
use crate::{Problem, Result, sdk};

pub struct Environment {
    pub(crate) stack: Stack,
    pub(crate) http: Http,
    pub(crate) sdk: SdkConfig,
}

impl Environment {
    /// Reads the environment variables. It makes no call.
    pub async fn load() -> Result<Self> {
        let stack = Stack::from_env()?;
        let http = Http::new([])?;
        let sdk = sdk::loader(&http)
            .region(Region::new(stack.region.clone()))
            .credentials_provider(EnvironmentVariableCredentialsProvider::new());
        Ok(Self { sdk: sdk.load().await, stack, http })
    }
}

/// Logs JSON lines to standard output.
///
/// The level is fixed, because below it the SDK and the runtime log whole requests.
pub fn start_logging() {
    let format = tracing_subscriber::fmt().json().flatten_event(true).with_span_list(false);
    format.with_max_level(tracing::Level::INFO).init();
}

impl From<Problem> for Diagnostic {
    fn from(problem: Problem) -> Self {
        let Problem { reason, message, hint } = problem;
        Self { error_type: reason.to_string(), error_message: format!("{message} ({hint})") }
    }
}
