//! Whether the pods of a service account that is annotated with an identity have got that identity.

use std::collections::BTreeMap;

use keywell_model::pattern;

use super::check::Check;
use super::difference::{aside, quote, quote_all};
use super::grant::Grant;
use crate::base::{Deployed, Pod, SKIP_CONTAINERS, ServiceAccount, ServiceAccounts, Wiring, count};

const NAME: &str = "pods";
const NAMED: usize = 5;

type Map = BTreeMap<String, String>;

/// Looks at `account` if one is named, or else at each that the grant trusts.
pub(super) async fn examine(
    cluster: &impl ServiceAccounts,
    grant: &Grant,
    account: Option<&ServiceAccount>,
) -> Vec<Check> {
    let accounts = account.cloned().or(ServiceAccount::of_subject(&grant.subject));
    let (Some(wiring), Some(ServiceAccount { namespace, name: wanted })) =
        (Wiring::of(grant.party), &accounts)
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
            checks.extend(judge(name, &deployed, &wiring, &grant.outputs));
        }
        Ok(checks)
    };
    look.await.unwrap_or_else(|problem| vec![Check::unchecked(NAME, problem)])
}

/// `None` for an account with no annotation, whose pods get their variables some other way.
fn judge(account: &str, deployed: &Deployed, wiring: &Wiring, outputs: &Map) -> Option<Check> {
    let (Deployed { annotations, pods }, account) = (deployed, quote(account));
    let (&(name, wanted), noun) = (wiring.annotate(outputs).first()?, wiring.noun);
    let annotated = annotation(annotations, name)?;
    if annotated != wanted {
        let how = aside(annotated, wanted);
        let message =
            format!("{account} is annotated with another {noun}, {}{how}", quote(annotated));
        return Some(Check::warn(
            NAME,
            message,
            format!("for this identity's, annotate it with {wanted}"),
        ));
    }
    if let Some((name, default)) = wiring.audience
        && let (asked, audience) =
            (annotation(annotations, name).unwrap_or(default), outputs.get("audience")?)
        && asked != audience
    {
        let (asked, audience) = (quote(asked), quote(audience));
        let message =
            format!("pods of {account} get a token for {asked}, and the {noun} takes {audience}");
        return Some(Check::fail(
            NAME,
            message,
            format!("annotate it with the {noun}'s as {name}"),
        ));
    }
    let having = |flaw: &dyn Fn(&Map) -> bool| {
        let flawed =
            pods.iter().filter(|pod| containers(pod, wiring).any(flaw)).map(|pod| &pod.name);
        let number = flawed.clone().count();
        (number > 0).then(|| {
            format!(
                "{} of {account} ({})",
                count(number, "running pod"),
                quote_all(flawed.take(NAMED))
            )
        })
    };
    if let Some(pods) = having(&|it| !wiring.variables.iter().all(|&name| it.contains_key(name))) {
        let hint = format!(
            "apply `keywell snippet NAME pod-identity`, and make the pods again; if new ones lack them too, see that no container has a token file or a mount of its own in the way, or name it in the pod's {}",
            wiring.skip
        );
        let message = format!("{} is missing in {pods}", wiring.variables.join(" or "));
        return Some(Check::fail(NAME, message, hint));
    }
    if let Some(variable) = wiring.repeats
        && let Some(pods) =
            having(&|it| it.get(variable).is_some_and(|own| !own.is_empty() && own != wanted))
    {
        let hint = "if the annotation has changed, make the pods again";
        return Some(Check::warn(NAME, format!("{variable} names another {noun} in {pods}"), hint));
    }
    Some(match pods.len() {
        0 => Check::skip(NAME, format!("no pod of {account} is running"), ""),
        number => Check::pass(
            NAME,
            format!("{} of {account}, with the {noun}'s variables", count(number, "running pod")),
        ),
    })
}

/// The variables of each container that is meant to have the identity.
fn containers<'a>(pod: &'a Pod, wiring: &Wiring) -> impl Iterator<Item = &'a Map> {
    let lists = [SKIP_CONTAINERS, wiring.skip]
        .into_iter()
        .filter_map(|it| annotation(&pod.annotations, it));
    let skipped = Vec::from_iter(lists.flat_map(|list| list.split([',', ';'])).map(str::trim));
    let meant = pod.containers.iter().filter(move |(name, _)| !skipped.contains(&name.as_str()));
    meant.map(|(_, variables)| variables)
}

fn annotation<'a>(annotations: &'a Map, name: &str) -> Option<&'a str> {
    Some(annotations.get(name)?.trim()).filter(|it| !it.is_empty())
}

#[cfg(test)]
mod tests {
    use keywell_shared::party::Kind;
    use keywell_shared::party::aws::DEFAULT_AUDIENCE;

    use super::super::fixtures::findings;
    use super::*;

    const ROLE: &str = "AWS_ROLE_ARN";
    const TOKEN_FILE: &str = "AWS_WEB_IDENTITY_TOKEN_FILE";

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
        let outputs = map(&[("role-arn", "role/web"), ("audience", audience)]);
        let deployed = Deployed { annotations, pods: vec![pod] };
        findings(judge("web", &deployed, &Wiring::of(Kind::Aws).unwrap(), &outputs))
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
