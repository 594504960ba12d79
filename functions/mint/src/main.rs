use keywell_shared::lambda::{self, Environment};
use keywell_shared::mint;

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), lambda::Error> {
    lambda::start_logging();
    mint::serve(Environment::load().await?).await
}
