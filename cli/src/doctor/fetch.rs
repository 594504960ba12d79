//! One anonymous GET of a JSON document, and what its answer means.

use std::time::{Duration, Instant};

use keywell_model::text;
use keywell_shared::io::http::{Http, Method, NoReply, Repeat, Reply};
use serde_json::Value;
use url::Url;

use super::check::Check;
use super::difference::quote;

pub(super) struct Fetched {
    pub url: String,
    pub reply: Result<Reply, NoReply>,
    pub took: Duration,
}

impl Fetched {
    pub(super) async fn get(http: &Http, url: &str) -> Self {
        const TYPES: &str = "application/jwk-set+json, application/json";
        let request = http.request(Method::GET, url).header("accept", TYPES);
        let started = Instant::now();
        let reply = http.try_send(request, Repeat::Safe).await;
        Self { url: url.to_owned(), reply, took: started.elapsed() }
    }

    /// The document, or the check `name` as it fails.
    pub(super) fn json(&self, name: &str) -> Result<Value, Check> {
        let fail = |(what, hint): (String, &str)| {
            Check::fail(name, format!("{} {what}", quote(&self.url)), hint)
        };
        let reply = self.reply.as_ref().map_err(|cause| fail(unanswered(&self.url, cause)))?;
        if reply.status != 200 {
            return Err(fail(refusal(reply)));
        }
        serde_json::from_slice(&reply.body).map_err(|error| fail(not_json(&reply.body, &error)))
    }
}

fn unanswered(url: &str, cause: &NoReply) -> (String, &'static str) {
    let url = Url::parse(url).ok();
    let host = url.as_ref().and_then(Url::host_str).unwrap_or_default();
    let (bucket, _) = host.rsplit_once(".s3").unwrap_or_default();
    let hint = if host.contains(".s3-website") {
        "S3 website endpoints have no https: use the bucket's own URL, or a CDN"
    } else if host.ends_with(".amazonaws.com") && bucket.contains('.') {
        "S3's certificate cannot match a bucket name with dots: use a bucket without, or a CDN"
    } else if cause.is_tls {
        "serve a whole, current certificate chain for this name, from a CA that verifiers \
         trust; SSL_CERT_FILE names a private CA for this command"
    } else {
        "verifiers fetch this address themselves: its name must resolve, and it must answer, \
         from outside your network"
    };
    (format!("cannot be fetched: {}", cause.problem), hint)
}

fn refusal(reply: &Reply) -> (String, &'static str) {
    let body = String::from_utf8_lossy(&reply.body);
    let element = |name: &str| Some(body.split_once(&format!("<{name}>"))?.1.split_once('<')?.0);
    let code = element("Code");
    let from_api_server =
        serde_json::from_str::<Value>(&body).is_ok_and(|json| json["kind"] == "Status");
    let mut what = format!("answers {} to an anonymous request", reply.status);
    if let Some(code) = code {
        what.push_str(&format!(" ({})", quote(code)));
    }
    if let Some(target) = reply.header("location").or_else(|| element("Endpoint")) {
        what.push_str(&format!(", a redirect to {}", quote(target)));
    }
    let hint = match reply.status.as_u16() {
        300..=399 => {
            "not every verifier follows a redirect: serve the document at this very URL; for S3, \
                      use the host of the bucket's own Region"
        }
        401 | 403 if from_api_server => {
            "this is a Kubernetes API server, and verifiers bring no credentials: \
             publish its keys at a public issuer, or allow anonymous requests and bind \
             system:service-account-issuer-discovery to system:unauthenticated"
        }
        401 => "verifiers bring no credentials: serve the document without a login",
        403 => {
            "the document is not public, or is missing (S3 answers 403 for both): check that the object \
                exists, the bucket policy, and Block Public Access on the bucket, the account and the organization"
        }
        404 if code == Some("NoSuchBucket") => {
            "the bucket does not exist, and whoever creates it can sign \
             for this issuer: create it again, or remove all trust in the issuer"
        }
        404 => "nothing is published at that path: put the document there, or correct the URL",
        406 => {
            "the server refuses `Accept: application/jwk-set+json, application/json`: let both through"
        }
        400 if body.contains("KMS") => {
            "an object encrypted with SSE-KMS cannot be read anonymously: write it with SSE-S3"
        }
        429 | 500.. => "the server is failing or throttling, and verifiers get the same answer",
        _ => "serve the document with status 200",
    };
    (what, hint)
}

fn not_json(body: &[u8], error: &serde_json::Error) -> (String, &'static str) {
    const SERVE_JSON: &str = "serve the JSON document itself at this URL";
    let text = text::decode(body);
    let start = text.trim_start().chars().take(20).collect::<String>().to_lowercase();
    let (what, hint) = if start.is_empty() {
        ("is empty", SERVE_JSON)
    } else if serde_json::from_str::<Value>(&text).is_ok() {
        ("has a byte order mark, or is in UTF-16", "save it as UTF-8 with no byte order mark")
    } else if start.starts_with("<!doctype") || start.starts_with("<html") {
        let hint =
            "a login page, an error page or a site's fallback answers here: exempt this path";
        ("is an HTML page, not JSON", hint)
    } else if start.starts_with('<') {
        ("is XML or HTML, not JSON", SERVE_JSON)
    } else if start.starts_with("-----begin") {
        ("is PEM, not JSON", "`keywell keys inspect FILE --json` turns a PEM key into a key set")
    } else if body.starts_with(&[0x1f, 0x8b]) {
        ("is compressed with gzip, which was not asked for", "store it uncompressed")
    } else {
        let hint = "correct the document, and publish it again";
        return (format!("is not valid JSON: {error}"), hint);
    };
    (what.to_owned(), hint)
}

#[cfg(test)]
mod tests {
    use keywell_model::{Problem, Reason};

    use super::super::fixtures::{canned, findings};
    use super::*;

    #[test]
    fn each_bad_answer_has_its_own_cause() {
        let answers: [(u16, &[u8]); 15] = [
            (301, b"<Error><Code>PermanentRedirect</Code><Endpoint>b.s3.eu-west-1.amazonaws.com</Endpoint>"),
            (400, b"<Error><Code>InvalidRequest</Code><Message>with AWS KMS managed keys</Message>"),
            (401, b""),
            (403, br#"{"kind":"Status"}"#),
            (403, b"<Error><Code>AccessDenied</Code></Error>"),
            (404, b"<Error><Code>NoSuchBucket</Code></Error>"),
            (404, b"not found"),
            (406, b""),
            (200, b"\n"),
            (200, b"\xef\xbb\xbf{}"),
            (200, b"\n<!DOCTYPE html><html>"),
            (200, b"<?xml version=\"1.0\"?><ListBucketResult>"),
            (200, b"-----BEGIN PUBLIC KEY-----"),
            (200, b"\x1f\x8b\x08"),
            (200, b"{\"keys\": [],}"),
        ];
        let answered =
            answers.map(|(status, body)| canned("https://id.example", status, &[], body));
        let unanswered = [
            "a.b.s3.eu-west-1.amazonaws.com",
            "b.s3-website.eu-west-1.amazonaws.com",
            "id.example",
        ]
        .map(|host| Fetched {
            url: format!("https://{host}"),
            took: Duration::ZERO,
            reply: Err(NoReply {
                problem: Problem::new(Reason::Unavailable, "invalid peer certificate", ""),
                is_tls: true,
            }),
        });
        let all = answered.iter().chain(&unanswered);
        insta::assert_snapshot!(findings(all.map(|it| it.json("discovery").unwrap_err())));
    }
}
