//! A JSON API with a bearer token, as most parties have.

use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBuilder};
use keywell_model::event::Access;
use keywell_model::json::one_or_many;
use keywell_model::text::{join, one_line};
use keywell_model::{Problem, Reason, Result};
use secrecy::{ExposeSecret, SecretString};
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::time::sleep;
use url::Url;

use crate::io::http::{
    Http, Method, Repeat, Reply, RequestBuilder, StatusCode, check_private_channel,
};

/// So that a list that never ends is refused.
pub(crate) const MAX_PAGES: usize = 200;

pub(crate) struct Rest {
    http: Http,
    base: String,
    ca_pem: Option<String>,
    token: Option<SecretString>,
    header: Option<(&'static str, String)>,
    /// Whether a 412 says only that the server is behind its leader, and has done nothing.
    pub may_lag: bool,
    /// The status which says that someone else wrote first.
    pub collision: StatusCode,
    /// Everything secret that was sent, in case the server echoes it in an error.
    secrets: Vec<SecretString>,
}

impl Rest {
    /// `root` is the API's path, which `url` may or may not end with.
    pub(crate) fn new(http: &Http, url: &str, ca_pem: Option<&str>, root: &str) -> Result<Self> {
        check_private_channel(url)?;
        let origin = url.trim_end_matches('/').trim_end_matches(root);
        Ok(Self {
            http: http.trusting(ca_pem)?,
            base: format!("{origin}{root}"),
            ca_pem: ca_pem.map(str::to_owned),
            token: None,
            header: None,
            may_lag: false,
            collision: StatusCode::PRECONDITION_FAILED,
            secrets: Vec::new(),
        })
    }

    pub(crate) fn access(&self) -> Access {
        Access { url: self.base.clone(), ca_pem: self.ca_pem.clone(), ..Access::default() }
    }

    pub(crate) fn conceal(&mut self, secret: &SecretString) {
        self.secrets.push(secret.clone());
    }

    pub(crate) fn authenticate(&mut self, token: SecretString) {
        self.conceal(&token);
        self.token = Some(token);
    }

    pub(crate) fn always_send(&mut self, header: &'static str, value: String) {
        self.header = Some((header, value));
    }

    /// Any text of a user's in `path` must have passed [`is_path_safe`].
    pub(crate) fn request(&self, method: Method, path: &str) -> RequestBuilder {
        self.request_to(method, &format!("{}/{path}", self.base))
    }

    /// For a link in a reply, which must not lead the token to another server.
    pub(crate) fn follow(&self, link: &str) -> Result<RequestBuilder> {
        let origin = |url: &str| Url::parse(url).ok().map(|url| url.origin());
        if origin(link) != origin(&self.base) {
            let message = "a list goes on at another server";
            return Err(Problem::new(Reason::Refused, message, "check the connection's URLs"));
        }
        Ok(self.request_to(Method::GET, link))
    }

    fn request_to(&self, method: Method, url: &str) -> RequestBuilder {
        let mut request = self.http.request(method, url);
        if let Some(token) = &self.token {
            request = request.bearer_auth(token.expose_secret().trim());
        }
        match &self.header {
            Some((name, value)) => request.header(*name, value),
            None => request,
        }
    }

    /// Any status but a success is a problem. `action` completes the words "cannot …".
    pub(crate) async fn send(
        &self,
        request: RequestBuilder,
        repeat: Repeat,
        action: &str,
    ) -> Result<Reply> {
        let reply = self.send_unchecked(request, repeat, action).await?;
        self.check(reply, action)
    }

    /// For where a 404 is known to mean that the object is absent.
    pub(crate) async fn find<T: DeserializeOwned>(
        &self,
        path: &str,
        action: &str,
    ) -> Result<Option<T>> {
        let request = self.request(Method::GET, path);
        match self.send_unchecked(request, Repeat::Safe, action).await? {
            reply if reply.status == StatusCode::NOT_FOUND => Ok(None),
            reply => self.check(reply, action)?.json().map(Some),
        }
    }

    pub(crate) async fn get<T: DeserializeOwned>(&self, path: &str, action: &str) -> Result<T> {
        self.send(self.request(Method::GET, path), Repeat::Safe, action).await?.json()
    }

    /// Deletes an object that was just seen. A 404 does not prove that it is gone.
    pub(crate) async fn delete(&self, path: &str, action: &str) -> Result<()> {
        let request = self.request(Method::DELETE, path);
        match self.send_unchecked(request, Repeat::Safe, action).await? {
            reply if reply.status == StatusCode::NOT_FOUND => {
                let message = format!("cannot {action}: {}", reply.status);
                Err(Problem::new(Reason::Unavailable, message, "the next run sees if it is gone"))
            }
            reply => self.check(reply, action).map(drop),
        }
    }

    /// Any status is a [`Reply`].
    pub(crate) async fn send_unchecked(
        &self,
        request: RequestBuilder,
        repeat: Repeat,
        action: &str,
    ) -> Result<Reply> {
        let cannot = |problem: Problem| problem.about(format_args!("cannot {action}"));
        let backoff = ExponentialBuilder::new().with_min_delay(Duration::from_millis(250));
        for delay in backoff.with_max_times(3).build() {
            let Some(attempt) = request.try_clone().filter(|_| self.may_lag) else { break };
            match self.http.send(attempt, repeat).await.map_err(cannot)? {
                reply if reply.status == StatusCode::PRECONDITION_FAILED => sleep(delay).await,
                reply => return Ok(reply),
            }
        }
        self.http.send(request, repeat).await.map_err(cannot)
    }

    /// Any status but a success is a problem.
    pub(crate) fn check(&self, reply: Reply, action: &str) -> Result<Reply> {
        let (reason, hint) = match reply.status {
            status if status.is_success() => return Ok(reply),
            _ if reply.is_passing_fault() => (Reason::Unavailable, "the next run tries again"),
            StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN | StatusCode::NOT_FOUND => (
                Reason::Denied,
                "check the connection's URL, credential and permissions; `keywell connect` says what it needs",
            ),
            status if status == self.collision => (Reason::Conflict, "the next run tries again"),
            _ => {
                (Reason::Refused, "correct what the party names in the manifest or the connection")
            }
        };
        let message = format!("cannot {action}: {}: {}", reply.status, self.explanation(&reply));
        Err(Problem::new(reason, message, hint))
    }

    /// The party's own words, short and without secrets.
    fn explanation(&self, reply: &Reply) -> String {
        let text = match reply.json::<Value>() {
            Ok(json) => {
                let messages = [&json["message"], &json["error"]["message"]];
                let errors = one_or_many(&json["errors"]).iter().chain(messages);
                let details = one_or_many(&json["data"]).iter();
                let details = details.flat_map(|each| one_or_many(&each["errors"]));
                join(errors.chain(details).filter_map(Value::as_str))
            }
            Err(_) => String::from_utf8_lossy(&reply.body).into_owned(),
        };
        let secrets = self.secrets.iter().map(|secret| secret.expose_secret().trim());
        let secrets = secrets.filter(|secret| !secret.is_empty());
        one_line(&secrets.fold(text, |text, secret| text.replace(secret, "…")), 300)
    }
}

/// Whether `path` is one or more segments that mean only themselves in a URL.
pub(crate) fn is_path_safe(path: &str) -> bool {
    path.len() <= 255
        && path.split('/').all(|segment| {
            !segment.trim_matches('.').is_empty()
                && segment.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
        })
}

/// A connection's field that has to be there.
pub(crate) fn required<'a, T>(value: Option<&'a T>, field: &str) -> Result<&'a T> {
    value.ok_or_else(|| {
        let message = format!("the connection has no `{field}`");
        Problem::new(Reason::InvalidConnection, message, "store it again with `keywell connect`")
    })
}

/// Reads `null` as the default, since Go writes an empty list or map so.
pub(crate) fn nullable<'de, D, T>(input: D) -> Result<T, D::Error>
where
    D: serde::Deserializer<'de>,
    T: serde::Deserialize<'de> + Default,
{
    <Option<T> as serde::Deserialize>::deserialize(input).map(Option::unwrap_or_default)
}
