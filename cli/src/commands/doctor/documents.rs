//! An issuer's discovery document, and the way from it to the key set.

use jiff::Timestamp;
use keywell_model::keys::discovery::discovery_url;
use keywell_shared::io::http::Http;
use serde_json::Value;
use url::Url;

use super::address::Reach;
use super::check::Check;
use super::claims::span;
use super::difference::{aside, quote, quote_all};
use super::fetch::Fetched;
use super::key_set;
use super::token::Token;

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
        checks.extend(self.clock());
        checks
    }

    fn no_issuer(&self, document: &Value) -> Check {
        let what = if document.get("keys").is_some() { "is a key set, and has" } else { "has" };
        Check::fail(
            "discovery",
            format!("{} {what} no `issuer`", quote(&self.discovery.url)),
            "serve a discovery document there, with `issuer` and `jwks_uri`",
        )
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
        Check::fail(
            "issuer-match",
            format!("the token's issuer is {ours}, but the document says {theirs}{how}"),
            hint,
        )
    }

    /// Adds to a failed fetch of the key set that `jwks_uri` led there, and where that lies.
    fn misplaced(&self, mut check: Check) -> Check {
        check.message.insert_str(0, "the `jwks_uri` ");
        let folder = format!("{}/", self.issuer.trim_end_matches('/'));
        if self.key_set.as_ref().is_some_and(|fetched| !fetched.url.starts_with(&folder)) {
            check
                .message
                .push_str(&format!("; it lies outside the issuer's path {}", quote(&folder)));
        }
        check
    }

    fn headers(&self) -> Vec<Check> {
        const FIX: &str = "serve it as application/json; on S3, upload it with --content-type";
        let served_as = |fetched: &Fetched, types: &[&str]| {
            let full = fetched.header("content-type").unwrap_or_default();
            let essence = full.split(';').next().unwrap_or_default().trim().to_lowercase();
            let message = format!(
                "{} has the Content-Type {}, not `application/json`",
                quote(&fetched.url),
                quote(full)
            );
            (!types.contains(&essence.as_str())).then_some(message)
        };
        let mut checks = Vec::new();
        if let Some(message) = served_as(&self.discovery, &["application/json"]) {
            checks.push(Check::fail(
                "content-type",
                format!("{message}, which OIDC Discovery requires"),
                FIX,
            ));
        }
        let Some(key_set) = self.key_set.as_ref().filter(|fetched| fetched.json("key-set").is_ok())
        else {
            return checks;
        };
        if let Some(message) = served_as(key_set, &["application/json", "application/jwk-set+json"])
        {
            checks.push(Check::warn("content-type", message, FIX));
        }
        let directives =
            ["cache-control", "pragma"].into_iter().filter_map(|name| key_set.header(name));
        let mut directives = directives.flat_map(|header| header.split(',')).map(str::trim);
        if let Some(directive) =
            directives.find(|it| ["no-cache", "no-store", "max-age=0"].contains(it))
        {
            checks.push(Check::warn(
                "caching",
                format!("the key set is served with `{directive}`, so AWS STS may fail to fetch it under load"),
                "serve it with `Cache-Control: public, max-age=300`",
            ));
        }
        checks
    }

    fn clock(&self) -> Option<Check> {
        let lead = self.fetched_at.as_second() - self.discovery.server_time()?.as_second();
        let way = if lead > 0 { "ahead of" } else { "behind" };
        let message =
            format!("this machine's clock is {} {way} the issuer's web server", span(lead.abs()));
        let hint = "synchronise it: the token's times were judged by this machine's clock";
        (lead.abs() > 60).then(|| Check::warn("clock", message, hint))
    }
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
    let Some(url) = Url::parse(uri).ok().filter(|url| matches!(url.scheme(), "http" | "https"))
    else {
        return (fail("is not an absolute https URL", FIX), None);
    };
    let is_beside_issuer = Url::parse(issuer).is_ok_and(|issuer| {
        issuer.host() == url.host() || [&issuer, &url].map(Reach::of) == [Reach::Loopback; 2]
    });
    if let Some(limit) = Reach::of(&url).limit().filter(|_| !is_beside_issuer) {
        let hint = "an API server's own document points back at it: set `jwks_uri` to the public \
                    copy of the key set (--service-account-jwks-uri)";
        return (fail(&format!("is {limit}, so no outside verifier can fetch it"), hint), None);
    }
    let check = if url.scheme() == "https" {
        Check::pass(NAME, quote(uri))
    } else {
        fail("is not https", FIX)
    };
    (check, Some(uri))
}

fn metadata(document: &Value, token: Option<&Token>) -> Option<Check> {
    const ALGORITHMS: &str = "id_token_signing_alg_values_supported";
    let listed = document[ALGORITHMS].as_array().into_iter().flatten().filter_map(Value::as_str);
    let listed: Vec<_> = listed.collect();
    if let Some(alg) =
        token.map(Token::algorithm).filter(|alg| !listed.is_empty() && !listed.contains(alg))
    {
        return Some(Check::fail(
            "metadata",
            format!(
                "the token is signed with {}, but `{ALGORITHMS}` lists {}",
                quote(alg),
                quote_all(listed)
            ),
            "list the algorithm there: verifiers refuse any other",
        ));
    }
    let required = ["response_types_supported", "subject_types_supported", ALGORITHMS];
    let missing: Vec<_> = required.into_iter().filter(|name| !document[name].is_array()).collect();
    let message = format!("the discovery document lacks the lists {}", quote_all(&missing));
    (!missing.is_empty())
        .then(|| Check::warn("metadata", message, "add them: strict verifiers insist"))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::super::fixtures::{ISSUER, changed, findings, now, signing_jwk, token};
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
        let key_set = jwks_uri(ISSUER, &document).1;
        let documents = Documents {
            issuer: ISSUER.to_owned(),
            discovery: Fetched::canned(
                &discovery_url(ISSUER),
                200,
                headers,
                document.to_string().as_bytes(),
            ),
            key_set: key_set
                .map(|url| Fetched::canned(url, key_set_status, headers, set.as_bytes())),
            fetched_at: now(),
        };
        findings(documents.judge(Some(&token(json!({})))))
    }

    #[test]
    fn sound_documents_have_no_findings() {
        assert_eq!(judge(json!({}), &[JSON, ("date", "Fri, 15 Jan 2027 08:00:30 GMT")], 200), "");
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
