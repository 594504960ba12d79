//! What a manifest of the right shape must also satisfy. The parties check their own blocks.

use url::Url;

use super::finding::quoted;
use super::subject::{self, Mistake, kubernetes_mistake, service_account_mistake};
use super::template::Template;
use super::tenancy::Tenancy;
use super::{Flaw, Identity, KeySource, Manifest, MintRule, Patterns, Severity};
use crate::{Name, Period};

const MAX_IDENTITIES: usize = 500;
const MAX_MINT_RULES: usize = 100;
/// A run logs in to each, and reads them all at once.
const MAX_CONNECTIONS: usize = 100;
/// IAM takes a provider URL, and OpenID Connect a subject, of up to this length.
pub(super) const MAX_CLAIM_BYTES: usize = 255;
const MAX_PATH_BYTES: usize = 128;

const MINUTE: Period = Period::from_secs(60);
const HOUR: Period = Period::from_secs(3600);
const DAY: Period = Period::from_secs(24 * 3600);

/// Whether a flaw may only be an effect of the value at `gap` having been unreadable.
pub(super) fn may_stem_from(Flaw { path, severity, .. }: &Flaw, gap: &[String]) -> bool {
    // A warning about a subject goes by the key source.
    let goes_by_keys = concerns_keys(path) || *severity == Severity::Warning;
    path.starts_with(gap) || gap.starts_with(path) || (concerns_keys(gap) && goes_by_keys)
}

pub(super) fn check(manifest: &Manifest) -> Vec<Flaw> {
    let mut rules = Rules { manifest, flaws: Vec::new() };
    rules.issuer();
    rules.key_source();
    rules.durations();
    for (name, identity) in &manifest.identities {
        rules.identity(name.as_str(), identity);
        rules.rename(name, identity);
    }
    for (name, rule) in &manifest.mint {
        rules.mint_rule(name.as_str(), rule);
    }
    rules.flaws
}

struct Rules<'a> {
    manifest: &'a Manifest,
    flaws: Vec<Flaw>,
}

impl Rules<'_> {
    fn issuer(&mut self) {
        let Manifest { version, path, identities, mint, .. } = self.manifest;
        if *version != 1 {
            let message = format!("this release reads version 1, not {version}");
            self.error(&["version"], message, "write `version: 1`, or upgrade keywell");
        }
        if let Some((message, hint)) = path.as_deref().and_then(path_mistake) {
            self.error(&["path"], message, hint);
        }
        self.flaws.extend(Flaw::limit(&["identities"], identities.len(), MAX_IDENTITIES));
        self.flaws.extend(Flaw::limit(&["mint"], mint.len(), MAX_MINT_RULES));
        let connections = self.manifest.connections().len();
        if connections > MAX_CONNECTIONS {
            let message =
                format!("they use {connections} connections, and the limit is {MAX_CONNECTIONS}");
            self.error(&["identities"], message, "spread them over several issuers");
        }
    }

    fn key_source(&mut self) {
        let Manifest { keys, path, adopt, mint, .. } = self.manifest;
        let fields: [(&[&str], _, _); 8] = [
            (&["keys", "expireAfter"], keys.expire_after.is_some(), KeySource::Upload),
            (&["keys", "connection"], keys.connection.is_some(), KeySource::Url),
            (&["keys", "algorithm"], keys.algorithm.is_some(), KeySource::Kms),
            (&["keys", "rotateEvery"], keys.rotate_every.is_some(), KeySource::Kms),
            (&["keys", "publishAhead"], keys.publish_ahead.is_some(), KeySource::Kms),
            (&["keys", "issuer"], keys.issuer.is_some(), KeySource::External),
            (&["keys", "singleTenant"], keys.single_tenant, KeySource::External),
            (&["mint"], !mint.is_empty(), KeySource::Kms),
        ];
        for (field, is_set, source) in fields {
            if is_set && keys.source != source {
                let hint = format!("set `keys.source: {source}`, or remove it");
                self.error(field, format!("it applies only to the key source `{source}`"), hint);
            }
        }
        if keys.source != KeySource::External {
            return;
        }
        match &keys.issuer {
            Some(issuer) => self.issuer_url(&["keys", "issuer"], issuer),
            None => self.error(&["keys"], "`issuer` is missing", "add the `iss` of its tokens"),
        }
        let not_hosted = "keywell hosts no documents for an external issuer";
        if path.is_some() {
            self.error(&["path"], not_hosted, "remove it");
        }
        if *adopt {
            self.error(&["adopt"], not_hosted, "remove it");
        }
    }

    fn durations(&mut self) {
        let Manifest { keys, cache_for, .. } = self.manifest;
        if keys.source == KeySource::External {
            return;
        }
        let risk = "verifiers will fetch the keys very often";
        self.warn_below(&["cacheFor"], *cache_for, MINUTE, risk);
        let retain = ["keys", "retain"];
        if let Some(period) = keys.expire_after {
            let field = ["keys", "expireAfter"];
            if period.as_secs() == 0 {
                return self.error(&field, "it is zero", "use a duration such as 2h");
            }
            return self.warn_below(&field, period, HOUR, "a cluster may outlive its key");
        }
        if keys.source != KeySource::Kms {
            self.warn_below(&retain, keys.retain, DAY, "a pod's token may outlive its key");
            return;
        }
        let (ahead, every) = (keys.publish_ahead(), keys.rotate_every());
        let (ahead_field, every_field) = (["keys", "publishAhead"], ["keys", "rotateEvery"]);
        let ttl = self.manifest.longest_ttl();
        if keys.retain < ttl {
            let message = format!("{} is shorter than the longest `ttl`, {ttl}", keys.retain);
            self.error(&retain, message, "raise it, so that no token outlives its key");
        }
        if ahead < *cache_for {
            let message = format!("{ahead} is shorter than `cacheFor`, {cache_for}");
            let hint = "raise it, so that every cache has a key before it signs";
            self.error(&ahead_field, message, hint);
        } else {
            let risk = "some verifiers cache keys for longer than told";
            self.warn_below(&ahead_field, ahead, HOUR, risk);
        }
        if every.as_secs() == 0 {
            self.error(&every_field, "it is zero", "use a duration such as 30d");
        } else if every < ahead {
            let message = format!("keys will change only as often as `publishAhead`, {ahead}");
            self.warn(&every_field, message, "raise it, or lower `publishAhead`");
        } else {
            self.warn_below(&every_field, every, DAY, "retired keys will crowd the key set");
        }
    }

    fn identity(&mut self, name: &str, identity: &Identity) {
        let here = ["identities", name];
        let (field, patterns) = match (&identity.service_account, &identity.subject) {
            (Some(accounts), None) => ("serviceAccount", accounts),
            (None, Some(subjects)) => ("subject", subjects),
            (Some(_), Some(_)) => {
                return self.error(&here, "it has both `serviceAccount` and `subject`", "keep one");
            }
            // Only the parties know whether they need one.
            (None, None) => return,
        };
        let field = ["identities", name, field];
        self.flaws.extend(patterns.count_flaw().map(|flaw| flaw.within(&field)));
        for (index, text) in patterns.as_slice().iter().enumerate() {
            let index = matches!(patterns, Patterns::Any(_)).then(|| index.to_string());
            let field = Vec::from_iter(field.into_iter().chain(index.as_deref()));
            if identity.service_account.is_some() {
                self.subject(&field, &subject::of_account(text), service_account_mistake(text));
            } else if self.manifest.keys.source == KeySource::Kms {
                // A mint rule may give a subject any form.
                self.subject(&field, text, claim_mistake(text));
            } else {
                self.subject(&field, text, claim_mistake(text).or(kubernetes_mistake(text)));
            }
        }
    }

    fn subject(&mut self, field: &[&str], subject: &str, mistake: Mistake) {
        let keys = &self.manifest.keys;
        let tenancy = Tenancy::of(keys.issuer.as_deref().unwrap_or_default(), keys.single_tenant);
        if let Some((message, hint)) = mistake {
            self.error(field, message, hint);
        } else if !tenancy.confines("sub", subject) {
            let (effect, hint) = tenancy.objection("keys.singleTenant");
            self.error(field, format!("{} {effect}", quoted(subject)), hint);
        } else if subject == "*" || subject.starts_with("system:serviceaccount:*") {
            self.warn(field, "it trusts tokens from every namespace", "name the workload's own");
        } else if let Some((message, hint)) = subject::doubt(self.manifest, subject) {
            self.warn(field, message, hint);
        }
    }

    fn rename(&mut self, name: &Name, identity: &Identity) {
        let Some(former) = &identity.renamed_from else { return };
        let (field, identities) =
            (["identities", name.as_str(), "renamedFrom"], &self.manifest.identities);
        let mut earlier = identities.range::<Name, _>(..name);
        if identities.contains_key(former) {
            let hint = "give the name that it had before; to use that name anew, first apply the rename, and then remove this line";
            self.error(&field, format!("{former} is still in the manifest"), hint);
        } else if let Some((other, _)) =
            earlier.find(|(_, other)| other.renamed_from.as_ref() == Some(former))
        {
            self.error(&field, format!("{other} is renamed from {former} too"), "keep one");
        }
    }

    fn mint_rule(&mut self, name: &str, rule: &MintRule) {
        let field = |field| ["mint", name, field];
        if rule.from.contains(':') {
            self.issuer_url(&field("from"), &rule.from);
        } else if rule.from.parse::<Name>().is_err() {
            let message = format!("{} is neither a name nor a URL", quoted(&rule.from));
            self.error(&field("from"), message, "name a keywell issuer, or begin with https://");
        } else if rule.from == self.manifest.name.as_str() {
            let message = "a token that can be traded for another of its kind never expires";
            self.error(&field("from"), message, "name another issuer");
        }

        let tenancy = Tenancy::of(&rule.from, rule.single_tenant);
        if rule.when.is_empty() {
            self.error(&field("when"), "it has no condition", "add one, such as `sub: <pattern>`");
        } else if !rule.when.iter().any(|(claim, pattern)| tenancy.confines(claim, pattern)) {
            let (effect, hint) = tenancy.objection("singleTenant");
            self.error(&field("when"), format!("it {effect}"), hint);
        }
        for (claim, pattern) in &rule.when {
            if claim.is_empty() || pattern.is_empty() {
                self.error(&["mint", name, "when", claim], "it is empty", "write `claim: pattern`");
            }
        }

        if let Some((message, hint)) = claim_mistake(&rule.subject) {
            self.error(&field("subject"), message, hint);
        } else if let Err(message) = Template::parse(&rule.subject) {
            let hint = "write it like `team:{/kubernetes.io/namespace}`";
            self.error(&field("subject"), message, hint);
        }
        if rule.audiences.is_empty() {
            self.error(&field("audiences"), "it is empty", "list the audiences that callers need");
        }
        for (index, audience) in rule.audiences.iter().enumerate() {
            if let Some((message, hint)) = claim_mistake(audience) {
                self.error(&["mint", name, "audiences", &index.to_string()], message, hint);
            }
        }
        if rule.ttl.as_secs() == 0 {
            self.error(&field("ttl"), "it is zero", "use a duration such as 15m");
        } else {
            let risk = "a verifier's clock may be further ahead";
            self.warn_below(&field("ttl"), rule.ttl, MINUTE, risk);
        }
    }

    /// The string is compared with `iss` as it stands, so nothing here normalises it.
    fn issuer_url(&mut self, field: &[&str], issuer: &str) {
        let host = issuer.strip_prefix("https://").filter(|rest| !rest.starts_with('/'));
        let has_user = |rest: &str| rest.split('/').next().is_some_and(|host| host.contains('@'));
        let message = if host.is_none() || Url::parse(issuer).is_err() {
            "it is not an https URL"
        } else if issuer.contains(['?', '#']) || host.is_some_and(has_user) {
            "an issuer URL has no query, fragment or user"
        } else if issuer.contains(|c: char| !c.is_ascii_graphic() || "\\\"<>{}*".contains(c)) {
            "it has a character that no URL has"
        } else if issuer.contains("/.well-known/") {
            "it is the URL of a document, not of the issuer"
        } else if issuer.len() > MAX_CLAIM_BYTES {
            "it is longer than IAM allows"
        } else {
            return;
        };
        self.error(field, message, "write it exactly as `iss` has it in a token");
    }

    fn warn_below(&mut self, field: &[&str], period: Period, least: Period, risk: &str) {
        if period < least {
            let hint = format!("use at least {least}, except in a test");
            self.warn(field, format!("{period} is short: {risk}"), hint);
        }
    }

    fn error(&mut self, field: &[&str], message: impl Into<String>, hint: impl Into<String>) {
        self.flaws.push(Flaw::error(field, message, hint));
    }

    fn warn(&mut self, field: &[&str], message: impl Into<String>, hint: impl Into<String>) {
        self.flaws.push(Flaw::warning(field, message, hint));
    }
}

/// The fields that are checked against each other.
fn concerns_keys(path: &[String]) -> bool {
    let path: Vec<_> = path.iter().map(String::as_str).collect();
    matches!(path[..], ["keys", ..] | ["cacheFor" | "mint"] | ["mint", _, "ttl"])
}

fn path_mistake(path: &str) -> Mistake {
    let is_safe = |c: char| c.is_ascii_alphanumeric() || "/-_.".contains(c);
    if path.is_empty() {
        None
    } else if path.contains("://") {
        Some(("it is a URL", "give only the part after the stack's base URL"))
    } else if !path.chars().all(is_safe) || path.len() > MAX_PATH_BYTES {
        Some(("it is not safe in a URL", "use up to 128 letters, digits and `/`, `-`, `_`, `.`"))
    } else if path.split('/').any(str::is_empty) {
        let hint = "write it like `prod/home`, or \"\" for the root";
        Some(("it has a slash at an end, or two in a row", hint))
    } else if path.split('/').any(|segment| segment.starts_with('.')) {
        let hint = "remove that part; keywell adds `.well-known` itself";
        Some(("a part of it begins with a dot", hint))
    } else if format!("/{path}/").contains("/openid/v1/jwks/") {
        Some(("it lies where another issuer's key set would", "remove `openid/v1/jwks`"))
    } else {
        None
    }
}

/// For a subject or an audience.
pub(super) fn claim_mistake(claim: &str) -> Mistake {
    if claim.is_empty() || claim.len() > MAX_CLAIM_BYTES {
        Some(("it is empty or too long", "use 1 to 255 characters"))
    } else if claim.trim() != claim || claim.contains(char::is_control) {
        let hint = "remove it; after `|` or `>`, write `-`";
        Some(("it has a line break, or a space at an end", hint))
    } else {
        None
    }
}
