//! SSM Parameter Store.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use aws_config::retry::RetryConfig;
use aws_sdk_ssm::Client;
use aws_sdk_ssm::types::{Parameter, ParameterType, ResourceTypeForTagging, Tag};
use backon::{ExponentialBuilder, Retryable};
use secrecy::SecretString;
use tokio::time::{Instant, sleep_until};

use crate::lambda::Environment;
use crate::sdk::{SdkResult, unbuildable};
use crate::stack::MARKER_TAG;
use crate::{Problem, Reason, Result};

/// SSM takes about three writes a second by default.
const WRITE_GAP: Duration = Duration::from_millis(350);

#[derive(Debug, Clone)]
pub(crate) struct Parameters {
    client: Client,
    /// When the next write may start. `None` until SSM first pushes back.
    next_write: Rc<Cell<Option<Instant>>>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Sensitivity {
    Plain,
    Secret,
}

impl Parameters {
    pub(crate) fn new(env: &Environment) -> Self {
        Self { client: Client::new(&env.sdk), next_write: Rc::default() }
    }

    pub(crate) async fn secret(&self, name: &str) -> Result<Option<SecretString>> {
        Ok(self.get(name, true).await?.and_then(|found| found.value).map(SecretString::from))
    }

    /// Rises by one with each write. The value is not decrypted.
    pub(crate) async fn version(&self, name: &str) -> Result<Option<i64>> {
        Ok(self.get(name, false).await?.map(|found| found.version))
    }

    async fn get(&self, name: &str, decrypt: bool) -> Result<Option<Parameter>> {
        let request = self.client.get_parameter().name(name).with_decryption(decrypt);
        let reply = Box::pin(request.send()).await;
        let reply = reply.unless(&["ParameterNotFound"], format!("read {name}"))?;
        Ok(reply.and_then(|reply| reply.parameter))
    }

    /// The values of those that exist. A SecureString comes back encrypted.
    pub(crate) async fn values(&self, names: &[String]) -> Result<BTreeMap<String, String>> {
        let mut values = BTreeMap::new();
        for names in names.chunks(10) {
            let request = self.client.get_parameters().set_names(Some(names.to_vec()));
            let reply = Box::pin(request.send()).await.or_cannot("read parameters")?;
            values.extend(reply.parameters.into_iter().flatten().filter_map(name_and_value));
        }
        Ok(values)
    }

    pub(crate) async fn values_under(&self, path: &str) -> Result<BTreeMap<String, String>> {
        let request = self.client.get_parameters_by_path().path(path).recursive(true);
        let mut pages = request.into_paginator().send();
        let mut values = BTreeMap::new();
        while let Some(page) = pages.next().await {
            let page = page.or_cannot(format!("read the parameters under {path}"))?;
            values.extend(page.parameters.into_iter().flatten().filter_map(name_and_value));
        }
        Ok(values)
    }

    pub(crate) async fn marker(&self, name: &str) -> Result<Option<String>> {
        let request = self.client.list_tags_for_resource().resource_id(name);
        let reply = Box::pin(request.resource_type(ResourceTypeForTagging::Parameter).send()).await;
        let reply = reply.unless(&["InvalidResourceId"], format!("read the tags of {name}"))?;
        let mut tags = reply.and_then(|reply| reply.tag_list).into_iter().flatten();
        Ok(tags.find(|tag| tag.key == MARKER_TAG).map(|tag| tag.value))
    }

    /// With a marker, creates the parameter; without, overwrites it. SSM cannot do both at once.
    pub(crate) async fn put(
        &self,
        name: &str,
        value: &str,
        sensitivity: Sensitivity,
        marker: Option<&str>,
    ) -> Result<()> {
        let request =
            self.client.put_parameter().name(name).value(value).r#type(match sensitivity {
                Sensitivity::Plain => ParameterType::String,
                Sensitivity::Secret => ParameterType::SecureString,
            });
        let request = match marker {
            Some(marker) => {
                let tag = Tag::builder().key(MARKER_TAG).value(marker).build();
                request.tags(tag.map_err(unbuildable)?)
            }
            None => request.overwrite(true),
        };
        let attempt = || async {
            let reply = request.clone().customize().config_override(without_retries()).send().await;
            reply.unless(&["ParameterAlreadyExists"], format!("write {name}"))
        };
        let written = match sensitivity {
            Sensitivity::Plain => self.paced(attempt, |_| true).await,
            // A secret's version counts its writes, so only a refused one may be repeated.
            Sensitivity::Secret => {
                let was_refused = |problem: &Problem| problem.message.contains("Throttling");
                self.paced(attempt, was_refused).await.map_err(|problem| Problem {
                    message: problem.message.replace(value, "…"),
                    ..problem
                })
            }
        };
        if written?.is_some() || self.marker(name).await?.as_deref() == marker {
            // The second case is a create that met its own first attempt.
            return Ok(());
        }
        let message = format!("{name} appeared while it was being created");
        Err(Problem::new(Reason::Conflict, message, "the next run looks again"))
    }

    pub(crate) async fn delete(&self, name: &str) -> Result<()> {
        let attempt = || async {
            let request = self.client.delete_parameter().name(name).customize();
            let reply = request.config_override(without_retries()).send().await;
            reply.unless(&["ParameterNotFound"], format!("delete {name}"))
        };
        self.paced(attempt, |_| true).await.map(drop)
    }

    /// Writes at full speed until a write fails, and from then on at SSM's default rate.
    async fn paced<T, F: Future<Output = Result<T>>>(
        &self,
        attempt: impl Fn() -> F,
        may_repeat: impl Fn(&Problem) -> bool,
    ) -> Result<T> {
        let in_turn = || async {
            if let Some(next) = self.next_write.get() {
                let turn = next.max(Instant::now());
                self.next_write.set(Some(turn + WRITE_GAP));
                sleep_until(turn).await;
            }
            Box::pin(attempt()).await
        };
        let backoff = ExponentialBuilder::new().with_min_delay(Duration::from_millis(100));
        in_turn
            .retry(backoff.with_max_times(4).with_jitter())
            .when(|problem| problem.reason == Reason::Unavailable && may_repeat(problem))
            .notify(|_, _| self.next_write.update(|next| next.or(Some(Instant::now()))))
            .await
    }
}

fn without_retries() -> aws_sdk_ssm::config::Builder {
    aws_sdk_ssm::config::Builder::new().retry_config(RetryConfig::disabled())
}

fn name_and_value(parameter: Parameter) -> Option<(String, String)> {
    Some((parameter.name?, parameter.value?))
}
