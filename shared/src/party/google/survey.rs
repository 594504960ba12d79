//! Every way into a project's pools and service accounts, for `audit`.

use std::collections::BTreeMap;

use futures_util::{StreamExt, stream};
use keywell_model::event::{Survey, Trust};
use keywell_model::state::Marker;
use keywell_model::{Problem, Reason, Result};

use super::policy::Policy;
use super::pool::{Location, Pool, State};
use super::provider::{CUSTOM, Provider, SUBJECT};
use super::settings::Account;
use super::{Google, attribute};
use crate::party::contract::OVERLAP;

type Claims = BTreeMap<String, Vec<String>>;

pub(super) async fn take(google: &Google) -> Result<Survey> {
    let (iam, mut survey) = (&google.iam, Survey::default());
    let (pools, accounts) = tokio::join!(iam.pools(&google.own), iam.accounts(&google.project));
    let accounts = accounts.map_err(|problem| survey.unread.push(problem)).unwrap_or_default();
    let read = async |account: Account| (iam.policy(&account).await, account);
    let mut policies = Vec::new();
    for (policy, account) in
        stream::iter(accounts).map(read).buffered(OVERLAP).collect::<Vec<_>>().await
    {
        match policy {
            Ok(policy) => policies.extend(policy.map(|policy| (account, policy))),
            Err(problem) => survey.unread.push(problem),
        }
    }
    let pools = pools?.into_iter().filter(|pool| pool.state == State::Active);
    let read = async |pool: Pool| (iam.providers(&pool.name).await, pool);
    for (providers, pool) in
        stream::iter(pools).map(read).buffered(OVERLAP).collect::<Vec<_>>().await
    {
        let providers =
            providers.map_err(|problem| survey.unread.push(problem)).unwrap_or_default();
        let is_live = |it: &&Provider| it.state == State::Active && !it.oidc.issuer_uri.is_empty();
        for provider in providers.iter().filter(is_live) {
            let at = Location {
                pool: pool.id().into(),
                provider: provider.id().into(),
                ..google.own.clone()
            };
            add(&mut survey, &at, &pool, provider, &policies);
            let own = providers.iter().filter(|it| it.is_keywells() && it.name != provider.name);
            survey.trusts.extend(own.flat_map(|own| provider.forgeries_of(own)).map(|key| Trust {
                object: format!("{}, as {} maps it", attribute::title(&at.pool, key), at.provider),
                issuer: provider.oidc.issuer_uri.clone(),
                claims: [("aud".to_owned(), audiences(&at, provider))].into(),
                rights: vec!["those of that identity".to_owned()],
                closed: pool.disabled || provider.disabled,
                ..Trust::default()
            }));
        }
    }
    Ok(survey)
}

/// One way in for each identity's attribute, and one for each other member that names the pool.
fn add(
    survey: &mut Survey,
    at: &Location,
    pool: &Pool,
    provider: &Provider,
    policies: &[(Account, Policy)],
) {
    let mut members = BTreeMap::<&str, Vec<String>>::new();
    for (account, policy) in policies {
        for binding in &policy.bindings {
            for member in &binding.members {
                members.entry(member).or_default().push(format!("{} on {account}", binding.role));
            }
        }
    }
    let trust = |object, mut claims: Claims, rights| {
        claims.insert("aud".to_owned(), audiences(at, provider));
        let (issuer, closed) =
            (provider.oidc.issuer_uri.clone(), pool.disabled || provider.disabled);
        Trust { object, issuer, claims, rights, closed, ..Trust::default() }
    };
    let mut known_subjects = Vec::new();
    for (key, attribute) in provider.attributes().filter(|_| provider.is_keywells()) {
        let mut rights = members.remove(at.principal(key).as_str()).unwrap_or_default();
        rights.push("whatever else is granted to its principal".to_owned());
        let subjects = Vec::from_iter(attribute.subjects);
        known_subjects.extend(subjects.clone());
        let (is_empty, claims) = (subjects.is_empty(), [("sub".to_owned(), subjects)].into());
        let trust = trust(attribute::title(&at.pool, key), claims, rights);
        let managed = Marker::is_anyones(&attribute.marker);
        survey.trusts.push(Trust { managed, closed: trust.closed || is_empty, ..trust });
    }

    let restriction = attribute::restriction(&provider.attribute_condition);
    let mut required = restriction.as_ref().map(|it| required_by(it, provider)).unwrap_or_default();
    if attribute::is_gated(&provider.attribute_condition) && !known_subjects.is_empty() {
        required.insert("sub".to_owned(), known_subjects);
    }
    let prefix = format!("//iam.googleapis.com/{}/", pool.name);
    for (member, rights) in members {
        let Some((_, selector)) = member.split_once(&prefix) else { continue };
        let (mut claims, mut is_understood) = (required.clone(), restriction.is_none());
        if let Some((name, value)) = selector.split_once('/') {
            let Some(expression) = mapping_of(name, provider) else { continue };
            let claim = plain_claim(expression);
            is_understood &= claim.is_some();
            claims.extend(claim.map(|claim| (claim, vec![value.to_owned()])));
        }
        let object = format!("Google principal {selector} of {}/{}", at.pool, at.provider);
        if claims.is_empty() && !is_understood {
            let message = format!("keywell cannot tell whom the CEL behind the {object} lets in");
            survey.unread.push(Problem::new(
                Reason::Foreign,
                message,
                "read the provider's mapping and condition yourself",
            ));
        } else {
            survey.trusts.push(trust(object, claims, rights));
        }
    }
}

fn audiences(at: &Location, provider: &Provider) -> Vec<String> {
    let allowed = &provider.oidc.allowed_audiences;
    if allowed.is_empty() { vec![at.audience()] } else { allowed.clone() }
}

/// The expression behind a name in a member. Identities' attributes are listed by themselves.
fn mapping_of<'a>(name: &str, provider: &'a Provider) -> Option<&'a String> {
    let name = match name {
        "subject" => SUBJECT.0,
        "group" => "google.groups",
        own if provider.is_keywells()
            && own.strip_prefix(CUSTOM).is_some_and(attribute::is_key) =>
        {
            return None;
        }
        custom => custom,
    };
    provider.attribute_mapping.get(name)
}

fn plain_claim(expression: &str) -> Option<String> {
    let name = expression.trim().strip_prefix("assertion.")?;
    name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_').then(|| name.to_owned())
}

/// What a condition surely asks of a token: those of its terms that compare a claim with a text.
fn required_by(condition: &str, provider: &Provider) -> Claims {
    let term = |term: &str| {
        let (name, text, wildcard) = match term.split_once("==") {
            Some((name, text)) => (name, text, ""),
            None => term
                .trim()
                .strip_suffix(')')?
                .split_once(".startsWith(")
                .map(|(name, text)| (name, text, "*"))?,
        };
        let text = text.trim().strip_prefix(['\'', '"'])?.strip_suffix(['\'', '"'])?;
        let claim =
            plain_claim(provider.attribute_mapping.get(name.trim()).map_or(name, String::as_str));
        Some((claim?, vec![format!("{text}{wildcard}")])).filter(|_| !text.contains(['\'', '"']))
    };
    let is_conjunction = !["||", "?", "!("].iter().any(|it| condition.contains(it));
    condition.split("&&").filter(|_| is_conjunction).filter_map(term).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::party::google::IMPERSONATOR;

    /// The claims, but for the audience, of the way in that one member gives.
    fn claims(selector: &str, condition: &str) -> Result<Value, usize> {
        let at =
            Location { project_number: "1".into(), pool: "ci".into(), provider: "github".into() };
        let mapping =
            json!({"google.subject": "assertion.sub", "attribute.repo": "assertion.repository"});
        let provider = json!({"attributeMapping": mapping, "attributeCondition": condition});
        let member = format!("principalSet://iam.googleapis.com/{}/{selector}", at.pool_name());
        let policy = json!({"etag": "", "bindings": [{"role": IMPERSONATOR, "members": [member]}]});
        let policies = [(
            "a@b.iam.gserviceaccount.com".parse().unwrap(),
            serde_json::from_value(policy).unwrap(),
        )];
        let (pool, mut survey) =
            (Pool { name: at.pool_name(), ..Pool::default() }, Survey::default());
        add(&mut survey, &at, &pool, &serde_json::from_value(provider).unwrap(), &policies);
        let mut trust = survey.trusts.pop().ok_or(survey.unread.len())?;
        trust.claims.remove("aud");
        Ok(json!(trust.claims))
    }

    #[test]
    fn others_cel_is_read_only_where_it_is_plain() {
        assert_eq!(claims("*", ""), Ok(json!({})));
        assert_eq!(claims("attribute.repo/a/b", ""), Ok(json!({"repository": ["a/b"]})));
        assert_eq!(
            claims("*", "attribute.repo == 'a/b' && assertion.sub.startsWith('repo:a/')"),
            Ok(json!({"repository": ["a/b"], "sub": ["repo:a/*"]}))
        );
        assert_eq!(claims("*", "assertion.sub == 'a' || true"), Err(1));
        assert_eq!(claims("attribute.other/a", ""), Err(0));
    }
}
