//! Trying an identity from the workload's side.

use aws_config::SdkConfig;
use keywell_model::event::Access;
use keywell_model::text::one_line;
use keywell_model::{Problem, Reason};
use secrecy::{ExposeSecret, SecretString};
use serde_json::Value;

use crate::io::http::{Http, Reply};

/// What stands in for a workload: the network, and a token.
pub struct Caller<'a> {
    pub http: &'a Http,
    /// Only its Region and endpoints are used.
    pub sdk: &'a SdkConfig,
    /// Where the connection leads.
    pub access: &'a Access,
    pub token: &'a SecretString,
}

/// A party's answer to a token.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Verdict {
    /// Says what the party gave.
    Accepted(&'static str),
    /// What the party gave could not be ended again.
    LeftOpen(Problem),
    /// Its reason is transient if the party has failed, and not judged.
    Refused(Problem),
}

/// A claim that a token must have.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ClaimRule {
    /// As the manifest writes it.
    pub name: String,
    /// The members that lead to it.
    pub path: Vec<String>,
    /// It must fit one of them.
    pub patterns: Vec<String>,
}

impl Verdict {
    /// From the reply of a JSON API.
    pub(crate) fn refused(party: &str, reply: &Reply, token: &SecretString, hint: &str) -> Self {
        let body: Value = reply.json().unwrap_or_default();
        let mut message = format!("{party} answered {}", reply.status);
        if let Some(said) = body["message"].as_str().or(body["errors"][0].as_str()) {
            message += &format!(": `{}`", one_line(&Self::redact(said, token), 300));
        }
        let reason = if reply.is_passing_fault() { Reason::Unavailable } else { Reason::Refused };
        Self::Refused(Problem::new(reason, message, hint))
    }

    /// A party may echo the token, or any of its parts.
    pub(crate) fn redact(text: &str, token: &SecretString) -> String {
        let parts = token.expose_secret().split('.').filter(|part| !part.is_empty());
        parts.fold(text.to_owned(), |text, part| text.replace(part, "…"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_echoed_token_is_redacted() {
        let said = Verdict::redact("bad jwt head.body.seal, or seal", &"head.body.seal".into());
        assert_eq!(said, "bad jwt ….….…, or …");
    }
}
