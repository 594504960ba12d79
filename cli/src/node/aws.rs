//! A node's side of the stack.

use std::collections::{BTreeMap, BTreeSet};

use aws_config::SdkConfig;
use keywell_model::keys::NodeSource;
use keywell_model::manifest::KeySource;
use keywell_model::stack::layout::Input;
use keywell_model::state::{KeyState, Lifecycle, Status};
use keywell_model::{Problem, Reason, Result};
use keywell_shared::io::http::Http;
use keywell_shared::io::issuer;

use super::observed::{Outside, Served};
use super::orders::refuse;
use super::settings::Settings;
use crate::base::Progress;
use crate::client::{Issuer, Stack, aws_config};

pub(super) struct Aws<'a> {
    pub settings: &'a Settings,
    pub http: &'a Http,
    pub progress: &'a dyn Progress,
}

impl Aws<'_> {
    pub(super) async fn observe(&self) -> Result<Outside> {
        let name = &self.settings.name;
        let read = async |it: Issuer<'_>| Ok((it.status().await?, it.node_source(name).await?));
        let (status, own_source) =
            self.as_source(name, read).await.map_err(|it| self.explain(it))?;
        let mut outside = describe(&status, name, own_source)?;
        let keys = issuer::probe(self.http, &outside.url).await;
        outside.published =
            keys.map(|keys| keys.iter().map(|key| key.fingerprint().clone()).collect());
        if let Err(problem) = &mut outside.published
            && status.keys.is_empty()
        {
            // An issuer has no documents before its first key.
            problem.reason = Reason::Pending;
        }
        Ok(outside)
    }

    /// A session can write one source, so another one takes a session under that name.
    pub(super) async fn as_source<T>(
        &self,
        source: &str,
        call: impl AsyncFnOnce(Issuer<'_>) -> Result<T>,
    ) -> Result<T> {
        let aws = self.config(source).await?;
        let region = aws.region().ok_or_else(|| {
            Problem::new(
                Reason::InvalidInput,
                "no AWS Region is set",
                "pass --region to `keywell node init`",
            )
        })?;
        let stack = Stack::find(&aws, &self.settings.stack, region).await?;
        call(Issuer { stack: &stack, name: &self.settings.issuer, progress: self.progress }).await
    }

    fn explain(&self, problem: Problem) -> Problem {
        let more = match (&self.settings.sign_in, problem.reason) {
            (Some(_), Reason::Denied) => {
                "check the issuer's name, and that SignInFlags are from its node.yaml"
            }
            (None, Reason::Denied | Reason::Unavailable) => {
                "outside AWS, give `keywell node init` the SignInFlags of node.yaml"
            }
            _ => return problem,
        };
        let hint = format!("{more}; {}", problem.hint);
        problem.with_hint(hint)
    }

    async fn config(&self, source: &str) -> Result<SdkConfig> {
        let Settings { profile, region, sign_in, .. } = self.settings;
        let aws = aws_config(self.http, profile.as_deref(), region.as_deref()).await;
        match sign_in {
            Some(sign_in) => sign_in.as_source(self.http, &aws, source).await,
            None => Ok(aws),
        }
    }
}

/// All but the anonymous fetch.
fn describe(status: &Status, node: &str, own_source: Option<NodeSource>) -> Result<Outside> {
    let name = &status.name;
    let is_plain = status.key_source == Some(KeySource::Upload) && status.expire_after.is_none();
    let Some(url) =
        status.url.clone().filter(|_| is_plain && status.lifecycle == Lifecycle::Active)
    else {
        let hint = "apply a manifest with `keys.source: upload`, and no `expireAfter`";
        return refuse(format!("{name} does not take the keys of nodes"), hint);
    };
    let Some(retain) = status.retain else {
        let hint = "upgrade the stack, or wait for its next sweep";
        return refuse(format!("the status of {name} is from a release that knows no nodes"), hint);
    };
    let (mut served, mut other_sources) = (BTreeMap::new(), BTreeMap::<_, BTreeSet<_>>::new());
    for key in &status.keys {
        if let (KeyState::Current, Some(since), Some(trusted)) =
            (key.state, key.seen_at, key.trusted_at)
        {
            let caching = trusted.duration_since(since).unsigned_abs();
            served.insert(key.fingerprint.clone(), Served { since, caching });
        }
        for source in key.sources.iter().filter(|source| !status.due.contains_key(*source)) {
            other_sources.entry(source.clone()).or_default().insert(key.fingerprint.clone());
        }
    }
    Ok(Outside {
        url,
        retain,
        published: Ok(BTreeSet::new()),
        served,
        revoked: status.revoked_keys().map(|key| key.fingerprint.clone()).collect(),
        other_sources,
        node_sources: status.due.keys().cloned().collect(),
        own_source,
        refusal: status.refusal(&Input::Keys(node).to_string()),
    })
}
