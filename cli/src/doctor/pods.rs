//! Whether the pods of a service account that is annotated with a role have got that role.

use std::collections::BTreeMap;

use keywell_model::pattern;
use keywell_shared::party::aws::DEFAULT_AUDIENCE;

use super::check::Check;
use super::difference::{aside, quote, quote_all};
use super::grant::Grant;
use crate::base::{Deployed, Pod, ServiceAccount, ServiceAccounts, count};

const NAME: &str = "pods";
const ROLE: &str = "AWS_ROLE_ARN";
const TOKEN_FILE: &str = "AWS_WEB_IDENTITY_TOKEN_FILE";
const NAMED: usize = 5;

/// Looks at `account` if one is named, or else at each that the grant trusts.
pub(super) async fn examine(
    cluster: &impl ServiceAccounts,
    grant: &Grant,
    account: Option<&ServiceAccount>,
) -> Vec<Check> {
    let accounts = account.cloned().or(ServiceAccount::of_subject(&grant.subject));
    let (Some(role), Some(ServiceAccount { namespace, name: wanted })) = (&grant.role, &accounts)
    else {
        return Vec::new();
    };
    let look = async {
        let names = if wanted.contains('*') {
            cluster.names(namespace).await?
        } else {
            vec![wanted.clone()]
        };
        let mut checks = Vec::new();
        for name in names.iter().filter(|name| pattern::matches(wanted, name)) {
            let deployed = cluster.deployed(&ServiceAccount::new(namespace, name)).await?;
            checks.extend(judge(name, &deployed, role.as_str(), &grant.audience));
        }
        Ok(checks)
    };
    look.await.unwrap_or_else(|problem| vec![Check::unchecked(NAME, problem)])
}

/// `None` for an account with no annotation, whose pods get their variables some other way.
fn judge(account: &str, deployed: &Deployed, role: &str, audience: &str) -> Option<Check> {
    let Deployed { annotations, pods } = deployed;
    let (account, annotated) = (quote(account), annotation(annotations, "role-arn")?);
    if annotated != role {
        let message = format!(
            "{account} is annotated with another role, {}{}",
            quote(annotated),
            aside(annotated, role)
        );
        return Some(Check::warn(
            NAME,
            message,
            format!("for this identity's, annotate it with {role}"),
        ));
    }
    let asked = annotation(annotations, "audience").unwrap_or(DEFAULT_AUDIENCE);
    if asked != audience {
        let message = format!(
            "pods of {account} get a token for {}, and the role takes {}",
            quote(asked),
            quote(audience)
        );
        return Some(Check::fail(
            NAME,
            message,
            "annotate it with the role's as eks.amazonaws.com/audience",
        ));
    }
    let having = |flaw: &dyn Fn(&BTreeMap<String, String>) -> bool| {
        let flawed = pods.iter().filter(|pod| containers(pod).any(flaw)).map(|pod| &pod.name);
        let number = flawed.clone().count();
        (number > 0).then(|| {
            format!(
                "{} of {account} ({})",
                count(number, "running pod"),
                quote_all(flawed.take(NAMED))
            )
        })
    };
    if let Some(pods) = having(&|it| !it.contains_key(ROLE) || !it.contains_key(TOKEN_FILE)) {
        let hint = "apply `keywell snippet NAME pod-identity`, and make the pods again; if new ones lack them too, see that no container has a token file or a mount of its own in the way, or name it in the pod's eks.amazonaws.com/skip-containers";
        return Some(Check::fail(
            NAME,
            format!("{ROLE} or {TOKEN_FILE} is missing in {pods}"),
            hint,
        ));
    }
    if let Some(pods) = having(&|it| it.get(ROLE).is_some_and(|own| !own.is_empty() && own != role))
    {
        let hint = "if the annotation has changed, make the pods again";
        return Some(Check::warn(NAME, format!("{ROLE} names another role in {pods}"), hint));
    }
    Some(match pods.len() {
        0 => Check::skip(NAME, format!("no pod of {account} is running"), ""),
        number => Check::pass(
            NAME,
            format!("{} of {account}, with the role's variables", count(number, "running pod")),
        ),
    })
}

/// The variables of each container that is meant to have the role.
fn containers(pod: &Pod) -> impl Iterator<Item = &BTreeMap<String, String>> {
    let skipped = annotation(&pod.annotations, "skip-containers").unwrap_or_default();
    let meant = pod
        .containers
        .iter()
        .filter(move |(name, _)| skipped.split(',').all(|it| it.trim() != *name));
    meant.map(|(_, variables)| variables)
}

fn annotation<'a>(annotations: &'a BTreeMap<String, String>, name: &str) -> Option<&'a str> {
    Some(annotations.get(&format!("eks.amazonaws.com/{name}"))?.trim()).filter(|it| !it.is_empty())
}

#[cfg(test)]
mod tests {
    use super::super::fixtures::findings;
    use super::*;

    fn map(pairs: &[(&str, &str)]) -> BTreeMap<String, String> {
        pairs.iter().map(|&(name, value)| (name.into(), value.into())).collect()
    }

    fn verdict(annotated: &str, audience: &str, variables: &[(&str, &str)]) -> String {
        let pod = Pod {
            name: "web-1".into(),
            annotations: map(&[("eks.amazonaws.com/skip-containers", "a, proxy")]),
            containers: [("web".into(), map(variables)), ("proxy".into(), map(&[]))].into(),
        };
        let annotations = map(&[("eks.amazonaws.com/role-arn", annotated)]);
        findings(judge("web", &Deployed { annotations, pods: vec![pod] }, "role/web", audience))
    }

    #[test]
    fn each_way_to_miss_the_role() {
        let sound = [(ROLE, "role/web"), (TOKEN_FILE, "/token")];
        assert_eq!(verdict("role/web", DEFAULT_AUDIENCE, &sound), "");
        assert_eq!(verdict("", DEFAULT_AUDIENCE, &[]), "");
        let verdicts = [
            verdict("role/web", DEFAULT_AUDIENCE, &sound[..1]),
            verdict("role/web", DEFAULT_AUDIENCE, &[(ROLE, "role/old"), sound[1]]),
            verdict("role/web", "other", &sound),
            verdict("role/Web", DEFAULT_AUDIENCE, &sound),
        ];
        insta::assert_snapshot!(verdicts.concat());
    }
}
