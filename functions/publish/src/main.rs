use keywell_shared::lambda::{self, Environment};
use keywell_shared::stage;

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), lambda::Error> {
    lambda::start_logging();
    stage::publish::serve(Environment::load().await?).await
}
