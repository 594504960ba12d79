//! An issuer's discovery document, and the way from it to the key set.

use std::time::Duration;

use headers::{CacheControl, HeaderMapExt, Pragma};
use jiff::Timestamp;
use keywell_model::keys::discovery::discovery_url;
use keywell_shared::io::http::Http;
use keywell_shared::party::Kind;
use serde_json::Value;
use strum::EnumMessage;
use url::Url;

use super::address::{Reach, web_url};
use super::check::Check;
use super::claims::span;
use super::difference::{aside, quote, quote_all};
use super::fetch::Fetched;
use super::key_set;
use super::token::Token;

const STS_PATIENCE: Duration = Duration::from_secs(5);

/// What an anonymous verifier gets from an issuer.
pub(super) struct Documents {
    issuer: String,
    discovery: Fetched,
    /// `None` if discovery names none that may be fetched.
    key_set: Option<Fetched>,
    fetched_at: Timestamp,
}

impl Documents {
    pub(super) async fn fetch(http: &Http, issuer: &str) -> Self {
        let discovery = Fetched::get(http, &discovery_url(issuer)).await;
        let fetched_at = Timestamp::now();
        let document = discovery.json("discovery").unwrap_or_default();
        let key_set = match jwks_uri(issuer, &document) {
            (_, Some(url)) => Some(Fetched::get(http, url).await),
            (_, None) => None,
        };
        Self { issuer: issuer.to_owned(), discovery, key_set, fetched_at }
    }

    pub(super) fn judge(&self, token: Option<&Token>) -> Vec<Check> {
        let document = match self.discovery.json("discovery") {
            Ok(document) => document,
            Err(check) => return [check].into_iter().chain(self.clock()).collect(),
        };
        let Some(stated) = document["issuer"].as_str() else {
            return vec![self.no_issuer(&document)];
        };
        let mut checks = vec![
            Check::pass("discovery", quote(&self.discovery.url)),
            self.exact_issuer(stated),
            jwks_uri(&self.issuer, &document).0,
        ];
        match self.key_set.as_ref().map(|fetched| fetched.json("key-set")) {
            Some(Ok(set)) => checks.extend(key_set::judge(&set, token)),
            Some(Err(check)) => checks.push(self.misplaced(check)),
            None => {}
        }
        // Only strict verifiers mind these, so they come after what stops every verifier.
        checks.extend(metadata(&document, token));
        checks.extend(self.headers());
        checks.extend([&self.discovery].into_iter().chain(&self.key_set).filter_map(slowness));
        checks.extend(self.clock());
        checks
    }

    /// Where the key set was fetched from.
    pub(super) fn key_set_url(&self) -> Option<&str> {
        self.key_set.as_ref().filter(|it| it.reply.is_ok()).map(|it| it.url.as_str())
    }

    fn no_issuer(&self, document: &Value) -> Check {
        let what = if document.get("keys").is_some() { "is a key set, and has" } else { "has" };
        let hint = "serve a discovery document there, with `issuer` and `jwks_uri`";
        Check::fail("discovery", format!("{} {what} no `issuer`", quote(&self.discovery.url)), hint)
    }

    fn exact_issuer(&self, stated: &str) -> Check {
        let issuer = &self.issuer;
        if stated == issuer {
            return Check::pass("issuer-match", "the document names the same issuer");
        }
        let is_internal = Url::parse(stated).is_ok_and(|url| Reach::of(&url) == Reach::Cluster);
        let hint = if is_internal {
            "this is a copy of the API server's own document: set its `issuer` to the public URL"
        } else {
            "verifiers compare the two byte for byte: use one string in the document, in the \
             token (--service-account-issuer) and at each party"
        };
        let (ours, theirs, how) = (quote(issuer), quote(stated), aside(issuer, stated));
        let message = format!("the token's issuer is {ours}, but the document says {theirs}{how}");
        Check::fail("issuer-match", message, hint)
    }

    /// Adds to a failed fetch of the key set that `jwks_uri` led there, and where that lies.
    fn misplaced(&self, mut check: Check) -> Check {
        check.message.insert_str(0, "the `jwks_uri` ");
        let folder = format!("{}/", self.issuer.trim_end_matches('/'));
        if self.key_set.as_ref().is_some_and(|fetched| !fetched.url.starts_with(&folder)) {
            check.message += &format!("; it lies outside the issuer's path {}", quote(&folder));
        }
        check
    }

    fn headers(&self) -> Vec<Check> {
        const FIX: &str = "serve it as application/json; on S3, upload it with --content-type";
        let mut checks = Vec::new();
        if let Some(message) = wrong_type(&self.discovery, &["application/json"]) {
            let message = format!("{message}, which strict verifiers require");
            checks.push(Check::warn("content-type", message, FIX));
        }
        if let Some(key_set) = self.key_set.as_ref().filter(|it| it.json("key-set").is_ok()) {
            let message = wrong_type(key_set, &["application/json", "application/jwk-set+json"]);
            checks.extend(message.map(|message| Check::warn("content-type", message, FIX)));
            checks.extend(caching(key_set));
        }
        checks
    }

    fn clock(&self) -> Option<Check> {
        // An answer from a cache does not show the server's clock.
        let reply = self.discovery.reply.as_ref().ok().filter(|it| it.header("age").is_none())?;
        let lead = self.fetched_at.as_second() - reply.date("date")?.as_second();
        let way = if lead > 0 { "ahead of" } else { "behind" };
        let message =
            format!("this machine's clock is {} {way} the issuer's web server", span(lead.abs()));
        let hint = "synchronise it: the token's times were judged by this machine's clock";
        if lead.abs() > 60 { Some(Check::warn("clock", message, hint)) } else { None }
    }
}

fn wrong_type(fetched: &Fetched, types: &[&str]) -> Option<String> {
    let full = fetched.reply.as_ref().ok()?.header("content-type").unwrap_or_default();
    if types.contains(&full.split(';').next()?.trim().to_lowercase().as_str()) {
        return None;
    }
    let (url, full) = (quote(&fetched.url), quote(full));
    Some(format!("{url} has the Content-Type {full}, not `application/json`"))
}

fn slowness(Fetched { url, reply, took }: &Fetched) -> Option<Check> {
    (reply.is_ok() && *took > STS_PATIENCE).then(|| {
        let message = format!(
            "{} took {:.1}s to answer, and AWS STS waits {}s",
            quote(url),
            took.as_secs_f32(),
            STS_PATIENCE.as_secs()
        );
        Check::fail(
            "latency",
            message,
            "serve it from a bucket or a CDN, unless this machine's network is the slow part",
        )
        .rule_of(Kind::Aws)
    })
}

fn caching(key_set: &Fetched) -> Option<Check> {
    let headers = &key_set.reply.as_ref().ok()?.headers;
    let directive = match headers.typed_get::<CacheControl>() {
        Some(control) if control.no_cache() => "no-cache",
        Some(control) if control.no_store() => "no-store",
        Some(control) if control.max_age() == Some(Duration::ZERO) => "max-age=0",
        _ if headers.typed_get::<Pragma>()?.is_no_cache() => "no-cache",
        _ => return None,
    };
    let risk = "so AWS STS may fail to fetch it under load";
    let hint = "serve it with `Cache-Control: public, max-age=300`";
    Some(Check::warn("caching", format!("the key set is served with `{directive}`, {risk}"), hint))
}

/// Judges `jwks_uri`, and gives it back if it should be fetched.
fn jwks_uri<'a>(issuer: &str, document: &'a Value) -> (Check, Option<&'a str>) {
    const NAME: &str = "jwks-uri";
    const FIX: &str = "set `jwks_uri` to the whole https URL at which the key set is public";
    let Some(uri) = document["jwks_uri"].as_str() else {
        return (Check::fail(NAME, "the discovery document has no `jwks_uri`", FIX), None);
    };
    let fail =
        |what: &str, hint| Check::fail(NAME, format!("the `jwks_uri` {} {what}", quote(uri)), hint);
    let Some(url) = web_url(uri) else {
        return (fail("is not an absolute https URL", FIX), None);
    };
    let is_local = |url: &Url| Reach::of(url) == Reach::Loopback;
    let is_beside =
        |issuer: Url| issuer.host() == url.host() || (is_local(&issuer) && is_local(&url));
    if !Url::parse(issuer).is_ok_and(is_beside)
        && let Some(limit) = Reach::of(&url).get_message()
    {
        let hint = "an API server's own document points back at it: set `jwks_uri` to the public \
                    copy of the key set (--service-account-jwks-uri)";
        return (fail(&format!("is {limit}, so no outside verifier can fetch it"), hint), None);
    }
    if url.scheme() != "https" {
        return (fail("is not https", FIX), Some(uri));
    }
    (Check::pass(NAME, quote(uri)), Some(uri))
}

fn metadata(document: &Value, token: Option<&Token>) -> Option<Check> {
    const ALGORITHMS: &str = "id_token_signing_alg_values_supported";
    let listed = document[ALGORITHMS].as_array().into_iter().flatten().filter_map(Value::as_str);
    let listed: Vec<_> = listed.collect();
    let alg = token.map(Token::algorithm);
    if let Some(alg) = alg.filter(|alg| !listed.is_empty() && !listed.contains(alg)) {
        let (alg, listed) = (quote(alg), quote_all(listed));
        let message = format!("the token is signed with {alg}, but `{ALGORITHMS}` lists {listed}");
        let hint = "list the algorithm there: some verifiers refuse any other";
        return Some(Check::fail("metadata", message, hint).inferred());
    }
    let required = ["response_types_supported", "subject_types_supported", ALGORITHMS];
    let missing: Vec<_> = required.into_iter().filter(|name| !document[name].is_array()).collect();
    if missing.is_empty() {
        return None;
    }
    let message = format!("the discovery document lacks the lists {}", quote_all(missing));
    Some(Check::warn("metadata", message, "add them: strict verifiers insist"))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::super::fixtures::{ISSUER, canned, changed, findings, now, signing_jwk, token};
    use super::*;

    const JSON: (&str, &str) = ("content-type", "Application/JSON; charset=utf-8");

    fn judge(changes: Value, headers: &[(&'static str, &str)], key_set_status: u16) -> String {
        let sound = json!({
            "issuer": ISSUER,
            "jwks_uri": format!("{ISSUER}/keys"),
            "response_types_supported": ["id_token"],
            "subject_types_supported": ["public"],
            "id_token_signing_alg_values_supported": ["ES256"],
        });
        let document = changed(sound, changes);
        let set = json!({"keys": [signing_jwk(json!({}))]}).to_string();
        let serve = |url: &str, status, body: &str| canned(url, status, headers, body.as_bytes());
        let documents = Documents {
            issuer: ISSUER.to_owned(),
            discovery: serve(&discovery_url(ISSUER), 200, &document.to_string()),
            key_set: jwks_uri(ISSUER, &document).1.map(|url| serve(url, key_set_status, &set)),
            fetched_at: now(),
        };
        findings(documents.judge(Some(&token(json!({})))))
    }

    #[test]
    fn sound_documents_have_no_findings() {
        assert_eq!(judge(json!({}), &[JSON, ("date", "Fri, 15 Jan 2027 08:00:30 GMT")], 200), "");
    }

    #[test]
    fn an_answer_that_sts_would_not_wait_for() {
        let after = |seconds| Fetched {
            took: Duration::from_secs(seconds),
            ..canned(ISSUER, 200, &[], b"")
        };
        assert_eq!(slowness(&after(5)), None);
        assert!(
            slowness(&after(6))
                .unwrap()
                .message
                .ends_with("took 6.0s to answer, and AWS STS waits 5s")
        );
    }

    #[test]
    fn flaws_in_the_documents() {
        let mut verdicts = [
            json!({"issuer": null, "keys": []}),
            json!({"issuer": format!("{ISSUER}/")}),
            json!({"issuer": "https://kubernetes.default.svc", "jwks_uri": "https://10.0.0.5:6443/openid/v1/jwks"}),
            json!({"jwks_uri": null}),
            json!({"jwks_uri": "/keys"}),
            json!({"jwks_uri": "https://localhost/keys"}),
            json!({"jwks_uri": "http://id.example/home/keys"}),
            json!({"id_token_signing_alg_values_supported": ["RS256"]}),
            json!({"subject_types_supported": null}),
        ]
        .map(|changes| judge(changes, &[JSON], 200))
        .to_vec();
        verdicts.extend([
            judge(json!({"jwks_uri": "https://id.example/keys"}), &[JSON], 404),
            judge(json!({}), &[("content-type", "binary/octet-stream")], 200),
            judge(json!({}), &[JSON, ("cache-control", "public, max-age=0")], 200),
            judge(json!({}), &[JSON, ("date", "Fri, 15 Jan 2027 09:00:00 GMT")], 200),
        ]);
        insta::assert_snapshot!(verdicts.join("\n"));
    }
}
