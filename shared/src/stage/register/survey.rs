//! Observing the parties and SSM for one issuer.

use std::collections::{BTreeMap, BTreeSet};

use futures_util::future::join_all;
use futures_util::{StreamExt, TryStreamExt, stream};
use jiff::Timestamp;

use super::outputs::{self, Observed, Output};
use super::{Register, trust};
use crate::keys::KeySet;
use crate::manifest::Manifest;
use crate::memo::{Memo, Recency};
use crate::party::{self, Brief, Deferred, Departure, Effect, OVERLAP, Plan, Session};
use crate::preview::join;
use crate::state::{Holdings, Keyring, Lifecycle, Published, Registered};
use crate::{Name, Problem, Reason, Result, issuer, layout};

/// One issuer, as a run of `register` sees it.
pub(super) struct Task<'a> {
    pub keyring: &'a Keyring,
    /// `None` in a preview, which takes the issuer as served.
    pub published: Option<&'a Published>,
    pub record: &'a Registered,
    pub recency: Recency,
}

pub(super) struct Survey {
    /// By connection, with only the steps that may run.
    pub plans: BTreeMap<Name, Result<Plan<Deferred>>>,
    pub values: Result<BTreeMap<String, String>>,
}

impl Survey {
    /// The connections that could not be observed.
    pub(super) fn unseen(&self) -> BTreeSet<Name> {
        self.plans.iter().filter(|(_, plan)| plan.is_err()).map(|(name, _)| name.clone()).collect()
    }
}

impl Task<'_> {
    /// `None` in a teardown, which wants nothing.
    pub(super) fn manifest(&self) -> Option<&Manifest> {
        self.keyring.manifest().filter(|_| self.keyring.lifecycle == Lifecycle::Active)
    }

    pub(super) fn wanted_connections(&self) -> BTreeSet<Name> {
        self.manifest().into_iter().flat_map(party::connections).collect()
    }

    /// `None` while the URL may still serve the key: a party that fetched now would only keep it.
    fn departure(&self, now: Timestamp) -> Option<Departure> {
        let Self { keyring, published, .. } = self;
        let revoked_at = keyring.last_revoked_at();
        let serves_none =
            |problem: &Problem| matches!(problem.reason, Reason::NoKeys | Reason::NotPublic);
        let left_at = match published {
            Some(record) => {
                record.key_left_at.filter(|_| record.problem.as_ref().is_none_or(serves_none))
            }
            None => revoked_at,
        }?;
        // The party's edge of a CDN may hold the old key set for longer than keywell's did.
        let is_cached = keyring.site.as_ref().is_some_and(|site| !site.is_direct());
        let expired_at =
            Some(keyring.caching.trusted_at(left_at)).filter(|at| is_cached && *at <= now);
        Some(Departure { at: expired_at.unwrap_or(left_at), revoked_at })
    }

    pub(super) fn held(&self, connection: &Name) -> &Holdings {
        const NOTHING: &Holdings =
            &Holdings { identities: BTreeMap::new(), shared: None, settled: None };
        self.record.connections.get(connection).unwrap_or(NOTHING)
    }
}

impl Register {
    pub(super) async fn survey(&self, task: &Task<'_>) -> Survey {
        let mut connections = task.wanted_connections();
        connections.extend(task.record.connections.keys().cloned());
        // A provider that stayed for someone else's roles is in no record, and must not outlive its issuer.
        connections.extend(
            (task.manifest().is_none() && task.keyring.url.is_some()).then(party::aws_connection),
        );
        let served = &Memo::default();
        let plans = connections.into_iter().map(async |connection| {
            let plan = self.survey_party(task, &connection, served).await;
            (connection, plan)
        });
        let (plans, values) = tokio::join!(join_all(plans), self.parameter_values(task));
        Survey { plans: plans.into_iter().collect(), values }
    }

    pub(super) fn outputs(
        &self,
        task: &Task<'_>,
        held: &BTreeMap<Name, Holdings>,
    ) -> BTreeMap<String, Output> {
        let url = task
            .keyring
            .url
            .as_deref()
            .filter(|_| task.published.is_none_or(|record| record.was_served));
        task.manifest()
            .map(|manifest| outputs::wanted(&self.env.stack, manifest, url, held))
            .unwrap_or_default()
    }

    /// Adds to `values` what only the parameters' tags can tell.
    pub(super) async fn observe_parameters(
        &self,
        task: &Task<'_>,
        wanted: &BTreeMap<String, Output>,
        values: Result<BTreeMap<String, String>>,
    ) -> Result<Observed> {
        let values = values?;
        let marker = Some(self.env.stack.issuer_marker(&task.keyring.name));
        let check = async |name: &String| {
            Ok::<_, Problem>(
                (self.secrets.parameters.marker(name).await? == marker).then(|| name.clone()),
            )
        };
        let marked: Vec<_> = stream::iter(outputs::doubtful(wanted, &values))
            .map(check)
            .buffered(OVERLAP)
            .try_collect()
            .await?;
        let marked: BTreeSet<_> = marked.into_iter().flatten().collect();
        let mut owners = BTreeMap::new();
        for name in outputs::doubtful(wanted, &values)
            .into_iter()
            .filter(|&name| wanted.contains_key(name) && !marked.contains(name))
        {
            let owner = self.claims().owner(&outputs::claim(name)).await?;
            owners.extend(
                owner
                    .filter(|owner| *owner != task.keyring.name)
                    .map(|owner| (name.clone(), owner)),
            );
        }
        Ok(Observed { values, marked, owners })
    }

    async fn survey_party(
        &self,
        task: &Task<'_>,
        connection: &Name,
        served: &Memo<KeySet>,
    ) -> Result<Plan<Deferred>> {
        let (keyring, now) = (task.keyring, Timestamp::now());
        let brief = Brief {
            stack: &self.env.stack,
            issuer: &keyring.name,
            url: keyring.url.as_deref().unwrap_or_default(),
            connection,
            manifest: task.manifest(),
            departing: keyring.manifest().filter(|_| task.manifest().is_none()),
            owns_url: keyring.site.as_ref().is_some_and(|site| !site.adopted),
            held: task.held(connection),
            departure: task.departure(now),
            revoked: &keyring.revoked,
            now,
        };
        let session = self.sessions.get(connection).await?;
        let mut plan = session.clone().survey(brief, task.recency).await?;
        let widens = plan.steps().any(|step| matches!(step.effect, Effect::Widens { .. }));
        let barrier =
            if widens { self.check_served(task, &*session, served).await.err() } else { None };
        trust::admit(&mut plan, barrier.as_ref());
        if task.recency == Recency::ThisRun {
            self.drop_claimed(&keyring.name, &mut plan).await?;
        }
        Ok(plan)
    }

    /// Trust is widened only in an issuer that this function has itself just fetched.
    async fn check_served(
        &self,
        task: &Task<'_>,
        session: &dyn Session,
        served: &Memo<KeySet>,
    ) -> Result<()> {
        let algorithms: BTreeSet<_> = match task.published {
            Some(published) => {
                let waiting =
                    |problem: Problem| problem.about("waiting for the issuer to be served");
                published.problem.clone().map_or(Ok(()), Err).map_err(waiting)?;
                let keys = served
                    .get(Recency::ThisRun, issuer::verify(&self.env.http, task.keyring))
                    .await
                    .map_err(waiting)?;
                keys.keys.iter().map(|key| key.algorithm()).collect()
            }
            None => task.keyring.public_keys().map(|key| key.algorithm()).collect(),
        };
        if algorithms.is_empty() || algorithms.iter().any(|&algorithm| session.accepts(algorithm)) {
            return Ok(());
        }
        Err(Problem::new(
            Reason::UnsupportedAlgorithm,
            format!("the issuer signs with {}, which this party does not accept", join(algorithms)),
            "give the issuer an RSA key, or correct the connection's `algorithms`",
        ))
    }

    /// Under the lease, taking a claim shows the same.
    async fn drop_claimed(&self, issuer: &Name, plan: &mut Plan<Deferred>) -> Result<()> {
        for track in plan.identities.values_mut().filter(|track| !track.steps.is_empty()) {
            for claim in &track.claims {
                if let Some(owner) =
                    self.claims().owner(claim).await?.filter(|owner| owner != issuer)
                {
                    track.problem = Some(claim.held_by(&owner));
                    track.steps.clear();
                }
            }
        }
        Ok(())
    }

    async fn parameter_values(&self, task: &Task<'_>) -> Result<BTreeMap<String, String>> {
        let path = layout::issuer_parameters(&self.env.stack.name, &task.keyring.name);

        let names = self
            .outputs(task, &BTreeMap::new())
            .into_keys()
            .chain(task.record.parameters.keys().cloned());
        // Names under an earlier ExtraParameterPrefix are out of reach, and so are forgotten.
        let elsewhere = Vec::from_iter(
            names.filter(|name| self.env.stack.allows_parameter(name)).collect::<BTreeSet<_>>(),
        );
        let (mut values, others) = tokio::try_join!(
            self.secrets.parameters.values_under(&path),
            self.secrets.parameters.values(&elsewhere)
        )?;
        values.extend(others);
        Ok(values)
    }
}
