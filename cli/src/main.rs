//! The `keywell` command: arguments and the terminal, around the library of the same name.

mod commands;
#[cfg(test)]
#[path = "../tests/samples/mod.rs"]
mod samples;
mod ui;

#[tokio::main(flavor = "current_thread")]
async fn main() -> std::process::ExitCode {
    (commands::run().await as u8).into()
}
