use keywell::base::{Error, Progress, Result};
use keywell::doctor::{Check, Outcome};
use keywell::selftest::{Redactor, Selftest, Setting, Surroundings};
use keywell_model::{Name, Period};
use serde_json::json;

use super::common::signals::stop_request;
use super::common::{Context, Exit};
use crate::ui::{Text, bold, checks, good, spans};

const VERSION: &str = env!("CARGO_PKG_VERSION");

/// Prove a deployed stack against the real services, with a throwaway issuer
///
/// It publishes the issuer `keywell-selftest`, trades its tokens, sees intruders refused, rotates and
/// revokes a key, and tears it all down, after Ctrl-C too. It touches no other issuer. What it prints
/// has no account, address or ID in it, and so can go into a bug report.
#[derive(Debug, clap::Args)]
#[command(after_help = "\
Examples:
  keywell selftest                                          # with the stack's own account
  keywell selftest --connection tailscale --connection prod
  keywell selftest --connection entra --setting entra.application=CLIENT_ID")]
pub(crate) struct Args {
    /// Try this stored connection too; may be repeated
    #[arg(long = "connection", value_name = "NAME")]
    connections: Vec<Name>,
    /// A field for the test identity's block there, such as the application that Entra needs; may be repeated
    #[arg(long = "setting", value_name = "CONNECTION.FIELD=VALUE", value_parser = parse_setting)]
    settings: Vec<Setting>,
    /// Fail a step that takes longer than this
    #[arg(long, value_name = "DURATION", default_value = "5m")]
    timeout: Period,
}

pub(crate) async fn run(context: &Context, args: &Args) -> Result<Exit> {
    let mut redactor = Redactor::new(&context.ui);
    for Setting { connection, value, .. } in &args.settings {
        if !args.connections.contains(connection) {
            let message = format!("a setting is for `{connection}`, which is not tried");
            return Err(Error::usage(message, format!("pass --connection {connection}")));
        }
        redactor.hide(&value.rsplit('/').next().unwrap_or_default().to_lowercase());
    }
    let found = async { Ok((context.stack().await?, context.http().await?, context.aws().await?)) };
    let found: Result<_> = found.await;
    let report = match found {
        Ok((stack, http, sdk)) => {
            redactor.hide(&stack.public_bucket);
            let surroundings = Surroundings {
                stack,
                http,
                sdk,
                progress: &redactor,
                timeout: args.timeout,
                settings: &args.settings,
            };
            carry_out(Selftest::new(surroundings), &args.connections, &redactor).await
        }
        Err(error) => vec![Check::of_problem(Outcome::Fail, "stack", &error.problem)],
    };
    let report = Vec::from_iter(report.into_iter().map(|check| redactor.check(check)));
    let failure = report.iter().find(|check| !check.is_ok());

    let mut text = Text::from(format!("keywell {VERSION}"));
    text.append(checks::render(&report));
    text.gap();
    text.push(match failure {
        Some(check) => spans!["The first failure is ", bold(&check.name), "."],
        None => spans!["The stack ", good("works"), "."],
    });
    context.ui.show(&json!({"version": VERSION, "checks": report}), text)?;
    Ok(if failure.is_some() { Exit::Failed } else { Exit::Fine })
}

fn parse_setting(text: &str) -> Result<Setting, &'static str> {
    let read = || {
        let (name, value) = text.split_once('=')?;
        let (connection, field) = name.split_once('.')?;
        Some(Setting {
            connection: connection.parse().ok()?,
            field: field.into(),
            value: value.into(),
        })
    };
    read().ok_or("write it as CONNECTION.FIELD=VALUE")
}

/// The first signal ends the test, and only a second one the teardown.
async fn carry_out(
    mut test: Selftest<'_>,
    connections: &[Name],
    progress: &dyn Progress,
) -> Vec<Check> {
    test.prove(connections, stop_request()).await;
    let is_interrupted = test.was_interrupted();
    let second_request = async {
        if !is_interrupted {
            stop_request().await?;
        }
        progress.warn("tearing down; to leave that to the next run, interrupt again");
        stop_request().await
    };
    tokio::select! {
        biased;
        Ok(()) = second_request => {
            test.checks.push(Check::fail("teardown", "it was interrupted", "the next run finishes it"));
        }
        () = test.tear_down() => {}
    }
    test.checks
}
