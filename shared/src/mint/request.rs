//! The wire format: an RFC 8693 request at a function URL, and its replies.

use std::collections::BTreeMap;

use aws_lambda_events::lambda_function_urls::LambdaFunctionUrlRequest;
pub(super) use aws_lambda_events::lambda_function_urls::LambdaFunctionUrlResponse as Response;
use base64::prelude::{BASE64_STANDARD, Engine};
use http::header::{ALLOW, CACHE_CONTROL, CONTENT_TYPE, HeaderValue, RETRY_AFTER};
use keywell_model::{Name, Period, Problem};
use serde_json::{Value, json};

const TOKEN_EXCHANGE: &str = "urn:ietf:params:oauth:grant-type:token-exchange";
const TOKEN_TYPE: &str = "urn:ietf:params:oauth:token-type:";
const FORM: &str = "application/x-www-form-urlencoded";

const MAX_TOKEN_BYTES: usize = 16 * 1024;
const MAX_BODY_BYTES: usize = 2 * MAX_TOKEN_BYTES;

/// No `Debug`: it holds a token.
pub(super) struct Exchange {
    pub issuer: Name,
    pub subject_token: String,
    pub audience: Option<String>,
}

impl Exchange {
    pub(super) fn parse(event: Value) -> Result<Self, Refusal> {
        let event: LambdaFunctionUrlRequest = serde_json::from_value(event)
            .map_err(|_| Refusal::Malformed("the event is not a function URL request"))?;
        let path = event.raw_path.as_deref().and_then(|path| path.strip_prefix('/'));
        let issuer = path.and_then(|path| path.strip_suffix("/token")?.parse().ok());
        let issuer = issuer.ok_or(Refusal::NoSuchPath)?;
        if event.request_context.http.method.as_deref() != Some("POST") {
            return Err(Refusal::NotPost);
        }
        let mut form = form(&event)?;
        let is_jwt = |kind: &String| {
            matches!(kind.strip_prefix(TOKEN_TYPE), Some("jwt" | "id_token" | "access_token"))
        };
        match form.get("grant_type") {
            None => return Err(Refusal::Malformed("grant_type is missing")),
            Some(grant) if grant != TOKEN_EXCHANGE => return Err(Refusal::OtherGrant),
            Some(_) => {}
        }
        let mistake = match form.remove("subject_token") {
            None => "subject_token is missing",
            Some(token) if token.len() > MAX_TOKEN_BYTES => "subject_token is too large",
            _ if !form.get("subject_token_type").is_some_and(is_jwt) => {
                "subject_token_type must be urn:ietf:params:oauth:token-type:jwt"
            }
            _ if !form.get("requested_token_type").is_none_or(is_jwt) => "only a JWT can be issued",
            _ if form.contains_key("actor_token") => "actor_token is not supported",
            _ if form.contains_key("resource") => "resource is not supported; use audience",
            Some(subject_token) => {
                return Ok(Self { issuer, subject_token, audience: form.remove("audience") });
            }
        };
        Err(Refusal::Malformed(mistake))
    }
}

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub(super) enum Refusal {
    #[error("the token endpoint is /<issuer>/token")]
    NoSuchPath,
    #[error("use POST")]
    NotPost,
    #[error("{0}")]
    Malformed(&'static str),
    #[error("grant_type must be {TOKEN_EXCHANGE}")]
    OtherGrant,
    /// The cause is for the log alone. Every caller gets the same reply, so that no one can learn
    /// which issuers exist, whom they trust, or what their rules ask for.
    #[error("{0}")]
    Token(String),
    /// Said only to a caller whose token has matched a rule.
    #[error("no rule for this token allows that audience")]
    Audience,
    #[error(transparent)]
    Unavailable(#[from] Problem),
}

impl Refusal {
    pub(super) fn token(cause: impl ToString) -> Self {
        Self::Token(cause.to_string())
    }

    pub(super) fn reply(&self) -> Response {
        let (status, code) = match self {
            Self::NoSuchPath => (404, "invalid_request"),
            Self::NotPost => (405, "invalid_request"),
            // RFC 8693, section 2.2.2, prescribes this code for a token that is not accepted.
            Self::Malformed(_) | Self::Token(_) => (400, "invalid_request"),
            Self::OtherGrant => (400, "unsupported_grant_type"),
            Self::Audience => (400, "invalid_target"),
            Self::Unavailable(_) => (503, "temporarily_unavailable"),
        };
        let description = match self {
            Self::Token(_) => "subject_token is not accepted; the function's log says why",
            Self::Unavailable(_) => "the issuer cannot sign now; the function's log says why",
            public => &public.to_string(),
        };
        let mut reply = reply(status, &json!({"error": code, "error_description": description}));
        let headers = &mut reply.headers;
        match self {
            Self::NotPost => headers.insert(ALLOW, HeaderValue::from_static("POST")),
            Self::Unavailable(_) => headers.insert(RETRY_AFTER, HeaderValue::from(5)),
            _ => None,
        };
        reply
    }
}

pub(super) fn issued(token: &str, ttl: Period) -> Response {
    let body = json!({
        "access_token": token,
        "issued_token_type": format!("{TOKEN_TYPE}jwt"),
        // What RFC 8693 says of a token that is not an OAuth access token.
        "token_type": "N_A",
        "expires_in": ttl.as_secs(),
    });
    reply(200, &body)
}

fn reply(status: i64, body: &Value) -> Response {
    let mut reply = Response::default();
    reply.status_code = status;
    reply.headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
    reply.headers.insert(CACHE_CONTROL, HeaderValue::from_static("no-store"));
    reply.body = Some(body.to_string());
    reply
}

/// The parameters. By RFC 6749, an empty one is absent and none may be repeated.
fn form(event: &LambdaFunctionUrlRequest) -> Result<BTreeMap<String, String>, Refusal> {
    let content_type = event.headers.get(CONTENT_TYPE).and_then(|value| value.to_str().ok());
    let media_type = content_type.and_then(|value| value.split(';').next()).unwrap_or_default();
    if !media_type.trim().eq_ignore_ascii_case(FORM) {
        return Err(Refusal::Malformed("the body must be application/x-www-form-urlencoded"));
    }
    let body = event.body.as_deref().unwrap_or_default();
    if body.len() > MAX_BODY_BYTES {
        return Err(Refusal::Malformed("the request is too large"));
    }
    let body = if event.is_base64_encoded {
        BASE64_STANDARD.decode(body).map_err(|_| Refusal::Malformed("the body is damaged"))?
    } else {
        body.into()
    };
    let mut form = BTreeMap::new();
    for (name, value) in form_urlencoded::parse(&body) {
        // A token that was read from a file ends with a line break.
        let value = value.trim();
        if !value.is_empty() && form.insert(name.into_owned(), value.to_owned()).is_some() {
            return Err(Refusal::Malformed("a parameter is repeated"));
        }
    }
    Ok(form)
}

#[cfg(test)]
mod tests {
    use keywell_model::testing::{mangled, seeded};
    use proptest::prelude::*;

    use super::*;
    use crate::mint::token::Presented;

    fn body() -> String {
        let token = "eyJhbGciOiJSUzI1NiJ9.eyJpc3MiOiJ4In0.AA";
        format!(
            "grant_type={TOKEN_EXCHANGE}&subject_token_type={TOKEN_TYPE}jwt&subject_token={token}"
        )
    }

    fn parse(body: &[u8]) -> Result<Exchange, Refusal> {
        let mut event = LambdaFunctionUrlRequest::default();
        event.raw_path = Some("/ci/token".to_owned());
        event.request_context.http.method = Some("POST".to_owned());
        event.headers.insert(CONTENT_TYPE, format!("{FORM}; charset=UTF-8").parse().unwrap());
        event.body = Some(BASE64_STANDARD.encode(body));
        event.is_base64_encoded = true;
        Exchange::parse(json!(event))
    }

    #[test]
    fn a_form_is_read_as_rfc_6749_says() {
        let exchange = parse(format!("{}%0A&audience=&scope=ignored", body()).as_bytes()).unwrap();
        assert!(exchange.subject_token.ends_with(".AA"));
        assert_eq!((exchange.issuer.as_str(), exchange.audience), ("ci", None));
        let twice = parse(format!("{}&audience=a&audience=b", body()).as_bytes());
        assert_eq!(twice.err(), Some(Refusal::Malformed("a parameter is repeated")));
    }

    #[test]
    fn the_cause_of_a_refused_token_stays_out_of_the_reply() {
        assert_eq!(Refusal::token("no rule").reply(), Refusal::token("bad signature").reply());
    }

    proptest! {
        #![proptest_config(seeded(500))]

        #[test]
        fn a_mangled_request_is_read_or_refused(bytes in mangled(vec![body().into()])) {
            let token = parse(&bytes).and_then(|exchange| Presented::parse(&exchange.subject_token).map(drop));
            prop_assert!(token.is_ok() || token.is_err_and(|refusal| refusal.reply().status_code == 400));
        }
    }
}
