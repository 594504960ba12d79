//! Fresh tokens from a cluster.

use keywell_model::{Problem, Reason, pattern};
use secrecy::ExposeSecret;

use super::check::{Check, Outcome};
use super::difference::{quote, wider_pattern};
use super::grant::widen;
use super::token::Token;
use crate::base::{ServiceAccount, ServiceAccounts};

const NAME: &str = "service-account";

/// A token of a service account that fits the pattern `subject`.
pub(super) async fn for_subject(
    cluster: &impl ServiceAccounts,
    subject: &str,
    audience: &str,
) -> Result<Token, Check> {
    const NAME_ONE: &str = "name the workload's with --service-account";
    let account = ServiceAccount::of_subject(subject).filter(|it| !it.namespace.contains('*'));
    let Some(account @ ServiceAccount { namespace, name: wanted }) = &account else {
        let message = format!("{} does not name one namespace's service account", quote(subject));
        return Err(Check::skip(NAME, message, NAME_ONE));
    };
    if wanted.contains('*') {
        let names = cluster.names(namespace).await.map_err(|it| failed(&it.with_hint(NAME_ONE)))?;
        let Some(name) = names.iter().find(|name| pattern::matches(wanted, name)) else {
            let message =
                format!("no service account in {} fits {}", quote(namespace), quote(wanted));
            let hint = "install the workload first, or correct the manifest";
            return Err(Check::fail(NAME, message, hint));
        };
        return for_account(cluster, &ServiceAccount::new(namespace, name), audience).await;
    }
    match cluster.token(account, audience).await {
        Ok(token) => Token::parse(token.expose_secret()),
        Err(problem) if problem.reason == Reason::NotFound => {
            let names = cluster.names(namespace).await.unwrap_or_default();
            let renamed = names.iter().find_map(|name| renamed(subject, wanted, name));
            Err(renamed.unwrap_or_else(|| failed(&problem)))
        }
        Err(problem) => Err(failed(&problem)),
    }
}

pub(super) async fn for_account(
    cluster: &impl ServiceAccounts,
    account: &ServiceAccount,
    audience: &str,
) -> Result<Token, Check> {
    let token = cluster.token(account, audience).await.map_err(|problem| failed(&problem))?;
    Token::parse(token.expose_secret())
}

/// For an `account` that is the `wanted` one with a generated ending.
fn renamed(subject: &str, wanted: &str, account: &str) -> Option<Check> {
    let pattern = format!("{}{}", subject.strip_suffix(wanted)?, wider_pattern(wanted, account)?);
    let message =
        format!("there is no service account {}, but there is {}", quote(wanted), quote(account));
    Some(Check::fail(NAME, message, widen(&pattern)))
}

/// Only a missing account is the workload's fault. The rest is the user's own access.
fn failed(problem: &Problem) -> Check {
    match problem.reason {
        Reason::NotFound => Check::of_problem(Outcome::Fail, NAME, problem),
        _ => Check::unchecked(NAME, problem.clone()),
    }
}
