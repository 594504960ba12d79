//! Who can get in: the user's own account is read with their credentials, and all else through the stack.

use std::collections::BTreeSet;

use futures_util::future::join_all;
use keywell::audit::Inventory;
use keywell::client::Stack;
use keywell_model::Name;
use keywell_model::event::Survey;
use keywell_model::state::Status;
use keywell_shared::party::Kind;
use keywell_shared::party::aws::survey_own_account;

use super::Context;

/// Wherever one issuer has something, or has left something.
pub(crate) async fn of_issuer(context: &Context, status: &Status) -> Inventory {
    let url = status.last_url().unwrap_or_default();
    let mut inventory = of_account(context, Some(url)).await;
    match context.stack().await {
        Ok(stack) => {
            add_parties(stack, std::slice::from_ref(status), Some(url), &mut inventory).await
        }
        Err(error) => inventory.unread.push(error.problem),
    }
    inventory
}

pub(crate) async fn of_account(context: &Context, issuer: Option<&str>) -> Inventory {
    let survey = match context.aws().await {
        Ok(aws) => survey_own_account(aws, issuer).await,
        Err(error) => error.problem.into(),
    };
    let mut inventory = Inventory::default();
    inventory.add(&Kind::Aws.name(), survey, issuer);
    inventory
}

/// Every stored connection, and those that the statuses name, which may have been deleted.
pub(crate) async fn add_parties(
    stack: &Stack,
    statuses: &[Status],
    issuer: Option<&str>,
    inventory: &mut Inventory,
) {
    let named = statuses
        .iter()
        .flat_map(|it| it.parties.keys().chain(it.left_behind.iter().map(|it| &it.connection)));
    let mut connections: BTreeSet<Name> = named.cloned().collect();
    match stack.parties().await {
        Ok(stored) => connections.extend(stored.into_iter().map(|it| it.name)),
        Err(problem) => inventory.unread.push(problem),
    }
    connections.retain(|name| Kind::built_in(name).is_none());
    let surveys = join_all(connections.iter().map(|name| stack.survey(name))).await;
    for (connection, survey) in connections.iter().zip(surveys) {
        inventory.add(connection, survey.unwrap_or_else(Survey::from), issuer);
    }
}
