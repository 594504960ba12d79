//! Which token a caller gets for its verified claims.

use std::collections::BTreeMap;

use keywell_model::json::one_or_many;
use keywell_model::manifest::{MintRule, Template, claim_text};
use keywell_model::text::one_line;
use keywell_model::{Name, Period, pattern};
use serde_json::Value;

use super::request::Refusal;

#[derive(Debug, PartialEq, Eq)]
pub(super) struct Decision<'a> {
    pub rule: &'a Name,
    pub subject: String,
    pub audience: &'a str,
    pub ttl: Period,
}

/// A token's claims, and each `from` whose keys verify it.
pub(super) struct Verified<'a> {
    pub claims: Value,
    pub by: Vec<&'a str>,
}

impl Verified<'_> {
    /// The caller's own subject, for the log.
    pub(super) fn caller(&self) -> String {
        one_line(self.claims["sub"].as_str().unwrap_or_default(), 300)
    }
}

/// Applies the first rule, by name, that matches the token and allows the audience. A caller that
/// names no audience gets the rule's first.
pub(super) fn decide<'a>(
    rules: &'a BTreeMap<Name, MintRule>,
    token: &Verified<'_>,
    wanted: Option<&str>,
) -> Result<Decision<'a>, Refusal> {
    let mut matching = rules.iter().filter(|(_, rule)| matches(rule, token)).peekable();
    if matching.peek().is_none() {
        return Err(Refusal::Token(format!("no rule matches `{}`", token.caller())));
    }
    let chosen = matching.find_map(|(name, rule)| {
        let allowed = |audience: &&String| wanted.is_none_or(|wanted| wanted == *audience);
        Some((name, rule, rule.audiences.iter().find(allowed)?))
    });
    let (name, rule, audience) = chosen.ok_or(Refusal::Audience)?;

    let template = Template::parse(&rule.subject).map_err(Refusal::token)?;
    let subject = template.render(&token.claims).ok_or_else(|| {
        Refusal::Token(format!("a claim in the subject of rule {name} is missing or is not plain"))
    })?;
    let owns_it = |other: &MintRule| {
        Template::parse(&other.subject).is_ok_and(|other| template.trespasses(&subject, &other))
    };
    if let Some((owner, _)) = rules.iter().find(|(_, other)| owns_it(other)) {
        return Err(Refusal::Token(format!(
            "rule {name} makes `{subject}`, a subject of rule {owner}"
        )));
    }
    Ok(Decision { rule: name, subject, audience, ttl: rule.ttl })
}

fn matches(rule: &MintRule, token: &Verified<'_>) -> bool {
    let holds = |(claim, pattern): (&String, &String)| {
        let claims = &token.claims;
        let claim = if claim.starts_with('/') { claims.pointer(claim) } else { claims.get(claim) };
        let values = claim.map(one_or_many).unwrap_or_default();
        values.iter().filter_map(claim_text).any(|value| pattern::matches(pattern, &value))
    };
    token.by.contains(&rule.from.as_str()) && rule.when.iter().all(holds)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    const MANIFEST: &str = r#"
        version: 1
        name: ci
        keys: {source: kms}
        mint:
          admins:
            from: lab
            when: {groups: admins, verified: true}
            subject: team:admin
            audiences: [vault]
          pods:
            from: home
            when: {sub: "pod-*", /k8s.io/node: "n*"}
            subject: team:{/k8s.io/namespace}
            audiences: [vault, entra]
          spare:
            from: home
            when: {sub: "pod-*"}
            subject: spare
            audiences: [aws]
    "#;

    fn outcome(from: &str, claims: Value, audience: Option<&str>) -> String {
        let (manifest, _) = crate::party::reader().parse(MANIFEST.as_bytes()).unwrap();
        match decide(&manifest.mint, &Verified { claims, by: vec![from] }, audience) {
            Ok(decision) => format!("{} for {}", decision.subject, decision.audience),
            Err(refusal) => refusal.to_string(),
        }
    }

    fn pod(namespace: &str) -> Value {
        json!({"sub": "pod-1", "k8s.io": {"namespace": namespace, "node": "n1"}})
    }

    #[test]
    fn the_audience_chooses_among_the_rules_that_match() {
        assert_eq!(outcome("home", pod("web"), None), "team:web for vault");
        assert_eq!(outcome("home", pod("web"), Some("entra")), "team:web for entra");
        assert_eq!(outcome("home", pod("web"), Some("aws")), "spare for aws");
        assert_eq!(outcome("home", pod("web"), Some("other")), Refusal::Audience.to_string());
    }

    #[test]
    fn a_rule_needs_its_own_issuer_and_every_condition() {
        let admin = json!({"sub": "ann", "groups": ["dev", "admins"], "verified": true});
        assert_eq!(outcome("lab", admin.clone(), None), "team:admin for vault");
        assert_eq!(outcome("home", admin, None), "no rule matches `ann`");
        let unverified = json!({"sub": "bob", "groups": ["admins"]});
        assert_eq!(outcome("lab", unverified, Some("other")), "no rule matches `bob`");
    }

    #[test]
    fn a_claim_cannot_forge_a_subject() {
        assert!(outcome("home", pod("admin"), None).ends_with("a subject of rule admins"));
        assert!(outcome("home", pod("web:prod"), None).ends_with("is not plain"));
    }
}
