//! What no workload may do, whatever its policies say.
//!
//! It is a policy on each role because the boundary may be the user's own, or an earlier release's.
//! All inline policies of a role share 10,240 characters, so it has to stay short.

use std::collections::BTreeSet;

use keywell_model::iam::{Policy, Statement};
use keywell_model::keys::discovery::{DISCOVERY_PATH, KEY_SET_PATH};
use keywell_model::stack::{PARAMETER_CONTEXT, SECRETS_TAG, STACK_TAG, Stack};
use serde_json::{Value, json};
use url::Url;

use super::account::Account;

/// Begins the `Sid` of each statement, which tells it from one that someone has added.
const SID: &str = "Keywell";
const CHANGE_DNS: &str = "route53:ChangeResourceRecordSets";

/// `own_secrets` are the names of the parameters that the role may decrypt.
pub(super) fn policy(
    stack: &Stack,
    account: &Account,
    issuer_url: &str,
    own_secrets: &BTreeSet<String>,
) -> Policy {
    let is_tagged = |tag| json!({"StringLike": {format!("aws:ResourceTag/{tag}"): "*"}});
    let mut others_secrets = is_tagged(SECRETS_TAG);
    if !own_secrets.is_empty() {
        let own = Vec::from_iter(own_secrets.iter().map(|name| stack.parameter_arn(name)));
        others_secrets["StringNotEquals"] = json!({PARAMETER_CONTEXT: own});
    }
    let own_buckets = [&stack.control_bucket, &stack.public_bucket].map(|name| format!("{name}/*"));
    let control_buckets = ["input", "state", "status", "recovery"]
        .map(|folder| format!("*-control-{}-*/{folder}/*", account.id));
    let objects = own_buckets.iter().chain(&control_buckets).map(|name| stack.s3_arn(name));
    let documents = [DISCOVERY_PATH, KEY_SET_PATH].map(|path| stack.s3_arn(&format!("*/{path}")));
    let statements = [
        deny_if("*", is_tagged(STACK_TAG)),
        deny_if("kms:*", others_secrets),
        json!({"Effect": "Deny", "Action": "s3:*", "Resource": Vec::from_iter(objects)}),
        json!({"Effect": "Deny", "Action": ["s3:Put*", "s3:Delete*"], "Resource": documents}),
        json!({"Effect": "Deny", "Action": "ssm:*", "Resource": stack.connection_arns()}),
    ];
    let statements = statements.into_iter().chain(dns(&[&stack.base_url, issuer_url]));
    Policy::of(statements.zip(1..).map(|(mut statement, number)| {
        statement["Sid"] = format!("{SID}{number}").into();
        statement
    }))
}

pub(super) fn has(statement: Statement<'_>) -> bool {
    statement.sid().is_some_and(|sid| sid.starts_with(SID))
}

/// Whoever can change a host's records, or delegate a zone above it, can become the issuer.
fn dns(urls: &[&str]) -> Vec<Value> {
    let host =
        |url: &&str| Some(Url::parse(url).ok()?.host_str()?.trim_end_matches('.').to_owned());
    let hosts = BTreeSet::from_iter(urls.iter().filter_map(host));
    let names = hosts.iter().flat_map(|host| [host.clone(), format!("*.{host}")]);
    let parents =
        hosts.iter().flat_map(|host| host.match_indices('.').map(|(dot, _)| &host[dot + 1..]));
    let parents = BTreeSet::from_iter(parents.filter(|zone| zone.contains('.')));
    let [name_key, type_key] =
        ["NormalizedRecordNames", "RecordTypes"].map(|key| format!("{CHANGE_DNS}{key}"));
    let records = json!({"ForAnyValue:StringLike": {&name_key: Vec::from_iter(names)}});
    let delegations = json!({"ForAnyValue:StringEquals": {&name_key: parents, type_key: "NS"}});
    let mut statements = vec![deny_if(CHANGE_DNS, records)];
    if !parents.is_empty() {
        statements.push(deny_if(CHANGE_DNS, delegations));
    }
    statements
}

fn deny_if(action: &str, condition: Value) -> Value {
    json!({"Effect": "Deny", "Action": action, "Resource": "*", "Condition": condition})
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn dns_is_guarded_for_the_host_and_the_zones_above_it() {
        let guard = policy(
            &Stack::example(),
            &Account::default(),
            "https://ID.eu.example.com:8443/home",
            &BTreeSet::new(),
        );
        let names = guard.condition_values("RecordNames");
        let hosts = ["id.eu.example.com", "*.id.eu.example.com", "id.example", "*.id.example"];
        assert_eq!(names, [&hosts[..], &["eu.example.com", "example.com"]].concat());
    }
}
