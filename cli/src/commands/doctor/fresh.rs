//! Fresh tokens from a cluster.

use keywell_model::{Problem, Reason, pattern};
use secrecy::ExposeSecret;

use super::check::{Check, Outcome};
use super::difference::{quote, wider_pattern};
use super::grant::widen;
use super::token::Token;
use crate::cluster::{Cluster, service_account};

const NAME: &str = "service-account";

/// A token of a service account that fits the pattern `subject`.
pub(super) async fn for_subject(
    cluster: &Cluster,
    subject: &str,
    audience: &str,
) -> Result<Token, Check> {
    const NAME_ONE: &str = "name the workload's with --service-account";
    let Some((namespace, wanted)) =
        service_account(subject).filter(|(namespace, _)| !namespace.contains('*'))
    else {
        let message =
            format!("not tried: {} does not name one namespace's service account", quote(subject));
        return Err(Check::warn(NAME, message, NAME_ONE));
    };
    if wanted.contains('*') {
        let accounts = cluster.service_accounts(namespace).await;
        let accounts = accounts.map_err(|problem| failed(&problem.with_hint(NAME_ONE)))?;
        let account =
            accounts.iter().find(|account| pattern::matches(wanted, account)).ok_or_else(|| {
                let message =
                    format!("no service account in {} fits {}", quote(namespace), quote(wanted));
                Check::fail(NAME, message, "install the workload first, or correct the manifest")
            })?;
        return for_account(cluster, namespace, account, audience).await;
    }
    match cluster.token(namespace, wanted, audience).await {
        Ok(token) => Token::parse(token.expose_secret()),
        Err(problem) if problem.reason == Reason::NotFound => {
            let accounts = cluster.service_accounts(namespace).await.unwrap_or_default();
            Err(accounts
                .iter()
                .find_map(|account| renamed(subject, wanted, account))
                .unwrap_or_else(|| failed(&problem)))
        }
        Err(problem) => Err(failed(&problem)),
    }
}

pub(super) async fn for_account(
    cluster: &Cluster,
    namespace: &str,
    name: &str,
    audience: &str,
) -> Result<Token, Check> {
    let token =
        cluster.token(namespace, name, audience).await.map_err(|problem| failed(&problem))?;
    Token::parse(token.expose_secret())
}

/// For an `account` that is the `wanted` one with a generated ending.
fn renamed(subject: &str, wanted: &str, account: &str) -> Option<Check> {
    let pattern = format!("{}{}", subject.strip_suffix(wanted)?, wider_pattern(wanted, account)?);
    let message =
        format!("there is no service account {}, but there is {}", quote(wanted), quote(account));
    Some(Check::fail(NAME, message, widen(&pattern)))
}

fn failed(problem: &Problem) -> Check {
    Check::of_problem(Outcome::Fail, NAME, problem)
}
